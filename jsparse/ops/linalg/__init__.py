"""Sparse linear algebra."""

from jsparse.ops.linalg.adjacency import normalize_adjacency
from jsparse.ops.linalg.analysis import CholeskyAnalysis, amd_ordering, analyze_cholesky
from jsparse.ops.linalg.bands import diagonal, diags, tril, triu
from jsparse.ops.linalg.blocks import block_array, block_diag, kron
from jsparse.ops.linalg.eigen.api import eigsh
from jsparse.ops.linalg.factors import cholesky, logdet
from jsparse.ops.linalg.least_squares import lstsq
from jsparse.ops.linalg.products import MatmulPlan, plan_matmul, sparse_sparse_matmul
from jsparse.ops.linalg.solves import factorized, solve, triangular_solve

__all__ = [
    "CholeskyAnalysis",
    "MatmulPlan",
    "amd_ordering",
    "analyze_cholesky",
    "block_array",
    "block_diag",
    "cholesky",
    "diagonal",
    "diags",
    "eigsh",
    "factorized",
    "kron",
    "logdet",
    "lstsq",
    "normalize_adjacency",
    "plan_matmul",
    "solve",
    "sparse_sparse_matmul",
    "triangular_solve",
    "tril",
    "triu",
]

"""The direct methods; see `systems.Method`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, Shape
from jsparse._core.indexing import PADDING, read_rows
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.cholesky.kernel import solve_factored
from jsparse.kernels.lu.kernel import solve_by_lu
from jsparse.kernels.products.compressed import compressed_rows
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.triangular.kernel import substitute
from jsparse.ops.linalg.analysis import Structure
from jsparse.ops.linalg.factors import checked_factor
from jsparse.ops.linalg.failures import Check, name_position
from jsparse.ops.linalg.matrices import block_diagonal_pattern, block_diagonal_shape, diagonal_of
from jsparse.ops.linalg.systems import Matrix, Method


@dataclasses.dataclass(frozen=True)
class Cholesky(Method):
    def prepare(self, a: SparseTensor, given: Structure) -> tuple[PyTree, list[Check]]:
        factor, checks = checked_factor(a, given, float(np.finfo(a.dtype).eps) ** 0.5)
        return (factor, given.panels, given.order, given.ranks), checks

    def solve(self, state: PyTree, b: Array, transposed: bool) -> tuple[Array, list[Check]]:
        factor, panels, order, ranks = state
        b = read_rows(b.conj() if transposed else b, order)
        x = read_rows(solve_factored(factor, panels, b), ranks)
        return x.conj() if transposed else x, []


@dataclasses.dataclass(frozen=True)
class LU(Method):
    shape: Shape

    def prepare(self, a: SparseTensor, given: None) -> tuple[PyTree, list[Check]]:
        return (*block_diagonal_pattern(a).spelled_out(), a.values), []

    def solve(self, state: PyTree, b: Array, transposed: bool) -> tuple[Array, list[Check]]:
        rows, cols, values = state
        x, column, pivot = solve_by_lu(rows, cols, values, b, transposed)
        return x, [Check(column >= 0, self._describe, column, pivot)]

    def _describe(self, column: int, pivot: float) -> str:
        where = name_position("column", column, self.shape)
        if np.isnan(pivot):
            return f"`a` cannot be factored: the pivot of {where} is not finite."
        return (
            f"`a` is singular to working precision: the pivot of {where} is {pivot:.3g} of the "
            "largest entry. Look for missing constraints, or use a wider dtype."
        )


@dataclasses.dataclass(frozen=True)
class Substitution(Method):
    lower: bool
    unit_diagonal: bool

    def matrix(self, a: SparseTensor) -> Matrix:
        rows, cols = block_diagonal_pattern(a).spelled_out()
        depth = rows - cols if self.lower else cols - rows
        rows = jnp.where(depth >= int(self.unit_diagonal), rows, PADDING)
        if not self.unit_diagonal:
            return Matrix(Pattern(rows, cols), a.values)
        own = jnp.arange(block_diagonal_shape(a.shape)[0], dtype=np.int32)
        pattern = Pattern(jnp.append(rows, own), jnp.append(cols, own))
        return Matrix(pattern, jnp.append(a.values, jnp.ones(len(own), a.dtype)))

    def prepare(self, a: SparseTensor, given: None) -> tuple[PyTree, list[Check]]:
        pattern, order, shape = block_diagonal_pattern(a), block_diagonal_shape(a.shape)[0], a.shape
        diagonal = jnp.ones(order, a.dtype)
        if not self.unit_diagonal:
            diagonal = diagonal_of(pattern, a.values, order)

        def message(row: int, pivot: float) -> str:
            return (
                f"`a` is singular: the pivot of {name_position('row', row, shape)}, its diagonal "
                f"entry, is {pivot:.3g}. If ones are implied there, pass unit_diagonal=True."
            )

        is_bad = (diagonal == 0) | ~jnp.isfinite(diagonal)
        check = Check(is_bad.any(), message, is_bad.argmax(), jnp.abs(diagonal[is_bad.argmax()]))
        return (pattern, a.values, diagonal), [check]

    def solve(self, state: PyTree, b: Array, transposed: bool) -> tuple[Array, list[Check]]:
        pattern, values, diagonal = state
        compressed = compressed_rows(
            pattern.transposed() if transposed else pattern, len(b), len(b)
        )
        return substitute(compressed, values, diagonal, b, self.lower != transposed), []

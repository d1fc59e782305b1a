"""SuiteSparse's AMD and CHOLMOD as peers, from the system's libraries if it has them."""

import ctypes
import ctypes.util
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p

import numpy as np
import scipy.sparse

_REAL, _COMPLEX, _LOWER, _SOLVE_A = 1, 2, -1, 0
_COMMON_BYTES = 2**14  # More than any version's `cholmod_common` takes.


def _load(name: str) -> ctypes.CDLL | None:
    path = ctypes.util.find_library(name)
    return ctypes.CDLL(path) if path else None


AMD, CHOLMOD = _load("amd"), _load("cholmod")


def reference_amd(matrix: scipy.sparse.csr_array) -> np.ndarray:
    order = np.empty(matrix.shape[0], np.int32)
    pattern = (matrix.indptr.ctypes, matrix.indices.ctypes)
    if AMD.amd_order(len(order), *pattern, order.ctypes, None, None) < 0:
        raise RuntimeError("amd_order failed")
    return order


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Sparse(ctypes.Structure):
    _fields_ = (
        *_fields(c_size_t, "nrow ncol nzmax"),
        *_fields(c_void_p, "p i nz x z"),
        *_fields(c_int, "stype itype xtype dtype sorted packed"),
    )


class _Dense(ctypes.Structure):
    _fields_ = (
        *_fields(c_size_t, "nrow ncol nzmax d"),
        *_fields(c_void_p, "x z"),
        *_fields(c_int, "xtype dtype"),
    )


class Cholmod:
    """A double-precision matrix that CHOLMOD has analysed, with its default settings."""

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        self._lower = lower = scipy.sparse.tril(matrix, format="csc")
        self._kind = _COMPLEX if np.iscomplexobj(lower) else _REAL
        p, i, x = (array.ctypes.data for array in (lower.indptr, lower.indices, lower.data))
        self._matrix = _Sparse(
            *lower.shape, lower.nnz, p, i, None, x, None, _LOWER, 0, self._kind, 0, 1, 1
        )
        self._common = ctypes.create_string_buffer(_COMMON_BYTES)
        CHOLMOD.cholmod_analyze.restype = c_void_p
        CHOLMOD.cholmod_solve.restype = POINTER(_Dense)
        CHOLMOD.cholmod_start(self._common)
        self._factor = c_void_p(CHOLMOD.cholmod_analyze(byref(self._matrix), self._common))

    def refactor_and_solve(self, b: np.ndarray) -> np.ndarray:
        CHOLMOD.cholmod_factorize(byref(self._matrix), self._factor, self._common)
        right = _Dense(len(b), 1, len(b), len(b), b.ctypes.data, None, self._kind, 0)
        solution = CHOLMOD.cholmod_solve(_SOLVE_A, self._factor, byref(right), self._common)
        x = np.frombuffer(ctypes.string_at(solution.contents.x, b.nbytes), b.dtype)
        CHOLMOD.cholmod_free_dense(byref(solution), self._common)
        return x

"""Solves by LU with pivoting, which is SciPy's SuperLU on the host.

The size of such a factor depends on the values, so it cannot be an array. Every solve gets the
whole matrix instead, and the host remembers the last few factors, which derivatives then reuse.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array
from numpy import ndarray

from jsparse._core.aliases import ScipyMatrix, Shaped
from jsparse._core.indexing import in_range
from jsparse.kernels.shared.callbacks import batch_as_more_systems, host_kernel, same_type

SuperLU: TypeAlias = Any  # SciPy declares no types.

_REMEMBERED_FACTORS = 2


def solve_by_lu(
    rows: Array, cols: Array, values: Array, b: Array, transposed: bool
) -> tuple[Array, Array, Array]:
    """Solves for `[n, systems]`. It has no derivative.

    Also returns -1 and 0; or, for a singular matrix, the column of its worst pivot and that pivot.
    """
    return _kernel(b, rows, cols, values, transposed=transposed)


class _Factor(NamedTuple):
    """Of the matrix with its rows and columns scaled."""

    lu: SuperLU
    row_scales: ndarray
    col_scales: ndarray


class _BadPivot(NamedTuple):
    column: int
    pivot: float


def _solve(
    b: ndarray, rows: ndarray, cols: ndarray, values: ndarray, *, transposed: bool
) -> tuple[ndarray, np.int32, np.float32]:
    factor = _factor(rows.tobytes(), cols.tobytes(), values.tobytes(), values.dtype, len(b))
    if isinstance(factor, _BadPivot):
        return np.full_like(b, np.nan), np.int32(factor.column), np.float32(factor.pivot)
    before, after = factor[:0:-1] if transposed else factor[1:]
    x = after[:, None] * factor.lu.solve(before[:, None] * b, "T" if transposed else "N")
    return x.astype(b.dtype), np.int32(-1), np.float32(0)


@functools.lru_cache(_REMEMBERED_FACTORS)
def _factor(
    row_bytes: bytes, col_bytes: bytes, value_bytes: bytes, dtype: np.dtype, order: int
) -> _Factor | _BadPivot:
    import scipy.sparse.linalg

    rows, cols = np.frombuffer(row_bytes, np.int32), np.frombuffer(col_bytes, np.int32)
    values = np.frombuffer(value_bytes, dtype).astype(np.result_type(dtype, np.float64))
    kept = in_range(rows, order) & in_range(cols, order)
    if (spoilt := kept & ~np.isfinite(values)).any():
        return _BadPivot(cols[spoilt].min(), np.nan)
    matrix = scipy.sparse.csc_array((values[kept], (rows[kept], cols[kept])), (order, order))
    matrix.eliminate_zeros()
    # SuperLU is not safe on a pattern that lacks a pivot whatever the values.
    pivot_rows = _match_columns_to_rows(matrix)
    if pivot_rows.min() < 0:
        return _BadPivot(int(pivot_rows.argmin()), 0)
    scales = _equilibrate(matrix)
    try:
        lu = scipy.sparse.linalg.splu(matrix)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        # SciPy does not say where. In a matrix close by, the same pivot is merely tiny.
        nudges = 1e-12 * np.random.default_rng(0).uniform(1, 2, order)
        nearby = matrix + scipy.sparse.csc_array((nudges, (pivot_rows, np.arange(order))))
        return _worst_pivot(scipy.sparse.linalg.splu(nearby))._replace(pivot=0)
    if _is_singular(matrix, lu, float(np.finfo(dtype).eps)):
        return _worst_pivot(lu)
    return _Factor(lu, *scales)


def _match_columns_to_rows(matrix: ScipyMatrix) -> ndarray:
    """A different row with an entry for each column, and -1 where there is none left."""
    import scipy.sparse.csgraph

    if matrix.diagonal().all():
        return np.arange(matrix.shape[0])
    return scipy.sparse.csgraph.maximum_bipartite_matching(matrix.T, "column")


def _equilibrate(matrix: ScipyMatrix) -> list[ndarray]:
    """Scales the rows and then the columns in place, by powers of two, to at most about one."""
    cols = np.repeat(np.arange(matrix.shape[1]), np.diff(matrix.indptr))
    scales = []
    for ids in (matrix.indices, cols):
        largest = np.zeros(matrix.shape[0])
        np.maximum.at(largest, ids, np.abs(matrix.data))
        scales.append(np.ldexp(1.0, -np.frexp(largest)[1]))
        matrix.data *= scales[-1][ids]
    return scales


def _is_singular(matrix: ScipyMatrix, lu: SuperLU, eps: float) -> bool:
    """Whether rounding could explain the least singular value, which inverse iteration finds.

    The factorisation's rounding is relative to the whole matrix, and the entries', by `eps`, to
    each of them. So a graded matrix in single precision may have a far smaller one.
    """
    right = lu.solve(np.random.default_rng(0).uniform(-1, 2, lu.shape[0]).astype(matrix.dtype))
    right /= np.linalg.norm(right)
    left = lu.solve(right, "H")  # Its length is one over that value.
    in_factor = np.finfo(np.float64).eps * np.linalg.norm(left)
    in_entries = eps * np.abs(left) @ (abs(matrix) @ np.abs(right))
    return not (in_factor < 1 and in_entries < 1)


def _worst_pivot(lu: SuperLU) -> _BadPivot:
    pivots = np.abs(lu.U.diagonal())[lu.perm_c]
    return _BadPivot(int(pivots.argmin()), pivots.min())


def _result_types(b: Shaped, *_: object, transposed: bool) -> Sequence[jax.ShapeDtypeStruct]:
    return same_type(b), jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.float32)


_kernel = host_kernel("lu_solve", _result_types, _solve)
batch_as_more_systems(_kernel)

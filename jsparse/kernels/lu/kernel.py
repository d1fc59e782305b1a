"""Solves by LU with pivoting, which is SciPy's SuperLU on the host.

The size of such a factor depends on the values, so it cannot be an array. Every solve gets the
whole matrix instead, and the host remembers the last few factors, which derivatives then reuse.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array
from numpy import ndarray

from jsparse._core.aliases import ScipyMatrix, Shaped
from jsparse._core.indexing import in_range
from jsparse.kernels.shared.callbacks import batch_as_more_systems, host_kernel
from jsparse.kernels.shared.kernel import types_of

SuperLU: TypeAlias = Any  # SciPy declares no types.

_REMEMBERED_FACTORS = 2


def solve_by_lu(
    rows: Array,
    cols: Array,
    values: Array,
    b: Array,
    transposed: bool,
    may_be_definite: bool = False,
) -> tuple[Array, Array, Array]:
    """Solves for `[n, systems]`. It has no derivative.

    Also returns -1 and 0; or, for a singular matrix, the column of its worst pivot and that pivot.
    A Hermitian matrix that `may_be_definite` is first tried as such, which gives a smaller factor.
    """
    return _kernel(b, rows, cols, values, transposed=transposed, may_be_definite=may_be_definite)


@dataclasses.dataclass(eq=False)
class _Entries:
    """A key for the remembered factors. To compare its arrays costs far less than to hash them."""

    arrays: list[ndarray]  # Rows, columns and values.

    def __hash__(self) -> int:
        return hash(tuple((x.shape, x.dtype) for x in self.arrays))

    def __eq__(self, other: Any) -> bool:
        pairs = zip(self.arrays, other.arrays, strict=True)
        return all(np.array_equal(x.view(np.uint32), y.view(np.uint32)) for x, y in pairs)


class _Factor(NamedTuple):
    """Of the matrix with its rows and columns scaled."""

    lu: SuperLU
    row_scales: ndarray
    col_scales: ndarray


class _BadPivot(NamedTuple):
    column: int
    pivot: float


def _solve(
    b: ndarray,
    rows: ndarray,
    cols: ndarray,
    values: ndarray,
    *,
    transposed: bool,
    may_be_definite: bool,
) -> tuple[ndarray, np.int32, np.float32]:
    factor = _factor(
        _Entries([*map(np.ascontiguousarray, (rows, cols, values))]), len(b), may_be_definite
    )
    if isinstance(factor, _BadPivot):
        return np.full_like(b, np.nan), np.int32(factor.column), np.float32(factor.pivot)
    lu, row_scales, col_scales = factor
    before, after = (col_scales, row_scales) if transposed else (row_scales, col_scales)
    x = after[:, None] * lu.solve(before[:, None] * b, "T" if transposed else "N")
    return x.astype(b.dtype), np.int32(-1), np.float32(0)


@functools.lru_cache(_REMEMBERED_FACTORS)
def _factor(entries: _Entries, order: int, may_be_definite: bool) -> _Factor | _BadPivot:
    import scipy.sparse.linalg

    # The key outlives the buffers that it looks at.
    rows, cols, values = entries.arrays = [x.copy() for x in entries.arrays]
    dtype, values = values.dtype, values.astype(np.result_type(values, np.float64))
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
        lu = (_as_definite(matrix) if may_be_definite else None) or scipy.sparse.linalg.splu(matrix)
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


def _as_definite(matrix: ScipyMatrix) -> SuperLU | None:
    """The factor without pivoting, if that is stable: if all its pivots have one sign."""
    import scipy.sparse.linalg

    def have_one_sign(numbers: ndarray) -> bool:
        return bool((numbers.real > 0).all() or (numbers.real < 0).all())

    if not have_one_sign(matrix.diagonal()):
        return None
    lu = scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    return lu if (lu.perm_r == lu.perm_c).all() and have_one_sign(lu.U.diagonal()) else None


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


def _result_types(b: Shaped, *_: object, **options: bool) -> Sequence[jax.ShapeDtypeStruct]:
    return types_of(b), jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.float32)


_kernel = host_kernel("lu_solve", _result_types, _solve)
batch_as_more_systems(_kernel)

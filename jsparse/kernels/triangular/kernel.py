"""Forward and back substitution."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from numpy import ndarray

from jsparse._core.aliases import Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.indexing import all_in_range
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.callbacks import batch_as_more_systems, host_kernel
from jsparse.kernels.shared.kernel import types_of


def substitute(
    indices: Array, values: Array, b: Array, *, lower: bool, transposed: bool, unit_diagonal: bool
) -> tuple[Array, Array]:
    """Solves for `[n, systems]` by one triangle of a matrix, or by that triangle's transpose.

    `indices` is int32 `[slots, 2]`. Slots in the order of their rows, or of their columns, need no
    sorting. Also returns the diagonal that it divided by. It has no derivative.
    """
    require_countable(len(values))
    return _kernel(
        b, indices, values, lower=lower, transposed=transposed, unit_diagonal=unit_diagonal
    )


def _result_types(b: Shaped, *_: object, **options: bool) -> Sequence[jax.ShapeDtypeStruct]:
    return types_of(b), jax.ShapeDtypeStruct(b.shape[:1], b.dtype)


def _with_scipy(
    b: ndarray,
    indices: ndarray,
    values: ndarray,
    *,
    lower: bool,
    transposed: bool,
    unit_diagonal: bool,
) -> tuple[ndarray, ndarray]:
    import scipy.sparse.linalg

    kept = all_in_range(indices, shape := (len(b), len(b)))
    matrix = scipy.sparse.csr_array((values[kept], tuple(indices[kept].T)), shape)
    matrix, lower = (matrix.T, not lower) if transposed else (matrix, lower)
    diagonal = np.ones(len(b), b.dtype) if unit_diagonal else matrix.diagonal()
    strict = scipy.sparse.tril(matrix, -1) if lower else scipy.sparse.triu(matrix, 1)
    scaled = scipy.sparse.diags_array(1 / diagonal) @ strict.tocsr()
    unit = scaled + scipy.sparse.eye_array(len(b), dtype=b.dtype)
    x = scipy.sparse.linalg.spsolve_triangular(unit, b / diagonal[:, None], lower)
    return np.asarray(x, b.dtype), diagonal


def _natively(
    platform: str, b: Array, indices: Array, values: Array, **options: bool
) -> Sequence[Array]:
    operands = (indices, values, b)
    return call_native(
        platform, "substitute", _result_types(b), *operands, aliases={2: 0}, **options
    )


_kernel = host_kernel("substitute", _result_types, _with_scipy, _natively)
batch_as_more_systems(_kernel)

"""Forward and back substitution."""

from collections.abc import Sequence

import numpy as np
from jax import Array
from numpy import ndarray

from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.callbacks import batch_as_more_systems, host_kernel, same_type


def substitute(
    compressed: CompressedRows, values: Array, diagonal: Array, b: Array, lower: bool
) -> Array:
    """Solves for `[n, systems]` by `diagonal` and the entries strictly on one side of it.

    It has no derivative.
    """
    return _kernel(b, compressed, values, diagonal, lower=lower)


def _with_scipy(
    b: ndarray, compressed: CompressedRows, values: ndarray, diagonal: ndarray, *, lower: bool
) -> ndarray:
    import scipy.sparse.linalg

    offsets, sources, slots = compressed
    entries = slice(offsets[-1])
    values = values[entries if slots is None else slots[entries]]
    matrix = scipy.sparse.csr_array((values, sources[entries], offsets), (len(b), len(b)))
    strict = scipy.sparse.tril(matrix, -1) if lower else scipy.sparse.triu(matrix, 1)
    scaled = scipy.sparse.diags_array(1 / diagonal) @ strict.tocsr()
    unit = scaled + scipy.sparse.eye_array(len(b), dtype=b.dtype)
    x = scipy.sparse.linalg.spsolve_triangular(unit, b / diagonal[:, None], lower)
    return np.asarray(x, b.dtype)


def _natively(
    platform: str,
    b: Array,
    compressed: CompressedRows,
    values: Array,
    diagonal: Array,
    *,
    lower: bool,
) -> Sequence[Array]:
    operands = (*compressed, values, diagonal, b)
    return call_native(
        platform, "substitute", [same_type(b)], *operands, aliases={5: 0}, lower=lower
    )


_kernel = host_kernel("substitute", lambda b, *_, lower: same_type(b), _with_scipy, _natively)
batch_as_more_systems(_kernel)

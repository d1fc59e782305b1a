"""Writes the first weights and state of rows that have a new key.

Drawing random numbers for them would cost more than the rest of a training step. So each quarter of
a row is copied from a *pool* of rows that were drawn beforehand, and the key's hash chooses which.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.dimensions import ceil_div
from jsparse._core.indexing import read_rows, write_rows
from jsparse.kernels.keys.chains import Salt, hashed
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel, type_of_first, types_of

# A byte of the hash for each part. The same stand in `renew.cc`.
POOL_ROWS, _PARTS = 256, 4


def renew(arrays: Sequence[Array], pools: Sequence[Array], rows: Array, keys: Array) -> list[Array]:
    """Overwrites these distinct rows of each array from its own pool. A row of -1 is skipped."""
    return _kernel(list(arrays), list(pools), rows, keys)


def _with_xla(
    platform: str, arrays: list[Array], pools: list[Array], rows: Array, keys: Array
) -> list[Array]:
    hashes = hashed(keys, Salt.POOL)
    choices = [(hashes >> np.uint32(8 * i)).astype(np.int32) % POOL_ROWS for i in range(_PARTS)]

    def drawn(pool: Array) -> Array:
        width = math.prod(pool.shape[1:])
        ends = [ceil_div(part * width, _PARTS) for part in range(1, _PARTS)]
        parts = jnp.split(pool.reshape(POOL_ROWS, width), ends, axis=1)
        return jnp.hstack(list(map(read_rows, parts, choices))).reshape(len(rows), *pool.shape[1:])

    return [write_rows(x, rows, drawn(pool)) for x, pool in zip(arrays, pools, strict=True)]


def _natively(
    platform: str, arrays: list[Array], pools: list[Array], rows: Array, keys: Array
) -> list[Array]:
    results, in_place = types_of(arrays), {2 + len(pools) + i: i for i in range(len(arrays))}
    operands = (rows, keys, *pools, *arrays)
    return list(call_native(platform, "renew_rows", results, *operands, aliases=in_place))


_kernel = Kernel(
    "renew_rows", result_types=type_of_first, xla=_with_xla, native=_natively, platforms=("cpu",)
)

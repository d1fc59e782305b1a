"""New tensors."""

import contextlib
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import DTypeLike, Shape
from jsparse._core.capacity import require_countable, true_positions
from jsparse._core.checks import as_size
from jsparse._core.dimensions import as_shape
from jsparse._core.host import on_host, ones, xp
from jsparse._core.indexing import computed_at_once, take_rows
from jsparse._core.tensor import SparseTensor
from jsparse.ops.tensor.ordering import reorder, sum_in_place
from jsparse.ops.tensor.slots import all_coordinates, index_dtype

# Under `jit` a concrete pattern is a constant of the program, which must stay of modest size.
_LONGEST_KNOWN_EYE = 2**24


def eye(
    num_rows: int, num_columns: int | None = None, dtype: DTypeLike = np.float32
) -> SparseTensor:
    """A matrix with ones on its diagonal. It is square by default.

    Examples:
        >>> jsparse.eye(2, 3)
        SparseTensor(float32[2, 3], capacity=2, {(0, 0): 1.0, (1, 1): 1.0})
    """
    rows = as_size(num_rows, "num_rows")
    shape = (rows, rows if num_columns is None else as_size(num_columns, "num_columns"))
    require_countable(min(shape))
    with computed_at_once() if min(shape) <= _LONGEST_KNOWN_EYE else contextlib.nullcontext():
        indices = _along_diagonal(min(shape))
    return SparseTensor._unchecked(indices, ones(min(shape), dtype), shape)


@on_host
def _along_diagonal(length: int) -> Array:
    return xp.stack([xp.arange(length, dtype=np.int32)] * 2, axis=1)


def random(
    key: Array, shape: Sequence[int], num_entries: int, *, dtype: DTypeLike = np.float32
) -> SparseTensor:
    """Standard normal values at distinct, uniformly random coordinates, in row-major order.

    Args:
        key: A `jax.random` key.
        shape: The shape, which may be far too large for a dense array.
        num_entries: The number of entries, which is also the capacity.
        dtype: A float or complex dtype.

    Examples:
        >>> jsparse.random(jax.random.key(0), (10**9, 10**9), 100).capacity
        100
    """
    shape, count = as_shape(shape, "shape"), as_size(num_entries, "num_entries")
    if count > math.prod(shape):
        raise ValueError(
            f"`num_entries` is {count}, but shape {shape} has only {math.prod(shape)} places."
        )
    return _random(key, shape, count, jax.dtypes.canonicalize_dtype(dtype))


@jax.jit(static_argnums=(1, 2, 3))
def _random(key: Array, shape: Shape, count: int, dtype: np.dtype) -> SparseTensor:
    value_key, *keys = jax.random.split(key, 2 + len(shape))
    draws = 2 * count + 64
    if math.prod(shape) <= 2 * draws:
        indices = jax.random.permutation(keys[0], all_coordinates(shape))[:count]
    else:  # Most draws are new, so the chance of too few distinct ones is negligible.
        columns = [
            jax.random.randint(own, (draws,), 0, length, index_dtype(shape))
            for own, length in zip(keys[1:], shape, strict=True)
        ]
        drawn = SparseTensor._unchecked(jnp.stack(columns, axis=1), jnp.ones(draws, bool), shape)
        indices = take_rows(drawn.indices, true_positions(sum_in_place(drawn)[1], count), -1)
    values = jax.random.normal(value_key, (count,), dtype)
    return reorder(SparseTensor._unchecked(indices, values, shape))

"""Checks of arguments that several families of ops share."""

import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse.indexing import all_in_range, as_array, as_indices, is_concrete
from jsparse.kernels.mesh import explicit_mesh
from jsparse.slices import IndexedSlices
from jsparse.tensor import SparseTensor


def require_sparse(value: Any, name: str) -> SparseTensor:
    if not isinstance(value, SparseTensor):
        raise TypeError(
            f"`{name}` must be a SparseTensor, but is a {type(value).__name__}. Make one with "
            "jsparse.from_dense or a SparseTensor.from_* converter."
        )
    return value


def as_dense(value: Any, name: str, min_rank: int = 0) -> Array:
    if isinstance(value, SparseTensor | IndexedSlices):
        raise TypeError(
            f"`{name}` must be a dense array, but is a {type(value).__name__}. "
            "Convert it with jsparse.to_dense."
        )
    array = as_array(value, name)
    if array.ndim < min_rank:
        raise ValueError(f"`{name}` has shape {array.shape}, but needs rank {min_rank} or more.")
    return array


def as_size(value: Any, name: str) -> int:
    """A static, non-negative integer."""
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(
            f"`{name}` sets a shape, so it must be an integer that is known outside jit, but is "
            f"{value!r}. Pass a Python integer, or mark the argument as static."
        ) from None
    if size < 0:
        raise ValueError(f"`{name}` is {size}, but may not be negative.")
    return size


def as_axis(axis: Any, rank: int, name: str = "axis") -> int:
    """An axis from 0 up to `rank`, which may be given counted from the end."""
    if not -rank <= operator.index(axis) < rank:
        raise ValueError(
            f"`{name}` holds {axis}, but for rank {rank} an axis is from {-rank} to {rank - 1}."
        )
    return operator.index(axis) % rank


def require_choice(value: Any, choices: Collection[str], name: str) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}, but must be one of {list(choices)}.")


def as_ids(data: Any, bound: int, name: str, limit: str) -> Array:
    """Ids below `bound`, which `limit` describes. A negative id is padding.

    A too-large id raises if it is concrete. If it is traced, checkify can report it.
    """
    ids = as_indices(data, name)
    if not is_concrete(data):
        return _shown_to_checkify(ids, True, bound)
    _refuse_large_ids(np.asarray(data), bound, name, limit)
    return ids


def ids_of(tensor: SparseTensor, bound: int, name: str, limit: str) -> Array:
    """Like `as_ids`, for the values of a tensor. Its padding may hold anything."""
    ids = as_indices(tensor.values, f"{name}.values")
    if not is_concrete(tensor.values, tensor.indices):
        return _shown_to_checkify(ids, tensor.entry_mask(), bound)
    host = np.asarray(tensor.values)
    if host.size and host.max() >= bound:
        entries = host[all_in_range(np.asarray(tensor.indices), tensor.shape)]
        _refuse_large_ids(entries, bound, name, limit)
    return ids


def _refuse_large_ids(ids: np.ndarray, bound: int, name: str, limit: str) -> None:
    if ids.size and (largest := int(ids.max())) >= bound:
        raise IndexError(
            f"`{name}` holds {largest}, but {limit} is {bound}, so ids must be less than that. "
            "Write padding as -1, or hash the ids into range."
        )


def _shown_to_checkify(ids: Array, counted: Any, bound: int) -> Array:
    """Looks the largest id up in a table of width zero, which compiles to nothing."""
    if not 0 < bound <= np.iinfo(ids.dtype).max:
        return ids

    def zero(largest: Array) -> Array:
        numbers = lax.GatherDimensionNumbers((0,), (0,), (0,))
        table = jnp.zeros((bound, 0), ids.dtype)
        nothing = lax.gather(table, largest[None], numbers, (1, 0), mode="promise_in_bounds")
        return nothing.sum(dtype=ids.dtype)

    largest = jnp.where(counted, ids, 0).max(initial=0)
    if explicit_mesh(ids):  # Under `vmap` the largest ids may be sharded, which `gather` refuses.
        return ids + jax.sharding.auto_axes(zero, out_sharding=jax.typeof(largest).sharding)(
            largest
        )
    return ids + zero(largest)

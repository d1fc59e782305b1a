"""Checks of arguments that several families of ops share."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import AnyArray, ArrayLike, AxisOrAxes, DTypeLike
from jsparse._core.dimensions import as_length, exceeds, is_symbolic
from jsparse._core.indexing import (
    all_in_range,
    as_array,
    as_indices,
    is_concrete,
    is_foreign_sparse,
    is_torch_sparse,
)
from jsparse._core.keys import KEYS_NEED_ROWS
from jsparse._core.mesh import explicit_mesh
from jsparse._core.slices import IndexedSlices
from jsparse._core.stacked import StackedTensor
from jsparse._core.tensor import SparseTensor

if TYPE_CHECKING:
    from typing_extensions import TypeIs


def require_sparse(value: object, name: str) -> SparseTensor:
    if not isinstance(value, SparseTensor):
        raise TypeError(
            f"`{name}` must be a SparseTensor, but is a {type(value).__name__}. "
            + _way_to_a_tensor(value)
        )
    if not isinstance(value, StackedTensor):
        _require_one_value_a_slot(value, name)
    value._require_coordinates()
    return value


def _require_one_value_a_slot(tensor: SparseTensor, name: str) -> None:
    if tensor._holds_keys:
        raise TypeError(f"`{name}` got a tensor of keys. {KEYS_NEED_ROWS}")
    if tensor._is_batch:
        raise ValueError(
            f"`{name}` got a batch of tensors from vmap or scan: its values have shape "
            f"{tensor.values.shape}, and {tensor.shape} is the shape of one example. Join them "
            "with jsparse.stack(batch), or work inside jax.vmap."
        )
    if getattr(tensor._index_leaf, "ndim", 2) < 2:
        raise ValueError(
            f"`{name}` is a single slot of a tensor of shape {tensor.shape}, since vmap and scan "
            "map over an ordinary tensor's slots. To map over its first axis use jsparse.map_fn, "
            "or make it with jsparse.stack(tensors, mappable=True)."
        )


def _way_to_a_tensor(value: object) -> str:
    if is_foreign_sparse(value):
        return "Convert it with SparseTensor.from_scipy, from_bcoo or from_torch."
    if isinstance(value, IndexedSlices):
        return "Work on the `.values` of jsparse.coalesce(slices), or on jsparse.to_dense(slices)."
    return (
        "For ids, use SparseTensor.from_padded (an array padded with -1) or from_lists (ragged "
        "lists), which keep id 0. For numbers whose zeros are no entries, use jsparse.from_dense."
    )


def require_one_example(slices: IndexedSlices, name: str) -> IndexedSlices:
    if (shape := slices.indices.shape)[:-1]:
        raise ValueError(
            f"`{name}` is a batch of IndexedSlices from vmap or scan: its indices have shape "
            f"{shape}. Call this inside jax.vmap."
        )
    return slices


def as_sparse(value: Any, name: str) -> SparseTensor:
    """A tensor as it is, or the tensor of a sparse array of SciPy's, JAX's or PyTorch's."""
    if not is_foreign_sparse(value):
        return require_sparse(value, name)
    if is_torch_sparse(value):
        return SparseTensor.from_torch(value)
    return (SparseTensor.from_scipy if hasattr(value, "tocoo") else SparseTensor.from_bcoo)(value)


def is_any_sparse(value: object) -> "TypeIs[SparseTensor]":
    """Whether `as_sparse` is the way to read this."""
    return isinstance(value, SparseTensor) or is_foreign_sparse(value)


def as_operand(value: SparseTensor | ArrayLike, name: str) -> SparseTensor | Array:
    """An argument that may be sparse or dense."""
    return as_sparse(value, name) if is_any_sparse(value) else as_dense(value, name)


def require_rank(value: Array | SparseTensor, name: str, min_rank: int) -> None:
    if value.ndim < min_rank:
        raise ValueError(f"`{name}` has shape {value.shape}, but needs rank {min_rank} or more.")


def require_same_shape(
    a: Array | SparseTensor, b: Array | SparseTensor, a_name: str, b_name: str
) -> None:
    if a.shape != b.shape:
        raise ValueError(
            f"`{a_name}` has shape {a.shape} and `{b_name}` has shape {b.shape}, but they must be "
            "equal. To repeat a SparseTensor along an axis of length one, use jsparse.gather with "
            "ids of zero; to give it more room, which stays empty, use jsparse.reset_shape."
        )


def require_real(value: Array | SparseTensor, name: str) -> None:
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` has dtype {value.dtype}, which has no order. Take `abs` first.")


def as_dense(
    value: ArrayLike | SparseTensor | IndexedSlices, name: str, min_rank: int = 0
) -> Array:
    if isinstance(value, SparseTensor | IndexedSlices):
        raise TypeError(
            f"`{name}` must be a dense array, but is a {type(value).__name__}. "
            "Convert it with jsparse.to_dense."
        )
    array = as_array(value, name)
    require_rank(array, name, min_rank)
    return array


def as_scalar(value: ArrayLike | SparseTensor | IndexedSlices, name: str) -> Array:
    if (array := as_dense(value, name)).ndim:
        raise ValueError(f"`{name}` has shape {array.shape}, but must be a scalar.")
    return array


def as_fill(value: ArrayLike, dtype: DTypeLike, name: str) -> Array:
    """A scalar that stands in for missing values of `dtype`."""
    scalar = as_scalar(value, name)
    require_held(value, dtype, name)
    return scalar.astype(dtype)


def require_held(numbers: ArrayLike, dtype: DTypeLike, name: str) -> None:
    """Raises if a cast to integers of `dtype` would change one of these concrete numbers."""
    if not (jnp.issubdtype(dtype, jnp.integer) and is_concrete(numbers)):
        return
    host = np.asarray(numbers)
    with np.errstate(invalid="ignore"):
        is_changed = host.astype(dtype) != host
    if is_changed.any():
        raise ValueError(
            f"`{name}` holds {host[is_changed][0]}, which the values' dtype {np.dtype(dtype)} "
            "cannot hold. Convert the values with astype to a dtype that can."
        )


def as_integer(value: SupportsIndex, name: str) -> int:
    """A static integer."""
    try:
        return as_length(value)
    except TypeError:
        raise TypeError(
            f"`{name}` must be an integer that is known outside jit, but is {value!r}. Pass a "
            "Python integer, or mark the argument as static."
        ) from None


def as_size(value: SupportsIndex, name: str) -> int:
    """A static, non-negative integer."""
    if exceeds(0, size := as_integer(value, name)):
        raise ValueError(f"`{name}` is {size}, but may not be negative.")
    return size


def as_axis(axis: SupportsIndex, rank: int, name: str = "axis") -> int:
    """An axis from 0 up to `rank`, which may be given counted from the end."""
    if not -rank <= (axis := as_integer(axis, name)) < rank:
        raise ValueError(
            f"`{name}` holds {axis}, but for rank {rank} an axis is from {-rank} to {rank - 1}."
        )
    return axis % rank


def as_axes(axes: AxisOrAxes, rank: int, name: str = "axis") -> tuple[int, ...]:
    """One axis or several, in order and without repeats."""
    if not is_concrete(axes):
        raise TypeError(f"`{name}` sets a shape, so it must be known outside jit. Mark it static.")
    return tuple(sorted({as_axis(axis, rank, name) for axis in np.ravel(axes)}))


def require_choice(value: object, choices: Collection[object], name: str) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}, but must be one of {list(choices)}.")


def as_ids(data: ArrayLike, bound: int, name: str, limit: str) -> Array:
    """Ids below `bound`, which `limit` describes. A negative id is padding.

    A too-large id raises if it is concrete. If it is traced, checkify can report it.
    """
    ids = as_indices(data, name)
    if not is_concrete(data) or is_symbolic(bound):
        return _shown_to_checkify(ids, True, bound)
    _refuse_large_ids(np.asarray(data), bound, name, limit)
    return ids


def ids_of(tensor: SparseTensor, bound: int, name: str, limit: str) -> Array:
    """Like `as_ids`, for the values of a tensor. Its padding may hold anything."""
    ids = as_indices(tensor.values, f"{name}.values")
    if not is_concrete(tensor.values, tensor.indices) or is_symbolic(bound):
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


def _shown_to_checkify(ids: Array, counted: AnyArray | bool, bound: int) -> Array:
    """Looks the largest id up in a table of width zero, which compiles to nothing."""
    if is_symbolic(bound) or not 0 < bound <= np.iinfo(ids.dtype).max:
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

"""Index arrays: whether they are concrete, converting them without loss, and reading rows."""

import contextlib
import math
import reprlib
from collections.abc import Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, DTypeLike, PyTree, SameArray, Scalar, Shape
from jsparse._core.dimensions import exceeds, is_symbolic
from jsparse._core.host import converted, is_on_host, to_device, xp
from jsparse._core.keys import KEYS_NEED_ROWS, HostKeys

PADDING = -1
_NO_MESH = jax.sharding.AbstractMesh((), ())


def is_concrete(*arrays: PyTree) -> bool:
    """Whether NumPy can read these arrays or lists: none is traced or partly on another host."""
    return not any(
        isinstance(x, jax.core.Tracer)
        or (isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated))
        for x in jax.tree.leaves(arrays)
    )


def computed_at_once(*inputs: PyTree) -> contextlib.AbstractContextManager[None]:
    """If these are concrete, work on them stays so in this context, even under `jit`.

    No tracer may then be used in it. It does nothing inside `shard_map`, which cannot close over
    an array of the mesh outside it.
    """
    is_possible = not is_on_host() and is_concrete(inputs) and not is_in_shard_map()
    return untraced() if is_possible else contextlib.nullcontext()


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Leaves the function that is being traced, and its mesh, which may have no devices.

    `jax.ensure_compile_time_eval` would also fold the constants within each kernel, one by one.
    """
    with jax.sharding.use_abstract_mesh(_NO_MESH), jax.core.eval_context():
        yield


def is_foreign_sparse(x: object) -> bool:
    """Whether this is a sparse array of SciPy's, JAX's or PyTorch's. None need be imported."""
    return hasattr(type(x), "tocoo") or hasattr(type(x), "nse") or is_torch_sparse(x)


def is_torch_sparse(x: Any) -> bool:
    return hasattr(type(x), "to_sparse_coo") and "sparse" in str(x.layout)


def as_array(data: ArrayLike, name: str, on_host: bool = False) -> Array:
    """Like `jnp.asarray`, but refuses host integers that JAX's dtype would truncate.

    `on_host`, the result is a NumPy array in that dtype, and no device is touched.
    """
    on_host = on_host or is_on_host()
    if isinstance(data, Array) and not on_host:
        return data
    if is_foreign_sparse(data):
        raise TypeError(
            f"`{name}` must be a dense array, but is a sparse {type(data).__name__}. "
            "Convert it with jsparse.to_dense."
        )
    if not (on_host or is_concrete(data)):
        return jnp.asarray(data)
    try:
        host = np.asarray(data)
    except ValueError:
        raise ValueError(
            f"`{name}` holds lists of different lengths. Pad them, ids with -1; or, where a tensor "
            "is taken, use SparseTensor.from_lists."
        ) from None
    if host.dtype.kind in "OSUT":
        raise TypeError(
            f"`{name}` must hold numbers of at most 64 bits, but is {reprlib.repr(data)}. Strings "
            "and larger ids become integers with jsparse.io.hash_bucket."
        )
    if host.dtype.kind in "iu":
        require_fit(host, jax.dtypes.canonicalize_dtype(host.dtype), name)
    if on_host:
        return cast(Array, host.astype(jax.dtypes.canonicalize_dtype(host.dtype)))
    return jnp.asarray(data) if isinstance(data, int | float | complex) else to_device(host)


def require_fit(integers: np.ndarray, dtype: DTypeLike, name: str) -> None:
    """Raises unless `dtype` can hold all of these host integers."""
    if np.can_cast(integers.dtype, dtype) or integers.size == 0:
        return
    limits = np.iinfo(dtype)
    for value in (int(integers.max()), int(integers.min())):
        if not limits.min <= value <= limits.max:
            raise ValueError(
                f"`{name}` holds {value}, which does not fit in {limits.dtype}. Hash or renumber "
                "large ids, give them to a keyed table through jsparse.io.as_keys, or turn on "
                "64-bit mode with jax.config.update('jax_enable_x64', True)."
            )


def as_indices(data: ArrayLike, name: str, on_host: bool = False) -> Array:
    """Integers of any kind as int32 or int64. Unsigned ones that do not fit stay out of range."""
    if isinstance(data, list | tuple) and not jax.tree.leaves(data):
        data = np.asarray(data, np.int32)
    if is_foreign_sparse(data) or hasattr(data, "dense_shape"):
        raise TypeError(
            f"`{name}` must be a dense array of integers, but is a {type(data).__name__}. Pass "
            f"jsparse.to_dense({name}, default_value=-1), in which absent ids are padding, not 0."
        )
    if isinstance(data, HostKeys):
        raise TypeError(f"`{name}` holds keys. {KEYS_NEED_ROWS}")
    array = as_array(data, name, on_host)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"`{name}` must hold integers, but has dtype {array.dtype}. Keep ids as integers from "
            "their source, with -1 for a missing one: floats round large ids, and astype turns NaN "
            "into an id. For the places where a mask is true, use np.flatnonzero."
        )
    dtype: np.dtype = np.dtype(np.int64 if array.dtype.itemsize == 8 else np.int32)
    if array.dtype == dtype:
        return array
    if not np.can_cast(array.dtype, dtype):
        if is_concrete(data):
            require_fit(np.asarray(data), dtype, name)
        else:
            array = jnp.minimum(array, np.iinfo(dtype).max)
    return array.astype(dtype) if on_host else converted(array, dtype)


def in_range(ids: SameArray, bound: int) -> SameArray:
    """`0 <= ids < bound`, also for a bound that the ids' dtype cannot hold."""
    return ids >= 0 if exceeds(bound, np.iinfo(ids.dtype).max) else (ids >= 0) & (ids < bound)


def all_in_range(indices: SameArray, shape: Shape) -> SameArray:
    """For `[slots, rank]` coordinates, which slots lie inside `shape`."""
    if not shape:
        numpy = jnp if is_symbolic(*indices.shape) else np
        return cast(SameArray, numpy.ones(indices.shape[:-1], bool))
    if isinstance(indices, np.ndarray) and _has_no_padding(indices, shape):
        return np.ones(indices.shape[:-1], bool)
    inside = in_range(indices[..., 0], shape[0])
    for axis in range(1, len(shape)):
        inside = inside & in_range(indices[..., axis], shape[axis])
    return inside


def _has_no_padding(indices: np.ndarray, shape: Shape) -> bool:
    """NumPy finds a maximum sooner than it compares a column."""
    largest = (int(indices[..., axis].max(initial=0)) for axis in range(len(shape)))
    return bool(indices.min(initial=0) >= 0) and all(map(exceeds, shape, largest))


def along_rows(vector: Array, like: Array) -> Array:
    """Appends axes of length one, so that `vector` broadcasts against the rows of `like`."""
    return jnp.expand_dims(vector, tuple(range(vector.ndim, like.ndim)))


def read_rows(x: Array, ids: Array) -> Array:
    """`x[ids]`, with some row or other for an id out of range."""
    # Clipped beforehand, so that checkify does not take padding for a mistake.
    last, largest = x.shape[0] - 1, np.iinfo(ids.dtype).max
    ids = jnp.clip(ids, 0, largest if exceeds(last, largest) else last)
    return x.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_rows(x: Array, ids: Array, fill: Scalar = 0) -> Array:
    """`x[ids]`, with `fill` for negative and too-large ids."""
    if x.shape[0] == 0:
        return xp.full((*ids.shape, *x.shape[1:]), fill, x.dtype)
    if is_on_host():
        rows = x.take(ids, axis=0, mode="clip")
        if ids.size and (ids.min() < 0 or ids.max() >= len(x)):
            rows[~in_range(ids, len(x))] = fill
        return rows
    rows = read_rows(x, ids)
    return jnp.where(along_rows(in_range(ids, x.shape[0]), rows), rows, jnp.asarray(fill, x.dtype))


def padding_unless(keep: Array, indices: Array) -> Array:
    """`[slots, rank]` coordinates, with -1 in the slots that `keep` does not mark."""
    if not is_on_host():
        return jnp.where(keep[:, None], indices, PADDING)
    indices = indices.copy()  # NumPy is slow to broadcast along so short an axis.
    indices[~keep] = PADDING
    return indices


def with_distinct_padding(ids: Array) -> Array:
    """Gives each negative id a value of its own, so that a scatter's `unique_indices` is true."""
    return jnp.where(ids < 0, PADDING - jnp.arange(ids.shape[0], dtype=ids.dtype), ids)


def write_rows(x: Array, ids: Array, rows: Array) -> Array:
    """`x` with `rows` at `ids`, each of which occurs once or is negative and skipped."""
    at = x.at[with_distinct_padding(ids)]
    return at.set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)


def flatten_coordinates(indices: Array, shape: Shape) -> Array:
    """Row-major positions of `[slots, rank]` coordinates; -1 for padding."""
    size = math.prod(shape)
    if exceeds(size - 1, np.iinfo(indices.dtype).max):
        raise ValueError(
            f"The {size} positions of shape {shape} do not fit in {indices.dtype}. Use a smaller "
            "batch, or int64 indices with jax.config.update('jax_enable_x64', True)."
        )
    flat = jnp.zeros(indices.shape[:-1], indices.dtype)
    for axis, length in enumerate(shape):
        flat = flat * length + indices[..., axis]
    return jnp.where(all_in_range(indices, shape), flat, PADDING)

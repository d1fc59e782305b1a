"""Pairs each id of a tensor with its weight, which another tensor may hold in another slot."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import AnyArray, ArrayLike, SameArray, Scalar, Shape
from jsparse._core.checks import as_dense, as_sparse, is_any_sparse
from jsparse._core.indexing import PADDING, all_in_range, computed_at_once, is_concrete
from jsparse._core.mesh import placed_as, vary_alike, whole
from jsparse._core.tensor import SparseTensor, holds_strings
from jsparse.ops.tensor.slots import match


def aligned_values(
    values: ArrayLike | SparseTensor, name: str, ids: SparseTensor, ids_name: str
) -> Array:
    """A value for each slot of `ids`: from a vector, or from a tensor by their coordinates.

    A value without an id is left out. An id without a value raises, or if it is traced gets zero.
    """
    if not is_any_sparse(values):
        if (vector := as_dense(values, name)).shape != (ids.capacity,):
            raise ValueError(
                f"`{name}` has shape {vector.shape}, but must be a tensor with the same slots as "
                f"`{ids_name}`, or a vector with a number for each of its {ids.capacity} slots."
            )
        return vector
    tensor = as_sparse(values, name)
    if tensor.ndim != ids.ndim or tensor.shape[:-1] != ids.shape[:-1]:
        raise ValueError(
            f"`{name}` has shape {tensor.shape} and `{ids_name}` has {ids.shape}, but they must "
            "have the same slots, and may differ only in the length of the last axis."
        )
    if tensor.shape == ids.shape and tensor.indices is ids.indices:
        return tensor.values
    if not is_concrete(ids.indices, tensor.indices):
        return _moved_if_needed(tensor, ids.indices, ids.shape)
    ours, theirs = np.asarray(ids.indices), np.asarray(tensor.indices)
    if len(ours) == len(theirs) and _are_in_step(ours, ids.shape, theirs, tensor.shape):
        return tensor.values
    with computed_at_once(ours, theirs):
        slots = np.asarray(_partners(ours, ids.shape, theirs, tensor.shape))
    is_alone = all_in_range(ours, ids.shape)
    is_alone[slots[slots >= 0]] = False
    if is_alone.any():
        raise ValueError(
            f"`{ids_name}` has an id at {ours[is_alone][0].tolist()}, where `{name}` has nothing. "
            f"Give both the same slots: fill in the nulls of `{name}`, or read them as zero with "
            f"jsparse.io.from_arrow(column, like={ids_name})."
        )
    if holds_strings(tensor.values):
        strings = np.full(ids.capacity, "", object)
        strings[slots[slots >= 0]] = tensor.values[slots >= 0]
        return strings  # type: ignore[return-value]
    return placed_as(_moved(tensor.values, slots, ids.capacity), jax.typeof(ids.values))


def _are_in_step(
    ours: SameArray, our_shape: Shape, theirs: SameArray, their_shape: Shape
) -> Scalar:
    """Whether the same slot has the same coordinates, wherever there is an id."""
    is_same = (ours == theirs).all(axis=1) & all_in_range(theirs, their_shape)
    return (is_same | ~all_in_range(ours, our_shape)).all()


@jax.jit(static_argnums=2)
def _moved_if_needed(tensor: SparseTensor, ours: Array, shape: Shape) -> Array:
    """Two arguments of a jitted step are usually in step, and then nothing is sorted."""
    values, theirs, ours = vary_alike([tensor.values, tensor.indices, ours])

    def moved() -> Array:
        slots = _partners(whole(ours), shape, whole(theirs), tensor.shape)
        return _moved(values, slots, ours.shape[0])

    if ours.shape != theirs.shape:
        return placed_as(moved(), jax.typeof(ours[:, 0]))
    return lax.cond(
        _are_in_step(ours, shape, placed_as(theirs, jax.typeof(ours)), tensor.shape),
        lambda: values,
        lambda: placed_as(moved(), jax.typeof(values)),
    )


@jax.jit(static_argnums=(1, 3))
def _partners(ours: Array, our_shape: Shape, theirs: Array, their_shape: Shape) -> Array:
    """For each of their slots, ours at its coordinates, or -1. Duplicates pair off in turn."""
    found = match(ours, theirs, tuple(map(jax.core.min_dim, our_shape, their_shape)))
    sorted_places = jnp.arange(found.order.shape[0], dtype=np.int32)
    places = jnp.empty_like(sorted_places).at[found.order].set(sorted_places)[ours.shape[0] :]
    turns = jnp.minimum(places - found.starts - found.counts, found.counts - 1)
    queries = jnp.where(found.counts > 0, sorted_places[: theirs.shape[0]], PADDING)
    return found.slots(queries, turns)


def _moved(values: Array, slots: AnyArray, capacity: int) -> Array:
    at = jnp.zeros(capacity, values.dtype).at[slots]
    return at.add(whole(values), mode="drop", wrap_negative_indices=False)

"""Tensors whose leaves have leading axes, as `vmap` and `scan` return them and map over them."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, PyTree, Shape
from jsparse._core.host import on_host, xp
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.tensor import SparseTensor


@jax.tree_util.register_pytree_with_keys_class
class StackedTensor(SparseTensor):
    """One tensor to every op, and its examples to `vmap` and `scan`, since it keeps their leaves.

    An ordinary tensor's leaves run along its slots, and checkpoints and loop carries rely on that.
    """

    _examples: SparseTensor
    # Zeros with only the leading axes. As a leaf, they make `vmap` refuse an `in_axes` beyond
    # those, which would run along the slots and mix the examples up.
    _leading: PyTree
    _compressed = None
    _is_batch = False

    def __init__(self, examples: SparseTensor, leading: PyTree) -> None:
        vars(self).update(_examples=examples, _leading=leading)

    @property
    def _index_leaf(self) -> Array:
        return _joined_indices(self._examples.indices)

    @property
    def _has_coordinates(self) -> bool:
        return self._examples._has_coordinates

    def _as_gradient(self) -> Self:
        return type(self)(self._examples._as_gradient(), self._leading)

    @property
    def values(self) -> Array:  # type: ignore[override]
        return self._examples.values.ravel()

    @property
    def dense_shape(self) -> Shape:  # type: ignore[override]
        return (*self._examples._index_leaf.shape[:-2], *self._examples.shape)

    @property
    def dtype(self) -> Any:
        return self._examples.dtype

    @property
    def capacity(self) -> int:
        return math.prod(self._examples._index_leaf.shape[:-1])

    def with_values(self, new_values: ArrayLike, *, on_host: bool = False) -> Self:
        values = self._joined().with_values(new_values, on_host=on_host).values
        values = values.reshape(self._examples._index_leaf.shape[:-1])
        return type(self)(self._examples.with_values(values, on_host=on_host), self._leading)

    def _joined(self) -> SparseTensor:
        """The ordinary tensor with these slots."""
        return SparseTensor._unchecked(self.indices, self.values, self.shape)

    def __repr__(self) -> str:
        is_whole = self._has_coordinates and all(
            isinstance(x, Array) for x in self.tree_flatten()[0][:2]
        )
        return repr(self._joined() if is_whole else self._examples)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], Shape]:
        (indices, values, _), shape = self._examples.tree_flatten()
        return (indices, values, self._leading), shape

    @classmethod
    def tree_unflatten(cls, shape: Shape, children: Sequence[PyTree]) -> Any:
        indices, values, leading = children
        examples = SparseTensor._unchecked(indices, values, shape)
        is_one_example = getattr(examples._index_leaf, "ndim", None) == 2
        return examples if is_one_example else cls(examples, leading)


def as_stacked(batch: SparseTensor) -> StackedTensor:
    """The examples as one tensor. `out_axes` may have left the indices or the values unmapped."""
    slots = jnp.broadcast_shapes(batch.indices.shape[:-1], batch.values.shape)
    indices, values = batch.indices, batch.values
    if indices.shape[:-1] != values.shape:
        indices = jnp.broadcast_to(indices, (*slots, batch.ndim))
        values = jnp.broadcast_to(values, slots)
    examples = SparseTensor._unchecked(indices, values, batch.shape)
    return StackedTensor(examples, jnp.zeros(slots[:-1], np.float32))


@on_host
@keeps_patterns
@jax.jit
def _joined_indices(indices: Array) -> Array:
    slots = indices.shape[:-1]
    joined = xp.concatenate([*xp.indices((*slots, 1), indices.dtype)[:-2], indices], axis=-1)
    return joined.reshape(math.prod(slots), joined.shape[-1])

"""Lets sparse changes be the result of one branch of `optax.apply_if_finite`."""

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._core.aliases import PyTree, SameTree
from jsparse._core.indexing import PADDING
from jsparse._core.jaxprs import current_trace, is_closed_over
from jsparse._core.slices import IndexedSlices, RowTerms, is_slices
from jsparse._core.trees import by_path


def fitted_to_branch(changes: SameTree, grads: PyTree) -> SameTree:
    """Makes changes fit a `cond` whose other branch returns zeros like the gradient.

    Both branches must return the same shapes. A change has a row for each id, and a pooled lookup's
    gradient only one for each bag. So the other branch is shown that gradient with a row for each
    id. It reads only the shapes, so those rows are never computed.
    """
    origins = {
        path: grad._origin or grad
        for path, grad in by_path(grads).items()
        if is_slices(grad) and (grad._origin or is_closed_over(grad._leaves[1]))
    }

    def fit(path: jax.tree_util.KeyPath, change: PyTree) -> PyTree:
        if path not in origins or not is_slices(change):
            return change
        origin = origins[path]
        if _types(change) != _types(origin):
            change = _written_out(change, max(change.capacity, origin.capacity), origin.dtype)
        if _types(change) != _types(origin):
            _write_out_in_next_branch(origin, change.capacity)
        object.__setattr__(change, "_origin", origin)
        return change

    return jax.tree.map_with_path(fit, changes, is_leaf=is_slices) if origins else changes


def _types(slices: IndexedSlices) -> list[object]:
    return [None if x is None else (x.shape, x.dtype) for x in slices._leaves]


def _written_out(slices: IndexedSlices, capacity: int, dtype: np.dtype) -> IndexedSlices:
    more = [(0, capacity - slices.capacity)]
    ids = jnp.pad(slices.indices, more, constant_values=PADDING)
    values = jnp.pad(slices.values.astype(dtype), more + [(0, 0)] * (slices.ndim - 1))
    return IndexedSlices._from_terms(RowTerms(ids, values), slices.shape)


def _write_out_in_next_branch(grad: IndexedSlices, capacity: int) -> None:
    this_branch = current_trace()

    def flattened_as(own: IndexedSlices) -> IndexedSlices:
        if current_trace() is this_branch:
            return own
        object.__delattr__(own, "_flattened_as")
        return _written_out(own, capacity, own.dtype) if is_closed_over(own._leaves[1]) else own

    object.__setattr__(grad, "_flattened_as", flattened_as)

"""Any optax transformation, on the rows that a gradient touches."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jsparse._core.aliases import PyTree
from jsparse._core.slices import is_sparse_or_slices
from jsparse._core.tensor import SparseTensor, is_sparse
from jsparse._core.trees import by_path
from jsparse.ops.embedding.table import refuse_encoded_tables
from jsparse.train import leaves
from jsparse.train.interop import Transformation, as_transformation
from jsparse.train.settings import with_checked_settings
from jsparse.train.touched_rows.evaluation import change_touched_rows


def lazy(tx: optax.GradientTransformation) -> Transformation:
    """Runs an optax transformation on the rows that sparse gradients touch.

    Those rows get what `tx` would give them if the gradients were dense. Other rows, and their
    state, stay as they are. The state is `tx`'s own, so a dense run's checkpoint can go on lazily.
    What needs a whole table, such as LAMB's norm of the weights, raises a `ValueError` that names a
    substitute. Of a `SparseTensor` among the parameters, `tx` sees and trains the values.

    `tx` is traced as if the gradients were dense. What treats each row alone becomes one kernel. A
    sum or a maximum over all rows takes one more pass over the gradient, and needs the untouched
    rows' share to be known without reading them, as it is for the gradient's norm. optax's own
    accumulators are known by their state and refused. One that you wrote is not, and would apply a
    row's sum only when that row is touched again.

    `update` gives a table an `IndexedSlices` with distinct ids, and adding that keeps a 16-bit
    table's dtype. A `SparseTensor`'s update has zeros for coordinates, since `optax.apply_updates`
    adds every leaf, so read only its `.values`. `equinox.apply_updates` cannot be told what a leaf
    is, so `update` replaces its private test with one that also accepts `IndexedSlices`.

    Args:
        tx: The whole transformation, with its chains, masks, schedules and wrappers inside.

    Returns:
        An optax transformation, which passes extra arguments on. It also has
        `apply(grads, state, params, **extra_args)`, which returns the new parameters and state.

    Examples:
        >>> import optax
        >>> tx = jsparse.train.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5)))
        >>> table, grads = jnp.ones(3), jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> updates, state = tx.update(grads, tx.init(table), table)
        >>> print(optax.apply_updates(table, updates))
        [1.  0.5 1. ]
    """
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"`tx` is a {type(tx).__name__}, but must be an optax transformation, such as "
            "optax.adam(0.01)."
        )
    extended = optax.with_extra_args_support(tx)

    def step(grads: PyTree, state: PyTree, params: PyTree, **extra: PyTree) -> tuple[PyTree, ...]:
        def dense_step(grads: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, ...]:
            changes, state = extended.update(grads, state, params, **extra)
            return changes, _changed(params, changes), state

        tensors = _tensors_in(grads) | _tensors_in(params)
        grads, params = _without_patterns(grads, tensors), _without_patterns(params, tensors)
        leaves.refuse_integer_tables(grads, params)
        state = with_checked_settings(state)
        changes, new, state = change_touched_rows(dense_step, grads, state, params)
        # optax adds a change to each leaf of a tensor, so that of the coordinates must be zero.
        zeros = jax.tree.map(leaves.zeros_for, tensors)
        return _with_patterns(changes, zeros), _with_patterns(new, tensors), state

    def init(params: PyTree) -> PyTree:
        refuse_encoded_tables(params)
        return with_checked_settings(tx.init(_without_patterns(params, _tensors_in(params))))

    return as_transformation(init, step)._made_by(lazy, tx)


def _changed(params: PyTree, changes: PyTree) -> PyTree:
    """Leaves that have no change, such as an Equinox model's functions, are left out."""
    known = by_path(changes)

    def add(path: jax.tree_util.KeyPath, param: PyTree) -> PyTree:
        return optax.apply_updates(param, known[path]) if path in known else None

    return jax.tree.map_with_path(add, params)


def _tensors_in(tree: PyTree) -> dict[str, SparseTensor]:
    pairs = jax.tree.leaves_with_path(tree, is_sparse_or_slices)
    return {jax.tree_util.keystr(path): x for path, x in pairs if is_sparse(x)}


def _map_tensors(
    function: Callable[[SparseTensor, SparseTensor], SparseTensor],
    tree: PyTree,
    patterns: dict[str, SparseTensor],
) -> PyTree:
    def on_leaf(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        is_trained = is_sparse(leaf) and leaf.values is not None
        return function(leaf, patterns[jax.tree_util.keystr(path)]) if is_trained else leaf

    return jax.tree.map_with_path(on_leaf, tree, is_leaf=is_sparse_or_slices)


def _without_patterns(tree: PyTree, patterns: dict[str, SparseTensor]) -> PyTree:
    """Each `SparseTensor` with just its values, and those zero where it has padding."""

    def strip(tensor: SparseTensor, pattern: SparseTensor) -> SparseTensor:
        values = tensor.values
        if pattern._has_coordinates:  # A gradient from `jax.grad` has none, and needs no mask.
            values = jnp.where(pattern.entry_mask(), values, 0)
        return SparseTensor._unchecked(cast(Array, None), values, tensor.shape)

    return _map_tensors(strip, tree, patterns)


def _with_patterns(tree: PyTree, patterns: dict[str, SparseTensor]) -> PyTree:
    return _map_tensors(lambda x, pattern: pattern.with_values(x.values), tree, patterns)

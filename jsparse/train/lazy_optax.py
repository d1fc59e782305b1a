"""Any optax transformation, on the rows that a gradient touches."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jsparse._core.aliases import PyTree
from jsparse._core.slices import is_slices
from jsparse._core.strings import is_sparse
from jsparse._core.tensor import SparseTensor
from jsparse.train.interop import Transformation, as_transformation, by_path
from jsparse.train.touched_rows.evaluation import change_touched_rows


def lazy(tx: optax.GradientTransformation) -> Transformation:
    """Runs an optax transformation on the rows that sparse gradients touch.

    Those rows get what `tx` would give them if the gradients were dense. Other rows, and their
    state, stay as they are. The state is `tx`'s own, so a dense run's checkpoint can go on lazily.
    What needs a whole table, such as LAMB's norm of the weights, raises a `ValueError` that names a
    substitute. Of a `SparseTensor` among the parameters, `tx` sees and trains the values.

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

        changes, new, state = change_touched_rows(
            dense_step, _without_patterns(grads), state, _without_patterns(params)
        )
        return _with_patterns(changes, grads, jnp.zeros_like), _with_patterns(new, params), state

    return as_transformation(lambda params: tx.init(_without_patterns(params)), step)


def _changed(params: PyTree, changes: PyTree) -> PyTree:
    """Leaves that have no change, such as an Equinox model's functions, are left out."""
    known = by_path(changes)

    def add(path: jax.tree_util.KeyPath, param: PyTree) -> PyTree:
        return optax.apply_updates(param, known[path]) if path in known else None

    return jax.tree.map_with_path(add, params)


def _without_patterns(tree: PyTree) -> PyTree:
    """Each `SparseTensor` with just its values, and those zero where it has padding."""

    def strip(leaf: PyTree) -> PyTree:
        if not is_sparse(leaf):
            return leaf
        values = jnp.where(leaf.entry_mask(), leaf.values, 0)
        return SparseTensor._unchecked(cast(Array, None), values, leaf.shape)

    return jax.tree.map(strip, tree, is_leaf=is_sparse)


def _with_patterns(
    tree: PyTree, like: PyTree, of_pattern: Callable[[Array], Array] = jnp.asarray
) -> PyTree:
    def restore(old: PyTree, new: PyTree) -> PyTree:
        is_trained = is_sparse(old) and new.values is not None
        return jax.tree.map(of_pattern, old).with_values(new.values) if is_trained else new

    return jax.tree.map(restore, like, tree, is_leaf=lambda x: is_sparse(x) or is_slices(x))

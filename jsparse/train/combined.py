"""One optimiser from a sparse rule for the tables and an optax transformation for the rest."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jsparse._core.aliases import DTypeLike, PyTree, SameTree, TreeDef
from jsparse._core.slices import is_slices
from jsparse._core.tensor import is_sparse
from jsparse.ops.tensor.dense import to_dense
from jsparse.train.leaves import refuse_integer_tables
from jsparse.train.optimizer import Optimizer, State
from jsparse.train.settings import with_checked_settings
from jsparse.train.transforms import apply_updates


class CombinedState(NamedTuple):
    """The state of a `Combined` optimiser. Checkpoints store its field names."""

    sparse: State
    """The state of the tables' optimiser."""
    dense: optax.OptState
    """The state of the optax transformation."""


class Combined:
    """Gives the tables a sparse rule, and all other leaves any optax transformation.

    It has the methods of an `Optimizer`. Each side sees the whole pytree, with `optax.MaskedNode`
    in place of the other side's leaves, and keeps state only for its own.

    Args:
        sparse: The optimiser for the tables.
        dense: The transformation for the other leaves.
        grads: A gradient of the model, in which the tables are the `IndexedSlices`. Only shapes
            are read, so `jax.eval_shape(jsparse.grad(loss_fn), params, batch)` will do.

    Examples:
        >>> import optax
        >>> params = {"table": jnp.ones(3), "w": jnp.array(2.0)}
        >>> grad_fn = jsparse.grad(lambda p: p["table"][jnp.array([1])].sum() * p["w"])
        >>> opt = jsparse.train.Combined(
        ...     jsparse.train.sgd(0.25), optax.sgd(1.0), jax.eval_shape(grad_fn, params)
        ... )
        >>> params, state = opt.apply(grad_fn(params), opt.init(params), params)
        >>> print(params["table"], params["w"])
        [1.  0.5 1. ] 1.0
    """

    def __init__(
        self, sparse: Optimizer, dense: optax.GradientTransformation, grads: PyTree
    ) -> None:
        if not hasattr(sparse, "apply"):
            raise TypeError(
                f"`sparse` is a {type(sparse).__name__}, but must be an optimiser of "
                "jsparse.train. The optax transformation comes second."
            )
        self._sparse, self._dense = sparse, dense
        self._is_table = [is_slices(x) for x in jax.tree.leaves(grads, is_slices)]
        self._shapes = _shapes(grads)
        if not any(self._is_table):
            raise ValueError(
                "`grads` holds no IndexedSlices, so there are no tables. Pass a result of "
                "jsparse.grad, whose `require_sparse` says why a gradient is dense."
            )

    def init(self, params: PyTree) -> CombinedState:
        """The state of both sides."""
        tables, others = self._split(params, "params")
        dense = with_checked_settings(self._dense.init(others))
        return CombinedState(self._sparse.init(tables), dense)

    def apply(
        self, grads: PyTree, state: CombinedState, params: SameTree, **extra_args: PyTree
    ) -> tuple[SameTree, CombinedState]:
        """One step, fused for the tables. `extra_args` go to the optax transformation."""
        of_tables, of_others = self._split(grads, "grads")
        tables, others = self._split(params, "params")
        tables, sparse = self._sparse.apply(of_tables, state.sparse, tables)
        changes, dense = self._update_others(of_others, state, others, extra_args)
        others = apply_updates(others, changes)
        return self._merge(params, tables, others), CombinedState(sparse, dense)

    def update(
        self, updates: PyTree, state: CombinedState, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[PyTree, CombinedState]:
        """optax's form of a step: from gradients to the changes, for `apply_updates`."""
        of_tables, of_others = self._split(updates, "updates")
        tables, others = (None, None) if params is None else self._split(params, "params")
        of_tables, sparse = self._sparse.update(of_tables, state.sparse, tables)
        of_others, dense = self._update_others(of_others, state, others, extra_args)
        return self._merge(updates, of_tables, of_others), CombinedState(sparse, dense)

    def __iter__(self) -> Iterator[Callable[..., PyTree]]:
        return iter((self.init, self.update))

    def _update_others(
        self, grads: PyTree, state: CombinedState, params: PyTree, extra: dict[str, PyTree]
    ) -> PyTree:
        # A dense parameter too has slices in a step that only looks it up, or does not use it.
        grads = jax.tree.map(lambda x: to_dense(x) if is_slices(x) else x, grads, is_leaf=is_slices)
        refuse_integer_tables(grads, params)
        dense, own = optax.with_extra_args_support(self._dense), with_checked_settings(state.dense)
        changes, new = dense.update(_with_zero_coordinates(grads), own, params, **extra)
        return _with_zero_coordinates(changes, jnp.int32), new

    def _split(self, tree: PyTree, name: str) -> tuple[PyTree, PyTree]:
        if (shapes := _shapes(tree)) != self._shapes:
            raise ValueError(
                f"`{name}` has leaves of shapes {shapes}, but this optimiser was made from a "
                f"gradient with {self._shapes}. Make it from a gradient of these parameters."
            )
        structure: TreeDef
        items, structure = jax.tree.flatten(tree, is_slices)
        pairs = list(zip(items, self._is_table, strict=True))
        return (
            structure.unflatten([x if is_table else optax.MaskedNode() for x, is_table in pairs]),
            structure.unflatten([optax.MaskedNode() if is_table else x for x, is_table in pairs]),
        )

    def _merge(self, like: PyTree, tables: PyTree, others: PyTree) -> PyTree:
        structure: TreeDef = jax.tree.structure(like, is_slices)
        sides = zip(*map(structure.flatten_up_to, (tables, others)), self._is_table, strict=True)
        return structure.unflatten([x if is_table else other for x, other, is_table in sides])


def _with_zero_coordinates(tree: PyTree, dtype: DTypeLike | None = None) -> PyTree:
    """optax takes a tensor's coordinates for numbers, which must neither count nor move."""

    def clear(leaf: PyTree) -> PyTree:
        if not is_sparse(leaf) or not isinstance(leaf.values, jax.Array):
            return leaf
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, dtype or leaf.dtype), leaf)
        return zeros.with_values(leaf.values)

    return jax.tree.map(clear, tree, is_leaf=is_sparse)


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [getattr(x, "shape", ()) for x in jax.tree.leaves(tree, is_slices)]

"""One step of an optimiser for every few gradients, which are summed in place meanwhile."""

import functools
from collections.abc import Callable
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jsparse._core.aliases import PyTree, Scalar, TreeDef
from jsparse._core.checks import as_size, require_choice
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.failures import OnError, guard
from jsparse._core.indexing import PADDING, along_rows, in_range, take_rows
from jsparse._core.mesh import explicit_mesh, whole
from jsparse._core.slices import IndexedSlices, RowTerms, is_slices, is_sparse_or_slices
from jsparse._core.tensor import is_sparse
from jsparse._core.trees import spread_over
from jsparse.kernels.group.kernel import group
from jsparse.kernels.row_update.kernel import update_rows
from jsparse.kernels.row_update.rule import Role
from jsparse.kernels.row_update.visit import addition
from jsparse.train import leaves
from jsparse.train.interop import Transformation, as_transformation, refuse_earlier_average
from jsparse.train.lazy_optax import lazy
from jsparse.train.leaves import Gradient
from jsparse.train.transforms import apply_updates


class _Sums(NamedTuple):
    """One parameter's part of `acc_ids` and `acc_grads`. Both are None if it is not trained."""

    ids: Array
    values: Array


class MultiStepsState(NamedTuple):
    """The state of `multi_steps`. Checkpoints store its field names, mostly optax's."""

    mini_step: Array
    """The number of gradients in the sums."""
    gradient_step: Array
    """The number of steps that the optimiser has taken."""
    inner_opt_state: PyTree
    acc_grads: PyTree
    """For each parameter, the sum in each slot. Those of free slots are stale."""
    acc_ids: PyTree
    """The row whose sum each slot holds, or -1. With a slot for every row, slot i is row i's."""


def multi_steps(
    opt: optax.GradientTransformation,
    every_k: int | Callable[[Array], Scalar],
    *,
    capacity: int | PyTree | Callable[[PyTree], PyTree],
    use_grad_mean: bool = True,
    on_error: OnError = "raise",
) -> Transformation:
    """`optax.MultiSteps` with sparse sums: one step of `opt` for every `every_k` gradients.

    That step touches the rows that any of those gradients did. The other calls change nothing.

    Args:
        opt: One of jsparse's optimisers, or an optax transformation, which is made `lazy`.
        every_k: The number of gradients in a step, or a function from the number of steps so far.
        capacity: The most distinct rows of a parameter that the gradients of one step touch, or
            None for all. Also a prefix of the parameters that holds such values, or a function from
            the parameters to one. A parameter with dense gradients needs room for all its rows.
        use_grad_mean: Whether `opt` gets the mean of the gradients, rather than their sum.
        on_error: If the rows do not fit: "raise", under `jit` too; make the sums "nan"; or "drop"
            the rows that came last. The last two need no host callback.

    Returns:
        An optax transformation that also has `apply`, like that of `lazy`. Its state has optax's
        counters `mini_step` and `gradient_step`.

    Examples:
        >>> opt = jsparse.train.multi_steps(jsparse.train.sgd(1.0), 2, capacity=2)
        >>> table = jnp.zeros(4)
        >>> state = opt.init(table)
        >>> for row in [3, 1]:
        ...     table, state = opt.apply(jsparse.IndexedSlices([1.0], [row], (4,)), state, table)
        ...     print(table)
        [0. 0. 0. 0.]
        [ 0.  -0.5  0.  -0.5]
    """
    if not callable(every_k) and as_size(every_k, "every_k") == 0:
        raise ValueError("`every_k` is 0, but must be positive.")
    require_choice(on_error, get_args(OnError), "on_error")
    inner = opt if hasattr(opt, "apply") else lazy(opt)

    def init(params: PyTree) -> MultiStepsState:
        tree: TreeDef
        own, tree = jax.tree.flatten(params, is_sparse)
        sums = [*map(_no_sums, own, spread_over(capacity, params, is_sparse))]
        mini_step, steps = jnp.zeros((), np.int32), jnp.zeros((), np.int32)
        return MultiStepsState(mini_step, steps, inner.init(params), *_as_trees(tree, sums))

    def step(
        grads: PyTree, state: MultiStepsState, params: PyTree, **extra: PyTree
    ) -> tuple[PyTree, PyTree, MultiStepsState]:
        count = jnp.asarray(
            every_k(state.gradient_step) if callable(every_k) else every_k, np.int32
        )
        add = functools.partial(_add, divisor=count if use_grad_mean else 1, on_error=on_error)
        tree: TreeDef
        paths_and_grads, tree = jax.tree.flatten_with_path(grads, _is_gradient)
        earlier = zip(*map(tree.flatten_up_to, (state.acc_ids, state.acc_grads)), strict=True)
        sums = [
            None if ids is None else add(path, grad, _Sums(ids, values))
            for (path, grad), (ids, values) in zip(paths_and_grads, earlier, strict=True)
        ]

        @jax.jit
        def take_step(sums: PyTree, own: PyTree, params: PyTree) -> tuple[PyTree, PyTree, PyTree]:
            totals = tree.unflatten(map(_total, tree.flatten_up_to(grads), sums))
            changes, own = inner.update(totals, own, params, **extra)
            return changes, None if params is None else apply_updates(params, changes), own

        def wait(sums: PyTree, own: PyTree, params: PyTree) -> tuple[PyTree, PyTree, PyTree]:
            changes, *_ = jax.eval_shape(take_step, sums, own, params)
            return jax.tree.map(jnp.zeros_like, changes), params, own

        is_due = state.mini_step + 1 >= count
        changes, params, own = lax.cond(
            is_due, take_step, wait, sums, state.inner_opt_state, params
        )
        sums = [x and x._replace(ids=jnp.where(is_due, PADDING, x.ids)) for x in sums]
        mini_step = jnp.where(is_due, 0, state.mini_step + 1)
        steps = jnp.where(is_due, optax.safe_increment(state.gradient_step), state.gradient_step)
        return changes, params, MultiStepsState(mini_step, steps, own, *_as_trees(tree, sums))

    def check(grads: PyTree) -> None:
        if every_k != 1:
            refuse_earlier_average(grads, "multi_steps")

    options = {"capacity": capacity, "use_grad_mean": use_grad_mean, "on_error": on_error}
    return as_transformation(init, step, check)._made_by(multi_steps, opt, every_k, **options)


def _as_trees(tree: TreeDef, sums: list[_Sums | None]) -> tuple[PyTree, PyTree]:
    """Flax's optimiser can keep only arrays in the parameters' places, not pairs."""
    return tree.unflatten(x and x.values for x in sums), tree.unflatten(x and x.ids for x in sums)


def _is_gradient(node: object) -> bool:
    return node is None or is_sparse_or_slices(node)


def _no_sums(param: PyTree, capacity: int | None) -> _Sums | None:
    if not leaves.is_trained(param):
        return None
    capacity = None if capacity is None or is_sparse(param) else as_size(capacity, "capacity")
    rows = jnp.atleast_1d(param.values if is_sparse(param) else param)
    dtype = accumulator_dtype(rows.dtype)
    id_dtype = leaves.id_dtype(len(rows))
    if capacity is None or capacity >= len(rows):
        return _Sums(leaves.filled(rows, PADDING, id_dtype, True), jnp.zeros_like(rows, dtype))
    values = jnp.zeros((capacity, *rows.shape[1:]), dtype)
    return _Sums(jnp.full(capacity, PADDING, id_dtype), values)


def _add(
    path: jax.tree_util.KeyPath,
    grad: PyTree,
    sums: _Sums,
    *,
    divisor: Scalar,
    on_error: OnError,
) -> _Sums:
    if grad is None:
        return sums
    name, capacity = f"grads{jax.tree_util.keystr(path)}", len(sums.ids)
    divisor = jnp.asarray(divisor, sums.values.dtype)
    if not is_slices(grad):
        rows = jnp.atleast_1d(grad.values if is_sparse(grad) else grad).astype(divisor.dtype)
        if len(rows) > capacity:
            raise ValueError(
                f"`{name}` is dense, with {len(rows)} rows, but its `capacity` is {capacity}. Make "
                "`capacity` a pytree or a function that gives this parameter None."
            )
        earlier = jnp.where(along_rows(sums.ids >= 0, rows), sums.values, 0)
        every_row = jnp.zeros_like(sums.ids) + jnp.arange(capacity, dtype=sums.ids.dtype)
        return _Sums(every_row, earlier + rows / divisor)
    terms = grad._terms
    ids = jnp.where(in_range(terms.ids, grad.shape[0]), terms.ids, PADDING).astype(sums.ids.dtype)
    if capacity == grad.shape[0]:
        slots, held = ids, _with_own_slots(sums.ids, ids)
    else:
        slots, held, needed = _find_slots(sums.ids, whole(ids), grad.shape[0])
        message = functools.partial(_describe_overflow, name, capacity)
        divisor = guard(divisor, needed > capacity, on_error, message, needed)

    def accumulate(total: Array, row: Array, is_held: Array) -> list[Array]:
        return [jnp.where(is_held > 0, row, 0) + total * (1 / divisor), is_held]

    update = addition()._replace(function=accumulate, roles=(Role.REAL, Role.REAL))
    arrays = [sums.values, (sums.ids >= 0).astype(divisor.dtype)]
    return _Sums(held, update_rows(update, arrays, terms._replace(ids=slots))[0])


def _with_own_slots(held: Array, ids: Array) -> Array:
    sharding = jax.typeof(held).sharding if explicit_mesh(held) else None
    return held.at[ids].set(ids, mode="drop", wrap_negative_indices=False, out_sharding=sharding)


def _find_slots(held: Array, ids: Array, height: int) -> tuple[Array, Array, Array]:
    """Each id's slot, the id in each slot, and the slots needed. New ids get the next free ones."""
    capacity = len(held)
    groups = group(jnp.concatenate([held, ids])[:, None], (height,))
    firsts = groups.first_slots()  # The sort is stable, so an id that has a slot comes first.
    is_new = firsts >= capacity
    next_free = (held >= 0).sum(dtype=np.int32) + jnp.cumsum(is_new, dtype=np.int32) - 1
    of_group = jnp.where(is_new, next_free, firsts)
    slots = take_rows(of_group, groups.numbers_by_slot()[capacity:], PADDING)
    held = held.at[slots].set(ids, mode="drop", wrap_negative_indices=False)
    return slots, held, groups.size


def _describe_overflow(name: str, capacity: int, needed: np.ndarray) -> str:
    return (
        f"The gradients of one step touch {needed} rows of `{name}` so far, but `capacity` is "
        f"{capacity}. The number of ids in `every_k` batches is always enough."
    )


def _total(grad: PyTree, sums: _Sums | None) -> Gradient | PyTree:
    """The sum in the form of the gradients."""
    if grad is None or sums is None:
        return grad
    if is_slices(grad):
        terms = whole(RowTerms(sums.ids, sums.values.astype(grad.dtype)))
        return IndexedSlices._from_terms(terms, grad.shape)
    values = sums.values.astype(grad.dtype)
    return grad.with_values(values) if is_sparse(grad) else values.reshape(grad.shape)

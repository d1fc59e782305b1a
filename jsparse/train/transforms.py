"""Norms, sums and updates of pytrees that hold `IndexedSlices`."""

import functools
from typing import cast, get_args

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jsparse._core.aliases import AxisName, PyTree, SameTree
from jsparse._core.checks import require_choice
from jsparse._core.mesh import vary_alike, varying_axes
from jsparse._core.slices import IndexedSlices, is_slices, is_sparse_or_slices
from jsparse._core.tensor import is_sparse
from jsparse.autodiff.rewrite import gather_terms
from jsparse.kernels.row_update.visit import addition, visit_rows
from jsparse.ops.embedding.table import Table, is_table
from jsparse.train import leaves
from jsparse.train.accumulation import Reduction
from jsparse.train.branches import fitted_to_branch
from jsparse.train.interop import Picklable


def apply_updates(params: SameTree, updates: PyTree) -> SameTree:
    """Adds updates to parameters, like `optax.apply_updates`, and also to tables of any kind.

    Sums are taken in float32 or wider, and each parameter keeps its dtype.

    Args:
        params: A pytree of arrays. Integer leaves stay as they are, as a tensor's coordinates do.
            An update of floats for an array of integers is an error.
        updates: For each leaf an array, an `IndexedSlices`, or None for no change.

    Examples:
        >>> opt, table = jsparse.train.sgd(0.5), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0], [2], (3,))
        >>> updates, state = opt.update(grads, opt.init(table), table)
        >>> print(jsparse.train.apply_updates(table, updates))
        [1.  1.  0.5]
    """

    def add(path: jax.tree_util.KeyPath, param: PyTree, change: PyTree) -> PyTree:
        if is_sparse(param) and is_sparse(change):
            return param.with_values(add(path, param.values, change.values))
        name = jax.tree_util.keystr(path)
        if getattr(param, "shape", ()):  # optax's own steps turn a counter's zero into a float.
            leaves.refuse_untrainable(param, change, f"updates{name}", f"params{name}")
        if change is None or not leaves.is_trained(param):
            return param
        if isinstance(change, IndexedSlices) and (known := change._known_sum) and known[0] is param:
            return known[1]
        return _add(param, change, name)

    return jax.tree.map_with_path(
        add, params, updates, is_leaf=lambda x: is_table(x) or is_sparse(x)
    )


@functools.partial(jax.jit, static_argnames="path")
def _add(param: Table | Array, change: leaves.Gradient, path: str) -> Table | Array:
    leaves.check_gradient(change, param, f"updates{path}", f"params{path}")
    if isinstance(change, IndexedSlices) and not is_table(param):
        return change._added_to(cast(Array, param))
    return leaves.apply(addition(), param, [], change)[0]


@jax.jit
def global_norm(updates: PyTree) -> Array:
    """The Euclidean norm of a whole pytree. Duplicate ids are summed first, and padding is skipped.

    Args:
        updates: A pytree of arrays and `IndexedSlices`. Integer leaves do not count, and narrow
            floats count as float32.

    Examples:
        >>> grads = {"table": jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,)), "w": jnp.array(4.0)}
        >>> print(jsparse.train.global_norm(grads))
        5.0
    """
    parts = [x for x in jax.tree.leaves(updates, is_slices) if leaves.is_trained(x)]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(
            optax.tree.norm([_row_norms(x) if is_slices(x) else leaves.widened(x) for x in parts])
        )


def _row_norms(slices: IndexedSlices) -> Array:
    def report(total: Array, row: Array) -> list[Array]:
        squares = jnp.sum((total * total.conj()).real)
        # The root has no derivative at zero.
        return [row, jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))]

    unread = jnp.zeros(slices.shape, slices.dtype)
    reading = addition()._replace(function=report, only_read=frozenset({0}))
    return visit_rows(reading, [unread], slices._terms)[1][0]


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` on `global_norm`. Sparse gradients stay sparse.

    It can stand in an `optax.chain`. It has no state, so before an optimiser's faster `apply`,
    call `update(grads, None)`.

    Args:
        max_norm: Gradients with a larger norm are scaled down to this one.

    Examples:
        >>> grads = jsparse.IndexedSlices([1.0, 3.0], [1, 1], (3,))
        >>> grads, _ = jsparse.train.clip_by_global_norm(2.0).update(grads, None)
        >>> print(jsparse.to_dense(grads))
        [0. 2. 0.]
    """

    def update(
        updates: SameTree, state: optax.OptState, params: PyTree = None, **_: object
    ) -> tuple[SameTree, optax.OptState]:
        norm = global_norm(updates)
        limit = jnp.asarray(max_norm, norm.dtype)
        is_within = norm <= limit
        factor = jnp.where(is_within, 1, limit / jnp.where(is_within, 1, norm))

        def scaled(x: PyTree) -> PyTree:
            if is_slices(x):
                return x._map_values(scaled)
            if not leaves.is_trained(x):
                return x
            wide = leaves.widened(x)
            return (wide * factor.astype(wide.dtype)).astype(jnp.result_type(x))

        return fitted_to_branch(jax.tree.map(scaled, updates, is_leaf=is_slices), updates), state

    return Picklable(optax.init_empty_state, update)._made_by(clip_by_global_norm, max_norm)


def all_reduce_gradients(
    grads: SameTree, axis_name: AxisName, reduction: Reduction = "mean"
) -> SameTree:
    """Inside `jax.shard_map`, combines the gradients of each device's own loss.

    This is TensorFlow's `CrossShardOptimizer`: pass the result to `opt.apply`. `IndexedSlices` stay
    sparse, and their capacity grows with the number of devices. Where `shard_map` tracks that a
    parameter is the same on all devices, `grad` has summed already, and no second sum is taken.

    Args:
        grads: A pytree of arrays and `IndexedSlices`. Of a `SparseTensor`, which must have the same
            slots on all devices, the values are combined.
        axis_name: The mesh axis that the batch is split over, or a tuple of them.
        reduction: "sum" or "mean".

    Examples:
        >>> mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Explicit,))
        >>> @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        ... def gradient(table, ids):
        ...     grads = jsparse.grad(lambda table: table[ids].sum())(table)
        ...     return jsparse.train.all_reduce_gradients(grads, "data")
        >>> ids = jax.device_put(jnp.array([2, 0]), jax.NamedSharding(mesh, jax.P("data")))
        >>> gradient(jnp.ones(3), ids)
        IndexedSlices(float32[3], capacity=2, indices=[2, 0])
    """
    require_choice(reduction, get_args(Reduction), "reduction")
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    is_tracked = bool(varying_axes(lax.axis_index(names)))

    def combined(grad: PyTree) -> PyTree:
        if is_sparse(grad):
            return grad.with_values(combined(grad.values))
        arrays, tree = jax.tree.flatten(grad._terms if isinstance(grad, IndexedSlices) else grad)
        arrays = vary_alike(arrays)
        axes = tuple(name for name in names if not is_tracked or name in varying_axes(arrays[0]))
        if axes and isinstance(grad, IndexedSlices):
            terms = gather_terms(jax.tree.unflatten(tree, arrays), axes, is_invariant=is_tracked)
            grad = IndexedSlices._from_terms(terms, grad.shape)
        elif axes:
            grad = lax.psum(grad, axes)
        return grad / lax.axis_size(names) if reduction == "mean" else grad

    return jax.tree.map(combined, grads, is_leaf=is_sparse_or_slices)

"""An optimiser's work on one parameter."""

from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from jsparse._core.aliases import DTypeLike, PyTree, Scalar
from jsparse._core.dependencies import after, never
from jsparse._core.indexing import accumulator_dtype
from jsparse._core.mesh import explicit_mesh
from jsparse._core.slices import IndexedSlices, RowTerms, is_slices
from jsparse.kernels.products.kernel import gather_rows
from jsparse.kernels.row_update.kernel import update_rows
from jsparse.kernels.row_update.rule import Clock, Role, RowUpdate, update_all_rows
from jsparse.ops.embedding.table import ArrayTable, Table, as_table
from jsparse.ops.tensor.dense import to_dense
from jsparse.ops.tensor.ordering import coalesce
from jsparse.train.row_rule import only_adds

Gradient = Array | IndexedSlices
SameGradient = TypeVar("SameGradient", bound=Gradient)


def is_trained(leaf: object) -> bool:
    """Integers, such as the coordinates of a `SparseTensor`, and random keys are not."""
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def weights_of(param: PyTree) -> PyTree:
    """The leaf of a `Table`, or of its gradient, that is trained. Any other leaf as it is."""
    if not isinstance(param, Table):
        return param
    found = [
        x for x in jax.tree.leaves(param, is_slices) if is_trained(x) and x.shape == param.shape
    ]
    if len(found) != 1:
        raise TypeError(
            f"A {type(param).__name__} cannot be trained, because it does not keep its rows as one "
            "array of floats. Train an array, and convert that afterwards."
        )
    return found[0]


def widened(grad: SameGradient) -> SameGradient:
    """A sparse or dense gradient, in the dtype in which it is summed."""
    if isinstance(grad, IndexedSlices):
        return cast(SameGradient, grad._map_values(_widened))
    return cast(SameGradient, _widened(grad))


def _widened(x: Array) -> Array:
    return jnp.asarray(x, accumulator_dtype(jnp.result_type(x)))


def densified(grad: Gradient) -> Array:
    return to_dense(widened(grad)) if isinstance(grad, IndexedSlices) else grad


def filled(param: Array, value: Scalar, dtype: DTypeLike, per_row: bool) -> Array:
    """A constant that is sharded like `param`, or like its rows."""
    # Under `jit` on an automatic mesh, only a dependence on `param` passes its sharding on.
    false = never(param.real)
    false = false.any(range(1, false.ndim)) if per_row else false
    return jnp.where(false, jnp.zeros((), dtype), jnp.asarray(value, dtype))


def check_gradient(grad: object, param: Table | Gradient, name: str, param_name: str) -> None:
    if not isinstance(grad, Array | IndexedSlices) or grad.shape != param.shape:
        raise ValueError(
            f"`{name}` is a {type(grad).__name__} of shape {getattr(grad, 'shape', '?')}, "
            f"but must be an array or IndexedSlices like `{param_name}`, of shape {param.shape}."
        )
    if isinstance(grad, IndexedSlices) and (ids := grad.indices).ndim != 1:
        raise ValueError(
            f"`{name}` holds a batch of gradients, with ids of shape {ids.shape}, but must "
            "be one gradient. Take the gradient of the batch's total loss, or map the step too."
        )
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in (grad, param)):
        raise TypeError(
            f"`{param_name}` has dtype {param.dtype} and `{name}` has {grad.dtype}, but "
            "both must be real. Store real and imaginary parts in an axis of length 2."
        )


def apply(
    update: RowUpdate, param: Table | Array, state: list[Array], grad: Gradient
) -> tuple[Table | Array, list[Array]]:
    """The new parameter and state."""
    return as_table(param, "params", min_rank=0).update_rows(update, grad, state)


def find_change(
    update: RowUpdate, param: Table | Array, state: list[Array], grad: Gradient
) -> tuple[Gradient, list[Array]]:
    """The change of the parameter, and the new state."""
    weights = weights_of(param)
    is_needed = _reads_weights(update, weights, state)

    def start_from(rows: Array) -> Array:
        rows = _widened(rows) if update.clock.seed is None else rows
        return rows if is_needed else jnp.zeros_like(rows)

    if not isinstance(grad, IndexedSlices):
        old = start_from(weights)
        new, state = ArrayTable(old).update_rows(update, grad, state)
        return _widened(new) - _widened(old), state
    summed = coalesce(widened(grad))
    old = start_from(as_table(param, "params").read_rows(summed.indices))
    own = [gather_rows(x, summed.indices) for x in state]
    new, *own = update_all_rows(update, [old, *own], summed.values, summed.indices)
    change = _widened(new) - _widened(old)
    ids = after((own, change), summed.indices)
    written = zip(state, update.roles[1:], own, strict=True)
    state = [_set_rows(x, role, ids, rows, update.clock) for x, role, rows in written]
    return IndexedSlices._from_terms(RowTerms(ids, change), weights.shape), state


def find_change_without_weights(
    update: RowUpdate, param: Table | Array, state: list[Array], grad: Gradient
) -> tuple[Gradient, list[Array]]:
    """Like `find_change`, where `param` only has the parameter's shape."""
    if _reads_weights(update, weights_of(param), state):
        raise ValueError(
            "`params` is None, but this optimiser's changes depend on the weights. "
            "Call update(grads, state, params)."
        )
    return find_change(update, param, state, grad)


def no_change(param: Table | Array) -> Gradient:
    if not param.shape or not is_trained(param):
        return jnp.zeros_like(weights_of(param))
    return IndexedSlices(jnp.zeros((0, *param.shape[1:]), param.dtype), [], param.shape)


def _reads_weights(update: RowUpdate, weights: Array, state: list[Array]) -> bool:
    types = update.row_types([weights, *state])
    return update.clock.seed is not None or not only_adds(update.function, *types)


def _set_rows(array: Array, role: Role, ids: Array, rows: Array, clock: Clock) -> Array:
    if role is Role.REAL:
        replace = RowUpdate(lambda new, old: [new], (role,), clock)
        return update_rows(replace, [array], RowTerms(ids, rows))[0]
    sharding = jax.typeof(array).sharding if explicit_mesh(array) else None
    return array.at[ids].set(rows, mode="drop", wrap_negative_indices=False, out_sharding=sharding)

"""An optimiser's work on one parameter. `arrays` is the parameter, then its slots."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.dependencies import after_all_reads
from jsparse._core.indexing import accumulator_dtype
from jsparse._core.mesh import explicit_mesh
from jsparse._core.slices import IndexedSlices, RowTerms, is_slices
from jsparse.kernels.products.kernel import gather_rows
from jsparse.kernels.row_update.kernel import Clock, RowFunction, update_all_rows, update_rows
from jsparse.ops.tensor.dense import to_dense
from jsparse.ops.tensor.ordering import coalesce
from jsparse.train.row_rule import only_adds


def is_trained(leaf: Any) -> bool:
    """Integers, such as the coordinates of a `SparseTensor`, and random keys are not."""
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def widened(grad: Any) -> Any:
    """A sparse or dense gradient, in the dtype in which it is summed."""
    if is_slices(grad):
        return grad._map_values(widened)
    return jnp.asarray(grad, accumulator_dtype(jnp.result_type(grad)))


def densified(grad: Any) -> Array:
    return to_dense(widened(grad)) if is_slices(grad) else grad


def filled(param: Array, value: Any, dtype: Any, per_row: bool) -> Array:
    """A constant that is sharded like `param`, or like its rows."""
    # Under `jit` on an automatic mesh, only a dependence on `param` passes its sharding on.
    never = param.real < -np.inf
    never = never.any(range(1, never.ndim)) if per_row else never
    return jnp.where(never, jnp.zeros((), dtype), jnp.asarray(value, dtype))


def check_gradient(grad: Any, param: Any, name: str, param_name: str) -> None:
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


def apply(function: RowFunction, arrays: list[Array], grad: Any, clock: Clock) -> list[Array]:
    """The new arrays."""
    if grad is None:
        return arrays
    if is_slices(grad):
        return update_rows(function, arrays, grad._terms, clock)
    if grad.ndim == 0:
        return [x[0] for x in apply(function, [x[None] for x in arrays], grad[None], clock)]
    return update_all_rows(function, arrays, grad, clock)


def update(function: RowFunction, arrays: list[Array], grad: Any, clock: Clock) -> list[Any]:
    """The change of the parameter, then the new slots."""
    param, *slots = arrays
    if grad is None:
        return [_no_change(param), *slots]
    is_needed = _reads_weights(function, arrays, clock)

    def change_rows(weights: Array, own: list[Array], gradient: Array, ids: Any) -> list[Array]:
        weights = widened(weights) if clock.seed is None else weights
        rows = [weights if is_needed else jnp.zeros_like(weights), *own]
        if ids is None:
            new, *own = apply(function, rows, gradient, clock)
        else:
            new, *own = update_all_rows(function, rows, gradient, clock, ids)
        return [widened(new) - widened(rows[0]), *own]

    if not is_slices(grad):
        return change_rows(param, slots, grad, None)
    summed = coalesce(widened(grad))
    ids = summed.indices
    weights, *own = (gather_rows(x, ids) for x in arrays)
    change, *own = change_rows(weights, own, summed.values, ids)
    terms = after_all_reads({0: RowTerms(ids, change)}, own)[0]
    slots = [_set_rows(x, terms.ids, rows, clock) for x, rows in zip(slots, own, strict=True)]
    return [IndexedSlices._from_terms(terms, param.shape), *slots]


def update_without_weights(
    function: RowFunction, arrays: list[Array], grad: Any, clock: Clock
) -> list[Any]:
    """Like `update`, where `arrays[0]` only has the parameter's shape."""
    if grad is not None and _reads_weights(function, arrays, clock):
        raise ValueError(
            "`params` is None, but this optimiser's changes depend on the weights. "
            "Call update(grads, state, params)."
        )
    return update(function, arrays, grad, clock)


def _reads_weights(function: RowFunction, arrays: list[Array], clock: Clock) -> bool:
    dtype = accumulator_dtype(arrays[0].dtype)
    rows = [jax.ShapeDtypeStruct(x.shape[1:], dtype) for x in (arrays[0], *arrays)]
    return clock.seed is not None or not only_adds(function, *rows)


def _no_change(param: Array) -> Any:
    if param.ndim == 0 or not is_trained(param):
        return jnp.zeros_like(param)
    return IndexedSlices(jnp.zeros((0, *param.shape[1:]), param.dtype), [], param.shape)


def _set_rows(slot: Array, ids: Array, rows: Array, clock: Clock) -> Array:
    if slot.dtype == np.int32:
        sharding = jax.typeof(slot).sharding if explicit_mesh(slot) else None
        return slot.at[ids].set(
            rows, mode="drop", wrap_negative_indices=False, out_sharding=sharding
        )
    return update_rows(lambda new, old: [new], [slot], RowTerms(ids, rows), clock)[0]

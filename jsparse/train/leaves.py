"""An optimiser's work on one parameter."""

from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import DTypeLike, PyTree, Scalar
from jsparse._core.dependencies import never
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.slices import IndexedSlices, is_slices
from jsparse._core.trees import by_path
from jsparse.kernels.row_update.changes import change_rows
from jsparse.kernels.row_update.rule import RowUpdate
from jsparse.ops.embedding.table import ArrayTable, Table, as_table
from jsparse.ops.tensor.dense import to_dense
from jsparse.train.row_rule import only_adds

Gradient = Array | IndexedSlices
SameGradient = TypeVar("SameGradient", bound=Gradient)


def is_trained(leaf: object) -> bool:
    """Integers, such as the coordinates of a `SparseTensor`, and random keys are not."""
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def refuse_untrainable(param: PyTree, grad: PyTree, name: str, param_name: str) -> None:
    """Raises if a leaf that is not trained has a gradient or an update that was meant to count."""
    if hasattr(param, "dtype") and not is_trained(param) and (is_slices(grad) or is_trained(grad)):
        raise TypeError(
            f"`{param_name}` has dtype {param.dtype}, which cannot be trained, but `{name}` would "
            "change it. Store it as floats, and convert it after training. To leave it as it is, "
            "pass None in the place of that change."
        )


def refuse_integer_tables(grads: PyTree, params: PyTree) -> None:
    weights = by_path(params)
    for path, grad in by_path(grads).items():
        name = jax.tree_util.keystr(path)
        refuse_untrainable(weights.get(path), grad, f"grads{name}", f"params{name}")


def zeros_for(grad: Gradient) -> Array:
    """Zeros like the leaf that has this gradient. A float0 or sealed one belongs to integers."""
    return jnp.zeros(grad.shape, grad.dtype if jnp.issubdtype(grad.dtype, jnp.number) else np.int32)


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


def id_dtype(num_rows: int) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int32 if num_rows < 2**31 else np.int64)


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


def change(
    update: RowUpdate, param: Table | Array, state: list[Array], grad: Gradient
) -> tuple[Gradient, Array, list[Array]]:
    """The change of the parameter's weights, those weights once changed, and the new state."""
    weights = weights_of(param)
    is_needed = _reads_weights(update, weights, state)
    if not isinstance(grad, IndexedSlices):
        old = _widened(weights) if update.clock.seed is None else weights
        old = old if is_needed else jnp.zeros_like(old)
        new, state = ArrayTable(old).update_rows(update, grad, state)
        difference = _widened(new) - _widened(old)
        new = (_widened(weights) + difference).astype(weights.dtype)
        return difference.astype(grad.dtype if is_trained(grad) else new.dtype), new, state

    def with_change(total: Array, row: Array, *own: Array) -> list[Array]:
        new, *state = update.function(total, row if is_needed else jnp.zeros_like(row), *own)
        return [new, *state, new - row] if is_needed else [row + new, *state, new]

    return change_slices(update._replace(function=with_change), weights, state, grad)


def change_slices(
    update: RowUpdate, weights: Array, state: list[Array], grad: IndexedSlices
) -> tuple[IndexedSlices, Array, list[Array]]:
    """Like `change`, for a function that reports its row's change."""
    (weights, *state), terms = change_rows(update, [weights, *state], grad._terms)
    return IndexedSlices._from_terms(terms, grad.shape), weights, state


def change_without_weights(
    update: RowUpdate, param: Table | Array, state: list[Array], grad: Gradient
) -> tuple[Gradient, Array, list[Array]]:
    """Like `change`, where `param` only has the parameter's shape."""
    if _reads_weights(update, weights_of(param), state):
        raise ValueError(
            "`params` is None, but this optimiser's changes depend on the weights. "
            "Call update(grads, state, params)."
        )
    return change(update, param, state, grad)


def no_change(param: Table | Array) -> Gradient:
    if not param.shape or not is_trained(param):
        return jnp.zeros_like(weights_of(param))
    return IndexedSlices(jnp.zeros((0, *param.shape[1:]), param.dtype), [], param.shape)


def _reads_weights(update: RowUpdate, weights: Array, state: list[Array]) -> bool:
    types = update.row_types([weights, *state])
    return update.clock.seed is not None or not only_adds(update.function, *types)

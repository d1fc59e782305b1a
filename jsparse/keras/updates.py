"""Runs a Keras optimiser on the touched rows, and speaks up wherever that cannot be done."""

import warnings
from collections.abc import Iterator

import jax
import keras
from jax import Array
from jax.experimental.sparse import BCOO

from jsparse._core.aliases import PyTree
from jsparse._core.slices import IndexedSlices, is_slices
from jsparse.keras.layers import EmbeddingBag
from jsparse.ops import to_dense
from jsparse.train.touched_rows import WholeTableError, step_on_touched_rows

_Gradient = Array | IndexedSlices

# These must move rows that the batch does not read.
_SUBSTITUTES = {
    "use_ema": "average the weights now and then in a callback",
    "gradient_accumulation_steps": "pass a batch_size that many times as large",
}


def apply_gradients(
    model: keras.Model, grads: list[_Gradient], state: list[Array], params: list[Array], x: PyTree
) -> tuple[list[Array], list[Array]]:
    """The new trainable variables and the new variables of the optimiser."""
    optimizer, variables = model.optimizer, model.trainable_variables
    tables = _tables(model, x)
    grads = [
        _usable_gradient(variable, grad, id(variable) in tables)
        for variable, grad in zip(variables, grads, strict=True)
    ]

    def step(grads: list[Array], state: list[Array], params: list[Array]) -> PyTree:
        return optimizer.stateless_apply(state, grads, params)

    sparse = [v for v, grad in zip(variables, grads, strict=True) if is_slices(grad)]
    if not sparse:
        return step(grads, state, params)  # type: ignore[arg-type]
    _refuse_whole_table_options(optimizer, sparse)
    paths = [variable.path for variable in sparse]
    if not model.jit_compile:
        warnings.warn(
            f"The training step is not compiled, so each step copies the whole of {paths}. "
            "Compile the model with jit_compile=True and without run_eagerly.",
            stacklevel=2,
        )
    try:
        return step_on_touched_rows(step, grads, state, params)
    except WholeTableError as error:
        # The cause's advice is for users of optax.
        names = " with ".join(type(part).__name__ for part in _parts(optimizer))
        raise ValueError(
            f"{names} cannot update only the touched rows of {paths}, because it needs whole "
            "tables. Give them SGD, Adagrad, Adam, AdamW, RMSprop or Ftrl, if need be through "
            "keras.optimizers.MultiOptimizer, or train densely with keras.Model."
        ) from error


def _tables(model: keras.Model, x: PyTree) -> set[int]:
    """The `id` of each trainable variable that the user will expect to be trained sparsely."""
    layers = model._flatten_layers()
    found = {
        id(variable)
        for layer in layers
        if isinstance(layer, keras.layers.Embedding | EmbeddingBag)
        for variable in layer.trainable_variables
        if variable.shape[0] == layer.input_dim
    }
    # Nothing records which Dense took a sparse input, but its kernel is as high as that is wide.
    inputs = [leaf for leaf in keras.tree.flatten(x) if isinstance(leaf, BCOO)]
    widths = {leaf.shape[-1] for leaf in inputs if leaf.shape[-1] > leaf.nse}
    return found | {
        id(variable)
        for layer in layers
        if isinstance(layer, keras.layers.Dense)
        for variable in layer.trainable_variables
        if variable.ndim == 2 and variable.shape[0] in widths
    }


def _usable_gradient(variable: keras.Variable, grad: _Gradient, is_table: bool) -> _Gradient:
    """The gradient, which is dense if the variable needs that. For a table, that is a warning."""
    if not isinstance(grad, IndexedSlices):
        if is_table:
            _warn_of_dense_table(variable, _why_dense(variable))
        return grad
    if grad.capacity == 0 and not is_table:  # The loss does not use it. Keras still decays it.
        return to_dense(grad)
    if variable.constraint is not None and not _constrains_rows_alone(variable, grad):
        _warn_of_dense_table(
            variable, "its constraint joins rows. Constrain each row alone, with axis=1"
        )
        return to_dense(grad)
    return grad


def _why_dense(variable: keras.Variable) -> str:
    if variable.regularizer is not None:
        return (
            "its regularizer reads every row. Use the optimiser's weight_decay or the layer's "
            "activity_regularizer, which act on the rows that a batch reads"
        )
    return (
        "the model uses it whole, as tied output weights and LoRA do, and as keras.layers.Dense "
        "does with sparse input. Only look up its rows, or use jsparse.keras.Dense"
    )


def _warn_of_dense_table(variable: keras.Variable, cause: str) -> None:
    warnings.warn(
        f"Every step updates all {variable.shape[0]:,} rows of {variable.path}, because {cause}.",
        stacklevel=2,
    )


def _constrains_rows_alone(variable: keras.Variable, grad: IndexedSlices) -> bool:
    def step(grad: Array, state: tuple[()], table: Array) -> tuple[Array, tuple[()]]:
        return variable.constraint(table - grad), state

    table = jax.ShapeDtypeStruct(grad.shape, grad.dtype)
    try:
        jax.eval_shape(lambda grad, table: step_on_touched_rows(step, grad, (), table), grad, table)
    except WholeTableError:
        return False
    return True


def _refuse_whole_table_options(optimizer: keras.Optimizer, tables: list[keras.Variable]) -> None:
    for part in _parts(optimizer):
        own = set(map(id, part._trainable_variables))
        paths = [table.path for table in tables if id(table) in own]
        for option, substitute in _SUBSTITUTES.items():
            if paths and getattr(part, option):
                raise ValueError(
                    f"{type(part).__name__} has {option}={getattr(part, option)}, which changes "
                    f"rows of {paths} that the batch does not read. Leave it out and "
                    f"{substitute}, or train densely with keras.Model."
                )


def _parts(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    """The optimiser, and those inside a `LossScaleOptimizer` or a `MultiOptimizer`."""
    yield optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield from _parts(optimizer.inner_optimizer)
    yield from getattr(optimizer, "optimizers", ())

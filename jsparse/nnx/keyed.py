"""What the layers need for keyed tables: a variable for the index, and the optimiser's part."""

from collections.abc import Sequence

import jax
from flax import nnx
from jax import Array

from jsparse._core.aliases import PyTree, TreeDef
from jsparse.tables.table_keys import NewRows, with_fresh_rows


class Index(nnx.Variable):
    """Holds a layer's `TableKeys`. It is no `nnx.Param`, so it is not differentiated."""


def restart(
    table: nnx.Variable,
    array: Array,
    news: Sequence[NewRows],
    model: nnx.Module,
    optimizer: nnx.Optimizer,
) -> None:
    """Gives the new rows of `array`, which `table` holds, their first weights and state."""
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"`optimizer` is a {type(optimizer).__name__}, but must be the nnx.Optimizer that "
            "trains the table. Pass (keys, model, optimizer) in that order."
        )
    params = nnx.state(model, optimizer.wrt)
    if not any(x is array for x in jax.tree.leaves(params)):
        raise ValueError(
            "This layer's table is not among what `optimizer` trains in `model`. Pass the model "
            "that it was made for. A frozen table needs no `assign`."
        )
    tree: TreeDef
    variables, tree = jax.tree.flatten(optimizer.opt_state, _is_variable)
    params, state = _values(params), _values(optimizer.opt_state)
    new, state = with_fresh_rows(params, state, optimizer.tx.init, array, news)
    for variable, value in zip(variables, tree.flatten_up_to(state), strict=True):
        variable.set_value(value)
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(new), strict=True)
    renewed = next(after for before, after in pairs if before is array)
    table.set_value(jax.tree.map(lambda x: renewed if x is array else x, table.get_value()))


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _values(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.get_value(), tree, is_leaf=_is_variable)

"""Computes one row of a table's values, and reduces over all rows from the touched ones."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.dataflow import Node, Operation
from jsparse._core.indexing import along_rows
from jsparse._core.jaxprs import Value, bind_unsharded
from jsparse._core.mesh import split_as
from jsparse.train.touched_rows.analysis import Rest, TableRows, row_operands

_COMBINE: dict[str, Callable[..., Array]] = {
    "reduce_max": jnp.max,
    "reduce_or": jnp.max,
    "reduce_min": jnp.min,
    "reduce_and": jnp.min,
}


class RowEvaluator:
    """Runs a table's operations on one row. All floats are computed in the dtype `real`."""

    def __init__(self, table: TableRows, shared: Callable[[Node], Value], real: np.dtype) -> None:
        """`shared` gives the values that do not depend on the row."""
        self._table, self._shared, self.real = table, shared, real

    def rows(self, wanted: Sequence[Node], given: Mapping[Node, Array]) -> list[Array]:
        """A row of each wanted value, from the rows of the gradient and of the given ones."""
        known = self._evaluate(wanted, given)
        return [known[x].reshape(x.shape[1:]) for x in wanted]

    def shares(self, reductions: Sequence[Operation], given: Mapping[Node, Array]) -> list[Array]:
        """Each reduction over one row alone, with booleans as numbers."""
        known = self._evaluate([x.operands[0] for x in reductions], given)
        shares = [self._run(x, [known[x.operands[0]]]) for x in reductions]
        return [x.astype(self.real) if x.dtype == bool else x for x in shares]

    def total(self, reduction: Operation, shares: Array, ids: Array) -> Array:
        """A reduction over all rows, from the shares of the touched `ids`."""
        table = self._table
        zeros = {x: self._zeros(x) for x in table.nodes if table.rest(x) is Rest.ZERO}
        (rest,) = self.shares([reduction], zeros)
        is_touched = ids >= 0
        if reduction.name == "reduce_sum":
            others = jnp.asarray(table.height, shares.dtype) - is_touched.sum().astype(shares.dtype)
            total = shares.sum(axis=0) + jnp.where(others > 0, others * rest, 0)
        else:
            shares = jnp.where(along_rows(is_touched, shares), shares, rest[None])
            shares = shares if len(ids) == table.height else jnp.concatenate([shares, rest[None]])
            total = _COMBINE[reduction.name](shares, axis=0)
        return total.astype(reduction.results[0].type.dtype)

    def _zeros(self, node: Node) -> Array:
        return jnp.zeros(self._shape(node), self._dtype(node.type.dtype))

    def _evaluate(self, wanted: Sequence[Node], given: Mapping[Node, Array]) -> dict[Node, Array]:
        known = {node: row.reshape(self._shape(node)) for node, row in given.items()}
        for operation in self._table.operations_for(wanted, given):
            rows = row_operands(operation, self._table.height) or ()
            operands = [known[x] if x in rows else self._constant(x) for x in operation.operands]
            known[operation.results[0]] = self._run(operation, operands)
        return known

    def _constant(self, node: Node) -> Array:
        return split_as(jnp.asarray(self._shared(node)).astype(self._dtype(node.type.dtype)))

    def _run(self, operation: Operation, operands: list[Array]) -> Array:
        name, params, (result,) = operation.name, operation.equation.params, operation.results
        if name == "broadcast_in_dim":
            axes = params["broadcast_dimensions"]
            return lax.broadcast_in_dim(operands[0], self._shape(result), axes)
        if name == "reshape":
            return operands[0].reshape(self._shape(result))
        if name == "convert_element_type":
            rounded = operands[0].astype(result.type.dtype) if self._rounds(result) else operands[0]
            return rounded.astype(self._dtype(result.type.dtype))
        if name in ("device_put", "reshard", "sharding_constraint"):
            return operands[0]
        return bind_unsharded(operation.equation, operands)[0]

    def _rounds(self, cast: Node) -> bool:
        """Whether a cast is meant to lose precision, and not just to match what is stored."""
        is_computed_with = any(x.name != "select_n" for x in cast.users)
        return is_computed_with and cast.type.dtype != self._table.gradient.type.dtype

    def _shape(self, node: Node) -> tuple[int, ...]:
        return (node.shape[0] // self._table.height, *node.shape[1:])

    def _dtype(self, dtype: np.dtype) -> np.dtype:
        return self.real if jnp.issubdtype(dtype, jnp.floating) else dtype

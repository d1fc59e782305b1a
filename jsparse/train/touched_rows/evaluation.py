"""Evaluates a dense step: its tables in the row update, after a pass for each round of norms."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, TreeDef
from jsparse._core.dataflow import Dataflow, Node, Operation
from jsparse._core.dependencies import after
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.jaxprs import Equation, Value, bind, opened, type_of
from jsparse._core.slices import IndexedSlices, is_slices
from jsparse._core.trees import by_path
from jsparse.kernels.row_update.rule import Clock, Role, RowUpdate
from jsparse.kernels.row_update.visit import touched_ids, visit_rows
from jsparse.train import leaves
from jsparse.train.interop import FullStep
from jsparse.train.touched_rows.analysis import TableRows, uniform_nodes
from jsparse.train.touched_rows.refusals import (
    refuse_delayed_updates,
    refuse_layout,
    refuse_whole_model_steps,
)
from jsparse.train.touched_rows.rows import RowEvaluator

Path = jax.tree_util.KeyPath


def step_on_touched_rows(
    step: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]],
    grads: PyTree,
    state: PyTree,
    params: PyTree,
) -> tuple[PyTree, PyTree]:
    """`step(grads, state, params)`, the new parameters and state, on the touched rows.

    Those rows get what the step would give them if `grads` were dense. Other rows stay as they are,
    in the tables and in the state. Raises `WholeTableError` if the step needs more.
    """
    return change_touched_rows(lambda *args: (None, *step(*args)), grads, state, params)[1:]


def change_touched_rows(
    step: FullStep, grads: PyTree, state: PyTree, params: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """The same for a step that gives the changes first. A table's change is an `IndexedSlices`."""
    if not any(map(is_slices, jax.tree.leaves(grads, is_slices))):
        return step(grads, state, params)
    return _Step(step, grads, state, params).run()


class _Paths(NamedTuple):
    """The nodes of a step's three arguments or three results, by their paths."""

    gradients: dict[Path, Node]  # Among the results, the changes.
    params: dict[Path, Node]
    state: dict[Path, Node]


class _Table(NamedTuple):
    path: Path
    gradient: IndexedSlices
    rows: TableRows
    evaluator: RowEvaluator


class _Step:
    def __init__(self, step: FullStep, grads: PyTree, state: PyTree, params: PyTree) -> None:
        self._slices = {path: x for path, x in by_path(grads).items() if is_slices(x)}
        weights = by_path(params)
        for path, grad in self._slices.items():
            name = jax.tree_util.keystr(path)
            refuse_whole_model_steps(state, name)
            leaves.check_gradient(grad, weights.get(path, grad), f"grads{name}", f"params{name}")
        self._values: dict[Node, Value] = {}
        self._result_tree: TreeDef
        self._trace(step, grads, state, params)
        self._tables = self._find_tables()
        owners = {
            path: table.rows.name
            for table in self._tables
            for path, node in self._old.state.items()
            if node in table.rows.nodes
        }
        refuse_delayed_updates(state, owners)

    def _trace(self, step: FullStep, grads: PyTree, state: PyTree, params: PyTree) -> None:
        weights = by_path(params)

        def as_dense(path: Path, grad: PyTree) -> PyTree:
            if not is_slices(grad):
                return grad
            if path not in weights:
                return jax.ShapeDtypeStruct(grad.shape, grad.dtype)
            return jax.typeof(weights[path]).update(dtype=grad.dtype, weak_type=False)

        arguments = (jax.tree.map_with_path(as_dense, grads, is_leaf=is_slices), params, state)
        tree: TreeDef
        given, tree = jax.tree.flatten(arguments)
        traced = [i for i, x in enumerate(given) if hasattr(x, "dtype")]

        def of_arrays(*arrays: Array) -> PyTree:
            replaced = dict(zip(traced, arrays, strict=True))
            grads, params, state = tree.unflatten([replaced.get(i, x) for i, x in enumerate(given)])
            return step(grads, state, params)

        closed, shapes = jax.make_jaxpr(of_arrays, return_shape=True)(*(given[i] for i in traced))
        shortest = min(x.shape[0] for x in self._slices.values())

        def may_hold_rows(equation: Equation) -> bool:
            types = map(type_of, (*equation.invars, *equation.outvars))
            return any(getattr(x, "ndim", 0) and x.size >= shortest for x in types)

        self._flow = Dataflow(*opened(closed), may_hold_rows)
        inputs = dict(zip(traced, self._flow.inputs, strict=True))
        self._values |= self._flow.constants | {node: given[i] for i, node in inputs.items()}
        self._old = _Paths(*map(by_path, tree.unflatten(map(inputs.get, range(len(given))))))
        self._result_tree = jax.tree.structure(shapes)
        self._new = _Paths(*map(by_path, self._result_tree.unflatten(self._flow.outputs)))

    def _find_tables(self) -> list[_Table]:
        partners: dict[Node, list[Node]] = {}
        for path in self._old.state.keys() & self._new.state.keys():
            partners.setdefault(self._old.state[path], []).append(self._new.state[path])
            partners.setdefault(self._new.state[path], []).append(self._old.state[path])
        operations, tables, taken = self._flow.operations, [], set[Node]()
        uniform = uniform_nodes(operations)
        for path, grad in self._slices.items():
            name = jax.tree_util.keystr(path)
            sides = (self._old.params, self._new.gradients, self._new.params)
            seeds = [x[path] for x in sides if path in x]
            rows = TableRows(name, self._old.gradients[path], seeds, partners, operations, uniform)
            if taken & rows.nodes:
                refuse_layout(name, "mixes them with those of another table")
            if any(x.shape[:1] != grad.shape[:1] for x in rows.given):
                refuse_layout(name, "keeps its state in another shape")
            taken |= rows.nodes
            dtype = self._old.params.get(path, rows.gradient).type.dtype
            evaluator = RowEvaluator(rows, self._value, accumulator_dtype(dtype))
            tables.append(_Table(path, grad, rows, evaluator))
        return tables

    def _value(self, node: Node) -> Value:
        return self._values[node] if node.literal is None else node.literal

    def run(self) -> tuple[PyTree, PyTree, PyTree]:
        self._compute_shared_values()
        results: list[dict[Path, PyTree]] = [{}, {}, {}]
        for table in self._tables:
            self._update(table, *results)
        owned = {node: table for table in self._tables for node in table.rows.nodes}

        def result(found: dict[Path, PyTree], path: Path, node: Node) -> PyTree:
            if path not in found and node in owned:
                refuse_layout(owned[node].rows.name, "returns rows that replace none of its state")
            return found[path] if path in found else jnp.asarray(self._value(node))

        pairs = zip(results, self._new, strict=True)
        return self._result_tree.unflatten(
            [result(found, *x) for found, nodes in pairs for x in nodes.items()]
        )

    def _compute_shared_values(self) -> None:
        """Each round runs all that is ready, then a pass for each table's ready reductions."""
        by_row = {x for table in self._tables for x in table.rows.nodes - {*table.rows.given}}
        reducing = {x for table in self._tables for x in table.rows.reductions}
        known, waiting = {*self._flow.inputs, *self._flow.constants}, self._flow.operations
        while waiting:
            ready, later = set[Operation](), []
            for operation in waiting:
                if not all(x in known or x.source is None for x in operation.operands):
                    later.append(operation)
                elif operation in reducing:
                    ready.add(operation)
                else:
                    known.update(operation.results)
                    if by_row.isdisjoint(operation.results):
                        self._run(operation)
            for number, table in enumerate(self._tables):
                if reductions := [x for x in table.rows.reductions if x in ready]:
                    self._tables[number] = self._reduce(table, reductions)
            known.update(x.results[0] for x in ready)
            waiting = later

    def _run(self, operation: Operation) -> None:
        with operation.equation.ctx.manager:
            results = bind(operation.equation, [*map(self._value, operation.operands)])
        self._values.update(zip(operation.results, results, strict=True))

    def _reduce(self, table: _Table, reductions: list[Operation]) -> _Table:
        """Runs the pass. The table that it returns is not written before the pass has read it."""
        nodes, arrays = self._arrays(table)

        def function(total: Array, *rows: Array) -> list[Array]:
            given = {table.rows.gradient: total} | _by_node(nodes, rows)
            return [*rows, *table.evaluator.shares(reductions, given)]

        terms = table.gradient._terms
        _, shares = visit_rows(_row_update(function, arrays, range(len(arrays))), arrays, terms)
        ids = touched_ids(terms, table.rows.height)
        totals = [
            table.evaluator.total(x, own, ids) for x, own in zip(reductions, shares, strict=True)
        ]
        self._values.update((x.results[0], own) for x, own in zip(reductions, totals, strict=True))
        if table.rows.reads_given_rows(reductions):
            terms = terms._replace(ids=after(totals, terms.ids))
        return table._replace(gradient=IndexedSlices._from_terms(terms, table.gradient.shape))

    def _arrays(self, table: _Table) -> tuple[list[Node | None], list[Array]]:
        """The weights, for which zeros stand if there are none, and then the other given rows."""
        weights = self._old.params.get(table.path)
        others = [x for x in table.rows.given if x is not weights]
        unread = jnp.zeros(table.gradient.shape, table.gradient.dtype)
        first = unread if weights is None else self._value(weights)
        return [weights, *others], [jnp.asarray(x) for x in (first, *map(self._value, others))]

    def _update(
        self,
        table: _Table,
        changes: dict[Path, PyTree],
        params: dict[Path, PyTree],
        state: dict[Path, PyTree],
    ) -> None:
        """Puts the table's change, new weights and new state into these, by path."""
        nodes, arrays = self._arrays(table)
        slots = {x: path for path, x in self._old.state.items() if x in table.rows.nodes}
        new = [self._new.params.get(table.path)]
        new += [self._new.state.get(slots[x], x) if x in slots else x for x in nodes[1:]]
        if any(x and old and x.shape != old.shape for x, old in zip(new, nodes, strict=True)):
            refuse_layout(table.rows.name, "changes the shape of its state")
        change = self._new.gradients.get(table.path)
        if change is not None and table.rows.is_zero(change):
            new[0], change, changes[table.path] = nodes[0], None, leaves.no_change(arrays[0])
        wanted = [x for x in (*new, change) if x is not None]

        def function(total: Array, *rows: Array) -> list[Array]:
            given = {table.rows.gradient: total} | _by_node(nodes, rows)
            found = dict(zip(wanted, table.evaluator.rows(wanted, given), strict=True))
            results = [
                found[x].astype(old.dtype) if x else old for x, old in zip(new, rows, strict=True)
            ]
            return results if change is None else [*results, found[change].astype(total.dtype)]

        unchanged = [i for i, x in enumerate(new) if x is nodes[i] and (i or change is None)]
        update = _row_update(function, arrays, unchanged)
        if change is None:
            (weights, *own), _ = visit_rows(update, arrays, table.gradient._terms)
        else:
            changes[table.path], weights, own = leaves.change_slices(
                update, arrays[0], arrays[1:], table.gradient
            )
        params[table.path] = weights
        state.update(
            (slots[x], array) for x, array in zip(nodes[1:], own, strict=True) if x in slots
        )


def _by_node(nodes: Sequence[Node | None], rows: Sequence[Array]) -> dict[Node, Array]:
    return {node: row for node, row in zip(nodes, rows, strict=True) if node is not None}


def _row_update(
    function: Callable[..., list[Array]], arrays: Sequence[Array], only_read: Sequence[int]
) -> RowUpdate:
    roles = tuple(Role.REAL if leaves.is_trained(x) else Role.INTEGER for x in arrays)
    return RowUpdate(function, roles, Clock(jnp.zeros((), np.int32), None), frozenset(only_read))

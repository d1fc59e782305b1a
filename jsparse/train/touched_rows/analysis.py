"""Finds the values of a dense step that have a row for each of a table's.

Such a value's first axis is the table's, perhaps merged with later ones. It may be used row by row.
It may also be reduced over all rows, if its rows at ids without a gradient are known without
reading them: that holds for a gradient's norm, but not for the weights'.
"""

import enum
import functools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from jsparse._core.dataflow import Node, Operation, needed_for
from jsparse.train.touched_rows.refusals import refuse, refuse_partial_reduction

_KEEP_ZEROS = {
    *("abs", "conj", "convert_element_type", "copy", "device_put", "expm1", "log1p", "neg"),
    *("pvary", "real", "reshard", "round", "sharding_constraint", "sign", "sin", "sqrt", "square"),
    *("stop_gradient", "tanh", "cbrt", "ceil", "floor", "add", "add_any", "sub", "max", "min"),
}
_ELEMENTWISE = {
    *_KEEP_ZEROS,
    *("and", "atan", "atan2", "clamp", "cos", "div", "eq", "erf", "exp", "exp2", "ge", "gt"),
    *("integer_pow", "is_finite", "le", "log", "logistic", "lt", "mul", "ne", "not", "or", "pow"),
    *("rem", "rsqrt", "select_n", "xor"),
}
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}


class Rest(enum.IntEnum):
    """What is known of a value's rows at the ids without a gradient."""

    ZERO = enum.auto()
    ALIKE = enum.auto()  # They are equal, and follow from a gradient of zeros.
    UNKNOWN = enum.auto()


def uniform_nodes(operations: Sequence[Operation]) -> set[Node]:
    """The values whose rows are all equal, such as zeros. They belong to no one table."""
    found: set[Node] = set()
    for operation in operations:
        if operation.results and operation.results[0].shape:
            rows = row_operands(operation, operation.results[0].shape[0])
            if rows is not None and found.issuperset(rows):
                found.add(operation.results[0])
    return found


def row_operands(operation: Operation, height: int) -> list[Node] | None:
    """The operands whose row i alone gives row i of the result. None if rows mix."""
    name, params, operands = operation.name, operation.equation.params, operation.operands
    if len(operation.results) != 1 or not (shape := operation.results[0].shape):
        return None
    if name in _ELEMENTWISE:
        return [x for x in operands if x.shape[:1] == shape[:1]]
    if name not in _MOVES | REDUCTIONS or len(operands) != 1:
        return None
    before = operands[0].shape
    if name == "broadcast_in_dim":
        is_kept = tuple(params["broadcast_dimensions"][:1]) == (0,) and before[0] == shape[0]
        return operands if is_kept else []
    if name == "reshape" and before and not params["dimensions"]:
        is_merged = height > 1 and before[0] % height == shape[0] % height == 0
        return operands if is_merged or before[0] == shape[0] else None
    if name == "transpose":
        return operands if params["permutation"][0] == 0 else None
    if name == "reshape":
        return None
    return None if 0 in params["dimensions" if name == "squeeze" else "axes"] else operands


class TableRows:
    """One table's share of a step.

    Attributes:
        nodes: The values that hold its rows.
        given: Those of them that are not computed row by row: inputs, mostly.
        reductions: The operations that reduce over all rows.
    """

    def __init__(
        self,
        name: str,
        gradient: Node,
        seeds: Iterable[Node],
        partners: Mapping[Node, Sequence[Node]],
        operations: Sequence[Operation],
        uniform: set[Node],
    ) -> None:
        """`partners` pairs the old and the new value of each leaf of the state."""
        self.name, self.gradient, self.height = name, gradient, gradient.shape[0]
        self._uniform = uniform
        self.nodes: set[Node] = set()
        self.given: list[Node] = []
        self.reductions: list[Operation] = []
        pending = [gradient, *seeds]
        while pending:
            node = pending.pop()
            if node not in self.nodes and node not in uniform:
                self.nodes.add(node)
                pending += [*self._neighbours(node), *partners.get(node, ())]
        self._operations = [
            x
            for x in operations
            if x.results
            and (x.results[0] in uniform or x.results[0] in self.nodes)
            and x.results[0] not in self.given
        ]
        self._rests = {gradient: Rest.ZERO} | dict.fromkeys(self.given, Rest.UNKNOWN)
        for operation in self._operations:
            self._rests[operation.results[0]] = self._rest_of_result(operation)
        for reduction in self.reductions:
            if self.rest(*reduction.operands) is Rest.UNKNOWN:
                refuse(reduction, name, "reduces over all rows, the untouched ones too")
            refuse_partial_reduction(reduction)

    def _neighbours(self, node: Node) -> Iterator[Node]:
        """What is computed row by row from `node`, and what it is so computed from."""
        rows = row_operands(node.source, self.height) if node.source else None
        if rows is not None:
            yield from rows
        elif node.source and self.height > 1:
            refuse(node.source, self.name, "makes a value for the whole table at once")
        elif node is not self.gradient:
            self.given.append(node)
        for user in node.users:
            if node in (row_operands(user, self.height) or ()):
                yield user.results[0]
            elif user.name in REDUCTIONS and 0 in user.equation.params["axes"]:
                self.reductions.append(user)
            else:
                refuse(user, self.name, "works on the whole table at once")

    def operations_for(self, nodes: Iterable[Node], known: Container[Node] = ()) -> list[Operation]:
        """What must be run on a row to get that row of these values."""
        return needed_for(nodes, [x for x in self._operations if x.results[0] not in known])

    def reads_given_rows(self, operations: Sequence[Operation]) -> bool:
        """Whether the operands of these depend on more of a row than its gradient."""
        earlier = self.operations_for(x for operation in operations for x in operation.operands)
        return any(x in self.given for own in (*earlier, *operations) for x in own.operands)

    def rest(self, node: Node) -> Rest:
        if node.literal is not None and not np.any(node.literal):
            return Rest.ZERO
        return self._rests.get(node, Rest.ALIKE)

    def is_zero(self, node: Node) -> bool:
        """Whether all rows are zero, whatever the gradient."""
        return node in self._uniform and self.rest(node) is Rest.ZERO

    def _rest_of_result(self, operation: Operation) -> Rest:
        name, rests = operation.name, [*map(self.rest, operation.operands)]
        if name == "mul" and Rest.ZERO in rests:
            return Rest.ZERO
        keeps_first = name == "div" or operation.equation.params.get("y", 0) > 0
        if keeps_first and rests[0] is Rest.ZERO:
            return Rest.ZERO
        if name == "select_n" and max(rests[1:]) is Rest.ZERO:
            return Rest.ZERO
        keeps_zeros = name in _KEEP_ZEROS | _MOVES | REDUCTIONS
        return functools.reduce(max, rests, Rest.ZERO if keeps_zeros else Rest.ALIKE)

"""A jaxpr as one graph of operations, for analyses that go both with the data and against it."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from jax import Array, lax
from jax.core import ShapedArray

from jsparse._core.jaxprs import (
    Equation,
    Jaxpr,
    Value,
    evaluate,
    inlinable_jaxprs,
    opened,
    trace,
    type_of,
)


@dataclasses.dataclass(eq=False)
class Node:
    """A value: the result of an operation, or else an input or a constant."""

    type: ShapedArray
    source: "Operation | None" = None
    literal: Value = None
    users: "list[Operation]" = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.type, "shape", ())


@dataclasses.dataclass(eq=False)
class Operation:
    equation: Equation
    operands: list[Node]
    results: list[Node]
    # The equation to blame. What is inside a call was traced once, maybe for another caller.
    origin: Equation

    @property
    def name(self) -> str:
        return self.equation.primitive.name


class Dataflow:
    """The live operations of a jaxpr, in order.

    Calls that pass the test `opens` give way to their contents. A `cond` that does becomes all of
    its branches, and a choice among their results.
    """

    def __init__(
        self, jaxpr: Jaxpr, constants: Sequence[Array], opens: Callable[[Equation], bool]
    ) -> None:
        self._opens, self._all = opens, list[Operation]()
        self.constants: dict[Node, Array] = {}
        self.inputs = [Node(type_of(x)) for x in jaxpr.invars]
        self.outputs = self._add(jaxpr, constants, self.inputs, None)
        has_effects = [x for x in self._all if x.equation.effects]
        self.operations = needed_for(self.outputs, self._all, has_effects)
        for operation in self.operations:
            for operand in operation.operands:
                operand.users.append(operation)

    def _add(
        self, jaxpr: Jaxpr, constants: Sequence[Array], inputs: list[Node], call: Equation | None
    ) -> list[Node]:
        def as_nodes(values: Sequence[Value], variables: Sequence[Value]) -> list[Node]:
            pairs = zip(values, variables, strict=True)
            return [x if isinstance(x, Node) else Node(type_of(own), literal=x) for x, own in pairs]

        def run(equation: Equation, operands: list[Value]) -> list[Node]:
            return self._add_equation(equation, as_nodes(operands, equation.invars), call)

        own = [Node(type_of(x)) for x in jaxpr.constvars]
        self.constants.update(zip(own, constants, strict=True))
        return as_nodes(evaluate(jaxpr, own, inputs, run), jaxpr.outvars)

    def _add_equation(
        self, equation: Equation, operands: list[Node], call: Equation | None
    ) -> list[Node]:
        origin = call or equation
        inner = inlinable_jaxprs(equation) if self._opens(equation) else []
        if inner and equation.primitive.name == "cond":
            index, *inputs = operands
            branches = [self._add(*opened(x), inputs, call) for x in inner]
            return [self._choose(index, cases, origin) for cases in zip(*branches, strict=True)]
        if inner:
            return self._add(*opened(*inner), operands, origin)
        if _is_inner_product(equation) and self._opens(equation):
            dtype = type_of(equation.outvars[0]).dtype
            return self._call(
                lambda a, b: (a.astype(dtype) * b.astype(dtype)).sum(), operands, origin
            )
        operation = Operation(equation, operands, [], origin)
        operation.results = [Node(type_of(x), operation) for x in equation.outvars]
        self._all.append(operation)
        return operation.results

    def _choose(self, index: Node, cases: Sequence[Node], origin: Equation) -> Node:
        def choose(index: Array, *cases: Array) -> Array:
            return lax.select_n(index > 0 if len(cases) == 2 else index, *cases)

        return cases[0] if len(set(cases)) == 1 else self._call(choose, [index, *cases], origin)[0]

    def _call(
        self, function: Callable[..., Array], operands: list[Node], origin: Equation
    ) -> list[Node]:
        return self._add(*trace(function, *(x.type for x in operands)), operands, origin)


def needed_for(
    nodes: Iterable[Node], operations: Sequence[Operation], kept: Iterable[Operation] = ()
) -> list[Operation]:
    """Those of `operations` that compute these nodes, or what the `kept` ones need."""
    needed = {*kept, *(x.source for x in nodes)}
    for operation in reversed(operations):
        if operation in needed:
            needed.update(x.source for x in operation.operands)
    return [x for x in operations if x in needed]


def _is_inner_product(equation: Equation) -> bool:
    if equation.primitive.name != "dot_general" or type_of(equation.outvars[0]).ndim:
        return False
    (left, right), _ = equation.params["dimension_numbers"]
    return tuple(left) == tuple(right)

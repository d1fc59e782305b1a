"""Finds a step's tables for `explain`, and sorts the operations on each by what they cost."""

import dataclasses
import math
import re
from collections.abc import Callable, Container, Iterable

import jax.numpy as jnp

from jsparse.autodiff.analysis import PRODUCTS
from jsparse.autodiff.api import BACKWARD_SCOPE
from jsparse.autodiff.explanation.trace import PASS, Operation, Step, Value, is_in_optimiser
from jsparse.autodiff.views import POOL, SDDMM
from jsparse.kernels.row_update.rule import Traced

_LOOKUPS = ("gather", "dynamic_slice", *PRODUCTS, SDDMM, POOL)
_FREE = (
    *(PASS, "name", "optimization_barrier", "pvary", "reshape", "reshard", "sharding_constraint"),
    *("squeeze", "stop_gradient"),
)


@dataclasses.dataclass
class Uses:
    """What a step does with one of its arguments, in its old and its new versions."""

    lookups: list[Operation] = dataclasses.field(default_factory=list)
    row_writes: list[Operation] = dataclasses.field(default_factory=list)
    whole: list[Operation] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    is_gradient: bool = False  # Whether a row update takes it as one, as in `multi_steps`.


@dataclasses.dataclass
class Flow:
    """Where a step's arguments go."""

    uses: dict[Value, Uses]
    # The gradients, and all that is computed from them.
    after_gradient: set[Value]
    # Each table, with the arrays of its optimiser's state.
    tables: dict[Value, list[Value]]


def is_backward(operation: Operation) -> bool:
    return BACKWARD_SCOPE in operation.scopes or "transpose(" in operation.scopes


def places_rows(operation: Operation) -> bool:
    """Whether it writes some rows into its first operand, or into zeros."""
    return operation.name.startswith("scatter") or operation.name in (
        "dynamic_update_slice",
        *PRODUCTS,
    )


def follow(step: Step) -> Flow:
    uses = {x: Uses() for x in step.names if x.shape and jnp.issubdtype(x.dtype, jnp.number)}
    versions: dict[Value, set[Value]] = {x: {x} for x in uses}  # The arguments behind each value.
    after_gradient: set[Value] = set()
    for operation in step.operations:
        if is_backward(operation) or not after_gradient.isdisjoint(operation.operands):
            after_gradient.update(operation.results)
        for position, operand in enumerate(operation.operands):
            if operand in versions:
                list_in, results = _use(operation, position, uses)
                if list_in is not None:
                    for argument in versions[operand]:
                        list_in(uses[argument]).append(operation)
                        uses[argument].is_gradient |= _takes_as_gradient(operation, position)
                for x in results:
                    versions.setdefault(x, set()).update(versions[operand])
    for result in step.outputs:
        for argument in versions.get(result, ()):
            if result.shape == argument.shape:
                uses[argument].results.append(result)

    returned = {x: own for x, own in uses.items() if own.results}
    tables: dict[Value, list[Value]] = {x: [] for x in _tables_among(returned, after_gradient)}
    for state in (x for x, own in returned.items() if own.row_writes and x not in tables):
        owners = [x for x in tables if x.shape[0] == state.shape[0]]
        if owners:
            tables[max(owners, key=lambda x: _likeness(step, x, state))].append(state)
    return Flow(uses, after_gradient, tables)


def _tables_among(returned: dict[Value, Uses], after_gradient: set[Value]) -> list[Value]:
    """The arrays that the model looks up. An optimiser looks up its state too, but later."""
    floats = {x: own for x, own in returned.items() if jnp.issubdtype(x.dtype, jnp.floating)}

    def is_in_model(lookup: Operation) -> bool:
        return after_gradient.isdisjoint(lookup.operands) and not is_in_optimiser(lookup)

    tables = [x for x, own in floats.items() if any(map(is_in_model, own.lookups))]

    def signs(array: Value) -> set[Operation]:
        makers = ancestors(floats[array].results, is_as_large)
        scatters = {x for x in makers if is_backward(x) and x.name in ("scatter-add", *PRODUCTS)}
        return scatters | {x for x in makers if _is_row_update(x) and x.operands[0] is array}

    # If the loss is linear in its rows, a lookup is dead code, and only its gradient shows it.
    known = {sign for x in tables for sign in signs(x)}
    for x, own in floats.items():
        is_state = own.row_writes and any(x.shape[0] == y.shape[0] for y in tables)
        if not (is_state or own.is_gradient or signs(x) <= known):
            tables.append(x)
            known |= signs(x)
    return tables or [x for x, own in floats.items() if own.row_writes]


def _use(
    operation: Operation, position: int, uses: dict[Value, Uses]
) -> tuple[Callable[[Uses], list[Operation]] | None, list[Value]]:
    """Where `Uses` lists this use of an operand, and the results that are versions of it."""
    name, results, own = operation.name, operation.results, operation.operands[position]
    if name in _LOOKUPS:
        return (lambda x: x.lookups), []
    if name == "slice" and 2 * results[0].shape[0] <= own.shape[0]:
        return None, []
    adds_axes = name == "broadcast_in_dim" and math.prod(results[0].shape) == math.prod(own.shape)
    if name in _FREE or (adds_axes and results[0].shape[0] == own.shape[0]):
        return None, results[position : position + 1] if len(results) > 1 else results
    written = _written_operands(operation)
    if position in written:
        return (lambda x: x.row_writes), [results[written.index(position)]]
    if _is_row_update(operation):
        return (lambda x: x.lookups), []
    return (lambda x: x.whole), results[:1] if _keeps_rows(operation, own, uses) else []


def _is_row_update(operation: Operation) -> bool:
    return operation.name != PASS and isinstance(operation.equation.params.get("rule"), Traced)


def _takes_as_gradient(operation: Operation, position: int) -> bool:
    return _is_row_update(operation) and position >= len(operation.equation.params["rule"].roles)


def _written_operands(operation: Operation) -> list[int]:
    """The positions of the operands in which it writes some rows, in the order of its results."""
    if _is_row_update(operation):
        return operation.equation.params["rule"].written
    return [0] if places_rows(operation) and operation.name not in PRODUCTS else []


def _keeps_rows(operation: Operation, own: Value, arguments: Container[Value]) -> bool:
    """Whether its result is still a table. A layer's output is not, even if labels index it."""
    name, operands = operation.name, operation.operands
    if name == "dot_general":  # A table that is projected by a parameter.
        is_projection = operands[1] in arguments and operands[1].shape[:1] == own.shape[-1:]
        return own is operands[0] and is_projection
    if len(own.shape) == 1 and any(x.source and x.source.name == "dot_general" for x in operands):
        return False  # A bias.
    is_resized = name in ("concatenate", "pad", "slice")
    return is_resized or any(x.shape == own.shape for x in operation.results[:1])


def _likeness(step: Step, table: Value, state: Value) -> tuple[int, bool]:
    """An optimiser's state repeats the paths of the parameters."""
    keys = (set(re.findall(r"\w+", step.names[x])) for x in (table, state))
    return len(set.intersection(*keys)), table.shape == state.shape


def ancestors(
    values: Iterable[Value], follows: Callable[[Operation, Value], bool]
) -> set[Operation]:
    """The operations that make these values, through the operands that `follows` accepts."""
    found: set[Operation] = set()
    pending = list(values)
    while pending:
        operation = pending.pop().source
        if operation is not None and operation not in found:
            found.add(operation)
            pending += [x for x in operation.operands if follows(operation, x)]
    return found


def is_as_large(operation: Operation, operand: Value) -> bool:
    """Whether the whole operand goes into a result of its size, as a table into the new table."""
    if operation.name in _LOOKUPS or operation.name == "dot_general":
        return False
    if places_rows(operation) or _is_row_update(operation):
        return any(operand is operation.operands[i] for i in _written_operands(operation))
    sizes = [math.prod(x.shape) for x in operation.results]
    return operation.name == PASS or math.prod(operand.shape) in sizes

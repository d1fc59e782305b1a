"""Finds a step's tables for `explain`, and sorts the operations on each by what they cost."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable

import jax.numpy as jnp

from jsparse.autodiff.analysis import SPMM
from jsparse.autodiff.api import BACKWARD_SCOPE
from jsparse.autodiff.explain_trace import PASS, Operation, Step, Value

_LOOKUPS = ("gather", "dynamic_slice", SPMM, "jsparse_sddmm")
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
    return operation.name.startswith("scatter") or operation.name in ("dynamic_update_slice", SPMM)


def follow(step: Step) -> Flow:
    uses = {x: Uses() for x in step.names if x.shape and _is_number(x)}
    versions: dict[Value, set[Value]] = {x: {x} for x in uses}  # Of which arguments each value is.
    after_gradient: set[Value] = set()
    for operation in step.operations:
        if is_backward(operation) or not after_gradient.isdisjoint(operation.operands):
            after_gradient.update(operation.results)
        for position, operand in enumerate(operation.operands):
            if operand in versions:
                kind, results = _use(operation, position, uses)
                for argument in versions[operand] if kind else ():
                    getattr(uses[argument], kind).append(operation)
                for x in results:
                    versions.setdefault(x, set()).update(versions[operand])
    for result in step.outputs:
        for argument in versions.get(result, ()):
            if result.shape == argument.shape:
                uses[argument].results.append(result)

    returned = [x for x, own in uses.items() if own.results]
    written = [x for x in returned if uses[x].row_writes]
    # An optimiser looks up its state too, but only once it has the gradient.
    looked_up = [
        x for x in returned if any(after_gradient.isdisjoint(y.operands) for y in uses[x].lookups)
    ]
    tables: dict[Value, list[Value]] = {
        x: [] for x in looked_up or written if jnp.issubdtype(x.dtype, jnp.floating)
    }
    for state in (x for x in written if x not in tables):
        owners = [x for x in tables if x.shape[0] == state.shape[0]]
        if owners:
            tables[max(owners, key=lambda x: _likeness(step, x, state))].append(state)
    return Flow(uses, after_gradient, tables)


def _is_number(x: Value) -> bool:
    return x.dtype is not None and jnp.issubdtype(x.dtype, jnp.number)


def _use(operation: Operation, position: int, uses: dict[Value, Uses]) -> tuple[str, list[Value]]:
    """The field of `Uses` for this use of an operand, and the results that are versions of it."""
    name, operands, results = operation.name, operation.operands, operation.results
    own = operands[position]
    if name in _LOOKUPS:
        return "lookups", []
    if name == "slice" and 2 * results[0].shape[0] <= own.shape[0]:
        return "", []
    if name in _FREE:
        return "", results[position : position + 1] if len(results) > 1 else results
    is_kernel = name.startswith("jsparse_") and position < len(results)
    if (places_rows(operation) and position == 0) or is_kernel:
        if results[position].shape == own.shape:
            return "row_writes", [results[position]]
    if name == "dot_general":  # A table may be projected, but a layer's output is no table.
        keeps_rows = position == 0 and operands[1] in uses and operands[1].shape[0] == own.shape[-1]
    elif len(own.shape) == 1 and any(x.source and x.source.name == "dot_general" for x in operands):
        keeps_rows = False  # It is a layer's bias.
    else:
        keeps_rows = name in ("concatenate", "pad", "slice") or (
            results[:1] and results[0].shape == own.shape
        )
    return "whole", results[:1] if keeps_rows else []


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
    """Whether an operand is to the result as a table, or a dense gradient, is to the new table."""
    if operation.name in _LOOKUPS or operation.name == "dot_general":
        return False
    if places_rows(operation):
        return operand is operation.operands[0]
    if operation.name.startswith("jsparse_"):
        return operand in operation.operands[: len(operation.results)]
    sizes = [math.prod(x.shape) for x in operation.results]
    return operation.name == PASS or math.prod(operand.shape) in sizes

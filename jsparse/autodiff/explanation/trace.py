"""Traces a step for `explain`, into one list of operations that know their source lines."""

import dataclasses
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jsparse._core import jaxprs
from jsparse._core.aliases import PyTree, Shape, TreeDef
from jsparse._core.jaxprs import Equation, Frame, Variable
from jsparse._core.slices import is_sparse_or_slices
from jsparse.autodiff.module_state import is_flax_node

# The name of what joins the values inside a call, a loop or a branch to those outside it.
PASS = "pass"
_LIBRARIES = ("jax", "jaxlib", "jsparse", "optax", "flax", "equinox", "keras")
_TRAIN_FOLDER = os.path.join(Path(__file__).parents[2], "train", "")


@dataclasses.dataclass(eq=False)
class Value:
    """An array in the step."""

    shape: Shape
    dtype: np.dtype
    is_zero: bool = False
    source: "Operation | None" = None


@dataclasses.dataclass(eq=False)
class Operation:
    """An equation, with the frames, innermost first, and the scopes of all the calls around it."""

    name: str
    equation: Equation
    operands: list[Value]
    results: list[Value]
    frames: tuple[Frame, ...]
    scopes: str
    is_in_donating_call: bool


class Donation(NamedTuple):
    """The compiled call to which an argument is donated, and its position there."""

    call: Equation
    position: int


@dataclasses.dataclass
class Step:
    """What a step does once its dead code is gone."""

    names: dict[Value, str]  # Of its arguments' arrays, less those inside sparse values.
    inputs: list[Value]
    outputs: list[Value]
    operations: list[Operation]
    donations: dict[Value, Donation]
    shardings: dict[jaxprs.Var, jax.sharding.Sharding]
    place: str  # Where it is defined.


def trace_step(
    step: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: Mapping[str, PyTree]
) -> Step:
    """Calls `step` on tracers, so nothing runs and the arguments stay as they are."""
    if isinstance(step, functools.partial):
        return trace_step(step.func, (*step.args, *args), {**step.keywords, **kwargs})
    arguments = [*args, *kwargs.values()]
    arrays: list[PyTree] = []
    names: list[str | None] = []
    seen: dict[int, PyTree] = {}

    def note(name: str | None, array: PyTree) -> None:
        names.append(name)
        arrays.append(array)

    for name, x in zip([*_positional_names(step, len(args)), *kwargs], arguments, strict=True):
        _map_arrays(note, x, name, seen)

    def on_tracers(*tracers: jax.Array) -> list[jax.Array]:
        remaining, copies = iter(tracers), dict[int, PyTree]()
        own = [_map_arrays(lambda *_: next(remaining), x, None, copies) for x in arguments]
        result = step(*own[: len(args)], **dict(zip(kwargs, own[len(args) :], strict=True)))
        # Flax's steps return nothing, but change their arguments.
        given = {id(x) for x in tracers}
        changed = [x for x in jax.tree.leaves(own) if id(x) not in given]
        return [x for x in (*jax.tree.leaves(result), *changed) if isinstance(x, jax.Array)]

    whole, _ = jaxprs.trace(on_tracers, *arrays)
    inputs = [_value_like(x) for x in whole.invars]
    value_of = dict(zip(whole.invars, inputs, strict=True))
    operations: list[Operation] = []
    return Step(
        names={x: name for x, name in zip(inputs, names, strict=True) if name is not None},
        inputs=inputs,
        outputs=_record(jaxprs.live_part(whole), inputs, operations, None),
        operations=operations,
        donations={
            value_of[variable]: Donation(call, position)
            for call in whole.eqns
            for position, variable in jaxprs.donated_operands(call).items()
            if isinstance(variable, jaxprs.Var) and variable in value_of
        },
        shardings={
            variable: x.sharding
            for variable, x in zip(whole.invars, arrays, strict=True)
            if getattr(x, "sharding", None) is not None and getattr(x, "committed", True)
        },
        place=_place_of_definition(step),
    )


def _positional_names(step: Callable[..., PyTree], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(step).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{i}]" for i in range(count - len(names)))][:count]


def _map_arrays(
    function: Callable[[str | None, PyTree], PyTree],
    node: PyTree,
    name: str | None,
    seen: dict[int, PyTree],
) -> PyTree:
    """Unlike `jax.tree.map`, this keeps a variable that two layers share as one variable."""
    if isinstance(node, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return function(name, node)
    if id(node) in seen:
        return seen[id(node)]
    if not any(hasattr(x, "shape") and x is not node for x in jax.tree.leaves(node)):
        return node  # It may be static, and then be compared by identity.
    tree: TreeDef
    children, tree = jax.tree.flatten_with_path(node, lambda x: x is not node)

    def name_of(path: jax.tree_util.KeyPath) -> str | None:
        key = jax.tree_util.keystr(path)
        is_content = is_flax_node(node) and key == ".value"
        if name is None or is_sparse_or_slices(node):
            return None
        return name if is_content else name + key

    copy = tree.unflatten([_map_arrays(function, x, name_of(path), seen) for path, x in children])
    if is_flax_node(node):
        seen[id(node)] = copy
    return copy


def _value_like(variable: Variable) -> Value:
    kind = jaxprs.type_of(variable)  # A token has no shape.
    shape, dtype = getattr(kind, "shape", ()), getattr(kind, "dtype", np.dtype(bool))
    return Value(shape, dtype, jaxprs.is_literal_zero(variable))


def _record(
    jaxpr: jaxprs.Jaxpr,
    inputs: Sequence[Value],
    operations: list[Operation],
    caller: Operation | None,
) -> list[Value]:
    """Appends a jaxpr's operations, with each loop's body once, and returns its results."""

    def run(equation: Equation, operands: list[Value]) -> list[Value]:
        operands = as_values(operands, equation.invars)
        frames, scopes = tuple(jaxprs.frames_of(equation)), jaxprs.scopes_of(equation)
        donates = bool(jaxprs.donated_operands(equation))
        if caller is not None:  # JAX ignores the donations of an inner call.
            frames, scopes = frames + caller.frames, f"{caller.scopes}/{scopes}"
            donates = caller.is_in_donating_call
        call = Operation(equation.primitive.name, equation, operands, [], frames, scopes, donates)

        def add(name: str, own: Iterable[Value], variables: Sequence[Variable]) -> list[Value]:
            results = [_value_like(x) for x in variables]
            operations.append(
                dataclasses.replace(call, name=name, operands=list(own), results=results)
            )
            for x in results:
                x.source = operations[-1]
            return results

        def passed(own: Sequence[Value], variable: Variable) -> Value:
            is_same = len(own) == 1 and own[0].shape == _value_like(variable).shape
            return own[0] if is_same else add(PASS, own, [variable])[0]

        ends = [
            _record(
                body,
                [passed([x], y) for x, y in zip(operands[first:], body.invars, strict=True)],
                operations,
                call,
            )
            for body, first in jaxprs.bodies_of(equation)
        ]
        if not ends:
            return add(call.name, operands, equation.outvars)
        return [passed(own, x) for x, *own in zip(equation.outvars, *ends, strict=True)]

    def as_values(values: Sequence[object], variables: Sequence[Variable]) -> list[Value]:
        pairs = zip(values, variables, strict=True)
        return [x if isinstance(x, Value) else _value_like(variable) for x, variable in pairs]

    constants = [_value_like(x) for x in jaxpr.constvars]
    return as_values(jaxprs.evaluate(jaxpr, constants, inputs, run), jaxpr.outvars)


def library_of(frame: Frame) -> str | None:
    """The name of the library that a frame is in, or None if it is in the user's code."""
    for name in _LIBRARIES:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and frame.file.startswith(os.path.dirname(file) + os.sep):
            return name
    is_standard = frame.file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return "python" if is_standard and "-packages" not in frame.file else None


def is_in_optimiser(operation: Operation) -> bool:
    """Whether `jsparse.train` makes it."""
    return any(x.file.startswith(_TRAIN_FOLDER) for x in operation.frames)


def place_in(frames: Iterable[Frame]) -> str | None:
    """The file and line of the first frame that is the user's."""
    return next((f"{x.file}:{x.line}" for x in frames if library_of(x) is None), None)


def _place_of_definition(step: Callable[..., PyTree]) -> str:
    code = getattr(inspect.unwrap(step), "__code__", None)
    return "the step" if code is None else f"{code.co_filename}:{code.co_firstlineno}"

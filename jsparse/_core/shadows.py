"""Traces a function so that values which it stores elsewhere can still be used afterwards.

`jax.grad` records a loss in the caller's own program, so a loss may advance a key or note a metric
by a side effect. To rewrite a loss we need a program of its own, whose values end with it. So each
pure operation is recorded in both, and the loss is handed the caller's copy: a *shadow*, which is
dead code unless it was stored.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive, set_current_trace

from jsparse._core.aliases import PyTree
from jsparse._core.jaxprs import (
    Equation,
    Jaxpr,
    Value,
    Variable,
    bind,
    current_trace,
    evaluate,
    is_literal,
    trace_live_code,
    without_dead_equations,
)


class Shadowed(NamedTuple):
    """A function as `trace_live_code` gives it, and the shadows of its variables."""

    jaxpr: Jaxpr
    constants: list[Array]
    rebuild: Callable[[Sequence[Array]], PyTree]
    shadows: dict[Variable, Value]

    def run(self) -> PyTree:
        """The function's result in the caller's program, which already has the shadows."""

        def reuse(equation: Equation, operands: list[Value]) -> list[Value]:
            if equation.outvars and all(x in self.shadows for x in equation.outvars):
                return [self.shadows[x] for x in equation.outvars]
            with equation.ctx.manager:
                return bind(equation, operands)

        return self.rebuild(evaluate(self.jaxpr, self.constants, [], reuse))


def trace_with_shadows(function: Callable[[], PyTree]) -> Shadowed:
    outer, shadows = current_trace(), list[Value]()

    def with_originals() -> tuple[list[Value], PyTree]:
        trace = _Shadowing(outer, current_trace())
        with set_current_trace(trace):
            leaves, tree = jax.tree.flatten(function())
        shadows.extend(shadow for shadow, _ in trace.pairs.values())
        return [*map(trace.original, shadows)], jax.tree.unflatten(
            tree, map(trace.original, leaves)
        )

    # The originals are results only so that their variables can be told.
    jaxpr, constants, rebuild = trace_live_code(with_originals)
    count = len(shadows)
    pairs = zip(jaxpr.outvars[:count], shadows, strict=True)
    return Shadowed(
        *without_dead_equations(jaxpr, constants, dropped_results=count),
        lambda results: rebuild([*shadows, *results])[1],
        {x: shadow for x, shadow in pairs if not is_literal(x)},
    )


def stop_shadowing() -> None:
    """Says that the rest of the function that is being traced stores nothing."""
    if isinstance(trace := current_trace(), _Shadowing):
        trace.is_on = False


def _as_one_operation(name: str) -> Callable[..., PyTree]:
    """A trace's method for what comes with Python functions, which JAX can trace only once."""

    def process(trace: "_Shadowing", *args: Any, **kwargs: Any) -> PyTree:
        containers = []

        def run() -> list[Value]:
            containers.append(getattr(current_trace(), name)(*args, **kwargs))
            return list(containers[0])

        with set_current_trace(trace):
            results = jax.jit(run)()
        # `shard_map` wants its results back in a flat tree of JAX's own.
        return containers[0].update(results) if hasattr(containers[0], "update") else results

    return process


class _Shadowing(jax.core.Trace):
    def __init__(self, outer: Any, inner: Any) -> None:
        super().__init__()
        self._outer, self._inner, self.requires_low = outer, inner, inner.requires_low
        self.is_on = True
        # By the shadow's `id`. The shadow is kept too, so that its `id` is not reused.
        self.pairs: dict[int, tuple[Value, Value]] = {}

    def original(self, value: Value) -> Value:
        return self.pairs.get(id(value), (None, value))[1]

    def stage_value(self, value: Value) -> Value:
        if isinstance(value, jax.core.Tracer):
            return value
        if not self.is_on:
            return self._inner.stage_value(value)
        return self._shadow(self._outer.stage_value(value), self._inner.stage_value(value))

    def process_primitive(
        self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any], /
    ) -> PyTree:
        with set_current_trace(self._inner):
            results = primitive.bind(*map(self.original, operands), **params)
        lacks_shadow = any(getattr(x, "_trace", None) is self._inner for x in operands)
        if (
            not self.is_on
            or lacks_shadow
            or primitive.abstract_eval(*map(jax.typeof, operands), **params)[1]
        ):
            return results  # An effect must happen only once.
        with set_current_trace(self._outer):
            shadows = primitive.bind(*operands, **params)
        if primitive.multiple_results:
            return [*map(self._shadow, shadows, results)]
        return self._shadow(shadows, results)

    def _shadow(self, shadow: Value, original: Value) -> Value:
        if not all(isinstance(x, jax.core.Tracer) for x in (shadow, original)):
            return shadow
        self.pairs[id(shadow)] = shadow, original
        return shadow

    process_call = _as_one_operation("process_call")
    process_custom_jvp_call = _as_one_operation("process_custom_jvp_call")
    process_custom_vjp_call = _as_one_operation("process_custom_vjp_call")
    process_shard_map = _as_one_operation("process_shard_map")

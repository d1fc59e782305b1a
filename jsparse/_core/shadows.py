"""Traces a function so that values which it stores elsewhere can still be used afterwards.

`jax.grad` records a loss in the caller's own program, so a loss may advance a key or note a metric
by a side effect. To rewrite a loss we need a program of its own, whose values end with it. So each
pure operation is recorded in both, and the loss is handed the caller's copy: a *shadow*, which is
dead code unless it was stored.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, set_current_trace

from jsparse._core.aliases import PyTree, SameTree
from jsparse._core.jaxprs import Value, current_trace


def with_shadows(function: Callable[[], SameTree]) -> Callable[[], SameTree]:
    """The same function, to be traced on its own inside the program that is being traced now."""
    outer = current_trace()

    def shadowed() -> SameTree:
        trace = _Shadowing(outer, current_trace())
        with set_current_trace(trace):
            leaves, tree = jax.tree.flatten(function())
        return jax.tree.unflatten(tree, map(trace.original, leaves))

    return shadowed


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
        # By the shadow's `id`. The shadow is kept too, so that its `id` is not reused.
        self._originals: dict[int, tuple[Value, Value]] = {}

    def original(self, value: Value) -> Value:
        return self._originals.get(id(value), (None, value))[1]

    def stage_value(self, value: Value) -> Value:
        if isinstance(value, jax.core.Tracer):
            return value
        return self._shadow(self._outer.stage_value(value), self._inner.stage_value(value))

    def process_primitive(
        self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any], /
    ) -> PyTree:
        with set_current_trace(self._inner):
            results = primitive.bind(*map(self.original, operands), **params)
        lacks_shadow = any(getattr(x, "_trace", None) is self._inner for x in operands)
        if lacks_shadow or primitive.abstract_eval(*map(jax.typeof, operands), **params)[1]:
            return results  # An effect must happen only once.
        with set_current_trace(self._outer):
            shadows = primitive.bind(*operands, **params)
        if primitive.multiple_results:
            return [*map(self._shadow, shadows, results)]
        return self._shadow(shadows, results)

    def _shadow(self, shadow: Value, original: Value) -> Value:
        if not isinstance(shadow, jax.core.Tracer):
            return shadow
        self._originals[id(shadow)] = shadow, original
        return shadow

    process_call = _as_one_operation("process_call")
    process_custom_jvp_call = _as_one_operation("process_custom_jvp_call")
    process_custom_vjp_call = _as_one_operation("process_custom_vjp_call")
    process_shard_map = _as_one_operation("process_shard_map")

"""Moves the casts, scalings and slices of a table to after its lookups.

It works on the forward and the backward pass together, once JAX has differentiated, so every
custom derivative has had its say. As in `rewrite.py`, the whole arrays are still traced, and those
that nothing else needs are dead code afterwards.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jsparse._core.aliases import SameTree
from jsparse._core.dependencies import is_widened_in_loops
from jsparse._core.jaxprs import (
    Equation,
    Jaxpr,
    Variable,
    at_source_of,
    bind,
    evaluate,
    forwarded_operands,
    is_inlined,
    is_literal,
    opened,
    rewritable_jaxprs,
    run_instead,
    type_of,
    whole_operands,
    without_dead_code,
)
from jsparse._core.shadows import trace_with_shadows
from jsparse.autodiff.views import (
    View,
    costs_the_table,
    look_up,
    looked_up_positions,
    viewed_position,
)

# For each constant and input of a jaxpr: None if it is no view, else whether it is costly to make.
_Costs = tuple[bool | None, ...]
_Views = list[View | None]


def with_deferred_changes(function: Callable[[], SameTree]) -> SameTree:
    """Calls a function under `jit`. Each float array that it closes over is taken for a table."""
    jaxpr, constants, rebuild, _ = traced = trace_with_shadows(function)
    is_table = [_can_be_table(x) for x in jaxpr.constvars]
    plan = _Plan(jaxpr, tuple(False if x else None for x in is_table), {})
    if not plan.defers:
        return traced.run()
    views = [View(x) if own else None for x, own in zip(constants, is_table, strict=True)]
    return rebuild(without_dead_code(lambda: _evaluate(plan, constants, views)[0]))


def _can_be_table(variable: Variable) -> bool:
    aval = type_of(variable)
    has_rows = bool(getattr(aval, "shape", ())) and aval.size != 0
    return has_rows and jnp.issubdtype(aval.dtype, jnp.floating)


class _Plan:
    """Which of a jaxpr's variables are views, and which equations must therefore change."""

    def __init__(
        self, jaxpr: Jaxpr, costs: _Costs, known: dict[tuple[int, _Costs], "_Plan"]
    ) -> None:
        self.jaxpr, self._known = jaxpr, known
        inputs = zip([*jaxpr.constvars, *jaxpr.invars], costs, strict=True)
        self._is_costly: dict[Variable, bool] = {x: cost for x, cost in inputs if cost is not None}
        # These are by the equation's `id`, and hold positions among its operands.
        self.viewed: dict[int, int] = {}
        self.looked_up: dict[int, list[int]] = {}
        self.entered: dict[int, tuple[Sequence[int | None], list[_Plan]]] = {}
        self.forwarded: dict[int, dict[int, int]] = {}  # Also by the position of the result.
        self.defers = False
        for equation in jaxpr.eqns:
            own = [self._cost(x) for x in equation.invars]
            if any(cost is not None for cost in own):
                self._add(equation, own)
        self.out_costs = [self._cost(x) for x in jaxpr.outvars]

    def _cost(self, variable: Variable) -> bool | None:
        return None if is_literal(variable) else self._is_costly.get(variable)

    def _add(self, equation: Equation, costs: list[bool | None]) -> None:
        if rewritable_jaxprs(equation):
            return self._add_nested(equation, costs)
        position = viewed_position(equation)
        cost = None if position is None else costs[position]
        if position is not None and cost is not None and _can_be_table(equation.outvars[0]):
            self.viewed[id(equation)] = position
            self._is_costly[equation.outvars[0]] = cost or costs_the_table(equation)
        is_xla = equation.primitive.name in ("gather", "dynamic_slice")
        positions = [
            i
            for i in looked_up_positions(equation)
            if costs[i] is not None
            and (costs[i] or (is_xla and is_widened_in_loops(type_of(equation.invars[i]).dtype)))
        ]
        if positions:
            self.looked_up[id(equation)], self.defers = positions, True

    def _add_nested(self, equation: Equation, costs: list[bool | None]) -> None:
        for result, operand in forwarded_operands(equation).items():
            if (cost := costs[operand]) is not None:
                self.forwarded.setdefault(id(equation), {})[result] = operand
                self._is_costly[equation.outvars[result]], self.defers = cost, True
        positions = whole_operands(equation)
        passed = tuple(None if i is None else costs[i] for i in positions)
        plans = []
        for jaxpr, constants in map(opened, rewritable_jaxprs(equation)):
            key = id(jaxpr), (None,) * len(constants) + passed
            if key not in self._known:
                self._known[key] = _Plan(jaxpr, key[1], self._known)
            plans.append(self._known[key])
        results = zip(equation.outvars, plans[0].out_costs, strict=True)
        returned = {x: cost for x, cost in results if cost is not None and is_inlined(equation)}
        defers = any(plan.defers for plan in plans)
        if defers or returned:
            self.entered[id(equation)] = positions, plans
            self._is_costly.update(returned.items())
            self.defers |= defers


def _evaluate(
    plan: _Plan, constants: Sequence[Array], given: _Views, *inputs: Array
) -> tuple[list[Array], _Views]:
    """The results and their views. `given` has those of the inputs, after any of the constants."""
    jaxpr = plan.jaxpr
    pairs = zip(reversed([*jaxpr.constvars, *jaxpr.invars]), reversed(given), strict=False)
    views: dict[Variable, View] = {x: view for x, view in pairs if view is not None}

    def view_of(variable: Variable) -> View | None:
        return None if is_literal(variable) else views.get(variable)

    def run(equation: Equation, operands: list[Array]) -> list[Array]:
        results = compute(equation, operands)
        for result, operand in plan.forwarded.get(id(equation), {}).items():
            results[result] = operands[operand]
            views[equation.outvars[result]] = views[equation.invars[operand]]
        return results

    def compute(equation: Equation, operands: list[Array]) -> list[Array]:
        key = id(equation)
        if (position := plan.viewed.get(key)) is not None:
            view = views[equation.invars[position]]
            with equation.ctx.manager:
                views[equation.outvars[0]] = view.then(equation, position, operands)
        if key in plan.looked_up:
            read = {i: views[equation.invars[i]] for i in plan.looked_up[key]}
            with equation.ctx.manager, at_source_of(equation):
                return look_up(equation, operands, read)
        if key not in plan.entered:
            with equation.ctx.manager:
                return bind(equation, operands)
        positions, plans = plan.entered[key]
        passed = [None if i is None else view_of(equation.invars[i]) for i in positions]
        bodies = [
            functools.partial(_evaluate_body, own, opened(body)[1], is_inlined(equation))
            for own, body in zip(plans, rewritable_jaxprs(equation), strict=True)
        ]
        with equation.ctx.manager, at_source_of(equation):
            results, returned = run_instead(equation, bodies, operands, passed)
        views.update((x, own) for x, own in zip(equation.outvars, returned, strict=False) if own)
        return results

    return evaluate(jaxpr, constants, inputs, run), [view_of(x) for x in jaxpr.outvars]


def _evaluate_body(
    plan: _Plan, constants: Sequence[Array], returns_views: bool, given: _Views, *inputs: Array
) -> tuple[list[Array], _Views]:
    results, views = _evaluate(plan, constants, given, *inputs)
    return results, views if returns_views else []

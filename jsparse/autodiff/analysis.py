"""Finds the values of a backward pass that are sums of whole rows scattered into zeros.

A variable is *row-sparse* if it equals some such scatters plus a plain sum of its jaxpr's inputs.
Its *form* is the tuple of those inputs' positions, or None if it is dense. A gradient can be
returned as `IndexedSlices` when its form is ().
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jsparse._core.jaxprs import (
    AnyJaxpr,
    Equation,
    Jaxpr,
    Variable,
    count_scan_operands,
    is_literal,
    is_literal_zero,
    opened,
    rewritable_jaxprs,
    scatter_height,
    type_of,
)
from jsparse.kernels.products.kernel import spmm_kernel

SPMM = spmm_kernel.primitive.name
SUMS_OVER_DEVICES = ("psum", "psum_invariant")
_SUMS = ("add_any", "add")
_IDENTITIES = ("pvary", "copy", "sharding_constraint", "reshard")
_KEEP_ZEROS = ("broadcast_in_dim", "convert_element_type", "reshape", *_IDENTITIES)
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum")

Form = tuple[int, ...] | None


class Analyses:
    """The analysis of each jaxpr that has been met."""

    def __init__(self) -> None:
        self._known: dict[int, Analysis] = {}

    def of(self, jaxpr: AnyJaxpr) -> "Analysis":
        jaxpr, _ = opened(jaxpr)
        if id(jaxpr) not in self._known:
            self._known[id(jaxpr)] = Analysis(jaxpr, self)
        return self._known[id(jaxpr)]


class Analysis:
    """For one jaxpr, each row-sparse variable's form, and its `addends`: what it is a sum of."""

    def __init__(self, jaxpr: Jaxpr, analyses: Analyses) -> None:
        self.jaxpr, self._analyses = jaxpr, analyses
        self.addends: dict[Variable, Sequence[Variable]] = {}
        self._forms: dict[Variable, tuple[int, ...]] = {x: (i,) for i, x in enumerate(jaxpr.invars)}
        self._zeros: set[Variable] = set()
        for equation in jaxpr.eqns:
            if equation.primitive.name in _KEEP_ZEROS and self.is_zero(equation.invars[0]):
                self._zeros.add(equation.outvars[0])
            for position, result in enumerate(equation.outvars):
                aval = type_of(result)
                if not getattr(aval, "shape", ()) or not jnp.issubdtype(aval.dtype, jnp.floating):
                    continue
                addends = [] if result in self._zeros else self._addends(equation, position)
                if addends is not None and all(self.form(x) is not None for x in addends):
                    self.addends[result] = addends
                    self._forms[result] = tuple(i for x in addends for i in self._forms[x])
        self.out_forms = [self.form(x) for x in jaxpr.outvars]

    def form(self, variable: Variable) -> Form:
        return None if is_literal(variable) else self._forms.get(variable)

    def is_zero(self, variable: Variable) -> bool:
        return is_literal_zero(variable) if is_literal(variable) else variable in self._zeros

    def _addends(self, equation: Equation, position: int) -> Sequence[Variable] | None:
        name, operands = equation.primitive.name, equation.invars
        result = type_of(equation.outvars[position])
        if name in _SUMS and all(type_of(x).shape == result.shape for x in operands):
            return operands
        if name in _IDENTITIES:
            return [operands[position]]
        if name == "convert_element_type" and jnp.issubdtype(
            type_of(operands[0]).dtype, jnp.floating
        ):
            return operands
        if name == "scatter-add" and scatter_height(equation) is not None:
            return operands[:1]
        if self._places_rows(equation):
            return []
        if (operand := self._transformed_operand(equation, position)) is not None:
            # Its rows are changed here, so none of them may come from the jaxpr's inputs.
            return [operand] if self.form(operand) == () else None
        return self._addends_of_nested(equation, position)

    def _places_rows(self, equation: Equation) -> bool:
        name, operands = equation.primitive.name, equation.invars
        if name == "dynamic_update_slice":
            row_shapes = {type_of(x).shape[1:] for x in operands[:2]}
            return self.is_zero(operands[0]) and len(row_shapes) == 1
        if name == "pad":
            (low, high, _), *others = equation.params["padding_config"]
            return self.is_zero(operands[1]) and low >= 0 and high >= 0 and not np.any(others)
        return name == SPMM

    def _transformed_operand(self, equation: Equation, position: int) -> Variable | None:
        """The operand whose rows this equation scales, reshapes or sums over devices."""
        name, operands, params = equation.primitive.name, equation.invars, equation.params
        if name == "neg" or (name in ("mul", "div") and type_of(operands[1]).ndim == 0):
            return operands[0]
        if name == "mul" and type_of(operands[0]).ndim == 0:
            return operands[1]
        if name in RESHAPES and not (name == "reshape" and params["dimensions"]):
            before, after = type_of(operands[0]), type_of(equation.outvars[0])
            keeps_rows = before.shape[:1] == after.shape[:1] and before.size == after.size
            return operands[0] if keeps_rows else None
        if name in SUMS_OVER_DEVICES and not params.get("axis_index_groups"):
            return operands[position] if all(isinstance(x, str) for x in params["axes"]) else None
        return None

    def _addends_of_nested(self, equation: Equation, position: int) -> Sequence[Variable] | None:
        name, operands, params = equation.primitive.name, equation.invars, equation.params
        forms = [
            self._analyses.of(jaxpr).out_forms[position] for jaxpr in rewritable_jaxprs(equation)
        ]
        if not forms or forms[0] is None or any(form != forms[0] for form in forms):
            return None
        if name == "shard_map":
            return [] if forms[0] == () and not any(params["out_specs"][position]) else None
        if name == "scan":  # A carry that is only ever added to.
            constants, carries = count_scan_operands(equation)
            is_total = position < carries and forms[0] == (constants + position,)
            return [operands[constants + position]] if is_total else None
        return [operands[i + (name == "cond")] for i in forms[0]]

    def culprit(self, variable: Variable) -> Equation | None:
        """The equation that makes a dense variable dense, or None if there is no single one."""
        equation = next((e for e in self.jaxpr.eqns if any(x is variable for x in e.outvars)), None)
        if equation is None:
            return None
        position = [x is variable for x in equation.outvars].index(True)
        for inner in map(self._analyses.of, rewritable_jaxprs(equation)):
            if inner.out_forms[position] is None:
                return inner.culprit(inner.jaxpr.outvars[position]) or equation
        suspects = self._addends(equation, position)
        if suspects is None:
            operand = self._transformed_operand(equation, position)
            suspects = [] if operand is None else [operand]
        dense = [x for x in suspects if self.form(x) is None]
        return (self.culprit(dense[0]) if dense else None) or equation

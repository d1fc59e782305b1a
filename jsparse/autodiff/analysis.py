"""Finds the values of a backward pass that are sums of whole rows scattered into zeros.

A variable is *row-sparse* if it equals some such scatters plus a plain sum of its jaxpr's inputs.
Its *form* is the tuple of those inputs' positions, or None if it is dense. A gradient can be
returned as `IndexedSlices` when its form is ().
"""

from collections.abc import Iterator, Sequence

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
    whole_operands,
)
from jsparse._core.mesh import axes_of
from jsparse.autodiff.selections import PLACE, PLACEMENTS
from jsparse.kernels.products.gradients import gradients_kernel
from jsparse.kernels.products.kernel import spmm_kernel

SPMM, GRADIENTS = spmm_kernel.primitive.name, gradients_kernel.primitive.name
PRODUCTS = (SPMM, GRADIENTS)  # The last result of each is a sum of rows.
SUMS_OVER_DEVICES = ("psum", "psum_invariant")
_SUMS = ("add_any", "add")
IDENTITIES = ("pvary", "copy", "sharding_constraint", "reshard")
_KEEP_ZEROS = ("broadcast_in_dim", "convert_element_type", "reshape", *IDENTITIES)
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum")
SCALINGS = ("mul", "div", "neg")
# A slice up to this height may be of a table of positions, which a model rightly reads whole.
_MOST_POSITIONS = 2**16

Form = tuple[int, ...] | None


def scaled_position(equation: Equation) -> int | None:
    """For one of the `SCALINGS`, the operand that it scales, if the other is a scalar."""
    name, ranks = equation.primitive.name, [type_of(x).ndim for x in equation.invars]
    if name == "neg" or ranks[1] == 0:
        return 0
    return 1 if name == "mul" and ranks[0] == 0 else None


def reshapes_rows(equation: Equation) -> bool:
    """Whether it changes nothing but the shape of each row."""
    name = equation.primitive.name
    if name not in RESHAPES or (name == "reshape" and equation.params["dimensions"]):
        return False
    before, after = type_of(equation.invars[0]), type_of(equation.outvars[0])
    return before.shape[:1] == after.shape[:1] and before.size == after.size


class Analyses:
    """The analysis of each jaxpr that has been met."""

    def __init__(self, is_eager: bool = False) -> None:
        self.is_eager = is_eager  # Whether the jaxprs will be run one equation at a time.
        self._known: dict[tuple[int, tuple[int, ...]], Analysis] = {}

    def of(self, jaxpr: AnyJaxpr, sparse_inputs: tuple[int, ...] = ()) -> "Analysis":
        """The inputs at the positions `sparse_inputs` are known to have the form ()."""
        jaxpr, _ = opened(jaxpr)
        key = id(jaxpr), sparse_inputs
        if key not in self._known:
            self._known[key] = Analysis(jaxpr, sparse_inputs, self)
        return self._known[key]


class Analysis:
    """For one jaxpr, each row-sparse variable's form, and its `addends`: what it is a sum of.

    `dots` has the scalars that are the sum of a row-sparse variable times another, with those two.
    The gradient of a table's learned scale is one.
    """

    def __init__(self, jaxpr: Jaxpr, sparse_inputs: tuple[int, ...], analyses: Analyses) -> None:
        self.jaxpr, self._analyses, self.is_eager = jaxpr, analyses, analyses.is_eager
        self.addends: dict[Variable, Sequence[Variable]] = {}
        self.dots: dict[Variable, tuple[Variable, Variable]] = {}
        self.has_dots = False  # Here, or in a jaxpr inside.
        self._forms: dict[Variable, tuple[int, ...]] = {
            x: () if i in sparse_inputs else (i,) for i, x in enumerate(jaxpr.invars)
        }
        self._zeros: set[Variable] = set()
        self._makers: dict[Variable, tuple[Equation, int]] = {}
        self._inner: dict[int, list[Analysis]] = {}
        for equation in jaxpr.eqns:
            if equation.primitive.name in _KEEP_ZEROS and self.is_zero(equation.invars[0]):
                self._zeros.add(equation.outvars[0])
            if factors := self._factors_of_dot(equation):
                self.dots[equation.outvars[0]] = factors
            self.has_dots |= bool(factors) or any(x.has_dots for x in self.inside(equation))
            for position, result in enumerate(equation.outvars):
                self._makers[result] = equation, position
                aval = type_of(result)
                if not getattr(aval, "shape", ()) or not jnp.issubdtype(aval.dtype, jnp.floating):
                    continue
                addends = [] if result in self._zeros else self._addends(equation, position)
                if addends is not None and all(self.form(x) is not None for x in addends):
                    self.addends[result] = addends
                    self._forms[result] = tuple(i for x in addends for i in self._forms[x])
        self.out_forms = [self.form(x) for x in jaxpr.outvars]

    def passed_inside(self, equation: Equation) -> dict[int, Variable]:
        """The row-sparse operands that its jaxprs get, by their position as inputs of those."""
        positions = [] if equation.primitive.name == "shard_map" else whole_operands(equation)
        operands = {n: equation.invars[i] for n, i in enumerate(positions) if i is not None}
        return {n: x for n, x in operands.items() if self.form(x) == ()}

    def inside(self, equation: Equation) -> list["Analysis"]:
        """The analyses of an equation's rewritable jaxprs."""
        if id(equation) not in self._inner:
            jaxprs = rewritable_jaxprs(equation)
            passed = tuple(self.passed_inside(equation)) if jaxprs else ()
            self._inner[id(equation)] = [self._analyses.of(x, passed) for x in jaxprs]
        return self._inner[id(equation)]

    def form(self, variable: Variable) -> Form:
        return None if is_literal(variable) else self._forms.get(variable)

    def is_zero(self, variable: Variable) -> bool:
        return is_literal_zero(variable) if is_literal(variable) else variable in self._zeros

    def _addends(self, equation: Equation, position: int) -> Sequence[Variable] | None:
        name, operands = equation.primitive.name, equation.invars
        result = type_of(equation.outvars[position])
        if name in _SUMS and all(type_of(x).shape == result.shape for x in operands):
            return operands
        if name in IDENTITIES:
            return [operands[position]]
        is_cast = name == "convert_element_type"
        if is_cast and jnp.issubdtype(type_of(operands[0]).dtype, jnp.floating):
            return operands
        if name == "scatter-add" and scatter_height(equation) is not None:
            return operands[:1]
        if name in PRODUCTS:
            return [] if position == len(equation.outvars) - 1 else None
        if self._is_placement(equation):
            rows = operands[PLACEMENTS[name]]
            if self.form(rows) == ():  # Only some rows of the slice were looked up.
                return [rows]
            is_split = name == PLACE and any(axes_of(result))  # No device may get it whole.
            return None if is_split else []
        if (operand := self._transformed_operand(equation, position)) is not None:
            # Its rows are changed here, so none of them may come from the jaxpr's inputs.
            return [operand] if self.form(operand) == () else None
        return self._addends_of_nested(equation, position)

    def _is_placement(self, equation: Equation) -> bool:
        """Whether it puts whole rows among zeros, which is the transpose of a slice."""
        name, operands = equation.primitive.name, equation.invars
        if name == "dynamic_update_slice":
            row_shapes = {type_of(x).shape[1:] for x in operands[:2]}
            return self.is_zero(operands[0]) and len(row_shapes) == 1
        if name == "pad":
            (low, high, _), *others = equation.params["padding_config"]
            return self.is_zero(operands[1]) and low >= 0 and high >= 0 and not np.any(others)
        return name == PLACE

    def _factors_of_dot(self, equation: Equation) -> tuple[Variable, Variable] | None:
        if equation.primitive.name != "reduce_sum" or type_of(equation.outvars[0]).ndim:
            return None
        summed = equation.invars[0]
        product, _ = (None, 0) if is_literal(summed) else self._makers.get(summed, (None, 0))
        if product is None or product.primitive.name != "mul":
            return None
        a, b = product.invars
        if type_of(a).shape != type_of(b).shape or type_of(a).dtype != type_of(b).dtype:
            return None
        return (a, b) if self.form(a) == () else (b, a) if self.form(b) == () else None

    def _transformed_operand(self, equation: Equation, position: int) -> Variable | None:
        """The operand whose rows this equation scales, reshapes or sums over devices."""
        name, operands, params = equation.primitive.name, equation.invars, equation.params
        if name in SCALINGS:
            return None if (scaled := scaled_position(equation)) is None else operands[scaled]
        if reshapes_rows(equation):
            return operands[0]
        if name in SUMS_OVER_DEVICES and not params.get("axis_index_groups"):
            return operands[position] if all(isinstance(x, str) for x in params["axes"]) else None
        return None

    def _addends_of_nested(self, equation: Equation, position: int) -> Sequence[Variable] | None:
        name, operands, params = equation.primitive.name, equation.invars, equation.params
        forms = [inner.out_forms[position] for inner in self.inside(equation)]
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
        if is_literal(variable) or variable not in self._makers:
            return None
        equation, position = self._makers[variable]
        for inner in self.inside(equation):
            if inner.out_forms[position] is None:
                return inner.culprit(inner.jaxpr.outvars[position]) or equation
        suspects = self._addends(equation, position)
        if suspects is None:
            operand = self._transformed_operand(equation, position)
            suspects = [] if operand is None else [operand]
        dense = [x for x in suspects if self.form(x) is None]
        return (self.culprit(dense[0]) if dense else None) or equation

    def large_slice(self, variable: Variable) -> Equation | None:
        """What gives a row-sparse variable all rows of a slice that is as large as a table."""
        return next((x for x in self._large_slices(variable) if not isinstance(x, int)), None)

    def _large_slices(self, variable: Variable) -> Iterator[Equation | int]:
        """Also yields the positions of the inputs that it has rows of."""
        pending, seen = [variable], set()
        while pending:
            if (variable := pending.pop()) in seen:
                continue
            seen.add(variable)
            if variable not in self._makers:
                yield [x is variable for x in self.jaxpr.invars].index(True)
                continue
            equation, position = self._makers[variable]
            pending += self.addends[variable]
            if not self.addends[variable] and self._places_a_table(equation):
                yield equation
            for inner in self.inside(equation):
                passed = self.passed_inside(equation)
                for found in inner._large_slices(inner.jaxpr.outvars[position]):
                    if not isinstance(found, int):
                        yield found
                    elif found in passed:
                        pending.append(passed[found])

    def _places_a_table(self, equation: Equation) -> bool:
        """A table of a collection, most of a tall array, or a slice in which rows are looked up."""
        name = equation.primitive.name
        if name not in PLACEMENTS:
            return False
        rows, height = equation.invars[PLACEMENTS[name]], type_of(equation.outvars[0]).shape[0]
        is_most = type_of(rows).shape[0] > max(_MOST_POSITIONS, height // 2)
        return name == PLACE or is_most or self._has_lookups(rows)

    def _has_lookups(self, variable: Variable) -> bool:
        """Whether a scatter leads to it through operations that keep its number of rows."""
        pending, seen, height = [variable], set(), type_of(variable).shape[:1]
        while pending:
            variable = pending.pop()
            if is_literal(variable) or variable in seen or variable not in self._makers:
                continue
            seen.add(variable)
            equation, position = self._makers[variable]
            if equation.primitive.name in ("scatter-add", *PRODUCTS) or any(
                inner._has_lookups(inner.jaxpr.outvars[position]) for inner in self.inside(equation)
            ):
                return True
            if equation.primitive.name != "dot_general":  # Beyond it are a layer's activations.
                shapes = [getattr(type_of(x), "shape", ()) for x in equation.invars]
                pending += [
                    x for x, s in zip(equation.invars, shapes, strict=True) if s[:1] == height
                ]
        return False

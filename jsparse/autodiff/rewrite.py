"""Evaluates a backward pass, and beside each row-sparse value the rows that it consists of.

The dense values are still traced. Those that nothing else needs are dead code afterwards.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree, SameTree, Shape
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import PADDING, in_range
from jsparse._core.jaxprs import (
    Equation,
    Variable,
    bind,
    evaluate,
    is_call,
    is_control_flow,
    opened,
    rewritable_jaxprs,
    run_instead,
    scatter_height,
    type_of,
    work_of,
)
from jsparse._core.mesh import MeshAxes, placed_as, whole
from jsparse._core.slices import IndexedSlices, RowTerms, concatenate_terms
from jsparse.autodiff.analysis import (
    GRADIENTS,
    RESHAPES,
    SCALINGS,
    SPMM,
    SUMS_OVER_DEVICES,
    Analysis,
)
from jsparse.autodiff.selections import PLACEMENTS, rows_in_array, rows_of_windows
from jsparse.autodiff.views import is_worth_reading_by_row
from jsparse.kernels.products.kernel import sddmm, spmm
from jsparse.kernels.products.pattern import Pattern, fold_batch
from jsparse.ops.tensor.ordering import coalesce

Parts = list[RowTerms]
Evaluated = tuple[list[Array], list[Parts]]


def evaluate_with_parts(
    analysis: Analysis,
    constants: Sequence[Array],
    wanted: Sequence[int],
    given: dict[int, Parts],
    *inputs: Array,
) -> Evaluated:
    """A jaxpr's outputs, and the parts of each `wanted` one.

    `given` has the parts of some inputs, by position. The caller adds those of the other inputs.
    """
    jaxpr = analysis.jaxpr
    needed = {jaxpr.outvars[i] for i in wanted} | {x for x, _ in analysis.dots.values()}

    def is_entered(equation: Equation) -> bool:
        is_needed = not needed.isdisjoint(equation.outvars)
        return any(is_needed or inner.has_dots for inner in analysis.inside(equation))

    for equation in reversed(jaxpr.eqns):
        if is_entered(equation):
            needed.update(analysis.passed_inside(equation).values())
        for result in needed.intersection(equation.outvars):
            needed.update(analysis.addends[result])
    parts: dict[Variable, Parts] = {x: given.get(i, []) for i, x in enumerate(jaxpr.invars)}
    factors = {x for _, x in analysis.dots.values()}
    values: dict[Variable, Array] = {}

    def run(equation: Equation, operands: list[Array]) -> list[Array]:
        positions = [i for i, x in enumerate(equation.outvars) if x in needed]
        if factors and equation.primitive.name == "mul":
            pairs = zip(equation.invars, operands, strict=True)
            values.update((x, value) for x, value in pairs if type_of(x).ndim and x in factors)
        with equation.ctx.manager:
            if is_entered(equation):
                passed = {i: parts[x] for i, x in analysis.passed_inside(equation).items()}
                results, new = _evaluate_nested(equation, analysis, positions, passed, operands)
            else:
                plain = _compiled_once(functools.partial(bind, equation), equation, analysis)
                results, new = plain(operands), [[] for _ in positions]
            for position, own in zip(positions, new, strict=True):
                result = equation.outvars[position]
                addends = analysis.addends[result]
                inherited = _transformed(equation, operands, [p for x in addends for p in parts[x]])
                is_shifted = bool(addends) and equation.primitive.name in PLACEMENTS
                parts[result] = inherited + own
                parts[result] += [] if is_shifted else _placed_rows(equation, operands)
            if equation.outvars and (dot := analysis.dots.get(equation.outvars[0])):
                results = [_dot(parts[dot[0]], values[dot[1]], results[0])]
        return results

    return evaluate(jaxpr, constants, inputs, run), [parts[jaxpr.outvars[i]] for i in wanted]


def _placed_rows(equation: Equation, operands: list[Array]) -> Parts:
    """The rows that an equation adds of its own. On a mesh, every device gets all of them."""
    name = equation.primitive.name
    if name == "scatter-add":
        return [_scattered_rows(equation, whole(operands[1]), whole(operands[2]))]
    if name in PLACEMENTS:
        rows = whole(operands[PLACEMENTS[name]])
        ids = rows_in_array(equation, operands, jnp.arange(len(rows), dtype=np.int32))
        return [RowTerms(ids, rows)]
    if name == SPMM:
        weights, x, pattern = equation.params["tree"].unflatten(operands)
        return [_product_rows(weights, x, pattern, type_of(equation.outvars[0]).shape[0])]
    if name == GRADIENTS:
        cotangent, weights, x, pattern = equation.params["tree"].unflatten(operands)
        return [_product_rows(weights, cotangent, pattern.transposed(), len(x))]
    return []


def _scattered_rows(equation: Equation, index: Array, updates: Array) -> RowTerms:
    numbers, height = equation.params["dimension_numbers"], scatter_height(equation) or 0
    num_rows, *row_shape = type_of(equation.outvars[0]).shape
    ids, is_inside = rows_of_windows(index, numbers.scatter_dims_to_operand_dims, height, num_rows)
    if equation.params["mode"] != lax.GatherScatterMode.CLIP:  # A window out of range is dropped.
        ids = jnp.where(is_inside, ids, PADDING)
    window = numbers.update_window_dims
    rows = jnp.moveaxis(updates, window, range(-len(window), 0))
    return RowTerms(ids.reshape(ids.size), rows.reshape(ids.size, *row_shape))


def _product_rows(weights: Array | None, x: Array, pattern: Pattern, num_rows: int) -> RowTerms:
    weights, pattern = whole((weights, Pattern(pattern.rows, pattern.cols)))
    ids, sources = pattern.spelled_out()
    is_entry = in_range(ids, num_rows) & in_range(sources, len(x))
    if weights is not None:
        weights = jnp.where(is_entry, weights, 0)
    ids = jnp.where(is_entry, ids, PADDING)
    if len(x) > 2 * pattern.capacity:  # `x` is itself a table, which the gradient must not carry.
        return RowTerms(ids, whole(spmm(weights, x, Pattern(None, sources), pattern.capacity)))
    return RowTerms(ids, whole(x), pattern.cols, weights)


def _dot(parts: Parts, table: Array, dense: Array) -> Array:
    """The sum of the parts times a table, or else `dense`, which is the same from whole arrays."""
    if not parts or not is_worth_reading_by_row(sum(len(x.ids) for x in parts), len(table)):
        return dense
    ids, values, sources, weights = concatenate_terms(parts)
    dots = sddmm(values.astype(accumulator_dtype(table.dtype)), table, Pattern(sources, ids))
    if weights is not None:
        dots = whole(dots) * weights.astype(dots.dtype)
    return placed_as(dots.sum().astype(dense.dtype), jax.typeof(dense))


def _transformed(equation: Equation, operands: list[Array], parts: Parts) -> Parts:
    """What an equation makes of the rows of its operands."""
    name, result = equation.primitive.name, type_of(equation.outvars[0])
    if not parts or name not in ("convert_element_type", *SCALINGS):
        return [_moved(equation, operands, part) for part in parts]
    before = max((type_of(x) for x in equation.invars), key=lambda x: x.ndim).dtype
    may_round = name in ("mul", "div") or (name != "neg" and before != result.dtype)
    if may_round and _has_short_range(result.dtype):
        # Each term might vanish, or overflow, where the row's sum does not.
        parts = [_summed_by_row(parts, result.shape)]
    return [_computed(equation, operands, before, part) for part in parts]


def _has_short_range(dtype: np.dtype) -> bool:
    return jnp.finfo(dtype).maxexp < jnp.finfo(np.float32).maxexp


def _summed_by_row(parts: Parts, shape: Shape) -> RowTerms:
    return coalesce(IndexedSlices._from_terms(concatenate_terms(parts), shape))._terms


def _computed(
    equation: Equation, operands: list[Array], dtype: np.dtype, part: RowTerms
) -> RowTerms:
    """Casts or scales rows, and rounds them as JAX would round their dense sum, of `dtype`.

    The values may be wider than `dtype`, as those of a mean are.
    """
    name, after = equation.primitive.name, type_of(equation.outvars[0]).dtype
    if name == "neg":
        return part._replace(values=-part.values)
    if name == "convert_element_type" and dtype == after:
        return part
    is_widened = _has_short_range(dtype) and not _has_short_range(after)
    values = (part.values if is_widened else part.values.astype(dtype)).astype(after)
    if name != "convert_element_type":
        scalar = jnp.asarray(min(operands, key=jnp.ndim)).astype(after)
        values = values * scalar if name == "mul" else values / scalar
    weights = None if part.weights is None else part.weights.astype(accumulator_dtype(after))
    return part._replace(values=values, weights=weights)


def _moved(equation: Equation, operands: list[Array], part: RowTerms) -> RowTerms:
    name, values = equation.primitive.name, part.values
    if name in PLACEMENTS:
        return part._replace(ids=rows_in_array(equation, operands, part.ids))
    if name in RESHAPES:
        return part._replace(
            values=values.reshape(len(values), *type_of(equation.outvars[0]).shape[1:])
        )
    if name == "reshard":  # It may switch between automatic and explicit axes.
        replicated = type_of(equation.outvars[0]).sharding.update(spec=jax.P())
        is_same_mesh = replicated.mesh == type_of(equation.invars[0]).sharding.mesh
        return part if is_same_mesh else jax.reshard(part, replicated)
    if name in SUMS_OVER_DEVICES:
        return gather_terms(part, equation.params["axes"], is_invariant=name == "psum_invariant")
    return part


def gather_terms(part: RowTerms, axes: MeshAxes, is_invariant: bool) -> RowTerms:
    """The sum over devices, which is all of their terms end to end."""
    to = "invarying" if is_invariant else "varying"
    return _merge_leading_axis(jax.tree.map(lambda x: lax.all_gather(x, axes, to=to), part))


def _merge_leading_axis(part: RowTerms) -> RowTerms:
    merged: RowTerms = jax.tree.map(lambda x: lax.collapse(x, 0, 2), part)
    if part.sources is None:
        return merged
    return merged._replace(sources=fold_batch(part.sources, part.values.shape[1]))


def _evaluate_nested(
    equation: Equation,
    analysis: Analysis,
    wanted: list[int],
    passed: dict[int, Parts],
    operands: list[Array],
) -> Evaluated:
    bodies: list[Callable[..., Evaluated]] = [
        functools.partial(evaluate_with_parts, inner, opened(jaxpr)[1], wanted)
        for inner, jaxpr in zip(analysis.inside(equation), rewritable_jaxprs(equation), strict=True)
    ]
    if analysis.is_eager and is_call(equation):  # JAX too runs a checkpoint op by op.
        return bodies[0](passed, *operands)
    run = functools.partial(_run_bodies, equation, bodies)
    return _compiled_once(run, equation, analysis, tuple(wanted))(passed, operands)


@dataclasses.dataclass(frozen=True)
class _Work:
    key: Hashable
    run: Callable[..., PyTree] = dataclasses.field(compare=False)


def _compiled_once(
    run: Callable[..., SameTree], equation: Equation, analysis: Analysis, variant: Hashable = None
) -> Callable[..., SameTree]:
    """Outside `jit`, a loop or a branch that is rewritten or pruned would compile on every call."""
    if not (analysis.is_eager and is_control_flow(equation)):
        return run
    return _jitted(_Work((work_of(equation), variant), run))


@functools.lru_cache(maxsize=64)
def _jitted(work: _Work) -> Callable[..., PyTree]:
    return jax.jit(work.run)


def _run_bodies(
    equation: Equation,
    bodies: Sequence[Callable[..., Evaluated]],
    passed: dict[int, Parts],
    operands: list[Array],
) -> Evaluated:
    if equation.primitive.name == "cond":
        bodies = _padded_alike(bodies, [passed, *operands[1:]])
    results, outputs = run_instead(equation, bodies, operands, passed)
    if equation.primitive.name == "scan":  # What each step adds to the carry comes out stacked.
        outputs = [[_merge_leading_axis(part) for part in parts] for parts in outputs]
    return results, outputs


def _padded_alike(
    branches: Sequence[Callable[..., Evaluated]], inputs: Sequence[PyTree]
) -> list[Callable[..., Evaluated]]:
    """Each branch returns its own parts, and padding in place of the other branches'."""
    runs = [jax.jit(run) for run in branches]
    types = [jax.eval_shape(run, *inputs)[1] for run in runs]

    def padding(part: RowTerms) -> RowTerms:
        zeros: RowTerms = jax.tree.map(jnp.zeros_like, part)
        return zeros._replace(ids=zeros.ids + PADDING)

    def branch(taken: int, *inputs: PyTree) -> Evaluated:
        results, own = runs[taken](*inputs)
        by_branch = [
            own if number == taken else [[padding(part) for part in parts] for parts in outputs]
            for number, outputs in enumerate(types)
        ]
        return results, [
            [p for ps in output for p in ps] for output in zip(*by_branch, strict=True)
        ]

    return [functools.partial(branch, i) for i in range(len(runs))]

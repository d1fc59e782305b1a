"""Evaluates a backward pass, and beside each row-sparse value the rows that it consists of.

The dense values are still traced. Those that nothing else needs are dead code afterwards.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree
from jsparse._core.indexing import PADDING, as_indices, in_range
from jsparse._core.jaxprs import (
    AnyJaxpr,
    Equation,
    Variable,
    bind,
    call_instead,
    count_scan_operands,
    evaluate,
    opened,
    rewritable_jaxprs,
    scatter_height,
    type_of,
)
from jsparse._core.mesh import MeshAxes, whole
from jsparse._core.slices import RowTerms
from jsparse.autodiff.analysis import RESHAPES, SPMM, SUMS_OVER_DEVICES, Analyses
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.pattern import Pattern, fold_batch

Parts = list[RowTerms]
Evaluated = tuple[list[Array], list[Parts]]


def evaluate_with_parts(
    closed: AnyJaxpr, wanted: Sequence[int], analyses: Analyses, *inputs: Array
) -> Evaluated:
    """A jaxpr's outputs, and the parts of each `wanted` one, less what the inputs add to it."""
    jaxpr, constants = opened(closed)
    analysis = analyses.of(jaxpr)
    needed = {jaxpr.outvars[i] for i in wanted}
    for equation in reversed(jaxpr.eqns):
        for result in needed.intersection(equation.outvars):
            needed.update(analysis.addends[result])
    parts: dict[Variable, Parts] = {x: [] for x in jaxpr.invars}

    def run(equation: Equation, operands: list[Array]) -> list[Array]:
        positions = [i for i, x in enumerate(equation.outvars) if x in needed]
        with equation.ctx.manager:
            if positions and rewritable_jaxprs(equation):
                results, new_parts = _evaluate_nested(equation, positions, analyses, operands)
            else:
                results = bind(equation, operands)
                new_parts = [_placed_rows(equation, operands) for _ in positions]
            for position, new in zip(positions, new_parts, strict=True):
                result = equation.outvars[position]
                inherited = [part for x in analysis.addends[result] for part in parts[x]]
                parts[result] = [_transformed(equation, operands, p) for p in inherited] + new
        return results

    return evaluate(jaxpr, constants, inputs, run), [parts[jaxpr.outvars[i]] for i in wanted]


def _placed_rows(equation: Equation, operands: list[Array]) -> Parts:
    """The rows that an equation adds of its own. On a mesh, every device gets all of them."""
    name, num_rows = equation.primitive.name, type_of(equation.outvars[0]).shape[0]
    if name == "scatter-add":
        return [_scattered_rows(equation, whole(operands[1]), whole(operands[2]))]
    if name == "dynamic_update_slice":
        rows = whole(operands[1])
        first = jnp.clip(as_indices(operands[2], "index"), 0, num_rows - len(rows))
        return [RowTerms(first + jnp.arange(len(rows), dtype=first.dtype), rows)]
    if name == "pad":
        low, _, gap = map(int, equation.params["padding_config"][0])
        return [
            RowTerms(
                low + (gap + 1) * jnp.arange(len(operands[0]), dtype=np.int32), whole(operands[0])
            )
        ]
    if name == SPMM:
        weights, x, pattern = equation.params["tree"].unflatten(operands)
        return [_product_rows(weights, x, pattern, num_rows)]
    return []


def _scattered_rows(equation: Equation, index: Array, updates: Array) -> RowTerms:
    numbers, height = equation.params["dimension_numbers"], scatter_height(equation) or 0
    num_rows, *row_shape = type_of(equation.outvars[0]).shape
    count = math.prod(index.shape[:-1])
    index = as_indices(index, "index").reshape(count, index.shape[-1])
    column = numbers.scatter_dims_to_operand_dims.index(0)
    first = jnp.clip(index[:, column], 0, num_rows - height)[:, None]
    ids = first + jnp.arange(height, dtype=index.dtype)[None]
    if equation.params["mode"] != lax.GatherScatterMode.CLIP:  # A window out of range is dropped.
        in_bounds = jnp.where(np.arange(index.shape[1])[None] == column, first, 0)
        ids = jnp.where(jnp.all(index == in_bounds, axis=1, keepdims=True), ids, PADDING)
    window = numbers.update_window_dims
    rows = jnp.moveaxis(updates, window, range(-len(window), 0))
    return RowTerms(ids.reshape(ids.size), rows.reshape(count * height, *row_shape))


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


def _transformed(equation: Equation, operands: list[Array], part: RowTerms) -> RowTerms:
    """What an equation makes of the rows of its operand."""
    name, values = equation.primitive.name, part.values
    if name in ("mul", "div"):
        scalar = jnp.asarray(min(operands, key=jnp.ndim)).astype(values.dtype)
        return part._replace(values=values * scalar if name == "mul" else values / scalar)
    if name == "neg":
        return part._replace(values=-values)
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
    equation: Equation, wanted: list[int], analyses: Analyses, operands: list[Array]
) -> Evaluated:
    name, params = equation.primitive.name, equation.params
    runs = [
        functools.partial(evaluate_with_parts, x, wanted, analyses)
        for x in rewritable_jaxprs(equation)
    ]
    if name == "scan":
        return _evaluate_scan(equation, runs[0], operands)
    if name == "cond":
        return _evaluate_cond(runs, operands)
    if name == "shard_map":
        return jax.shard_map(
            runs[0],
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=(list(params["out_specs"]), jax.P()),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*operands)
    if name == "remat2":  # Inlining it would lose the barrier that prevents reuse.
        return call_instead(equation, runs[0], *operands)
    return runs[0](*operands)


def _evaluate_scan(
    equation: Equation, run: Callable[..., Evaluated], operands: list[Array]
) -> Evaluated:
    """The parts that each step adds to the carry leave the loop as stacked outputs."""
    num_constants, num_carries = count_scan_operands(equation)
    constants, rest = operands[:num_constants], operands[num_constants:]

    def step(carry: list[Array], inputs: list[Array]) -> tuple[list[Array], PyTree]:
        results, parts = run(*constants, *carry, *inputs)
        return results[:num_carries], (results[num_carries:], parts)

    options = {key: equation.params[key] for key in ("length", "reverse", "unroll")}
    carry, (outputs, stacked) = lax.scan(step, rest[:num_carries], rest[num_carries:], **options)
    return carry + outputs, [[_merge_leading_axis(part) for part in parts] for parts in stacked]


def _evaluate_cond(runs: Sequence[Callable[..., Evaluated]], operands: list[Array]) -> Evaluated:
    """Each branch returns its own parts, and padding in place of the other branches'."""
    index, *inputs = operands
    runs = [jax.jit(run) for run in runs]
    types = [jax.eval_shape(run, *inputs)[1] for run in runs]

    def padding(part: RowTerms) -> RowTerms:
        zeros: RowTerms = jax.tree.map(jnp.zeros_like, part)
        return zeros._replace(ids=zeros.ids + PADDING)

    def branch(taken: int, *inputs: Array) -> Evaluated:
        results, own = runs[taken](*inputs)
        by_branch = [
            own if number == taken else [[padding(part) for part in parts] for parts in outputs]
            for number, outputs in enumerate(types)
        ]
        return results, [
            [p for ps in output for p in ps] for output in zip(*by_branch, strict=True)
        ]

    return lax.switch(index, [functools.partial(branch, i) for i in range(len(runs))], *inputs)

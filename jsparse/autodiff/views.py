"""A table that was cast, scaled, reshaped or sliced, and how to read its rows without making it."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree, Shape
from jsparse._core.dependencies import kept_narrow
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.implementation import use_implementation
from jsparse._core.indexing import PADDING, along_rows, in_range, read_rows, take_rows
from jsparse._core.jaxprs import Equation, bind, gather_height, takes_whole_rows, type_of
from jsparse._core.mesh import MeshAxes, explicit_mesh, placed_as, vary_alike
from jsparse.autodiff.analysis import IDENTITIES, SCALINGS, SPMM, reshapes_rows, scaled_position
from jsparse.autodiff.selections import SELECT, SLICES, rows_in_array, rows_of_windows
from jsparse.kernels.pool.kernel import pool_kernel, pool_with
from jsparse.kernels.products.kernel import gather_rows, sddmm, sddmm_kernel, spmm
from jsparse.kernels.products.pattern import Pattern

SDDMM, POOL = sddmm_kernel.primitive.name, pool_kernel.primitive.name
_CAST = "convert_element_type"
_ROUNDINGS = (_CAST, "reduce_precision")
_ELEMENTWISE = (*_ROUNDINGS, *SCALINGS, "stop_gradient")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """An equation on the way from a table to a view. The table's own operand is None."""

    equation: Equation = dataclasses.field(metadata={"static": True})
    operands: list[Array | None]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def applied_to(self, x: Array) -> Array:
        """An elementwise step, on an array of any shape."""
        operands = vary_alike([x if own is None else own for own in self.operands])
        unsharded = {"sharding": None} if self.name == _CAST else {}
        return bind(self.equation, operands, **unsharded)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """What some steps make of a table."""

    table: Array
    steps: tuple[Step, ...] = ()

    def then(self, equation: Equation, position: int, operands: Sequence[Array]) -> "View":
        others = [None if i == position else x for i, x in enumerate(operands)]
        view = View(self.table, (*self.steps, Step(equation, others)))
        if _switches_mesh(equation):
            return jax.reshard(view, type_of(equation.outvars[0]).sharding.update(spec=jax.P()))
        return view

    @property
    def shape(self) -> Shape:
        return type_of(self.steps[-1].equation.outvars[0]).shape if self.steps else self.table.shape

    @property
    def is_sliced(self) -> bool:
        return any(step.name in SLICES for step in self.steps)

    def rows_in_table(self, ids: Array) -> Array:
        for step in reversed(self.steps):
            if step.name in SLICES:
                ids = rows_in_array(step.equation, step.operands, ids)
        return ids

    def rows_at(self, ids: Array) -> Array:
        """`[*ids.shape, ...]`. Those of ids out of range hold anything."""
        own = self.rows_in_table(ids)
        if explicit_mesh(self.table, own):
            rows = gather_rows(self.table, own)
        elif any(step.name == SELECT for step in self.steps):  # It may end in rows of zeros.
            rows = take_rows(*kept_narrow(self.table, own))
        else:
            rows = read_rows(*kept_narrow(self.table, own))
        return self.changed(rows).reshape(*ids.shape, *self.shape[1:])

    def changed(self, elements: Array) -> Array:
        """What the steps make of some elements of the table."""
        for step in self.steps:
            if step.name in _ELEMENTWISE:
                elements = step.applied_to(elements)
        return elements


def viewed_position(equation: Equation) -> int | None:
    """The operand of which the equation's result is a view, if it is one."""
    name = equation.primitive.name
    if name in SCALINGS:
        return scaled_position(equation)
    if name in IDENTITIES:
        leaves_it_to_xla = not explicit_mesh(type_of(equation.outvars[0]))
        is_followed = leaves_it_to_xla or not _switches_mesh(equation)
        return 0 if len(equation.outvars) == 1 and is_followed else None
    is_slice = name == SELECT or (name in SLICES and takes_whole_rows(equation))
    return 0 if is_slice or name in _ELEMENTWISE or reshapes_rows(equation) else None


def _switches_mesh(equation: Equation) -> bool:
    """Between explicit and automatic axes, as `x.at[ids].get(out_sharding=...)` may."""
    before, after = (type_of(x).sharding.mesh for x in (equation.invars[0], equation.outvars[0]))
    return equation.primitive.name == "reshard" and before != after


def costs_the_table(equation: Equation) -> bool:
    """Whether the view that this equation makes would be a new array."""
    name = equation.primitive.name
    if name == _CAST:
        return type_of(equation.invars[0]).dtype != type_of(equation.outvars[0]).dtype
    return name in (*_ROUNDINGS, *SCALINGS, *SLICES)


def is_worth_reading_by_row(slots: int, num_rows: int) -> bool:
    """A product that reads each row many times is quicker with one pass over the whole array."""
    return slots <= 2 * num_rows


def looked_up_positions(equation: Equation) -> list[int]:
    """The operands of which the equation reads only some whole rows."""
    name, operands = equation.primitive.name, equation.invars
    if name == "gather":
        return [0] if gather_height(equation) else []
    if name in SLICES:
        return [0] if name != SELECT and takes_whole_rows(equation) else []
    if name == POOL:
        table, ids = map(type_of, operands[:2])
        return [0] if is_worth_reading_by_row(ids.size, table.shape[0]) else []
    if name not in (SPMM, SDDMM) or equation.params.get("is_rounded"):
        return []
    first, second, pattern = equation.params["tree"].unflatten(range(len(operands)))
    sides = [(second, pattern.cols), *([(first, pattern.rows)] if name == SDDMM else [])]
    return [
        position
        for position, ids in sides
        if ids is not None
        and is_worth_reading_by_row(
            type_of(operands[ids]).size, type_of(operands[position]).shape[0]
        )
    ]


def look_up(equation: Equation, operands: Sequence[Array], views: dict[int, View]) -> list[Array]:
    """The equation's results, with `views` read in place of the operands at their positions."""
    name, params = equation.primitive.name, equation.params
    if name == "gather":
        results = _gather(equation, views[0], operands[1])
    elif name in SLICES:
        ids = jnp.arange(type_of(equation.outvars[0]).shape[0], dtype=np.int32)
        results = views[0].rows_at(rows_in_array(equation, operands, ids))
    else:
        mixed = params["tree"].unflatten([views.get(i, x) for i, x in enumerate(operands)])
        with use_implementation(params["implementation"]):
            results = _kernel_on_views(equation, *mixed)
    pairs = zip(jax.tree.leaves(results), equation.outvars, strict=True)
    return [placed_as(x, type_of(own)) for x, own in pairs]


def _kernel_on_views(equation: Equation, *operands: PyTree) -> PyTree:
    name, params = equation.primitive.name, equation.params
    if name == SDDMM:
        return _dot_rows(*operands)
    if name == SPMM:
        weights, view, pattern = operands
        options = (params[x] for x in ("num_rows", "dtype", "row_axes"))
        return _sum_rows(view, weights, pattern, *options)
    (view, bags), dtype = operands, type_of(equation.invars[0]).dtype
    sum_rows = functools.partial(_sum_rows, view)
    return pool_with(sum_rows, dtype, bags, shape=params["shape"], combiner=params["combiner"])


def _gather(equation: Equation, view: View, index: Array) -> Array:
    params, numbers = equation.params, equation.params["dimension_numbers"]
    sizes = params["slice_sizes"]
    ids, is_inside = rows_of_windows(index, numbers.start_index_map, sizes[0], view.shape[0])
    has_same_layout = not view.is_sliced and view.shape == view.table.shape
    if has_same_layout and not explicit_mesh(view.table, index):
        # The user's own gather keeps its hints, and `checkify` still sees its ids.
        operands = vary_alike(kept_narrow(view.table, index))
        result = view.changed(bind(equation, operands, fill_value=0)[0])
    else:
        ids = ids + _zero_that_checks(equation, index).astype(ids.dtype)
        collapsed = [ids.ndim - 1 + axis for axis in numbers.collapsed_slice_dims]
        rows = lax.squeeze(view.rows_at(ids), collapsed)
        result = jnp.moveaxis(rows, range(ids.ndim - 1, rows.ndim), numbers.offset_dims)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    is_inside = jnp.expand_dims(is_inside[..., 0], numbers.offset_dims)
    return jnp.where(is_inside, result, np.array(params["fill_value"]).astype(result.dtype))


def _zero_that_checks(equation: Equation, index: Array) -> Array:
    """The user's gather on an array without elements, so that `checkify` still sees its ids."""
    shape, numbers = type_of(equation.invars[0]).shape, equation.params["dimension_numbers"]
    if explicit_mesh(index, type_of(equation.invars[0])):
        return jnp.zeros((), np.int32)
    offsets = (*numbers.offset_dims, type_of(equation.outvars[0]).ndim)
    changed = {
        "dimension_numbers": numbers._replace(offset_dims=offsets),
        "slice_sizes": (*equation.params["slice_sizes"], 0),
    }
    operands = vary_alike([jnp.zeros((*shape, 0), np.int32), index])
    return bind(equation, operands, fill_value=0, **changed)[0].sum()


def _sum_rows(
    view: View,
    weights: Array | None,
    pattern: Pattern,
    num_rows: int,
    dtype: np.dtype,
    row_axes: MeshAxes = (),
) -> Array:
    options = (num_rows, dtype, row_axes)
    height, (_, cols) = view.shape[0], pattern.spelled_out()
    if (fused := _fused_into_spmm(view)) is not None:
        table, scale, is_rounded = fused
        if scale is not None:
            weights = scale * (jnp.ones_like(cols, scale.dtype) if weights is None else weights)
        if view.is_sliced:
            by_row = pattern.by_row
            by_row = by_row and by_row._replace(sources=view.rows_in_table(by_row.sources))
            pattern = Pattern(pattern.rows, view.rows_in_table(cols), by_row)
        sums = spmm(weights, table, pattern, *options, is_rounded=is_rounded)
        return sums.reshape(len(sums), *view.shape[1:])
    rows = view.rows_at(cols)
    if pattern.rows is None and weights is None:
        rows = jnp.where(along_rows(in_range(cols, height), rows), rows, jnp.zeros_like(rows))
        return rows.astype(dtype)
    return spmm(weights, rows, pattern.on_gathered_rows(height), *options)


def _fused_into_spmm(view: View) -> tuple[Array, Array | None, bool] | None:
    """The table, a factor for the weights and `is_rounded`, if spmm can do all of the steps.

    It can widen, round to bfloat16, and then scale in the dtype of its sums.
    """
    table, scale, is_rounded = view.table, None, False
    accumulator = accumulator_dtype(table.dtype)
    for step in view.steps:
        dtype = type_of(step.equation.outvars[0]).dtype
        if step.name == "stop_gradient":
            table, scale = lax.stop_gradient((table, scale))
        elif step.name in SCALINGS and dtype == accumulator:
            scale = step.applied_to(jnp.ones((), accumulator) if scale is None else scale)
        elif step.name == _CAST and dtype == accumulator:
            continue
        elif step.name == _CAST and scale is None and dtype in (table.dtype, jnp.bfloat16):
            is_rounded |= dtype != table.dtype
        elif step.name in _ELEMENTWISE:
            return None
    return None if is_rounded and table.dtype != np.float32 else (table, scale, is_rounded)


def _dot_rows(a: Array | View, b: Array | View, pattern: Pattern) -> Array:
    def gathered(x: Array | View, ids: Array) -> tuple[Array, Array]:
        if not isinstance(x, View):
            return x, ids
        slots = jnp.arange(len(ids), dtype=ids.dtype)
        return x.rows_at(ids), jnp.where(in_range(ids, x.shape[0]), slots, PADDING)

    (left, rows), (right, cols) = map(gathered, (a, b), pattern.spelled_out())
    return sddmm(left, right, Pattern(rows, cols))

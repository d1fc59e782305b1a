"""The row update on an explicit mesh: every device sees the whole gradient, and takes its share."""

import functools
from collections.abc import Callable, Sequence

from jax import Array, P, lax

from jsparse._core.jaxprs import Jaxpr, evaluate_unsharded, trace, type_of
from jsparse._core.mesh import MeshAxes, axes_of, on_each_device, own_rows, spec_of
from jsparse._core.slices import RowTerms
from jsparse.kernels.row_update.program import Op, translate
from jsparse.kernels.row_update.rule import Operands, RowFunction, Traced
from jsparse.kernels.shared.kernel import types_of


def sharded_update(
    run: Callable[..., list[Array]], operands: Operands, *, rule: Traced
) -> list[Array]:
    rows, *width = axes_of(operands.arrays[0])
    types = [types_of(type_of(x)) for x in rule.jaxpr.invars]

    def local(own: Operands) -> list[Array]:
        function = functools.partial(evaluate_unsharded, rule.jaxpr, own.constants)
        jaxpr, constants = trace(function, *types)
        if any(width) and not _is_elementwise(jaxpr, constants):
            own_types = [
                row.update(shape=x.shape[1:])
                for row, x in zip(types, (own.arrays[0], *own.arrays), strict=True)
            ]
            jaxpr, constants = trace(_on_gathered_rows(function, width), *own_types)
        gradient = own.gradient._replace(ids=own_rows(own.gradient.ids, rows, len(own.arrays[0])))
        own = own._replace(gradient=gradient, constants=constants)
        return run(own, rule=rule._replace(jaxpr=jaxpr))

    specs = [spec_of(rows, *width[: x.ndim - 1]) for x in operands.arrays]
    terms = RowTerms._make([P(), spec_of((), *width), P(), P()])
    return on_each_device(local, (Operands._make([specs, terms, P(), P()]),), specs, operands)


def _is_elementwise(rule: Jaxpr, constants: Sequence[Array]) -> bool:
    program = translate(rule, constants)
    return program is not None and Op.ROW_SUM not in program.instructions[::5]


def _on_gathered_rows(function: RowFunction, width: list[MeshAxes]) -> RowFunction:
    """The rule on a device's columns, for a rule that needs to see the others too."""
    split = [(dimension, axes) for dimension, axes in enumerate(width) if axes]

    def gathered(row: Array) -> Array:
        for dimension, axes in split if row.ndim else ():
            row = lax.all_gather(row, axes, axis=dimension, tiled=True)
        return row

    def own_columns(row: Array) -> Array:
        for dimension, axes in split if row.ndim else ():
            length = row.shape[dimension] // lax.axis_size(axes)
            row = lax.dynamic_slice_in_dim(row, lax.axis_index(axes) * length, length, dimension)
        return row

    return lambda *rows: [own_columns(x) for x in function(*map(gathered, rows))]

"""The row update on an explicit mesh: every device sees the whole gradient, and takes its share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, P, lax
from jax.extend.core import Literal

from jsparse._core.mesh import MeshAxes, axes_of, on_each_device, own_rows, spec_of
from jsparse._core.slices import RowTerms
from jsparse.kernels.row_update.program import Op, translate


def sharded_update(
    run: Callable[..., list[Array]],
    arrays: list[Array],
    gradient: RowTerms,
    clock: Any,
    constants: list[Array],
    *,
    rule: Any,
) -> list[Array]:
    rows, *width = axes_of(arrays[0])

    def local(arrays: list[Array], gradient: RowTerms, clock: Any, constants: Any) -> list[Array]:
        def traced(function: Callable[..., Any], shapes: list[tuple[int, ...]]) -> Any:
            dtype = rule.invars[0].aval.dtype
            return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x, dtype) for x in shapes))

        function = functools.partial(_evaluate_here, rule, constants)
        own = traced(function, [x.aval.shape for x in rule.invars])
        if any(width) and not _is_elementwise(own.jaxpr, own.consts):
            shapes = [x.shape[1:] for x in (arrays[0], *arrays)]
            own = traced(_on_gathered_rows(function, width), shapes)
        gradient = gradient._replace(ids=own_rows(gradient.ids, rows, len(arrays[0])))
        return run(arrays, gradient, clock, list(own.consts), rule=own.jaxpr)

    specs = [spec_of(rows, *width[: x.ndim - 1]) for x in arrays]
    terms = RowTerms(P(), spec_of((), *width), P(), P())  # type: ignore[arg-type]
    operands = (arrays, gradient, clock, constants)
    return on_each_device(local, (specs, terms, P(), P()), specs, *operands)


def _is_elementwise(rule: Any, constants: Sequence[Array]) -> bool:
    program = translate(rule, constants)
    return program is not None and Op.ROW_SUM not in program.instructions[::5]


def _evaluate_here(jaxpr: Any, constants: Sequence[Any], *inputs: Any) -> list[Any]:
    """Evaluates inside `shard_map` a jaxpr that was traced outside it, which JAX's own refuses."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read(equation.invars)
        if inner := equation.params.get("jaxpr" if primitive.name == "jit" else "call_jaxpr"):
            results = _evaluate_here(inner.jaxpr, inner.consts, *operands)
        else:
            params = {k: None if k.endswith("sharding") else v for k, v in equation.params.items()}
            results = primitive.bind(*operands, **primitive.get_bind_params(params))
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _on_gathered_rows(function: Callable[..., Any], width: list[MeshAxes]) -> Callable[..., Any]:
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

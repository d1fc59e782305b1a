"""The row update: sums each touched row's gradients, then applies a rule to that row, in place."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.capacity import require_countable
from jsparse._core.indexing import PADDING, accumulator_dtype, read_rows, take_rows, write_rows
from jsparse._core.mesh import axes_of, explicit_mesh, result_type
from jsparse._core.slices import RowTerms
from jsparse.kernels.group.kernel import Groups, group, group_natively, group_with_xla
from jsparse.kernels.products.spmm import plan_long_rows
from jsparse.kernels.row_update.program import translate
from jsparse.kernels.row_update.rounding import round_rows
from jsparse.kernels.row_update.runs import UpdateChunk, update_along_runs
from jsparse.kernels.row_update.sharded import sharded_update
from jsparse.kernels.shared.backends import NATIVE_FLOATS, call_native
from jsparse.kernels.shared.chunks import Chunk, chunk_length, fold_chunks
from jsparse.kernels.shared.kernel import Kernel

# From a row's summed gradient and its row of each array, to the new rows.
RowFunction = Callable[..., Sequence[Array]]


class Clock(NamedTuple):
    step: Array  # int32, counted from 1.
    seed: Array | None  # uint32, for stochastic rounding. None rounds to nearest.


def update_rows(
    function: RowFunction, arrays: Sequence[Array], gradient: RowTerms, clock: Clock
) -> list[Array]:
    """Applies `function` once to each row that `gradient` touches.

    `arrays[0]` is the table. Each other array has the table's shape, or one number a row. The
    function sees every row in the table's accumulator dtype. An int32 array holds the step at
    which each row was last updated: the function sees the steps since then, and what it returns
    for that array is ignored.
    """
    require_countable(len(gradient.ids))
    if 0 in (len(gradient.ids), arrays[0].size):
        return list(arrays)
    dtype = accumulator_dtype(arrays[0].dtype)
    ids, values, sources, weights = gradient
    gradient = RowTerms(
        ids,
        values if accumulator_dtype(values.dtype) == dtype else values.astype(dtype),
        None if sources is None else sources.astype(ids.dtype),
        None if weights is None else weights.astype(dtype),
    )
    rows = [jax.ShapeDtypeStruct(x.shape[1:], dtype) for x in (arrays[0], *arrays)]
    # Whatever the function closes over, such as the learning rate, becomes an operand.
    traced = jax.make_jaxpr(function)(*rows)
    return _kernel(list(arrays), gradient, clock, list(traced.consts), rule=traced.jaxpr)


def update_all_rows(
    function: RowFunction,
    rows: Sequence[Array],
    gradient: Array,
    clock: Clock,
    ids: Array | None = None,
) -> list[Array]:
    """The dense form of `update_rows`. `ids` says which rows of a larger table these are."""
    dtype = accumulator_dtype(rows[0].dtype)
    ids = jnp.arange(len(gradient), dtype=np.uint32) if ids is None else ids
    seen = [(clock.step - x if x.dtype == np.int32 else x).astype(dtype) for x in rows]
    results = jax.vmap(function)(gradient.astype(dtype), *seen)
    # A no-op, without which XLA cannot order the last steps' read and write, and copies them.
    step = jnp.where(jnp.isnan(results[0].sum()) & (clock.step < 0), 0, clock.step)
    return [
        jnp.full_like(old, step)
        if old.dtype == np.int32
        else round_rows(new, old.dtype, ids, clock.seed)
        for old, new in zip(rows, results, strict=True)
    ]


def _update_distinct(
    function: RowFunction, clock: Clock, arrays: list[Array], ids: Array, sums: Array
) -> list[Array]:
    rows = update_all_rows(function, [read_rows(x, ids) for x in arrays], sums, clock, ids)
    return [write_rows(x, ids, new) for x, new in zip(arrays, rows, strict=True)]


def _update_groups(
    update: UpdateChunk, arrays: list[Array], gradient: RowTerms, groups: Groups, length: int
) -> list[Array]:
    """Takes `length` groups at a time, and sums their entries `length` at a time.

    Its loops end with the last group, which saves a CPU most of the work when ids repeat.
    """
    slots, row_shape = len(gradient.ids), arrays[0].shape[1:]
    dtype = accumulator_dtype(arrays[0].dtype)

    def add_entries(first_group: Array, sums: Array, entries: Chunk) -> Array:
        terms = gradient.rows_at(entries.of(groups.order), dtype)
        rows = jnp.where(entries.wanted, entries.of(groups.numbers) - first_group, length)
        return sums.at[rows].add(terms, mode="drop", wrap_negative_indices=False)

    def update_chunk(arrays: list[Array], chunk: Chunk) -> list[Array]:
        sums = fold_chunks(
            functools.partial(add_entries, chunk.start),
            jnp.zeros((length, *row_shape), dtype),
            slots,
            length,
            begin=groups.starts[chunk.start],
            end=groups.starts[chunk.start + length],
        )
        ids = take_rows(groups.keys[:, 0], chunk.of(groups.starts))
        return update(arrays, jnp.where(chunk.wanted, ids, PADDING), sums)

    return fold_chunks(update_chunk, arrays, slots, length, end=groups.size)


def _in_chunks(
    platform: str, update: UpdateChunk, arrays: list[Array], gradient: RowTerms, groups: Groups
) -> list[Array]:
    length = chunk_length(platform, len(gradient.ids), math.prod(arrays[0].shape[1:]))
    loop = _update_groups if platform == "cpu" else update_along_runs
    return loop(update, arrays, gradient, groups, length)


def _xla_update(rule: Any, constants: list[Array], clock: Clock) -> UpdateChunk:
    def widened(row: Array, shape: tuple[int, ...]) -> Array:
        missing = [(0, whole - own) for whole, own in zip(shape, row.shape, strict=True)]
        return row if row.shape == shape else jnp.pad(row, missing)

    def function(*rows: Array) -> list[Array]:
        # On a mesh, an element-wise rule may get only some of the columns that it was traced for.
        padded = [widened(x, own.aval.shape) for x, own in zip(rows, rule.invars, strict=True)]
        results = jax.core.eval_jaxpr(rule, constants, *padded)
        return [new[(*map(slice, old.shape),)] for new, old in zip(results, rows[1:], strict=True)]

    return functools.partial(_update_distinct, function, clock)


def _with_xla(
    platform: str,
    arrays: list[Array],
    gradient: RowTerms,
    clock: Clock,
    constants: Any,
    *,
    rule: Any,
) -> list[Array]:
    groups = group_with_xla(platform, gradient.ids[:, None], bounds=(len(arrays[0]),))
    return _in_chunks(platform, _xla_update(rule, constants, clock), arrays, gradient, groups)


def _with_pallas(
    platform: str,
    arrays: list[Array],
    gradient: RowTerms,
    clock: Clock,
    constants: Any,
    *,
    rule: Any,
) -> list[Array]:
    from jsparse.kernels.row_update import (
        pallas as pallas_update,  # Importing Pallas takes a while.
    )

    program = translate(rule, constants) if pallas_update.suits(arrays[0]) else None
    if program is None:
        return _with_xla(platform, arrays, gradient, clock, constants, rule=rule)
    groups = group_with_xla(platform, gradient.ids[:, None], bounds=(len(arrays[0]),))
    update = functools.partial(pallas_update.update_distinct, platform, program, *clock)
    length = chunk_length(platform, len(gradient.ids), math.prod(arrays[0].shape[1:]))
    return update_along_runs(update, arrays, gradient, groups, length)


def _differentiably(
    arrays: list[Array], gradient: RowTerms, clock: Clock, constants: Any, *, rule: Any
) -> list[Array]:
    """In one chunk, since a loop of unknown length has no reverse derivative."""
    groups = group(gradient.ids[:, None], (len(arrays[0]),))
    update = _xla_update(rule, constants, clock)
    return _update_groups(update, arrays, gradient, groups, len(gradient.ids))


def _natively(
    platform: str,
    arrays: list[Array],
    gradient: RowTerms,
    clock: Clock,
    constants: Any,
    *,
    rule: Any,
) -> list[Array]:
    table, (ids, values, sources, weights) = arrays[0], gradient
    groups = group_natively(platform, ids[:, None], bounds=(len(table),))
    is_supported = all(x.dtype in (*NATIVE_FLOATS, np.int32) for x in (*arrays, values))
    program = translate(rule, constants) if is_supported else None
    if program is None:
        return _in_chunks(platform, _xla_update(rule, constants, clock), arrays, gradient, groups)
    sources = (
        groups.order.astype(ids.dtype) if sources is None else read_rows(sources, groups.order)
    )
    sums = (groups.starts, sources, None if weights is None else groups.order, weights, values)
    operands = (*sums, groups.keys, groups.size, program.scalars, clock.step, clock.seed)
    long_row, partials = plan_long_rows(platform, len(ids), values)
    _, *updated = call_native(
        platform,
        "row_update",
        [partials, *_result_types(arrays)],
        *operands,
        *arrays,
        aliases={len(operands) + i: 1 + i for i in range(len(arrays))},
        piece_length=long_row,
        program=program.instructions,
        results=program.results,
        num_registers=np.int64(program.num_registers),
        stochastic_rounding=clock.seed is not None,
    )
    return updated


def _result_types(arrays: Any, *others: Any, **params: Any) -> list[jax.ShapeDtypeStruct]:
    mesh, axes = explicit_mesh(arrays, others), axes_of(arrays[0])
    return [result_type(x.shape, x.dtype, mesh, *axes[: x.ndim]) for x in arrays]


_kernel = Kernel(
    "row_update", result_types=_result_types, xla=_with_xla, native=_natively, pallas=_with_pallas
)
_kernel.define_derivative_as(_differentiably)
_kernel.define_sharding(sharded_update)

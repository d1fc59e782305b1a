"""The row update in XLA, a chunk of the sorted ids at a time."""

import functools
import math

import jax.numpy as jnp
from jax import Array

from jsparse._core.aliases import Shape
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import PADDING, read_rows, take_rows, write_rows
from jsparse._core.jaxprs import as_function, type_of
from jsparse._core.slices import RowTerms
from jsparse.kernels.group.kernel import Groups, group, group_with_xla
from jsparse.kernels.row_update.rule import Operands, RowUpdate, Traced, update_all_rows
from jsparse.kernels.row_update.runs import UpdateChunk, update_along_runs
from jsparse.kernels.shared.chunks import Chunk, chunk_length, fold_chunks


def update_with_xla(platform: str, operands: Operands, *, rule: Traced) -> list[Array]:
    ids, height = operands.gradient.ids, len(operands.arrays[0])
    groups = group_with_xla(platform, ids[:, None], bounds=(height,))
    return update_in_chunks(platform, operands, rule, groups)


def update_in_chunks(
    platform: str, operands: Operands, rule: Traced, groups: Groups
) -> list[Array]:
    arrays, gradient, *_ = operands
    length = chunk_length(platform, len(gradient.ids), math.prod(arrays[0].shape[1:]))
    loop = _update_groups if platform == "cpu" else update_along_runs
    return loop(_chunk_update(operands, rule), arrays, gradient, groups, length)


def update_differentiably(operands: Operands, *, rule: Traced) -> list[Array]:
    """In one chunk, since a loop of unknown length has no reverse derivative."""
    arrays, gradient, *_ = operands
    groups = group(gradient.ids[:, None], (len(arrays[0]),))
    return _update_groups(
        _chunk_update(operands, rule), arrays, gradient, groups, len(gradient.ids)
    )


def _chunk_update(operands: Operands, rule: Traced) -> UpdateChunk:
    def widened(row: Array, shape: Shape) -> Array:
        missing = [(0, whole - own) for whole, own in zip(shape, row.shape, strict=True)]
        return row if row.shape == shape else jnp.pad(row, missing)

    def function(*rows: Array) -> list[Array]:
        # On a mesh, an element-wise rule may get only some of the columns that it was traced for.
        shapes = [type_of(x).shape for x in rule.jaxpr.invars]
        results = as_function(rule.jaxpr, operands.constants)(*map(widened, rows, shapes))
        return [new[(*map(slice, old.shape),)] for new, old in zip(results, rows[1:], strict=True)]

    def update_distinct(arrays: list[Array], ids: Array, sums: Array) -> list[Array]:
        update = RowUpdate(function, rule.roles, operands.clock)
        rows = update_all_rows(update, [read_rows(x, ids) for x in arrays], sums, ids)
        return [write_rows(x, ids, new) for x, new in zip(arrays, rows, strict=True)]

    return update_distinct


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

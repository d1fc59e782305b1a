"""The row update in Pallas, for TPUs. It runs the same program as the native kernels.

The kernel fetches a block's rows straight from the table and its state, applies the rule, and sends
them back. Unlike XLA's gather and scatter, it moves nothing for the ids that are skipped.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jsparse._core.indexing import PADDING, read_rows, write_rows
from jsparse.kernels.group.kernel import group_with_xla
from jsparse.kernels.row_update.program import Op, Program, translate
from jsparse.kernels.row_update.rule import Operands, RowUpdate, Traced
from jsparse.kernels.row_update.runs import update_along_runs
from jsparse.kernels.row_update.xla import update_with_xla
from jsparse.kernels.shared.chunks import chunk_length

_LANES = 128
_BLOCK_ROWS = 128
_WIDEST_ROW = 512


def _expm1(x: Array) -> Array:
    """Mosaic has none. Near zero, where `exp(x) - 1` would cancel, the series is used."""
    series = jnp.zeros_like(x)
    for n in range(8, 0, -1):
        series = x / n * (1 + series)
    return jnp.where(jnp.abs(x) < 0.5, series, jnp.exp(x) - 1)


def _as_number(compare: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, b: compare(a, b).astype(np.float32)


_UNARY: dict[Op, Callable[..., Array]] = {
    Op.NEGATE: jnp.negative,
    Op.ABS: jnp.abs,
    Op.SIGN: lambda a: jnp.where(a > 0, 1, jnp.where(a < 0, -1, a)),
    Op.SQRT: jnp.sqrt,
    Op.EXP: jnp.exp,
    Op.EXPM1: _expm1,
    Op.LOG: jnp.log,
    Op.ROW_SUM: lambda a: jnp.broadcast_to(a.sum(axis=1, keepdims=True), a.shape),
}
_BINARY: dict[Op, Callable[..., Array]] = {
    Op.ADD: jnp.add,
    Op.SUBTRACT: jnp.subtract,
    Op.MULTIPLY: jnp.multiply,
    Op.DIVIDE: jnp.divide,
    Op.MINIMUM: jnp.minimum,
    Op.MAXIMUM: jnp.maximum,
    Op.POWER: jnp.power,
    Op.LESS: _as_number(jnp.less),
    Op.LESS_EQUAL: _as_number(jnp.less_equal),
    Op.EQUAL: _as_number(jnp.equal),
    Op.NOT_EQUAL: _as_number(jnp.not_equal),
}
_TERNARY: dict[Op, Callable[..., Array]] = {
    Op.SELECT: lambda a, b, c: jnp.where(a != 0, c, b),
    Op.MULTIPLY_ADD: lambda a, b, c: a * b + c,
    Op.DIVIDE_BY_ROOT: lambda a, b, c: a / (jnp.sqrt(b) + c),
}


def _is_fetched(array: Array) -> bool:
    """Whether a TPU can copy single rows of it. XLA gathers and scatters those of other arrays."""
    return array.dtype == np.float32 and array.shape[1:] == (_LANES,)


def _suits(table: Array) -> bool:
    """Whether a block of its rows fits in a TPU's vector memory, in 32-bit numbers."""
    is_narrow = math.prod(table.shape[1:]) <= _WIDEST_ROW
    return is_narrow and table.dtype.itemsize <= 4 and len(table) < 2**31


def update_with_pallas(platform: str, operands: Operands, *, rule: Traced) -> list[Array]:
    arrays, gradient, _, constants = operands
    program = translate(rule.jaxpr, constants) if _suits(arrays[0]) else None
    if program is None:
        return update_with_xla(platform, operands, rule=rule)
    groups = group_with_xla(platform, gradient.ids[:, None], bounds=(len(arrays[0]),))
    update = rule.as_update(operands)
    update_chunk = functools.partial(update_distinct, platform, program, update)
    length = chunk_length(platform, len(gradient.ids), math.prod(arrays[0].shape[1:]))
    return update_along_runs(update_chunk, arrays, gradient, groups, length)


def update_distinct(
    platform: str, program: Program, update: RowUpdate, arrays: list[Array], ids: Array, sums: Array
) -> list[Array]:
    """Updates the rows `ids`, each of which occurs once or is negative and skipped."""
    missing = -len(ids) % _BLOCK_ROWS
    ids = jnp.pad(ids.astype(np.int32), (0, missing), constant_values=PADDING)
    sums = jnp.pad(sums.reshape(len(sums), -1), ((0, missing), (0, 0)))
    old = [read_rows(x, ids) for x in arrays]  # Of the fetched arrays, these are dead code.
    operands = [
        x if _is_fetched(x) else rows.reshape(len(ids), -1)
        for x, rows in zip(arrays, update.seen(old), strict=True)
    ]
    results = _call(platform, program, [*map(_is_fetched, arrays)], ids, sums, operands)
    return [
        new if _is_fetched(x) else write_rows(x, ids, update.stored(role, rows, new, ids, new))
        for x, role, rows, new in zip(arrays, update.roles, old, results, strict=True)
    ]


def _call(
    platform: str,
    program: Program,
    fetched: list[bool],
    ids: Array,
    sums: Array,
    arrays: list[Array],
) -> list[Array]:
    def in_blocks(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((_BLOCK_ROWS, x.shape[1]), lambda i: (i, np.int32(0)))

    specs = [
        pl.BlockSpec(memory_space=pl.ANY) if is_fetched else in_blocks(x)
        for x, is_fetched in zip(arrays, fetched, strict=True)
    ]
    own_ids = pl.BlockSpec(
        (None, 1, _BLOCK_ROWS), lambda i: (i, np.int32(0), np.int32(0)), memory_space=pltpu.SMEM
    )
    scalars = jnp.append(program.scalars, np.float32(0))  # A rule may have none.
    return pl.pallas_call(
        functools.partial(_update_block, program, fetched),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays],
        grid=(math.ceil(len(ids) / _BLOCK_ROWS),),
        in_specs=[own_ids, pl.BlockSpec(memory_space=pltpu.SMEM), in_blocks(sums), *specs],
        out_specs=specs,
        scratch_shapes=[
            pltpu.VMEM((len(arrays), _BLOCK_ROWS, _LANES), sums.dtype),
            pltpu.SemaphoreType.DMA,
        ],
        input_output_aliases={3 + i: i for i in range(len(arrays))},
        interpret=platform != "tpu",
        name="jsparse_row_update",
    )(ids.reshape(-1, 1, _BLOCK_ROWS), scalars, sums, *arrays)


def _update_block(
    program: Program, fetched: list[bool], ids: Ref, scalars: Ref, sums: Ref, *refs: Ref
) -> None:
    count = len(fetched)
    inputs, outputs, (rows, semaphore) = refs[:count], refs[count:-2], refs[-2:]

    def move_rows(is_inward: bool) -> None:
        """Starts every copy, and only then waits for them."""

        def visit(action: str, position: Array, _: None) -> None:
            row = ids[0, position]

            @pl.when(row >= 0)
            def _copy() -> None:
                for i in np.flatnonzero(fetched).tolist():
                    far, near = outputs[i].at[pl.ds(row, 1)], rows.at[i, pl.ds(position, 1)]
                    ends = (far, near) if is_inward else (near, far)
                    getattr(pltpu.make_async_copy(*ends, semaphore), action)()

        for action in ("start", "wait"):
            lax.fori_loop(
                np.int32(0), np.int32(_BLOCK_ROWS), functools.partial(visit, action), None
            )

    move_rows(is_inward=True)
    values = [sums[...], *(rows[i] if fetched[i] else inputs[i][...] for i in range(count))]
    values += [scalars[i] for i in range(len(scalars) - 1)]
    results = _evaluate(program, [jnp.broadcast_to(x, sums.shape) for x in values])
    for i, result in enumerate(results):
        if fetched[i]:
            rows[i] = result
        else:
            outputs[i][...] = result[:, : outputs[i].shape[1]]
    move_rows(is_inward=False)


def _evaluate(program: Program, values: list[Array]) -> list[Array]:
    """Unrolls the program while the kernel is traced, so nothing is interpreted on the device."""
    registers = dict(enumerate(values))
    for op, result, *operands in program.instructions.reshape(-1, 5).tolist():
        a, b, c = (registers[number] for number in operands)
        if op in _TERNARY:
            registers[result] = _TERNARY[op](a, b, c)
        else:
            registers[result] = _UNARY[op](a) if op in _UNARY else _BINARY[op](a, b)
    return [registers[number] for number in program.results.tolist()]

"""Chooses each row's scale and offset, which make its *grid*, and rounds the row to that grid.

A delta must give a row the very bytes that quantising the whole table gives it. So no float is
summed along a row, or added to a product, either of which XLA may round in more than one way.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Shaped
from jsparse._core.mesh import axes_of, explicit_mesh, on_each_device, result_type, spec_of
from jsparse._core.primitive import TreePrimitive
from jsparse.kernels.quantized.layout import Layout
from jsparse.kernels.shared.chunks import Chunk, chunk_length, fold_chunks

# A row with a smaller range counts as constant, since the inverse of its scale would overflow.
_LEAST_RANGE = 1e-30

# At 4 bits it pays to cut a row's extremes off. The search measures in units, of which the range
# has `_RANGE`, and moves the grid's ends inwards by sixteenths of a step. Each round tries all
# pairs of its moves, from the best ends so far.
_STEP, _RANGE = 240, 3600
_ROUNDS = ((0, -2, 3, 6, 10, 14, 20), (0, -2, 2), (0, -1, 1))
_FRACTION_BITS = 18


def encode(table: Array, bits: int) -> tuple[Array, Array]:
    """The packed rows, and for each whether it is finite in float32, as is its range."""
    return _primitive(table, bits=bits)


def _encode_rows(rows: Array, layout: Layout) -> tuple[Array, Array]:
    # With the rows along the last axis, the search's sums vectorise whatever the width.
    x = rows.reshape(len(rows), layout.width).astype(np.float32).T
    low, high = x.min(axis=0), x.max(axis=0)
    is_finite = jnp.isfinite(high - low) & jnp.isfinite(x).all(axis=0)
    spread = jnp.where(high - low > _LEAST_RANGE, high - low, 0)
    scales, offsets = (spread / 255, low) if layout.bits == 8 else _best_grid(x, low, spread)
    codes = jnp.clip(jnp.round(_in_steps(x, offsets, scales)), 0, 2**layout.bits - 1)
    return layout.pack(codes.T, scales, offsets), is_finite


def _in_steps(x: Array, offsets: Array, scales: Array) -> Array:
    return (x - offsets[None]) * jnp.where(scales > 0, 1 / scales, 0)[None]


def _best_grid(x: Array, low: Array, spread: Array) -> tuple[Array, Array]:
    unit = spread / _RANGE
    ends = _best_ends(jnp.round(_in_steps(x, low, unit)).astype(np.int32))
    # Rounding the products also keeps XLA from fusing them into the sums.
    below, above = (lax.reduce_precision(unit * (15 * x).astype(np.float32), 8, 20) for x in ends)
    step = (spread - below - above) / 15
    offsets = _in_float16_if_within(low + below, step / 32)
    scales = (spread - above - (offsets - low)) / 15
    return _in_float16_if_within(scales, step / 512), offsets


def _in_float16_if_within(x: Array, tolerance: Array) -> Array:
    """PyTorch's 4-bit layout has float16 grids, so ordinary rows then convert without loss."""
    rounded = lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)
    return jnp.where(jnp.abs(rounded - x) <= tolerance, rounded, x)


def _best_ends(units: Array) -> Array:
    """`[2, rows]`: how far each end of the grid moves inwards, for the least squared error."""

    def error_of(grid: tuple[Array, ...]) -> Array:
        first, step, inverse = (x[None] for x in grid)
        codes = jnp.clip((units - first + (step >> 1)) * inverse >> _FRACTION_BITS, 0, 15)
        return jnp.square(units - first - codes * step).sum(axis=0, dtype=np.int32)

    ends = jnp.zeros((2, units.shape[1]), np.int32)
    for moves in _ROUNDS:
        pairs = jnp.array(list(itertools.product(moves, moves)), np.int32)
        low, high = ends[:, None] + pairs.T[:, :, None]
        # Divided out here, or XLA would divide anew for every number of the row.
        steps = _STEP - low - high
        errors = lax.map(error_of, (15 * low, steps, lax.div(np.int32(1 << _FRACTION_BITS), steps)))
        ends += pairs[errors.argmin(axis=0)].T
    return ends


def _result_types(table: Shaped, *, bits: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    height, place = table.shape[0], (explicit_mesh(table), axes_of(table)[0])
    shape = (height, Layout(bits, table.shape[1:]).row_bytes)
    return result_type(shape, np.uint8, *place), result_type((height,), bool, *place)


def _in_chunks(platform: str, table: Array, *, bits: int) -> tuple[Array, ...]:
    layout = Layout(bits, table.shape[1:])

    def fill(results: tuple[Array, ...], chunk: Chunk) -> tuple[Array, ...]:
        pairs = zip(results, _encode_rows(chunk.of(table), layout), strict=True)
        return tuple(lax.dynamic_update_slice_in_dim(*x, chunk.start, 0) for x in pairs)

    empty = jnp.zeros((len(table), layout.row_bytes), np.uint8), jnp.zeros(len(table), bool)
    return fold_chunks(fill, empty, len(table), chunk_length(platform, len(table), layout.width))


def _on_own_rows(run: Callable[..., Array], table: Array, *, bits: int) -> Array:
    spec = spec_of(axes_of(table)[0])
    return on_each_device(functools.partial(run, bits=bits), spec, spec, table)


_primitive = TreePrimitive("quantize", result_types=_result_types, xla=_in_chunks)
_primitive.define_sharding(_on_own_rows)

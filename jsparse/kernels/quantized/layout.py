"""How a quantised row lies in memory. `csrc/quantized/codes.h` reads the same, and files hold it.

A row is its codes, then its scale and its offset as little-endian float32. Its numbers are
`code * scale + offset`. At 4 bits a byte holds two codes, the first in its low half.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Shape
from jsparse._core.dimensions import ceil_div

GRID_BYTES = 8  # Of the scale and the offset.


class Layout(NamedTuple):
    bits: int
    row_shape: Shape

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def code_bytes(self) -> int:
        return ceil_div(self.width * self.bits, 8)

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + GRID_BYTES

    def pack(self, codes: Array, scales: Array, offsets: Array) -> Array:
        """`uint8[rows, row_bytes]` from `[rows, width]` codes and two `[rows]` vectors."""
        codes = codes.astype(np.uint8)
        if self.bits == 4:
            codes = jnp.pad(codes, [(0, 0), (0, self.width % 2)])
            codes = codes[:, ::2] | (codes[:, 1::2] << 4)
        grid = (lax.bitcast_convert_type(x, np.uint8) for x in (scales, offsets))
        return jnp.concatenate([codes, *grid], axis=1)

    def decode(self, packed: Array) -> Array:
        """`float32[..., *row_shape]`. A row of zero bytes gives zeros."""
        batch = packed.shape[:-1]
        codes, *grid = lax.split(packed, [self.code_bytes, 4, 4], axis=len(batch))
        if self.bits == 4:
            halves = jnp.stack([codes & 15, codes >> 4], axis=-1)
            codes = halves.reshape(*batch, 2 * self.code_bytes)[..., : self.width]
        scales, offsets = map(_as_float, grid)
        return (codes.astype(np.float32) * scales + offsets).reshape(*batch, *self.row_shape)


def _as_float(four_bytes: Array) -> Array:
    """`[..., 1]`. A bitcast that joins the bytes cannot be exported with a symbolic batch."""
    parts = lax.split(four_bytes.astype(np.uint32), [1] * 4, axis=four_bytes.ndim - 1)
    word = parts[0] | parts[1] << 8 | parts[2] << 16 | parts[3] << 24
    return lax.bitcast_convert_type(word, np.float32)

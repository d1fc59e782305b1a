"""Quantised tables of any bytes, and their rows by NumPy alone."""

import numpy as np

from jsparse.tables import QuantizedTable


def decoded(table):
    """The documented layout, in float64."""
    data, width = np.asarray(table.data), int(np.prod(table.shape[1:]))
    codes, (scales, offsets) = data[:, :-8], data[:, -8:].copy().view("<f4").astype(float).T
    if table.bits == 4:
        codes = np.stack([codes % 16, codes // 16], axis=-1).reshape(len(data), -1)
    return (codes[:, :width] * scales[:, None] + offsets[:, None]).reshape(table.shape)


def random_table(rng, height, width, bits):
    """Any bytes, without the cost of compiling `quantize`."""
    grid = np.dtype("<f4" if bits == 8 else "<f2")
    grids = (rng.standard_normal((height, 2)) / [2**bits, 1]).astype(grid).view(np.uint8)
    codes = rng.integers(0, 256, (height, -(-width * bits // 8)), np.uint8)
    return QuantizedTable.from_packed(np.hstack([codes, grids]), bits, width=width)

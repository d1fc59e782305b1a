"""A matrix in the form that an iteration multiplies by, again and again."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jsparse._core.indexing import PADDING, take_rows
from jsparse.kernels.products.compressed import compressed_rows, values_of
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.ops.linalg.systems import Matrix

Linear: TypeAlias = Callable[[Array], Array]


def in_row_order(matrix: Matrix, num_rows: int, num_cols: int) -> Matrix:
    """The form in which products are fastest."""
    compressed = compressed_rows(matrix.pattern, num_rows, num_cols)
    if compressed.slots is None:
        return matrix
    rows = take_rows(matrix.pattern.spelled_out()[0], compressed.slots, PADDING)
    pattern = Pattern(rows, compressed.sources, compressed._replace(slots=None))
    return Matrix(pattern, values_of(compressed, matrix.values))


def multiplier(matrix: Matrix, num_rows: int) -> Linear:
    """The native products are real, and two of them beat a complex one in XLA."""
    pattern, values = matrix
    if not jnp.iscomplexobj(values):
        return lambda x: spmm(values, x, pattern, num_rows)
    halves = values.real, values.imag

    def multiply(x: Array) -> Array:
        parts = jnp.stack([x.real, x.imag], axis=-1)
        real, imag = (spmm(half, parts, pattern, num_rows) for half in halves)
        return lax.complex(real[..., 0] - imag[..., 1], real[..., 1] + imag[..., 0])

    return multiply

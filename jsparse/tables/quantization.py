"""Turns trained tables into quantised ones, a piece at a time."""

import functools
import math
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AnyArray, ArrayLike
from jsparse._core.checks import as_dense, require_choice
from jsparse._core.failures import report_nans
from jsparse._core.known_patterns import is_under_jit
from jsparse._core.mesh import whole
from jsparse.kernels.quantized.encoding import encode
from jsparse.kernels.quantized.layout import Layout
from jsparse.tables.quantized import BITS, QuantizedTable
from jsparse.tables.stacks import Tables

_Ids = range | np.ndarray
NUMBERS_IN_A_PIECE = 2**21


@overload
def quantize(table: Tables, bits: int = 8) -> Tables: ...
@overload
def quantize(table: ArrayLike, bits: int = 8) -> QuantizedTable: ...
def quantize(table: Tables | ArrayLike, bits: int = 8) -> Tables | QuantizedTable:
    """Stores each number of a table in 8 or 4 bits, with a scale and an offset for each row.

    Those two take 8 bytes a row. At 8 bits they span the row from its least to its greatest number.
    At 4 bits they are searched for the least squared error, which may cut the extremes off. A
    constant row is exact, and a row's bytes depend on that row alone. The work is done in pieces,
    so the table is never copied, even from a mapped file. A table that is split by rows stays so.

    Args:
        table: An array of floats, `[rows, ...]`, or the `Tables` of a collection. NaN and infinity
            raise an error.
        bits: 8 or 4.

    Examples:
        >>> table = jsparse.tables.quantize(jnp.array([[0.0, 255.0], [1.0, 1.0]]))
        >>> print(jsparse.embedding_lookup_sparse(table, [[0, 1]], combiner="sum"))
        [[  1. 256.]]
    """
    require_choice(bits, BITS, "bits")
    if not isinstance(table, Tables):
        return quantized(table, int(bits), "`table`")
    stacks = {
        x.key: quantized(table.stacks[x.key], int(bits), f"The stack of {list(x.names)}")
        for x in table.layout
    }
    return Tables(stacks, table.layout)


def quantized(table: ArrayLike, bits: int, name: str, ids: _Ids | None = None) -> QuantizedTable:
    """An error calls the table `name`, and its rows by their `ids`."""
    if isinstance(table, QuantizedTable | dict):
        raise TypeError(
            f"{name} is a {type(table).__name__}, but must be one array of floats, or Tables. "
            "Quantise each table once, from its trained array."
        )
    array = table if isinstance(table, np.ndarray) else as_dense(table, "table")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} has dtype {array.dtype}, but must hold floats. For rows that PyTorch has "
            "quantised, use QuantizedTable.from_packed."
        )
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise ValueError(f"{name} has shape {array.shape}, but must have rows that hold numbers.")
    ids = range(len(array)) if ids is None else ids
    is_on_host = isinstance(array, np.ndarray) and array.size > NUMBERS_IN_A_PIECE
    if is_on_host and not is_under_jit():
        data = _encoded_from_host(np.asarray(array), bits, name, ids)
    else:
        data = _encoded_or_refused(array, bits, name, ids)
    return QuantizedTable(data, bits, jax.dtypes.canonicalize_dtype(array.dtype), array.shape[1:])


@jax.jit(static_argnums=1)
def _encoded(table: Array, bits: int) -> tuple[Array, Array]:
    """Also the first row that is not finite, or -1."""
    data, is_finite = encode(table, bits)
    is_finite = jnp.append(whole(is_finite), False)
    first = jnp.argmin(is_finite)
    return data, jnp.where(first < len(table), first, -1)


def _encoded_or_refused(table: AnyArray, bits: int, name: str, ids: _Ids) -> Array:
    def message(row: np.ndarray) -> str:
        return (
            f"{name} holds NaN, an infinity or a range beyond float32 in row {ids[int(row)]}, "
            "so it cannot be quantised. Repair the row, or go back to an earlier checkpoint."
        )

    data, bad_row = _encoded(table, bits)
    return report_nans(data, bad_row >= 0, message, bad_row)


def _encoded_from_host(table: np.ndarray, bits: int, name: str, ids: _Ids) -> Array:
    length = max(1, NUMBERS_IN_A_PIECE // math.prod(table.shape[1:]))
    data = jnp.zeros((len(table), Layout(bits, table.shape[1:]).row_bytes), np.uint8)
    for start in range(0, len(table), length):
        start = min(start, len(table) - length)  # Pieces of one length compile once.
        piece = _encoded_or_refused(table[start : start + length], bits, name, ids[start:])
        data = _with_piece(data, piece, start)
    return data


@functools.partial(jax.jit, donate_argnums=0)
def _with_piece(data: Array, piece: Array, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(data, piece, start, 0)

"""The derivatives of the extremes, which are the means of each row's marked messages.

With `share[k, j]` the mark of slot k in column j, over the number of such marks in its row, take

    the sum over k and j of share[k, j] * weights[k] * x[cols[k], j] * reduced[rows[k], j].

It is linear in each of its three factors. The kernel gives its gradient by the `missing` one, from
the other two, so each of the kernel's transposes is the kernel with another factor missing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Shaped
from jsparse._core.indexing import PADDING, read_rows
from jsparse.kernels.extremes.marks import unpacked
from jsparse.kernels.products.message_kernel import MessageKernel, rows_on_cpu
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.chunks import Chunk, chunk_length, fold_chunks

_WEIGHTS, _X, _REDUCED = range(3)


def mean_of_ties(weights: Array, x: Array, marks: Array, pattern: Pattern, **shape: int) -> Array:
    """In each row and column, the mean of the marked `weights[k] * x[cols[k]]`; or zero."""
    return _kernel(weights, x, marks, pattern, missing=_REDUCED, **shape)


def _all_factors(first: Any, second: Any, missing: int, stand_in: Any = None) -> list[Any]:
    factors = [first, second]
    factors.insert(missing, stand_in)
    return factors


def _result_type(
    first: Shaped,
    second: Shaped,
    marks: Shaped,
    pattern: Pattern,
    *,
    missing: int,
    num_rows: int,
    num_cols: int,
) -> jax.ShapeDtypeStruct:
    width = second.shape[1]
    shapes = (pattern.capacity,), (num_cols, width), (num_rows, width)
    return jax.ShapeDtypeStruct(shapes[missing], second.dtype)


def _with_xla(
    platform: str,
    first: Array,
    second: Array,
    marks: Array,
    pattern: Pattern,
    *,
    missing: int,
    num_rows: int,
    num_cols: int,
) -> Array:
    shape, width = {"num_rows": num_rows, "num_cols": num_cols}, second.shape[1]
    out = jnp.zeros_like(_result_type(first, second, marks, pattern, missing=missing, **shape))
    if 0 in (pattern.capacity, num_rows, num_cols, width):
        return out
    length = chunk_length(platform, pattern.capacity, width)

    def add_at(out: Array, ids: Array, chunk: Chunk, terms: Array) -> Array:
        at = out.at[jnp.where(chunk.wanted, ids, PADDING)]
        return at.add(terms, mode="drop", wrap_negative_indices=False)

    def count_ties(ties: Array, chunk: Chunk) -> Array:
        rows = pattern.in_chunk(chunk, **shape)[0]
        return add_at(ties, rows, chunk, unpacked(chunk.of(marks), width).astype(np.int32))

    ties = fold_chunks(count_ties, jnp.zeros((num_rows, width), np.int32), pattern.capacity, length)
    ties = jnp.maximum(ties, 1).astype(out.dtype)
    weights, x, reduced = _all_factors(first, second, missing)
    shares = None if missing == _REDUCED else reduced / ties

    def add_chunk(out: Array, chunk: Chunk) -> Array:
        rows, cols, _ = pattern.in_chunk(chunk, **shape)
        terms = jnp.ones((chunk.length, width), out.dtype)
        terms *= 1 if weights is None else chunk.of(weights)[:, None]
        terms *= 1 if x is None else read_rows(x, cols)
        terms *= 1 if shares is None else read_rows(shares, rows)
        terms = jnp.where(unpacked(chunk.of(marks), width), terms, 0)  # Padding has no marks.
        if missing == _WEIGHTS:
            return lax.dynamic_update_slice_in_dim(out, terms.sum(axis=1), chunk.start, 0)
        return add_at(out, cols if missing == _X else rows, chunk, terms)

    out = fold_chunks(add_chunk, out, pattern.capacity, length)
    return out / ties if missing == _REDUCED else out


def _natively(
    platform: str,
    first: Array,
    second: Array,
    marks: Array,
    pattern: Pattern,
    *,
    missing: int,
    **shape: int,
) -> Array:
    out = _result_type(first, second, marks, pattern, missing=missing, **shape)
    operands = (*rows_on_cpu(pattern, **shape), *_all_factors(first, second, missing), marks)
    return call_native(platform, "ties", [out], *operands, missing=missing)[0]


def _transpose(
    which: int,
    cotangent: Array,
    first: Array,
    second: Array,
    *fixed: Any,
    missing: int,
    **shape: int,
) -> Array:
    factors, wanted = _all_factors(first, second, missing, cotangent), which + (which >= missing)
    del factors[wanted]
    return _kernel(*factors, *fixed, missing=wanted, **shape)


_kernel = MessageKernel("ties", result_types=_result_type, xla=_with_xla, native=_natively)
_kernel.define_bilinear(_transpose)

"""`leaky_relu(row_terms[rows[k]] + column_terms[cols[k]])` for each slot, and zero for padding.

XLA would write out both gathered operands, and keep them for the backward pass. The kernel keeps
just which sums are negative.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree, Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.indexing import take_rows
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.message_kernel import MessageKernel
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.shared.backends import call_native


def rectified_sums(row_terms: Array, column_terms: Array, pattern: Pattern, slope: float) -> Array:
    """`[slots, heads]`, from `[rows, heads]` and `[columns, heads]` of one dtype."""
    require_countable(pattern.capacity)
    shape = {"num_rows": row_terms.shape[0], "num_cols": column_terms.shape[0]}
    return _kernel(row_terms, column_terms, pattern, slope=slope, **shape)[0]


def _result_types(
    row_terms: Shaped, column_terms: Shaped, pattern: Pattern, **_: float
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    scores = jax.ShapeDtypeStruct((pattern.capacity, row_terms.shape[1]), row_terms.dtype)
    return scores, scores.update(dtype=np.bool_)


def _with_xla(
    platform: str,
    row_terms: Array,
    column_terms: Array,
    pattern: Pattern,
    *,
    slope: float,
    **shape: int,
) -> tuple[Array, Array]:
    rows, cols = pattern.of_entries(**shape)
    sums = take_rows(row_terms, rows) + take_rows(column_terms, cols)
    return jnp.where(sums < 0, slope * sums, sums), sums < 0


def _natively(
    platform: str,
    row_terms: Array,
    column_terms: Array,
    pattern: Pattern,
    *,
    slope: float,
    **_: int,
) -> PyTree:
    operands = (row_terms, column_terms, *pattern.spelled_out())
    results = _result_types(row_terms, column_terms, pattern)
    return call_native(platform, "scores", results, *operands, slope=np.float64(slope))


def _jvp(operands: PyTree, tangents: PyTree, *, slope: float, **shape: int) -> PyTree:
    scores, is_negative = _kernel(*operands, slope=slope, **shape)
    pattern: Pattern = operands[2]
    ends = zip(tangents[:2], pattern.of_entries(**shape), pattern[2:], strict=True)
    terms = [_gathered(*end) for end in ends if end[0] is not None]
    sums = functools.reduce(lax.add, terms)
    tangent = sums * jnp.where(is_negative, jnp.asarray(slope, sums.dtype), 1)
    return (scores, is_negative), (tangent, np.zeros(scores.shape, jax.dtypes.float0))


def _gathered(x: Array, ids: Array, compressed: PyTree) -> Array:
    """`x[ids]`. If the slots have been `compressed` by id, its transpose has nothing to sort."""
    if compressed is not None:
        slots = jnp.arange(ids.shape[0], dtype=np.int32)
        slots = slots if compressed.slots is None else compressed.slots
        compressed = compressed._replace(sources=slots, slots=None)
    return spmm(None, x, Pattern(None, ids, by_col=compressed), ids.shape[0])


_kernel = MessageKernel(
    "scores", result_types=_result_types, xla=_with_xla, native=_natively, has_heads=True
)
_kernel.define_special_derivative(_jvp)

"""The softmax of `[slots, heads]` scores over the entries of each row.

Its derivative is a symmetric linear map, and so is its own transpose.
"""

import math

import jax.numpy as jnp
from jax import Array

from jsparse._core.aliases import PyTree
from jsparse._core.capacity import require_countable
from jsparse._core.indexing import take_rows
from jsparse.kernels.products.kernel import gather_rows, sum_by_row
from jsparse.kernels.products.message_kernel import MessageKernel, rows_on_cpu
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import type_of_first, types_of


def row_softmax(scores: Array, pattern: Pattern, num_rows: int, num_cols: int) -> Array:
    """Padding, and a row whose scores are all -inf, get zeros."""
    require_countable(pattern.capacity)
    return _kernel(scores, pattern, num_rows=num_rows, num_cols=num_cols)


def _with_xla(
    platform: str, scores: Array, pattern: Pattern, *, num_rows: int, num_cols: int
) -> Array:
    rows, _ = pattern.of_entries(num_rows, num_cols)
    scores = jnp.where(rows[:, None] >= 0, scores, -math.inf)
    largest = jnp.full((num_rows, scores.shape[1]), -math.inf, scores.dtype)
    largest = largest.at[rows].max(scores, mode="drop", wrap_negative_indices=False)
    powers = jnp.exp(scores - take_rows(jnp.where(largest == -math.inf, 0, largest), rows))
    totals = take_rows(sum_by_row(powers, rows, num_rows), rows)
    return powers / jnp.where(totals == 0, 1, totals)


def _of_tangents(
    tangents: Array, weights: Array, pattern: Pattern, *, num_rows: int, num_cols: int
) -> Array:
    rows, _ = pattern.of_entries(num_rows, num_cols)
    terms = weights * jnp.where(rows[:, None] >= 0, tangents, 0)
    return terms - weights * gather_rows(sum_by_row(terms, rows, num_rows), rows)


def _in_place(
    platform: str,
    data: Array,
    weights: Array | None,
    pattern: Pattern,
    *,
    num_rows: int,
    num_cols: int,
) -> Array:
    """The weights of scores; or, given the weights, their tangents from those of the scores."""
    operands = (*rows_on_cpu(pattern, num_rows, num_cols), data, weights)
    types = [types_of(data)]
    return call_native(platform, "softmax", types, *operands, aliases={3: 0}, num_cols=num_cols)[0]


def _jvp(operands: PyTree, tangents: PyTree, **shape: int) -> tuple[Array, Array]:
    weights = _kernel(*operands, **shape)
    return weights, _tangent_kernel(tangents[0], weights, operands[1], **shape)


_kernel = MessageKernel(
    "softmax",
    result_types=type_of_first,
    xla=_with_xla,
    native=lambda platform, x, pattern, **shape: _in_place(platform, x, None, pattern, **shape),
    has_heads=True,
)
_kernel.define_special_derivative(_jvp)

_tangent_kernel = MessageKernel(
    "softmax_tangent",
    result_types=type_of_first,
    xla=lambda platform, *operands, **shape: _of_tangents(*operands, **shape),
    native=_in_place,
    has_heads=True,
)
_tangent_kernel.define_derivative_as(_of_tangents)
_tangent_kernel.define_transpose(
    lambda cotangent, _, *fixed, **shape: _tangent_kernel(cotangent, *fixed, **shape)
)

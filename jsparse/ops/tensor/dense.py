"""To and from dense arrays."""

import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike
from jsparse._core.capacity import (
    choose_capacity,
    compact,
    fit,
    guard_overflow,
    require_countable,
    true_positions,
)
from jsparse._core.checks import as_dense, as_fill, as_sparse, is_any_sparse
from jsparse._core.dimensions import exceeds
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.failures import OnError
from jsparse._core.host import converted, is_on_host, on_host, xp
from jsparse._core.indexing import PADDING, all_in_range, computed_at_once, take_rows
from jsparse._core.known_patterns import keeps_constants, keeps_patterns
from jsparse._core.round_sizes import at_round_sizes, padded, padded_terms
from jsparse._core.slices import IndexedSlices, RowTerms
from jsparse._core.stacked import as_stacked
from jsparse._core.strings import as_strings, blank_like, is_text
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.products.kernel import gather_rows, spmm, sum_by_row
from jsparse.kernels.products.pattern import Pattern
from jsparse.ops.tensor.ordering import require_sums_fit, sum_duplicates
from jsparse.ops.tensor.resizing import with_capacity

# A larger array is better written where it will stay.
_LARGEST_ON_HOST = 2**22


def to_dense(
    sp_input: SparseTensor | IndexedSlices,
    default_value: ArrayLike | None = None,
    validate_indices: bool = True,
) -> Array:
    """The dense array. Duplicates add, and booleans are or-ed.

    Strings give a NumPy array, in which the last of several at one coordinate wins.

    Args:
        sp_input: A `SparseTensor` or `IndexedSlices`, or a batch of either from `vmap`.
        default_value: The scalar at positions without an entry; zero by default.
        validate_indices: Has no effect, since slots may come in any order.

    Examples:
        >>> a = jsparse.SparseTensor([[2], [0], [2]], [1.0, 2.0, 3.0], (3,))
        >>> print(jsparse.to_dense(a), jsparse.to_dense(a, default_value=-1))
        [2. 0. 4.] [ 2. -1.  4.]
    """
    if is_text(sp_input):
        return cast(Array, _strings_to_dense(sp_input, default_value))
    if isinstance(sp_input, SparseTensor) and sp_input._is_batch:
        sp_input = as_stacked(sp_input)
    if not isinstance(sp_input, IndexedSlices):
        sp_input = as_sparse(sp_input, "sp_input")
    if default_value is not None:
        default_value = as_fill(default_value, sp_input.dtype, "default_value")
    if isinstance(sp_input, IndexedSlices):
        terms = padded_terms(require_sums_fit(sp_input, "sp_input")._terms)
        return _terms_to_dense(terms, default_value, sp_input.shape[0])
    if exceeds(math.prod(require_sums_fit(sp_input, "sp_input").shape), _LARGEST_ON_HOST):
        return _to_dense(*padded(sp_input), default_value)
    return _to_dense_on_host(sp_input, default_value)


@jax.jit
def _to_dense(tensor: SparseTensor, default: Array | None) -> Array:
    if 0 in tensor.shape:
        return xp.zeros(tensor.shape, tensor.dtype)
    sums = _scattered(tensor, tensor.values.astype(accumulator_dtype(tensor.dtype)))
    dense = sums.astype(tensor.dtype)
    if default is None:
        return dense
    has_entry = _scattered(tensor, xp.ones(tensor.capacity, bool))
    return xp.where(has_entry, dense, default.astype(dense.dtype))


_to_dense_on_host = on_host(_to_dense)


def _scattered(tensor: SparseTensor, values: Array) -> Array:
    """The sums of these values at the tensor's entries. Booleans are or-ed."""
    is_entry = tensor.entry_mask()
    if is_on_host():
        sums = np.zeros(math.prod(tensor.shape), values.dtype)
        strides = np.cumprod([1, *tensor.shape[::-1]])[-2::-1]
        np.add.at(sums, (tensor.indices @ strides)[is_entry], values[is_entry])
        return cast(Array, sums.reshape(tensor.shape))
    # A leading axis gives rank 0 a coordinate too, and sends all padding out of range.
    leading = jnp.where(is_entry, 0, 1).astype(tensor.indices.dtype)
    at = jnp.zeros((1, *tensor.shape), values.dtype).at[(leading, *tensor.indices.T)]
    combine = at.max if values.dtype == bool else at.add
    return combine(values, mode="drop", wrap_negative_indices=False)[0]


def _strings_to_dense(tensor: SparseTensor, default: ArrayLike | None) -> np.ndarray:
    strings = np.asarray(tensor.values)
    dense = np.full((1, *tensor.shape), blank_like(strings) if default is None else default, object)
    indices = np.asarray(tensor.indices)
    kept = all_in_range(indices, tensor.shape)
    dense[(np.zeros(kept.sum(), int), *indices[kept].T)] = strings[kept]
    return dense[0, ...]


@jax.jit(static_argnums=2)
def _terms_to_dense(terms: RowTerms, default: Array | None, height: int) -> Array:
    ids, values, sources, weights = terms
    if ids.ndim > 1:  # From `vmap`.
        return jax.vmap(_terms_to_dense, (0, None, None))(terms, default, height)
    dense = spmm(weights, values, Pattern(ids, sources), height)
    if default is None:
        return dense
    counts = sum_by_row(jnp.ones((len(ids), *[1] * (dense.ndim - 1)), np.float32), ids, len(dense))
    return jnp.where(counts > 0, dense, default.astype(dense.dtype))


def from_dense(
    tensor: ArrayLike | SparseTensor, *, capacity: int | None = None, on_error: OnError = "raise"
) -> SparseTensor:
    """The non-zero elements of an array, in row-major order. NaN is not zero; an empty string is.

    Args:
        tensor: A dense array. A sparse one, SciPy's and JAX's included, is not made dense.
        capacity: The number of slots. By default it is exact, and under `jit` `tensor.size`.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> jsparse.from_dense(jnp.array([[0, 5], [7, 0]]), capacity=3)
        SparseTensor(int32[2, 2], capacity=3, {(0, 1): 5, (1, 0): 7})
    """
    if (strings := as_strings(tensor)) is not None:
        filled = strings.astype(bool)
        entries = SparseTensor(np.argwhere(filled), strings[filled], strings.shape)
        return with_capacity(entries, capacity, on_error=on_error)
    if is_any_sparse(tensor):
        tensor = require_sums_fit(as_sparse(tensor, "tensor"), "tensor")
        entries, count = _nonzero_entries(tensor)
        return fit(entries, count, capacity, on_error)
    with computed_at_once(tensor):
        dense = as_dense(tensor, "tensor")
        dense = converted(dense, dense.dtype)  # A weak type would keep it from the host.
    require_countable(dense.size)
    count = _count_nonzero(dense)
    result = _from_dense(dense, choose_capacity(count, dense.size, capacity))
    return guard_overflow(result, count, dense.size, on_error)


@at_round_sizes("entries", any_shape=True)
@keeps_constants
@jax.jit
def _nonzero_entries(tensor: SparseTensor) -> tuple[SparseTensor, Array]:
    summed, _ = sum_duplicates(tensor)
    return compact(summed, summed.values.astype(bool))


@on_host
@keeps_patterns
@jax.jit
def _count_nonzero(dense: Array) -> Array:
    return (dense != xp.zeros((), dense.dtype)).sum(dtype=np.int32)


@on_host
@keeps_patterns
@jax.jit(static_argnames="capacity")
def _from_dense(dense: Array, capacity: int) -> SparseTensor:
    # At rank 0 no slot can be padding, so the spare ones hold zeros.
    flat = dense.ravel()
    positions = true_positions(flat != xp.zeros((), dense.dtype), capacity)
    strides = [math.prod(dense.shape[axis + 1 :]) for axis in range(dense.ndim)]
    steps, lengths = (xp.maximum(xp.array([x], np.int32), 1) for x in (strides, dense.shape))
    indices = positions[:, None] // steps % lengths
    indices = xp.where(positions[:, None] >= 0, indices, PADDING)
    values = take_rows(flat, positions) if is_on_host() else gather_rows(flat, positions)
    return SparseTensor._unchecked(indices, values, dense.shape)

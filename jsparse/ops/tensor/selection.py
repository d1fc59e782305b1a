"""Ops that drop entries, or add them to empty rows."""

import functools
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AnyArray, ArrayLike, DTypeLike
from jsparse._core.capacity import (
    choose_capacity,
    compact,
    fit,
    guard_overflow,
    take_slots,
    true_positions,
)
from jsparse._core.checks import (
    as_dense,
    as_operand,
    as_scalar,
    as_sparse,
    require_held,
    require_one_example,
    require_same_shape,
)
from jsparse._core.failures import OnError
from jsparse._core.host import converted, is_on_host, on_host, xp
from jsparse._core.indexing import PADDING, as_indices, computed_at_once, in_range, take_rows
from jsparse._core.known_patterns import keeps_constants, keeps_patterns
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.slices import IndexedSlices, RowTerms
from jsparse._core.strings import as_strings, decode, is_text, moves_strings, number_in_order
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.group.kernel import group
from jsparse.kernels.products.kernel import sum_by_row
from jsparse.ops.tensor.elementwise import look_up
from jsparse.ops.tensor.ordering import require_sums_fit, sum_in_place
from jsparse.ops.tensor.resizing import trim
from jsparse.ops.tensor.searching import find_slots
from jsparse.ops.tensor.slots import as_slots, columns_of, join_slots, project, relocate


def retain(
    sp_input: SparseTensor,
    to_retain: ArrayLike | SparseTensor,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """Keeps some entries, in their order.

    Args:
        sp_input: A tensor.
        to_retain: A boolean for each slot, padding included; or a boolean tensor of the same
            shape, such as `sp_input > 0`.
        capacity: The result's number of slots. By default it is exact, and under `jit` that of
            the input.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> a = jsparse.SparseTensor([[0], [2]], [-1.0, 5.0], (3,))
        >>> jsparse.retain(a, a.values > 0)
        SparseTensor(float32[3], capacity=1, {(2,): 5.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    with computed_at_once(to_retain, sp_input.indices):
        slots, keep = sp_input.capacity, as_operand(to_retain, "to_retain")
        if isinstance(keep, SparseTensor):
            require_same_shape(sp_input, keep, "sp_input", "to_retain")
            keep = look_up(keep, sp_input)[0]
    if keep.shape != (slots,) or (keep.dtype != bool and slots):
        raise ValueError(
            f"`to_retain` is {keep.dtype}{list(keep.shape)}, but must be bool[{slots}]: one "
            "boolean for each slot of `sp_input`, padding included."
        )
    return trim(_retain(sp_input, keep), capacity, on_error)


@moves_strings
@on_host
@keeps_patterns
@jax.jit
def _retain(tensor: SparseTensor, keep: Array) -> SparseTensor:
    return relocate(tensor, tensor.indices, tensor.shape, keep.astype(bool))


def drop_zeros(
    sp_input: SparseTensor, *, capacity: int | None = None, on_error: OnError = "raise"
) -> SparseTensor:
    """Sums duplicates, then drops the entries that are zero or an empty string. See `retain`.

    Examples:
        >>> jsparse.drop_zeros(jsparse.SparseTensor([[0], [2]], [0.0, 5.0], (3,)))
        SparseTensor(float32[3], capacity=1, {(2,): 5.0})
    """
    if is_text(sp_input := as_sparse(sp_input, "sp_input")):
        return retain(sp_input, sp_input.values.astype(bool), capacity=capacity, on_error=on_error)
    return trim(_without_zeros(require_sums_fit(sp_input, "sp_input")), capacity, on_error)


@at_round_sizes("entries", any_shape=True)
@keeps_constants
@jax.jit
def _without_zeros(tensor: SparseTensor) -> SparseTensor:
    sums = sum_in_place(tensor)[0]
    return _retain(tensor.with_values(sums), sums)


def mask(
    a: IndexedSlices,
    mask_indices: ArrayLike,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> IndexedSlices:
    """The slices whose ids are not among `mask_indices`, in their order. See `retain`.

    Examples:
        >>> jsparse.mask(jsparse.IndexedSlices([1.0, 2.0, 3.0], [4, 7, 4], (9,)), [4])
        IndexedSlices(float32[9], capacity=1, indices=[7])
    """
    if not isinstance(a, IndexedSlices):
        raise TypeError(
            f"`a` must be IndexedSlices, but is a {type(a).__name__}. To drop entries of a "
            "SparseTensor, use jsparse.retain."
        )
    require_one_example(a, "a")
    keep, count = _unmasked(a.indices, as_indices(mask_indices, "mask_indices"), a.shape[0])
    kept = _keep_terms(a._terms, keep, choose_capacity(count, a.capacity, capacity))
    return guard_overflow(IndexedSlices._from_terms(kept, a.shape), count, a.capacity, on_error)


@on_host
@jax.jit(static_argnums=2)
def _unmasked(ids: Array, masked: Array, height: int) -> tuple[Array, Array]:
    keys = SparseTensor._unchecked(masked.reshape(masked.size, 1), masked.ravel(), (height,))
    found = find_slots(keys, (0,), ids[:, None])
    keep = in_range(ids, height) & (found.counts == 0)
    return keep, keep.sum(dtype=np.int32)


@on_host
@jax.jit(static_argnums=2)
def _keep_terms(terms: RowTerms, keep: Array, size: int) -> RowTerms:
    slots = true_positions(keep, size)
    ids, values, sources, weights = terms
    return RowTerms(
        take_rows(ids, slots, PADDING),
        take_rows(values, slots) if sources is None else values,
        None if sources is None else take_rows(sources, slots),
        None if weights is None else take_rows(weights, slots),
    )


@overload
def setdiff1d(
    x: Array,
    y: ArrayLike,
    index_dtype: DTypeLike = ...,
    *,
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> tuple[Array, Array]: ...
@overload
def setdiff1d(
    x: ArrayLike,
    y: ArrayLike,
    index_dtype: DTypeLike = ...,
    *,
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> tuple[AnyArray, Array]: ...
def setdiff1d(
    x: ArrayLike,
    y: ArrayLike,
    index_dtype: DTypeLike = np.int32,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> tuple[AnyArray, Array]:
    """The elements of the vector `x` that are not in the vector `y`, in order and with repeats.

    Args:
        x: Numbers or strings.
        y: Likewise.
        index_dtype: The dtype of the positions.
        capacity: The results' length. By default it is exact, and under `jit` that of `x`.
        on_error: If they do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Returns:
        The elements, and their positions in `x`. Spare places hold 0 and -1.

    Examples:
        >>> print(*jsparse.setdiff1d([5, 1, 5, 3], [1]))
        [5 5 3] [0 2 3]
    """
    if (strings := as_strings(x)) is not None and strings.ndim == np.ndim(y) == 1:
        vocabulary, codes = number_in_order(np.concatenate([strings, np.array(y, object)]))
        own, others = jnp.split(codes, [len(strings)])
        kept_codes, positions = setdiff1d(
            own, others, index_dtype, capacity=capacity, on_error=on_error
        )
        return decode(vocabulary, kept_codes), positions
    x, y = as_dense(x, "x"), as_dense(y, "y")
    if x.ndim != 1 or y.ndim != 1:
        raise ValueError(f"`x` has shape {x.shape} and `y` {y.shape}, but both must be vectors.")
    absent, count = _absent(x, y)
    kept = fit(absent, count, capacity, on_error)
    return kept.values, converted(columns_of(kept.indices)[0], index_dtype)


@on_host
@jax.jit
def _absent(x: Array, y: Array) -> tuple[SparseTensor, Array]:
    is_in = xp.isin if is_on_host() else functools.partial(jnp.isin, method="binary_search")
    return compact(as_slots(x, "x"), ~is_in(x, y) if len(y) else None)


def fill_empty_rows(
    sp_input: SparseTensor,
    default_value: ArrayLike,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> tuple[SparseTensor, Array]:
    """Gives each row of a matrix that has no entries one, in column 0.

    Args:
        sp_input: A matrix.
        default_value: The scalar or string that the new entries hold.
        capacity: The result's number of slots. By default it is exact, and under `jit` that of
            the input plus the number of rows.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Returns:
        The matrix, sorted stably by row, and a boolean for each row that says if it was empty.

    Examples:
        >>> filled, empty = jsparse.fill_empty_rows(jsparse.SparseTensor([[1, 1]], [5], (2, 2)), 9)
        >>> print(filled, empty)
        SparseTensor(int32[2, 2], capacity=2, {(0, 0): 9, (1, 1): 5}) [ True False]
    """
    sp_input = as_sparse(sp_input, "sp_input")
    shape = sp_input.shape
    if len(shape) != 2 or (shape[0] and not shape[1]):
        raise ValueError(
            f"`sp_input` has shape {shape}, but must be a matrix that has a column 0 to fill. "
            "Use jsparse.reshape or reset_shape."
        )
    default: AnyArray
    if isinstance(default_value, str | bytes):
        default = np.array([default_value], object)
    else:
        scalar = as_scalar(default_value, "default_value")
        default = scalar.astype(scalar.dtype)[None]  # A weak type would keep it from the host.
        require_held(default_value, sp_input.dtype, "default_value")
    # As a tensor, so that a string is encoded along with the others.
    return _fill_empty_rows(sp_input, SparseTensor([[0]], default, (1,)), capacity, on_error)


@moves_strings
def _fill_empty_rows(
    tensor: SparseTensor, default: SparseTensor, capacity: int | None, on_error: OnError
) -> tuple[SparseTensor, Array]:
    filled, is_empty, count = _with_fillers(tensor, default)
    return fit(filled, count, capacity, on_error), is_empty


@at_round_sizes("entries")
@keeps_patterns
@jax.jit
def _with_fillers(tensor: SparseTensor, default: SparseTensor) -> tuple[SparseTensor, Array, Array]:
    height = tensor.shape[0]
    own_rows = project(tensor, [0]).indices[:, 0]
    is_empty = sum_by_row(jnp.ones(tensor.capacity, np.float32), own_rows, height) == 0
    rows = jnp.where(is_empty, jnp.arange(height, dtype=np.int32), PADDING)
    indices = jnp.stack([rows, jnp.zeros_like(rows)], axis=1)
    values = jnp.broadcast_to(default.values[0].astype(tensor.dtype), (height,))
    joined = join_slots([tensor, SparseTensor._unchecked(indices, values, tensor.shape)])
    groups = group(project(joined, [0]).indices, (height,))
    slots = jnp.where(groups.numbers >= 0, groups.order, PADDING)
    return take_slots(joined, slots), is_empty, groups.starts[-1]

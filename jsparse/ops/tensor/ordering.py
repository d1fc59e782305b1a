"""Ops on the order of slots and axes: sorting, summing duplicates, transposing, preparing."""

import functools
from collections.abc import Sequence
from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.capacity import Sparse, choose_capacity, fit, guard_overflow
from jsparse._core.checks import as_axis, as_sparse, require_one_example
from jsparse._core.dtypes import is_narrow_integer, widened_dtype
from jsparse._core.failures import OnError
from jsparse._core.host import converted, on_host, xp
from jsparse._core.indexing import is_concrete, read_rows, untraced, write_rows
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.round_sizes import FEW_ROWS, at_round_sizes, padded_terms, with_room
from jsparse._core.slices import IndexedSlices, RowTerms
from jsparse._core.strings import moves_strings
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.compress.kernel import compress
from jsparse.kernels.group.kernel import group, is_coalesced
from jsparse.kernels.merge.kernel import sum_groups
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.products.terms import sum_terms


@overload
def reorder(sp_input: SparseTensor, *, return_order: Literal[False] = ...) -> SparseTensor: ...
@overload
def reorder(
    sp_input: SparseTensor, *, return_order: Literal[True]
) -> tuple[SparseTensor, Array]: ...
@moves_strings
def reorder(
    sp_input: SparseTensor, *, return_order: bool = False
) -> SparseTensor | tuple[SparseTensor, Array]:
    """Sorts the slots into row-major order. Duplicates stay, in order, and padding goes last.

    No op needs sorted input, but products are faster on it. For `return_order`, see `prepare`.

    Examples:
        >>> jsparse.reorder(jsparse.SparseTensor([[2], [0]], [5.0, 1.0], (3,)))
        SparseTensor(float32[3], capacity=2, {(0,): 1.0, (2,): 5.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    if is_known_sorted(sp_input) and not return_order:
        return sp_input
    ordered, order = _reorder(sp_input)
    return (ordered, order) if return_order else ordered


@at_round_sizes("slots", any_shape=True)
@keeps_patterns
@jax.jit
def _reorder(tensor: SparseTensor) -> tuple[SparseTensor, Array]:
    if tensor.capacity == 0 or is_known_sorted(tensor):
        return tensor, jnp.arange(tensor.capacity, dtype=np.int32)
    groups = group(tensor.indices, tensor.shape)
    values = read_rows(tensor.values, groups.order)
    values = jnp.where(groups.numbers >= 0, values, jnp.zeros_like(values))
    return SparseTensor._unchecked(groups.keys, values, tensor.shape), groups.order


def coalesce(
    sp_input: Sparse, *, capacity: int | None = None, on_error: OnError = "raise"
) -> Sparse:
    """Sorts the entries and sums the duplicates. Sums of zero stay, and narrow integers widen.

    Args:
        sp_input: A `SparseTensor` or `IndexedSlices`.
        capacity: The result's number of slots. By default it is exact, and under `jit` that of
            the input.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> jsparse.coalesce(jsparse.SparseTensor([[2], [0], [2]], [5.0, 1.0, 2.0], (3,)))
        SparseTensor(float32[3], capacity=2, {(0,): 1.0, (2,): 7.0})
    """
    if isinstance(sp_input, IndexedSlices):
        return _coalesce_slices(
            widened(require_one_example(sp_input, "sp_input")), capacity, on_error
        )
    summed, count = sum_duplicates(widened(as_sparse(sp_input, "sp_input")))
    return fit(summed, count, capacity, on_error)


def widened(sparse: Sparse) -> Sparse:
    """The same slots, with narrow integers in the dtype of their sums."""
    if not is_narrow_integer(sparse.dtype):
        return sparse
    values = converted(sparse.values, widened_dtype(sparse.dtype))
    if isinstance(sparse, IndexedSlices):
        return IndexedSlices._from_terms(RowTerms(sparse.indices, values), sparse.shape)
    return sparse.with_values(values)


def require_sums_fit(sparse: Sparse, name: str) -> Sparse:
    """For ops that sum duplicates and keep the dtype. Traced integers wrap around, as in JAX."""
    if not (is_narrow_integer(sparse.dtype) and sparse.capacity and is_concrete(sparse)):
        return sparse
    with untraced():
        wide = widened(sparse)
        sums = np.asarray(_summed_values(wide))
    if (is_lost := sums.astype(sparse.dtype) != sums).any():
        raise ValueError(
            f"`{name}` has duplicates that add up to {sums[is_lost][0]}, which its dtype "
            f"{sparse.dtype} cannot hold. Pass jsparse.coalesce({name}), which widens the dtype."
        )
    return sparse


@at_round_sizes("entries", any_shape=True)
@jax.jit
def _summed_values(sparse: SparseTensor | IndexedSlices) -> Array:
    if isinstance(sparse, SparseTensor):
        return sum_in_place(sparse)[0]
    return jax.vmap(_summed_values)(sparse) if sparse.indices.ndim > 1 else coalesce(sparse).values


@at_round_sizes("entries", any_shape=True)
@keeps_patterns
@jax.jit
def sum_duplicates(tensor: SparseTensor) -> tuple[SparseTensor, Array]:
    """The coalesced tensor with its padding last, and its number of entries."""
    groups = group(tensor.indices, tensor.shape)
    values = sum_groups(tensor.values, groups)
    return SparseTensor._unchecked(groups.distinct_keys(), values, tensor.shape), groups.size


@at_round_sizes("slots", any_shape=True)
@jax.jit
def sum_in_place(tensor: SparseTensor) -> tuple[Array, Array]:
    """Each coordinate's sum in its first slot, with zeros elsewhere; and which slots are first."""
    is_distinct = is_coalesced(tensor.indices, tensor.shape)
    return lax.cond(is_distinct, _masked_values, _sum_into_firsts, tensor)


def _masked_values(tensor: SparseTensor) -> tuple[Array, Array]:
    is_entry = jnp.asarray(tensor.entry_mask())
    return jnp.where(is_entry, tensor.values, jnp.zeros_like(tensor.values)), is_entry


def _sum_into_firsts(tensor: SparseTensor) -> tuple[Array, Array]:
    groups = group(tensor.indices, tensor.shape)
    firsts, sums = groups.first_slots(), sum_groups(tensor.values, groups)

    def place(x: Array) -> Array:
        return write_rows(jnp.zeros_like(x), firsts, x)

    return place(sums), place(firsts >= 0)


def _coalesce_slices(
    slices: IndexedSlices, capacity: int | None, on_error: OnError
) -> IndexedSlices:
    terms = padded_terms(slices._terms)
    groups = group(terms.ids[:, None], slices.shape[:1])
    # No more rows can be touched than there are.
    bound = min(slices.capacity, slices.shape[0])
    size = choose_capacity(groups.size, bound, capacity)
    sums = with_room(functools.partial(_sum_terms, terms, groups), size, FEW_ROWS)
    result = IndexedSlices._from_terms(sums, slices.shape)
    return guard_overflow(result, groups.size, bound, on_error)


_sum_terms = jax.jit(sum_terms, static_argnums=2)


def transpose(sp_input: SparseTensor, perm: Sequence[int] | None = None) -> SparseTensor:
    """Permutes the axes; by default, reverses them.

    The slots keep their order, so this costs no sort; `reorder` gives TensorFlow's order. A
    prepared matrix stays prepared.

    Examples:
        >>> jsparse.transpose(jsparse.SparseTensor([[0, 2]], [5.0], (1, 3)))
        SparseTensor(float32[3, 1], capacity=1, {(2, 0): 5.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    rank = sp_input.ndim
    axes = range(rank)[::-1] if perm is None else [as_axis(axis, rank, "perm") for axis in perm]
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"`perm` is {list(axes)}, but must name each of the {rank} axes once.")
    if list(axes) == list(range(rank)):
        return sp_input
    return SparseTensor._unchecked(
        _pick_columns(sp_input.indices, tuple(axes)),
        sp_input.values,
        tuple(sp_input.shape[axis] for axis in axes),
        sp_input._compressed and sp_input._compressed[::-1],
    )


@on_host
@keeps_patterns
@jax.jit(static_argnames="columns")
def _pick_columns(indices: Array, columns: tuple[int, ...]) -> Array:
    return xp.stack([indices[:, column] for column in columns], axis=1)


@overload
def prepare(sp_input: SparseTensor, *, return_order: Literal[False] = ...) -> SparseTensor: ...
@overload
def prepare(
    sp_input: SparseTensor, *, return_order: Literal[True]
) -> tuple[SparseTensor, Array]: ...
def prepare(
    sp_input: SparseTensor, *, return_order: bool = False
) -> SparseTensor | tuple[SparseTensor, Array]:
    """Sorts a matrix and adds its compressed rows and columns, for use in many products.

    Products and their gradients then need no sorting. The result is still a `SparseTensor`, with
    the slots of `reorder(sp_input)`; `with_values` and `transpose` keep it prepared. It takes
    about three more integers a slot, and compiles separately from an unprepared one.

    Args:
        sp_input: A matrix.
        return_order: Also returns `order`, the slot of `sp_input` that each new slot came from.
            Data for each slot of `sp_input`, such as edge weights, must follow as `data[order]`.

    Examples:
        >>> a = jsparse.prepare(jsparse.SparseTensor([[1, 0], [0, 1]], [2.0, 3.0], (2, 2)))
        >>> print(a.is_prepared, a @ jnp.array([1.0, 10.0]))
        True [30.  2.]
        >>> edges = jsparse.SparseTensor([[1, 0], [0, 1]], [1.0, 1.0], (2, 2))
        >>> a, order = jsparse.prepare(edges, return_order=True)
        >>> a.with_values(jnp.array([10.0, 0.5])[order])
        SparseTensor(float32[2, 2], capacity=2, prepared, {(0, 1): 0.5, (1, 0): 10.0})
    """
    if (sp_input := as_sparse(sp_input, "sp_input")).ndim != 2:
        raise ValueError(
            f"`sp_input` has shape {sp_input.shape}, but only a matrix can be prepared."
        )
    prepared, order = _prepare(sp_input)
    return (prepared, order) if return_order else prepared


@at_round_sizes("slots")
@keeps_patterns
@jax.jit
def _prepare(matrix: SparseTensor) -> tuple[SparseTensor, Array]:
    matrix, order = _reorder(matrix)
    (rows, cols), (num_rows, num_cols) = matrix.indices.T, matrix.shape
    by_row = compress(rows, cols, num_rows, num_cols)._replace(slots=None)
    by_col = compress(cols, rows, num_cols, num_rows)
    both = by_row, by_col
    return SparseTensor._unchecked(matrix.indices, matrix.values, matrix.shape, both), order


def is_known_sorted(tensor: SparseTensor) -> bool:
    """Whether the slots are in row-major order by construction: prepared, and not transposed."""
    return tensor.is_prepared and tensor._compressed[0].slots is None


def pattern_of(matrix: SparseTensor) -> Pattern:
    """A matrix's slots for the kernels."""
    return Pattern(matrix.indices[:, 0], matrix.indices[:, 1], *(matrix._compressed or ()))


def pattern_alone(x: SparseTensor) -> SparseTensor:
    """The tensor without its values, which may be traced where its slots are concrete."""
    return SparseTensor._unchecked(x.indices, None, x.shape, x._compressed)

"""Ops that turn the ids among a tensor's values into coordinates."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike
from jsparse._core.capacity import fit
from jsparse._core.checks import (
    as_dense,
    as_size,
    as_sparse,
    ids_of,
    is_any_sparse,
    require_rank,
    require_same_shape,
)
from jsparse._core.dtypes import widened_dtype
from jsparse._core.failures import OnError
from jsparse._core.host import converted, on_host, ones, xp
from jsparse._core.indexing import all_in_range, as_indices, is_concrete
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.strings import moves_strings
from jsparse._core.tensor import SparseTensor
from jsparse.ops.tensor.alignment import aligned_values
from jsparse.ops.tensor.dense import to_dense
from jsparse.ops.tensor.ordering import reorder, sum_duplicates
from jsparse.ops.tensor.slots import as_slots, index_dtype, relocate


def to_indicator(sp_input: SparseTensor, vocab_size: int) -> Array:
    """Dense booleans of shape `[*sp_input.shape[:-1], vocab_size]`: which ids each row holds.

    A negative id is padding. A too-large one raises, or is ignored if it is traced.

    Examples:
        >>> print(jsparse.to_indicator(jsparse.SparseTensor.from_lists([[2, 0], []]), 3))
        [[ True False  True]
         [False False False]]
    """
    sp_input = as_sparse(sp_input, "sp_input")
    ids, size = _as_vocabulary_ids(sp_input, vocab_size, "sp_input")
    marks = sp_input.with_values(ones(sp_input.capacity, bool))
    return to_dense(_by_ids(marks, [ids], sp_input.ndim - 1, (size,)))


def merge(
    sp_ids: SparseTensor | Sequence[SparseTensor],
    sp_values: SparseTensor,
    vocab_size: int | Sequence[int],
    already_sorted: bool = False,
) -> SparseTensor:
    """Puts each value at its id: the last axis becomes one of length `vocab_size`.

    Args:
        sp_ids: A tensor of ids. A negative one is padding. A list of tensors gives an axis each.
        sp_values: A tensor with the same coordinates, like the weights of a pooled lookup.
        vocab_size: Above every id; a list, for a list of tensors.
        already_sorted: Leaves the slots in their order. Otherwise they are sorted.

    Examples:
        >>> ids = jsparse.SparseTensor.from_lists([[7], [2]])
        >>> jsparse.merge(ids, ids.with_values([0.5, 4.0]), 9)
        SparseTensor(float32[2, 9], capacity=2, {(0, 7): 0.5, (1, 2): 4.0})
    """
    tensors = [
        as_sparse(x, "sp_ids") for x in (sp_ids if isinstance(sp_ids, Sequence) else [sp_ids])
    ]
    sizes = vocab_size if isinstance(vocab_size, Sequence) else np.atleast_1d(vocab_size)
    if not tensors or len(tensors) != len(sizes):
        raise ValueError(
            f"`vocab_size` is {vocab_size}, but must have one size for each of the {len(tensors)} "
            "tensors in `sp_ids`."
        )
    pairs = [_as_vocabulary_ids(x, n, "sp_ids") for x, n in zip(tensors, sizes, strict=True)]
    for tensor in tensors:
        values = aligned_values(sp_values, "sp_values", tensor, "sp_ids")
    ids, shape = zip(*pairs, strict=True)
    merged = moves_strings(_by_ids)(tensor.with_values(values), ids, tensor.ndim - 1, shape)
    return merged if already_sorted else reorder(merged)


def _as_vocabulary_ids(tensor: SparseTensor, vocab_size: int, name: str) -> tuple[Array, int]:
    require_rank(tensor, name, 1)
    size = as_size(vocab_size, "vocab_size")
    return ids_of(tensor, size, name, "vocab_size"), size


@on_host
@keeps_patterns
@jax.jit(static_argnums=(2, 3))
def _by_ids(
    tensor: SparseTensor, ids: Sequence[Array], leading: int, sizes: tuple[int, ...]
) -> SparseTensor:
    """Keeps the `leading` axes, and adds one for each array of ids."""
    dtype = index_dtype((), tensor.indices, *ids)
    columns = [*tensor.indices.T[:leading], *ids]
    indices = xp.stack([column.astype(dtype) for column in columns], axis=1)
    shape = (*tensor.shape[:leading], *sizes)
    return relocate(tensor, indices, shape, all_in_range(indices, shape))


def bincount(
    values: SparseTensor | ArrayLike,
    weights: SparseTensor | ArrayLike | None = None,
    axis: int | None = 0,
    minlength: int | None = None,
    maxlength: int | None = None,
    binary_output: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """Counts how often each id occurs, as a coalesced tensor.

    Args:
        values: Ids, in a tensor or a dense array. A negative one is padding.
        weights: What each id adds in place of one: a tensor with the same coordinates, or an array
            of the same shape.
        axis: 0 or None counts over everything, and -1 within each row.
        minlength: The least length of the result's last axis, which otherwise ends at the
            largest id.
        maxlength: The length of that axis; larger ids are left out. It is needed under `jit`.
        binary_output: Gives one in place of each count.
        capacity: The result's number of slots. By default it is exact, and under `jit` the number
            of ids.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> jsparse.bincount(jnp.array([[1, 1], [0, 2]]), axis=-1)
        SparseTensor(int32[2, 3], capacity=3, {(0, 1): 2, (1, 0): 1, (1, 2): 1})
    """
    if axis not in (None, 0, -1):
        raise ValueError(f"`axis` is {axis}, but must be 0 or None (everything) or -1 (each row).")
    if binary_output and weights is not None:
        raise ValueError("`weights` would have no effect with binary_output=True. Pass only one.")
    if not is_any_sparse(values):
        values = as_indices(values, "values")
        if weights is not None:
            weights = as_dense(weights, "weights")
            require_same_shape(values, weights, "values", "weights")
            weights = weights.ravel()
    tensor = as_slots(values, "values")
    ids = as_indices(tensor.values, "values")
    if weights is None:
        weights = ones(tensor.capacity, bool if binary_output else np.int32)
    weights = aligned_values(weights, "weights", tensor, "values")
    terms = tensor.with_values(
        weights if binary_output else converted(weights, widened_dtype(weights.dtype))
    )
    leading = max(0, tensor.ndim - 1) if axis == -1 else 0
    width = _number_of_bins(tensor, minlength, maxlength)
    counts, count = sum_duplicates(_by_ids(terms, [ids], leading, (width,)))
    if binary_output:
        counts = counts.with_values(converted(counts.values, np.int32))
    return fit(counts, count, capacity, on_error)


def _number_of_bins(tensor: SparseTensor, minlength: int | None, maxlength: int | None) -> int:
    least = 0 if minlength is None else as_size(minlength, "minlength")
    if maxlength is not None:
        return as_size(maxlength, "maxlength")
    if not is_concrete(tensor):
        raise ValueError("`values` is traced, so the number of bins is unknown. Pass maxlength.")
    ids = np.asarray(tensor.values)[all_in_range(np.asarray(tensor.indices), tensor.shape)]
    return max(least, int(ids.max()) + 1 if ids.size else 0)

"""Set operations along the last axis, on integers or strings.

Every entry of a tensor is a member, and so is every element of a dense array, zeros and negative
numbers included. Results are ascending and left-packed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike
from jsparse._core.capacity import fit, take_slots, true_positions
from jsparse._core.checks import is_any_sparse, require_rank
from jsparse._core.failures import OnError
from jsparse._core.indexing import PADDING, is_concrete, take_rows
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.strings import decode, is_text, number_in_order, require_all_text
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.group.kernel import Groups, group
from jsparse.ops.tensor.dense import to_dense
from jsparse.ops.tensor.slots import (
    as_slots,
    join_slots,
    left_packed,
    longest_row,
    relocate,
    sides_of,
)

__all__ = ["difference", "intersection", "size", "union"]

# Members are sorted by digits of this many bits, which suits any integer dtype.
_DIGIT_BITS = 16


def union(
    a: SparseTensor | ArrayLike,
    b: SparseTensor | ArrayLike,
    validate_indices: bool = True,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """Each row's members that are in `a` or in `b`.

    The last dimension is that of the largest set. Where sizes are static (under `jit`, or with
    `capacity`) it is a bound on that.

    Args:
        a: A tensor or a dense array, of rank 2 or more.
        b: Likewise, with the same shape but for the last axis.
        validate_indices: Has no effect, since slots may come in any order.
        capacity: The result's number of slots. By default it is exact, and under `jit` a bound.
        on_error: If the entries do not fit: "raise" or "drop"; see `with_capacity`.

    Examples:
        >>> print(jsparse.to_dense(jsparse.sets.union([[3, 1], [2, 2]], [[2], [2]]), -1))
        [[ 1  2  3]
         [ 2 -1 -1]]
    """
    return _operate("union", a, b, capacity, on_error)


def intersection(
    a: SparseTensor | ArrayLike,
    b: SparseTensor | ArrayLike,
    validate_indices: bool = True,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """Each row's members that are in both `a` and `b`. See `union`.

    Examples:
        >>> jsparse.sets.intersection([[3, 1], [2, 2]], [[2], [2]])
        SparseTensor(int32[2, 1], capacity=1, {(1, 0): 2})
    """
    return _operate("intersection", a, b, capacity, on_error)


def difference(
    a: SparseTensor | ArrayLike,
    b: SparseTensor | ArrayLike,
    aminusb: bool = True,
    validate_indices: bool = True,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """Each row's members of `a` that are not in `b`; the reverse unless `aminusb`. See `union`.

    Examples:
        >>> jsparse.sets.difference([[3, 1], [2, 2]], [[2], [2]])
        SparseTensor(int32[2, 2], capacity=2, {(0, 0): 1, (0, 1): 3})
    """
    return _operate("a - b" if aminusb else "b - a", a, b, capacity, on_error)


def size(a: SparseTensor | ArrayLike, validate_indices: bool = True) -> Array:
    """The number of distinct members in each row, as a dense int32 array.

    Examples:
        >>> print(jsparse.sets.size([[3, 1], [2, 2]]))
        [2 1]
    """
    tensor = _as_sets(a, "a")
    if is_text(tensor):
        tensor = tensor.with_values(number_in_order(np.asarray(tensor.values))[1])
    return _sizes(tensor)


@at_round_sizes("dense")
@jax.jit
def _sizes(tensor: SparseTensor) -> Array:
    rows = _group_members(tensor).distinct_keys()[:, : tensor.ndim - 1]
    return to_dense(SparseTensor._unchecked(rows, jnp.ones(len(rows), np.int32), tensor.shape[:-1]))


def _as_sets(value: SparseTensor | ArrayLike, name: str) -> SparseTensor:
    tensor = as_slots(value, name)
    require_rank(tensor, name, 2)
    if tensor.dtype.kind not in "iuO":
        raise TypeError(f"`{name}` has dtype {tensor.dtype}, but sets hold integers or strings.")
    return tensor


def _operate(
    kind: str,
    a: SparseTensor | ArrayLike,
    b: SparseTensor | ArrayLike,
    capacity: int | None,
    on_error: OnError,
) -> SparseTensor:
    left, right = _as_sets(a, "a"), _as_sets(b, "b")
    if left.shape[:-1] != right.shape[:-1]:
        raise ValueError(
            f"`a` has shape {left.shape} and `b` has shape {right.shape}, but only their last "
            "axes, which hold the members, may differ."
        )
    vocabulary = None
    if is_text(left) or is_text(right):
        require_all_text([left, right])
        vocabulary, codes = number_in_order(np.array([*left.values, *right.values], object))
        right = right.with_values(codes[left.capacity :])
        left = left.with_values(codes[: left.capacity])
    members, count = _members(left, right, kind)
    result = fit(members, count, capacity, on_error, _most(kind, left.capacity, right.capacity))
    if capacity is None and is_concrete(result.indices):
        width = longest_row(result.indices)
    else:  # A tensor's slots may all be in one row, since coordinates may repeat.
        longest = [
            y.capacity if is_any_sparse(x) else y.shape[-1] for x, y in ((a, left), (b, right))
        ]
        width = min(_most(kind, *longest), result.capacity)
    values = result.values if vocabulary is None else decode(vocabulary, result.values)
    return SparseTensor._unchecked(result.indices, values, (*left.shape[:-1], width))


def _most(kind: str, in_a: int, in_b: int) -> int:
    most = {"union": in_a + in_b, "intersection": min(in_a, in_b), "a - b": in_a, "b - a": in_b}
    return most[kind]


@at_round_sizes("entries")
@jax.jit(static_argnums=2)
def _members(a: SparseTensor, b: SparseTensor, kind: str) -> tuple[SparseTensor, Array]:
    shape = (*a.shape[:-1], max(a.shape[-1], b.shape[-1]))
    joined = join_slots([relocate(x, x.indices, shape) for x in (a, b)])
    groups = _group_members(joined)
    in_a, in_b = sides_of(groups, a.capacity)
    keep = {
        "union": in_a | in_b,
        "intersection": in_a & in_b,
        "a - b": in_a & ~in_b,
        "b - a": in_b & ~in_a,
    }[kind]
    slots = take_rows(groups.first_slots(), true_positions(keep, joined.capacity), PADDING)
    kept = take_slots(joined, slots)
    indices = left_packed(kept.indices[:, :-1], shape[:-1])
    shape = (*shape[:-1], joined.capacity)
    return SparseTensor._unchecked(indices, kept.values, shape), keep.sum(dtype=np.int32)


def _group_members(tensor: SparseTensor) -> Groups:
    """Groups the entries by row and value."""
    bits = 8 * tensor.dtype.itemsize
    values = tensor.values.astype(f"uint{bits}")
    if tensor.dtype.kind == "i":  # Negative numbers then come first.
        values ^= values.dtype.type(1 << (bits - 1))
    shifts = range(0, bits, _DIGIT_BITS)[::-1]
    digits = [(values >> shift).astype(np.uint16).astype(tensor.indices.dtype) for shift in shifts]
    rows = jnp.where(tensor.entry_mask()[:, None], tensor.indices[:, :-1], PADDING)
    keys = jnp.concatenate([rows, jnp.stack(digits, axis=1)], axis=1)
    return group(keys, (*tensor.shape[:-1], *[2**_DIGIT_BITS] * len(digits)))

"""Element-wise ops, on one tensor, on two, and on a tensor and a dense array."""

import math
import operator
from collections.abc import Callable
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import ArrayLike, DTypeLike, PyTree, Scalar, Shape
from jsparse._core.capacity import compact, fit
from jsparse._core.checks import (
    as_dense,
    as_operand,
    as_scalar,
    as_sparse,
    is_any_sparse,
    require_real,
    require_same_shape,
    require_sparse,
)
from jsparse._core.dtypes import accumulator_dtype, float_dtype
from jsparse._core.failures import OnError
from jsparse._core.host import converted, on_host, xp
from jsparse._core.indexing import computed_at_once, is_concrete, take_rows
from jsparse._core.known_patterns import keeps_constants, keeps_patterns
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.strings import is_text
from jsparse._core.tensor import SparseTensor, is_sparse
from jsparse.kernels.group.kernel import Groups, group
from jsparse.kernels.merge.kernel import Entries, merge_entries, sum_groups
from jsparse.ops.tensor.dense import to_dense
from jsparse.ops.tensor.ordering import require_sums_fit, sum_duplicates, sum_in_place, widened
from jsparse.ops.tensor.slots import index_dtype, join_slots, sides_of


@overload
def add(
    a: SparseTensor,
    b: SparseTensor,
    threshold: Scalar = ...,
    *,
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> SparseTensor: ...
@overload
def add(
    a: SparseTensor,
    b: ArrayLike,
    threshold: Scalar = ...,
    *,
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> Array: ...
@overload
def add(
    a: ArrayLike,
    b: SparseTensor,
    threshold: Scalar = ...,
    *,
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> Array: ...
def add(
    a: SparseTensor | ArrayLike,
    b: SparseTensor | ArrayLike,
    threshold: Scalar = 0,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor | Array:
    """`a + b`, for equal shapes. The sum of two tensors is coalesced; with a dense array, dense.

    Args:
        a: A `SparseTensor` or a dense array.
        b: Likewise. At least one of the two is sparse.
        threshold: Where both tensors have an entry, a sum of smaller magnitude is dropped.
        capacity: The result's number of slots. By default it is exact, and under `jit` at most
            the sum of the two capacities.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> a = jsparse.SparseTensor([[2], [0]], [5.0, 1.0], (3,))
        >>> jsparse.add(a, jsparse.SparseTensor([[0]], [10.0], (3,)))
        SparseTensor(float32[3], capacity=2, {(0,): 11.0, (2,): 5.0})
    """
    a, b = _as_terms(a, b)
    return _sum_of(a, b, threshold, capacity, on_error)


def subtract(a: SparseTensor | ArrayLike, b: SparseTensor | ArrayLike) -> SparseTensor | Array:
    """`a - b`; see `add`."""
    a, b = _as_terms(a, b)
    # In their own dtype, unsigned integers would wrap around before the sum promotes them.
    dtype = jnp.result_type(*(x.values if is_sparse(x) else x for x in (a, b)))
    if jnp.issubdtype(b.dtype, jnp.integer) or b.dtype == bool:
        b = astype(b, dtype) if is_sparse(b) else b.astype(dtype)
    return _sum_of(a, negative(b) if is_sparse(b) else -b, 0, None, "raise")


def negative(tensor: SparseTensor) -> SparseTensor:
    return tensor.with_values(on_host(operator.neg)(tensor.values))


def _as_terms(
    a: SparseTensor | ArrayLike, b: SparseTensor | ArrayLike
) -> tuple[SparseTensor | Array, SparseTensor | Array]:
    a, b = as_operand(a, "a") if is_any_sparse(b) else as_sparse(a, "a"), as_operand(b, "b")
    if a.shape != b.shape and not (is_sparse(a) and is_sparse(b)):
        raise ValueError(
            f"`a` has shape {a.shape} and `b` has shape {b.shape}, but they must be equal. For the "
            "dense sum, broadcast the array with jnp.broadcast_to; to change only the entries, use "
            "jsparse.dense_cwise_add."
        )
    require_same_shape(a, b, "a", "b")
    for name, x in (("a", a), ("b", b)):
        if is_sparse(x):
            require_sums_fit(x, name)
    return a, b


def _sum_of(
    a: PyTree, b: PyTree, threshold: Scalar, capacity: int | None, on_error: OnError
) -> SparseTensor | Array:
    if not (is_sparse(a) and is_sparse(b)):
        return _add_dense(*((a, b) if is_sparse(a) else (b, a)))
    if not (isinstance(threshold, int | float) and threshold == 0):
        with computed_at_once(threshold):
            least = as_scalar(threshold, "threshold")
        total, count = _add_above(a, b, least)
    elif a.indices is b.indices:  # The capacity then stays, so `x + x` can be a loop's carry.
        total, count = _add_aligned(a, b)
    else:
        total, count = _add(a, b)
    return fit(total, count, capacity, on_error, math.prod(a.shape))


@at_round_sizes("entries", any_shape=True)
@keeps_patterns
@jax.jit
def _add(a: SparseTensor, b: SparseTensor) -> tuple[SparseTensor, Array]:
    dtypes = index_dtype((), a.indices, b.indices), jnp.result_type(a.values, b.values)
    left, right = (Entries(x.indices.astype(dtypes[0]), x.values.astype(dtypes[1])) for x in (a, b))
    (indices, values), count = merge_entries(left, right, a.shape)
    return SparseTensor._unchecked(indices, values, a.shape), count


@at_round_sizes("entries", any_shape=True)
@keeps_patterns
@jax.jit
def _add_aligned(a: SparseTensor, b: SparseTensor) -> tuple[SparseTensor, Array]:
    return sum_duplicates(a.with_values(a.values + b.values))


@at_round_sizes("entries", any_shape=True)
@keeps_constants
@jax.jit
def _add_above(a: SparseTensor, b: SparseTensor, threshold: Array) -> tuple[SparseTensor, Array]:
    joined = join_slots([a, b])
    groups = group(joined.indices, joined.shape)
    sums, (in_a, in_b) = sum_groups(joined.values, groups), sides_of(groups, a.capacity)
    is_small = in_a & in_b & (jnp.abs(sums) < threshold)
    return compact(of_groups(groups, sums, a.shape), (in_a | in_b) & ~is_small)


@at_round_sizes("dense")
@jax.jit
def _add_dense(tensor: SparseTensor, dense: Array) -> Array:
    dtype = jnp.result_type(tensor.values, dense)
    wide = accumulator_dtype(dtype)
    return (to_dense(astype(tensor, wide)) + dense.astype(wide)).astype(dtype)


def maximum(
    sp_a: SparseTensor,
    sp_b: SparseTensor,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """The larger value wherever either tensor has an entry. Implicit zeros count.

    Ties share the gradient equally. For `capacity` and `on_error`, see `add`.

    Examples:
        >>> a = jsparse.SparseTensor([[0], [1]], [3.0, -2.0], (3,))
        >>> jsparse.maximum(a, jsparse.SparseTensor([[0]], [1.0], (3,)))
        SparseTensor(float32[3], capacity=2, {(0,): 3.0, (1,): 0.0})
    """
    return _extreme(jnp.maximum, sp_a, sp_b, capacity, on_error)


def minimum(
    sp_a: SparseTensor,
    sp_b: SparseTensor,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """The smaller value wherever either tensor has an entry. See `maximum`.

    Examples:
        >>> a = jsparse.SparseTensor([[0], [1]], [3.0, -2.0], (3,))
        >>> jsparse.minimum(a, jsparse.SparseTensor([[0]], [1.0], (3,)))
        SparseTensor(float32[3], capacity=2, {(0,): 1.0, (1,): -2.0})
    """
    return _extreme(jnp.minimum, sp_a, sp_b, capacity, on_error)


def _extreme(
    pick: Callable[..., Array],
    a: SparseTensor,
    b: SparseTensor,
    capacity: int | None,
    on_error: OnError,
) -> SparseTensor:
    require_real(a := require_sums_fit(as_sparse(a, "sp_a"), "sp_a"), "sp_a")
    require_real(b := require_sums_fit(as_sparse(b, "sp_b"), "sp_b"), "sp_b")
    require_same_shape(a, b, "sp_a", "sp_b")
    result, count = _on_union(pick, a, b)
    return fit(result, count, capacity, on_error, math.prod(a.shape))


@at_round_sizes("entries", any_shape=True)
@keeps_patterns
@jax.jit(static_argnums=0)
def _on_union(
    combine: Callable[..., Array], a: SparseTensor, b: SparseTensor
) -> tuple[SparseTensor, Array]:
    groups, left, right = paired(a, b)
    return of_groups(groups, combine(left, right), a.shape), groups.size


def paired(a: SparseTensor, b: SparseTensor) -> tuple[Groups, Array, Array]:
    """The coordinates that either tensor has, and the value of each tensor at them."""
    joined = join_slots([a, b])
    groups = group(joined.indices, joined.shape)
    is_left, zero = jnp.arange(joined.capacity) < a.capacity, jnp.zeros((), joined.dtype)
    left = sum_groups(jnp.where(is_left, joined.values, zero), groups)
    return groups, left, sum_groups(jnp.where(is_left, zero, joined.values), groups)


def of_groups(groups: Groups, values: Array, shape: Shape) -> SparseTensor:
    return SparseTensor._unchecked(groups.distinct_keys(), values, shape)


def multiply(a: SparseTensor, b: SparseTensor | ArrayLike) -> SparseTensor:
    """`a * b`. With a dense `b` the slots stay; two tensors give the entries that both have."""
    require_sums_fit(require_sparse(a, "a"), "a")
    if not is_any_sparse(b):
        return a.with_values(_scaled(a, _as_broadcast(b, "the dense factor", a), False))
    b = require_sums_fit(as_sparse(b, "b"), "b")
    require_same_shape(a, b, "the left factor", "the right factor")
    product, count = _multiply(a, b)
    return fit(product, count, None, bound=min(a.capacity, b.capacity))


@at_round_sizes("entries", any_shape=True)
@keeps_patterns
@jax.jit
def _multiply(a: SparseTensor, b: SparseTensor) -> tuple[SparseTensor, Array]:
    groups, left, right = paired(a, b)
    in_both = jnp.logical_and(*sides_of(groups, a.capacity))
    left, right = (jnp.where(in_both, x, jnp.zeros_like(x)) for x in (left, right))
    return compact(of_groups(groups, left * right, a.shape), in_both)


def divide(a: SparseTensor, b: SparseTensor | ArrayLike) -> SparseTensor:
    """`a / b`, at the slots of `a`."""
    divisor = _as_broadcast(b, "the divisor", require_sparse(a, "the dividend"))
    return a.with_values(_scaled(a, divisor, True))


@at_round_sizes("slots")
@jax.jit(static_argnums=2)
def _scaled(tensor: SparseTensor, dense: Array, divides: bool) -> Array:
    dtype = jnp.result_type(tensor.values, dense)
    dtype = float_dtype(dtype) if divides else dtype
    wide, is_entry = accumulator_dtype(dtype), tensor.entry_mask()
    values = jnp.where(is_entry, tensor.values.astype(wide), jnp.zeros((), wide))
    factors = jnp.where(is_entry, _read_at(tensor, dense.astype(wide)), jnp.ones((), wide))
    return (values / factors if divides else values * factors).astype(dtype)


def dense_cwise_add(sp_t: SparseTensor, dense_t: ArrayLike) -> SparseTensor:
    """Adds a dense array only where the tensor has entries. The slots stay.

    Args:
        sp_t: A tensor.
        dense_t: An array that broadcasts to its shape.

    Examples:
        >>> jsparse.dense_cwise_add(jsparse.SparseTensor([[2]], [5.0], (3,)), jnp.arange(3.0))
        SparseTensor(float32[3], capacity=1, {(2,): 7.0})
    """
    sp_t = require_sums_fit(as_sparse(sp_t, "sp_t"), "sp_t")
    dense = _as_broadcast(dense_t, "dense_t", sp_t)
    return sp_t.with_values(_shifted(sp_t, dense))


@at_round_sizes("slots")
@jax.jit
def _shifted(tensor: SparseTensor, dense: Array) -> Array:
    dtype = jnp.result_type(tensor.values, dense)
    wide = accumulator_dtype(dtype)
    values, is_first = sum_in_place(tensor)
    sums = values.astype(wide) + _read_at(tensor, dense.astype(wide))
    return jnp.where(is_first, sums.astype(dtype), jnp.zeros((), dtype))


def _as_broadcast(value: SparseTensor | ArrayLike, name: str, tensor: SparseTensor) -> Array:
    dense = as_dense(value, name)
    pairs = zip(dense.shape[::-1], tensor.shape[::-1], strict=False)
    if dense.ndim > tensor.ndim or any(length not in (1, target) for length, target in pairs):
        raise ValueError(
            f"`{name}` has shape {dense.shape}, which does not broadcast to the tensor's "
            f"{tensor.shape}. Only the dense operand is broadcast."
        )
    return dense


def _read_at(tensor: SparseTensor, dense: Array) -> Array:
    """The broadcast array at each slot's coordinates, and some element or other for padding."""
    if dense.size == 0:
        return jnp.zeros(tensor.capacity, dense.dtype)
    columns = tensor.indices.T[tensor.ndim - dense.ndim :]
    at = tuple(
        jnp.clip(column, 0, min(length - 1, np.iinfo(column.dtype).max))
        for column, length in zip(columns, dense.shape, strict=True)
    )
    return jnp.broadcast_to(dense.at[at].get(mode="promise_in_bounds"), (tensor.capacity,))


def map_values(op: Callable[..., ArrayLike], *args: PyTree, **kwargs: PyTree) -> SparseTensor:
    """Calls `op` with each tensor among the arguments replaced by its values.

    The result has the slots of the first tensor, and implicit zeros stay zero. Duplicates are
    summed first, into the first of their slots, and `op` never sees what padding holds. For ids,
    whose duplicates must not add, use `tensor.with_values(op(tensor.values))`.

    Args:
        op: An element-wise function.
        *args: Its arguments. All tensors have the same coordinates, in any order. Under `jit`,
            where that is not checked, they are read at the coordinates of the first.
        **kwargs: Likewise.

    Examples:
        >>> jsparse.map_values(jnp.add, jsparse.SparseTensor([[2]], [5.0], (3,)), 1.0)
        SparseTensor(float32[3], capacity=1, {(2,): 6.0})
    """
    leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_any_sparse)
    leaves = [
        require_sums_fit(as_sparse(x, "args"), "args") if is_any_sparse(x) else x for x in leaves
    ]
    tensors = list(filter(is_sparse, leaves))
    if not tensors:
        raise TypeError("`args` and `kwargs` hold no SparseTensor, but map_values needs one.")
    first = tensors[0]
    if is_text(first):
        args, kwargs = jax.tree.unflatten(tree, [x.values if is_sparse(x) else x for x in leaves])
        return first.with_values(op(*args, **kwargs))
    own, is_first = sum_in_place(first)

    def values_of(tensor: SparseTensor) -> Array:
        return _with_stand_ins(own if tensor is first else _values_at(tensor, first), is_first)

    args, kwargs = jax.tree.unflatten(tree, [values_of(x) if is_sparse(x) else x for x in leaves])
    result = first.with_values(op(*args, **kwargs))
    if is_text(result):
        return result
    return first.with_values(_zeros_unless(is_first, result.values))


@on_host
def _zeros_unless(is_used: Array, values: Array) -> Array:
    return xp.where(is_used, values, xp.zeros_like(values))


def _values_at(tensor: SparseTensor, pattern: SparseTensor) -> Array:
    require_same_shape(pattern, tensor, "the first tensor", "another tensor")
    if tensor.indices is pattern.indices:
        return sum_in_place(tensor)[0]
    values, differ = look_up(tensor, pattern)
    if is_concrete(differ) and differ:
        raise ValueError(
            "The tensors among the arguments have different coordinates, but map_values needs the "
            "same in all. Use jsparse.add, maximum or `*`, which match entries up."
        )
    return values


def look_up(tensor: SparseTensor, pattern: SparseTensor) -> tuple[Array, Array]:
    """The tensor's values at the slots of `pattern`, and whether its own are any others."""
    return _look_up(SparseTensor._unchecked(pattern.indices, None, pattern.shape), tensor)


@at_round_sizes("slots", any_shape=True)
@jax.jit
def _look_up(pattern: SparseTensor, tensor: SparseTensor) -> tuple[Array, Array]:
    groups, _, sums = paired(pattern.with_values(jnp.zeros(pattern.capacity, tensor.dtype)), tensor)
    values = take_rows(sums, groups.numbers_by_slot()[: pattern.capacity])
    return values, jnp.not_equal(*sides_of(groups, pattern.capacity)).any()


@on_host
@jax.jit
def _with_stand_ins(values: Array, is_used: Array) -> Array:
    """Unused slots get a used one's value, at which the op and its derivatives make sense."""
    if len(values) == 0:
        return values
    stand_in = take_rows(values, xp.where(is_used.any(), xp.argmax(is_used), -1)[None], 1)
    return xp.where(is_used, values, lax.stop_gradient(stand_in))


def astype(tensor: SparseTensor, dtype: DTypeLike) -> SparseTensor:
    """The same slots with values of another dtype.

    Duplicates are summed first where that matters: from floats to integers, and to or from
    booleans.

    Examples:
        >>> jsparse.SparseTensor([[2]], [5], (3,)).astype(jnp.float32)
        SparseTensor(float32[3], capacity=1, {(2,): 5.0})
    """
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    rounds = jnp.issubdtype(tensor.dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact)
    if rounds or (dtype == bool) != (tensor.dtype == bool):
        return tensor.with_values(_sums_as(require_sparse(tensor, "the tensor"), dtype))
    return tensor.with_values(converted(tensor.values, dtype))


@at_round_sizes("slots", any_shape=True)
@jax.jit(static_argnums=1)
def _sums_as(tensor: SparseTensor, dtype: np.dtype) -> Array:
    return sum_in_place(widened(tensor))[0].astype(dtype)

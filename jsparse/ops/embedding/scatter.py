"""Updates of some rows or elements of a dense array.

They are pure, and work in place under `jit` when the array is donated.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import AnyArray, ArrayLike
from jsparse._core.checks import as_dense, as_ids, require_held, require_real
from jsparse._core.dtypes import accumulator_dtype, is_narrow_integer
from jsparse._core.indexing import as_indices, is_concrete, take_rows, with_distinct_padding
from jsparse.kernels.group.kernel import Groups, group
from jsparse.kernels.merge.kernel import sum_groups
from jsparse.ops.embedding.segments import segment_prod

_ONLY_IN_RANGE: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


def scatter_update(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`ref` with `ref[indices[k]] = updates[k]`. Of equal ids the last wins, on every platform.

    The other `scatter_*` ops take the same arguments.

    Args:
        ref: A dense array, whose dtype the result keeps. Donate it to `jit` to update it in place.
        indices: Ids of rows, in any shape. A negative one is padding. A too-large one raises, or
            updates nothing if it is traced.
        updates: `[*indices.shape, *ref.shape[1:]]`, or a scalar.

    Examples:
        >>> print(jsparse.scatter_update(jnp.zeros(3), [2, 0, 2], [1.0, 2.0, 3.0]))
        [2. 0. 3.]
    """
    return _scatter_rows("set", ref, indices, updates)


def scatter_add(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`ref` with `ref[indices[k]] += updates[k]`. See `scatter_update`.

    Examples:
        >>> print(jsparse.scatter_add([1.0, 2.0, 8.0], [2, 0, 2], [2.0, 4.0, 2.0]))
        [ 5.  2. 12.]
    """
    return _scatter_rows("add", ref, indices, updates)


def scatter_sub(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`ref` with `ref[indices[k]] -= updates[k]`. See `scatter_update`.

    Examples:
        >>> print(jsparse.scatter_sub([1.0, 2.0, 8.0], [2, 0, 2], [2.0, 4.0, 2.0]))
        [-3.  2.  4.]
    """
    return _scatter_rows("subtract", ref, indices, updates)


def scatter_mul(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`ref` with `ref[indices[k]] *= updates[k]`. See `scatter_update`.

    Examples:
        >>> print(jsparse.scatter_mul([1.0, 2.0, 8.0], [2, 0, 2], [2.0, 4.0, 2.0]))
        [ 4.  2. 32.]
    """
    return _scatter_rows("multiply", ref, indices, updates)


def scatter_div(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`ref` with `ref[indices[k]] /= updates[k]`. Integers round towards zero.

    See `scatter_update`.

    Examples:
        >>> print(jsparse.scatter_div([1.0, 2.0, 8.0], [2, 0, 2], [2.0, 4.0, 2.0]))
        [0.25 2.   2.  ]
    """
    return _scatter_rows("divide", ref, indices, updates)


def scatter_min(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`ref` with each row lowered to its updates. Ties share the gradient.

    See `scatter_update`.

    Examples:
        >>> print(jsparse.scatter_min([1.0, 2.0, 8.0], [2, 0, 2], [2.0, 4.0, 2.0]))
        [1. 2. 2.]
    """
    return _scatter_rows("min", ref, indices, updates)


def scatter_max(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`ref` with each row raised to its updates. Ties share the gradient.

    See `scatter_update`.

    Examples:
        >>> print(jsparse.scatter_max([1.0, 2.0, 8.0], [2, 0, 2], [2.0, 4.0, 2.0]))
        [4. 2. 8.]
    """
    return _scatter_rows("max", ref, indices, updates)


def scatter_nd_update(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """Like `scatter_update`, with coordinates on the leading axes in place of ids.

    The other `scatter_nd_*` ops take the same arguments.

    Args:
        ref: A dense array.
        indices: `[..., depth]` coordinates. Those with a negative one among them are padding.
        updates: `[..., *ref.shape[depth:]]`, or a scalar.

    Examples:
        >>> print(jsparse.scatter_nd_update([[1, 2]], [[0, 1]], [5]))
        [[1 5]]
    """
    return _scatter_nd("set", ref, indices, updates)


def scatter_nd_add(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`scatter_add` at coordinates. See `scatter_nd_update`.

    Examples:
        >>> print(jsparse.scatter_nd_add([[1, 2]], [[0, 1]], [5]))
        [[1 7]]
    """
    return _scatter_nd("add", ref, indices, updates)


def scatter_nd_sub(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`scatter_sub` at coordinates. See `scatter_nd_update`.

    Examples:
        >>> print(jsparse.scatter_nd_sub([[1, 2]], [[0, 1]], [5]))
        [[ 1 -3]]
    """
    return _scatter_nd("subtract", ref, indices, updates)


def scatter_nd_min(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`scatter_min` at coordinates. See `scatter_nd_update`.

    Examples:
        >>> print(jsparse.scatter_nd_min([[1, 2]], [[0, 1]], [5]))
        [[1 2]]
    """
    return _scatter_nd("min", ref, indices, updates)


def scatter_nd_max(ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    """`scatter_max` at coordinates. See `scatter_nd_update`.

    Examples:
        >>> print(jsparse.scatter_nd_max([[1, 2]], [[0, 1]], [5]))
        [[1 5]]
    """
    return _scatter_nd("max", ref, indices, updates)


def _scatter_rows(kind: str, ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    ref = as_dense(ref, "ref", min_rank=1)
    return _scatter(kind, ref, [as_ids(indices, len(ref), "indices", "len(ref)")], updates)


def _scatter_nd(kind: str, ref: ArrayLike, indices: ArrayLike, updates: ArrayLike) -> Array:
    ref, checked = as_dense(ref, "ref"), as_indices(indices, "indices")
    if not checked.ndim or not 1 <= checked.shape[-1] <= ref.ndim:
        raise ValueError(
            f"`indices` has shape {checked.shape}, but its last axis must hold from 1 to "
            f"{ref.ndim} coordinates, for `ref` of shape {ref.shape}."
        )
    given: AnyArray = np.asarray(indices, checked.dtype) if is_concrete(indices) else checked
    columns = [
        as_ids(given[..., axis], ref.shape[axis], "indices", f"ref.shape[{axis}]")
        for axis in range(checked.shape[-1])
    ]
    return _scatter(kind, ref, columns, updates)


def _scatter(kind: str, ref: Array, columns: list[Array], updates: ArrayLike) -> Array:
    given, updates = updates, as_dense(updates, "updates")
    shape = (*columns[0].shape, *ref.shape[len(columns) :])
    if updates.shape not in ((), shape):
        raise ValueError(
            f"`updates` has shape {updates.shape}, but must be a scalar or have shape {shape}: "
            f"one slice of `ref` for each of the {columns[0].size} places in `indices`."
        )
    if updates.size and _breadth(updates.dtype) > _breadth(ref.dtype):
        raise TypeError(
            f"`updates` has dtype {updates.dtype}, which `ref` of dtype {ref.dtype} cannot hold. "
            f"Convert `ref` with astype({updates.dtype})."
        )
    if kind in ("min", "max"):
        require_real(ref, "ref")
    result = _apply(kind, ref, columns, updates)
    if jnp.issubdtype(ref.dtype, jnp.integer) and is_concrete(given, columns):
        _check_integer_updates(kind, ref, columns, np.broadcast_to(given, shape), result)
    return result


def _check_integer_updates(
    kind: str, ref: Array, columns: list[Array], updates: np.ndarray, result: Array
) -> None:
    """`ref` keeps its dtype, so what that cannot hold is refused wherever it can be seen."""
    is_used = np.all([np.asarray(column) >= 0 for column in columns], axis=0)
    if kind == "divide" and (updates[is_used] == 0).any():
        raise ValueError("`updates` holds 0, by which integers cannot be divided. Use floats.")
    if kind not in ("add", "subtract", "multiply"):
        require_held(updates[is_used], ref.dtype, "updates")
    elif is_narrow_integer(ref.dtype) and is_concrete(result) and is_used.any():
        places = np.stack([np.asarray(column)[is_used] for column in columns])
        places, numbers = np.unique(places, axis=1, return_inverse=True)
        exact = np.asarray(ref[tuple(places)], np.float64)
        getattr(np, kind).at(exact, numbers.ravel(), updates[is_used])
        if (is_lost := exact != np.asarray(result[tuple(places)])).any():
            raise ValueError(
                f"The result holds {exact[is_lost][0]:.0f}, which `ref` of dtype {ref.dtype} "
                "cannot hold. Convert `ref` with astype to a wider dtype."
            )


def _breadth(dtype: np.dtype) -> int:
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return [jnp.issubdtype(dtype, kind) for kind in kinds].index(True)


@jax.jit(static_argnums=0)
def _apply(kind: str, ref: Array, columns: list[Array], updates: Array) -> Array:
    count, depth = columns[0].size, len(columns)
    bounds, slice_shape = ref.shape[:depth], ref.shape[depth:]
    if count == 0 or ref.size == 0:
        return ref
    keys = jnp.stack([column.ravel() for column in columns], axis=1)
    wide = accumulator_dtype(ref.dtype)
    updates = jnp.broadcast_to(updates, (*columns[0].shape, *slice_shape))
    updates = updates.reshape(count, *slice_shape).astype(wide)
    if kind in ("min", "max") or (kind in ("add", "subtract") and wide == ref.dtype):
        return getattr(ref.at[tuple(keys.T)], kind)(updates.astype(ref.dtype), **_ONLY_IN_RANGE)
    # Each place is written once, with all of its updates combined.
    groups = group(keys, bounds)
    first, *others = groups.distinct_keys().T
    at = ref.at[with_distinct_padding(first), *others]
    if kind == "set":
        new = take_rows(updates, groups.last_slots())
    else:
        old = at.get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(wide)
        new = _combined(kind, old, updates, groups)
    return at.set(new.astype(ref.dtype), unique_indices=True, **_ONLY_IN_RANGE)


def _combined(kind: str, old: Array, updates: Array, groups: Groups) -> Array:
    if kind in ("add", "subtract"):
        return getattr(jnp, kind)(old, sum_groups(updates, groups))
    numbers = groups.numbers_by_slot()
    products = segment_prod(updates, numbers, len(old)).astype(old.dtype)
    if kind == "multiply":
        return old * products
    if jnp.issubdtype(old.dtype, jnp.inexact):
        return old / products
    # A product of divisors that overflows is larger than any dividend.
    estimates = segment_prod(updates.astype(np.float32), numbers, len(old))
    is_exact = jnp.isclose(products.astype(np.float32), estimates, rtol=0.25)
    return jnp.where(is_exact, lax.div(old, products), 0)

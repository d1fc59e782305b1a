"""Feature crosses: for each example, every combination of one value from each input."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AnyArray, ArrayLike, Shape
from jsparse._core.capacity import choose_expanded_capacity, guard_overflow
from jsparse._core.checks import as_dense, as_size, as_sparse, is_any_sparse
from jsparse._core.failures import OnError
from jsparse._core.host import on_host, xp
from jsparse._core.indexing import PADDING, is_concrete, take_rows
from jsparse._core.round_sizes import padded, with_room
from jsparse._core.strings import as_bytes, as_strings, decode
from jsparse._core.tensor import SparseTensor, holds_strings
from jsparse._core.wide_integers import multiply_add_divmod, multiply_high
from jsparse.kernels.fingerprint.strings import fingerprint64
from jsparse.ops.tensor.ordering import reorder
from jsparse.ops.tensor.resizing import with_capacity
from jsparse.ops.tensor.slots import (
    Matches,
    all_coordinates,
    expand_counts,
    left_packed,
    longest_row,
    match,
    saturated,
    total_count,
)

_DEFAULT_KEY = 0xDECAFCAFFE
_MULTIPLIER = 0xC6A4A7935BD1E995

# The upper and lower 32 bits of 64-bit numbers.
Words = tuple[Array, Array]


class _Feature(NamedTuple):
    shape: Shape
    values: AnyArray  # [slots] integers or strings.
    indices: Array | None  # None: dense.


def cross(
    inputs: Sequence[SparseTensor | ArrayLike],
    separator: str | bytes | None = None,
    *,
    padding: int | str | bytes | None = None,
) -> SparseTensor:
    """Joins, for each row, every combination of one value from each input. Runs on the host.

    As in TensorFlow, sparse inputs come before dense ones, and the last input varies fastest.

    Args:
        inputs: `[batch, length]` tensors or dense arrays, of strings or integers.
        separator: What stands between the values; "_X_" by default.
        padding: The value that marks padding, such as -1 or "". Combinations with it are left out.

    Returns:
        Left-packed strings, which are `bytes` if any input holds those.

    Examples:
        >>> colours = jsparse.SparseTensor.from_lists([["red", "blue"], []])
        >>> jsparse.cross([colours, [[7], [8]]])
        SparseTensor(object[2, 2], capacity=2, {(0, 0): 'red_X_7', (0, 1): 'blue_X_7'})
    """
    features = _as_features(inputs)
    if not is_concrete([(x.values, x.indices) for x in features]):
        raise TypeError("`cross` makes strings, so it cannot be traced. Use jsparse.cross_hashed.")
    pattern, slots, _ = _combine(features, None)
    parts = [
        decode(_spelled(feature.values), picked + 1).tolist()
        for feature, picked in zip(features, slots, strict=True)
    ]
    if padding is not None:
        is_kept = np.asarray(~_has_padding(features, slots, padding))
        indices = left_packed(pattern.indices[is_kept, :1], pattern.shape[:1])
        pattern = SparseTensor._unchecked(indices, None, pattern.shape)
        parts = [list(itertools.compress(part, is_kept)) for part in parts]
    glue: Any = "_X_" if separator is None else separator
    if any(isinstance(x, bytes) for part in [[glue], *parts] for x in part):
        glue, parts = as_bytes(glue), [list(map(as_bytes, part)) for part in parts]
    return pattern.with_values(np.array(list(map(glue.join, zip(*parts, strict=True))), object))


def cross_hashed(
    inputs: Sequence[SparseTensor | ArrayLike],
    num_buckets: int = 0,
    hash_key: int | None = None,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
    padding: int | str | bytes | None = None,
) -> SparseTensor:
    """Like `cross`, but each combination is hashed to an id, bit for bit as in TensorFlow.

    On integers it works under `jit`. The second dimension is that of the longest row; but if an
    input is sparse and the size is static (under `jit`, or with `capacity`), it is the capacity.

    Args:
        inputs: `[batch, length]` tensors or dense arrays, of integers or strings.
        num_buckets: The ids lie below this. 0 means `2**63 - 1`. Over `2**31` needs 64-bit mode.
        hash_key: Where the hash starts from.
        capacity: The number of slots. By default it is exact, and under `jit` enough for inputs
            without repeated coordinates, which is often far more than is needed.
        on_error: If the entries do not fit: "raise" or "drop"; see `with_capacity`.
        padding: The value that marks padding, such as -1 or "". A combination with it keeps its
            slot, and gets the id -1. By default it is hashed like any other, as in TensorFlow.

    Examples:
        >>> ids = jsparse.cross_hashed([jnp.array([[1], [2]]), jnp.array([[5], [5]])], 1000)
        >>> ids.shape, ids.dtype
        ((2, 1), dtype('int32'))
        >>> print(jsparse.cross_hashed([[[1, -1]], [[5]]], 1, padding=-1).values)
        [ 0 -1]
    """
    buckets = as_size(num_buckets, "num_buckets") or 2**63 - 1
    if buckets >= 2**63 or (buckets > 2**31 and not jax.config.jax_enable_x64):  # type: ignore[attr-defined]
        raise ValueError(
            f"`num_buckets` is {num_buckets}, so the ids would not fit in the integers in use. "
            "Pass from 1 to 2**31, or use jax.config.update('jax_enable_x64', True)."
        )
    features = _as_features(inputs)
    pattern, slots, count = _combine(features, capacity)
    key = operator.index(hash_key or _DEFAULT_KEY) % 2**64
    ids = _hash([_as_words(x.values) for x in features], slots, key, buckets)
    if padding is not None:
        ids = _padding_where(_has_padding(features, slots, padding), ids)
    result = pattern.with_values(ids)
    if _all_dense(features):
        return result if capacity is None else with_capacity(result, capacity, on_error=on_error)
    return guard_overflow(result, count, _bounds(features)[1], on_error)


def _as_features(inputs: Sequence[SparseTensor | ArrayLike]) -> list[_Feature]:
    if not isinstance(inputs, list | tuple) or not inputs:
        raise TypeError(f"`inputs` must be a list of one or more inputs, but is {inputs!r}.")
    features = [_as_feature(x, f"inputs[{number}]") for number, x in enumerate(inputs)]
    shapes = [feature.shape for feature in features]
    if any(len(shape) != 2 or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(
            f"`inputs` have the shapes {shapes}, but each must be [batch, length], with one batch "
            "size. For one value an example, pass x[:, None]."
        )
    return sorted(features, key=lambda feature: feature.indices is None)


def _as_feature(x: SparseTensor | ArrayLike, name: str) -> _Feature:
    if is_any_sparse(x):
        x = as_sparse(x, name)
        feature = _Feature(x.shape, x.values, x.indices)
    else:
        dense: AnyArray | None = as_strings(x)
        if dense is None:  # Host integers keep all of their 64 bits.
            dense = as_dense(x, name) if isinstance(x, Array) or not is_concrete(x) else np.array(x)
        feature = _Feature(dense.shape, dense.ravel(), None)
    if feature.values.dtype.kind not in "iuO":
        raise TypeError(
            f"`{name}` has dtype {feature.values.dtype}, but must hold integers or strings. "
            "Put real numbers in buckets first, with jnp.digitize."
        )
    return feature


def _all_dense(features: list[_Feature]) -> bool:
    return features[0].indices is None


def _bounds(features: list[_Feature]) -> tuple[int, int]:
    """The most combinations that there can be: with distinct coordinates, and in any case."""
    longest = [x.shape[1] if x.indices is None else len(x.values) for x in features]
    distinct = [min(x.shape[1], len(x.values)) for x in features]
    by_feature = [
        len(x.values) * math.prod(distinct[:k] + distinct[k + 1 :]) for k, x in enumerate(features)
    ]
    return min(by_feature), math.prod(longest)


def _combine(
    features: list[_Feature], capacity: int | None
) -> tuple[SparseTensor, list[Array], Array | int]:
    """The result's pattern, the slot that each combination takes from each input, and the count."""
    batch, widths = features[0].shape[0], tuple(x.shape[1] for x in features)
    if _all_dense(features):
        indices, slots = _combine_dense(batch, widths)
        width, count = math.prod(widths), len(indices)
    else:
        rows, matches, counts, count = _match_rows([*map(_padded_indices, features)], batch, widths)
        width = choose_expanded_capacity(count, *_bounds(features), capacity)
        indices, slots = with_room(
            functools.partial(_enumerate, rows, matches, counts, batch), width
        )
        if capacity is None and is_concrete(indices):
            width = longest_row(indices)
    return SparseTensor._unchecked(indices, slots[0], (batch, width)), slots, count


def _padded_indices(feature: _Feature) -> Array | None:
    if feature.indices is None:
        return None
    return padded(SparseTensor._unchecked(feature.indices, None, feature.shape))[0].indices


@jax.jit(static_argnums=(0, 1))
def _combine_dense(batch: int, widths: tuple[int, ...]) -> tuple[Array, list[Array]]:
    rows, *columns = all_coordinates((batch, *widths)).T
    slots = [rows * width + column for width, column in zip(widths, columns, strict=True)]
    return all_coordinates((batch, math.prod(widths))), slots


@jax.jit(static_argnums=(1, 2))
def _match_rows(
    inputs: list[Array | None], batch: int, widths: tuple[int, ...]
) -> tuple[Array, list[Matches], Array, Array]:
    """For each sorted slot of the first input: its row, its partners, and how many it combines."""

    def in_order(indices: Array, width: int) -> tuple[Array, Array]:
        slots = jnp.arange(len(indices), dtype=np.int32)
        ordered = reorder(SparseTensor._unchecked(indices, slots, (batch, width)))
        return ordered.indices[:, :1], ordered.values

    assert inputs[0] is not None
    rows, slots = in_order(inputs[0], widths[0])
    is_entry = (rows[:, 0] >= 0).astype(np.int32)
    matches = [Matches(slots, jnp.arange(len(rows), dtype=np.int32), is_entry)]
    for indices, width in zip(inputs[1:], widths[1:], strict=True):
        if indices is None:
            every_slot = jnp.arange(batch * width, dtype=np.int32)
            matches.append(
                Matches(every_slot, rows[:, 0].astype(np.int32) * width, is_entry * width)
            )
        else:
            own_rows, slots = in_order(indices, width)
            found = match(own_rows, rows, (batch,))
            matches.append(found._replace(order=take_rows(slots, found.order)))
    each = jnp.stack([found.counts for found in matches])
    counts = saturated(each.prod(axis=0, dtype=np.int32), each.astype(np.float32).prod(axis=0))
    counts = jnp.where((each > 0).all(axis=0), counts, 0)
    return rows, matches, counts, total_count(counts)


@jax.jit(static_argnums=(3, 4))
def _enumerate(
    rows: Array, matches: list[Matches], counts: Array, batch: int, size: int
) -> tuple[Array, list[Array]]:
    items, ranks = expand_counts(counts, size)
    slots = []
    for found in reversed(matches):
        ranks, rank = jnp.divmod(ranks, jnp.maximum(take_rows(found.counts, items), 1))
        slots.append(found.slots(items, rank))
    return left_packed(take_rows(rows, items, PADDING), (batch,)), slots[::-1]


@on_host
def _has_padding(features: list[_Feature], slots: list[Array], padding: int | str | bytes) -> Array:
    """For each combination, whether one of its values is `padding`."""
    if not isinstance(padding, int | np.integer | str | bytes):
        raise TypeError(
            f"`padding` is {padding!r}, but must be an integer or a string, such as -1."
        )

    def is_padding(values: AnyArray) -> AnyArray:
        if isinstance(padding, str | bytes):
            if holds_strings(values):
                return np.array([as_bytes(x) == as_bytes(padding) for x in values], bool)
        elif not holds_strings(values):
            limits = np.iinfo(values.dtype)
            if limits.min <= padding <= limits.max:
                return values == np.asarray(padding, values.dtype)
        return np.zeros(len(values), bool)

    marks = [xp.asarray(is_padding(x.values)) for x in features]
    return functools.reduce(operator.or_, map(take_rows, marks, slots))


@on_host
def _padding_where(is_padding: Array, ids: Array) -> Array:
    return xp.where(is_padding, PADDING, ids)


def _spelled(values: AnyArray) -> np.ndarray:
    host = np.asarray(values)
    return host if holds_strings(host) else host.astype(str).astype(object)


def _as_words(values: AnyArray) -> Array | tuple[AnyArray, AnyArray]:
    """Integers on the device as they are, and anything on the host as `Words`."""
    if isinstance(values, Array):
        return values
    numbers = fingerprint64(values) if holds_strings(values) else values.astype(np.uint64)
    return (numbers >> 32).astype(np.uint32), numbers.astype(np.uint32)


def _sign_extended(integers: Array) -> Words:
    if integers.dtype.itemsize == 8:
        return (integers >> 32).astype(np.uint32), integers.astype(np.uint32)
    high = xp.where(integers < 0, np.uint32(2**32 - 1), np.uint32(0))
    is_signed = jnp.issubdtype(integers.dtype, xp.signedinteger)
    low = integers.astype(np.int32 if is_signed else np.uint32)
    return high, low.view(np.uint32)


@on_host
@jax.jit(static_argnums=(2, 3))
def _hash(inputs: list[Array | Words], slots: list[Array], key: int, buckets: int) -> Array:
    high, low = (xp.full(len(slots[0]), word, np.uint32) for word in _split(key))
    for values, picked in zip(inputs, slots, strict=True):
        words = values if isinstance(values, tuple) else _sign_extended(values)
        high, low = _fold((high, low), (take_rows(words[0], picked), take_rows(words[1], picked)))
    if buckets > 2**31:
        wide = high.astype(np.uint64) << 32 | low.astype(np.uint64)
        ids = (wide % np.uint64(buckets)).astype(np.int64)
    else:
        ids = multiply_add_divmod(high, 2**32, low, buckets)[1].astype(np.int32)
    return xp.where(slots[0] >= 0, ids, 0)


def _split(number: int) -> tuple[np.uint32, np.uint32]:
    return np.uint32(number >> 32), np.uint32(number % 2**32)


def _fold(state: Words, value: Words) -> Words:
    """TensorFlow's `FingerprintCat64`."""
    high, low = _split(_MULTIPLIER)

    def scaled(x: Words) -> Words:
        return multiply_high(x[1], int(low)) + x[0] * low + x[1] * high, x[1] * low

    def mixed(x: Words) -> Words:  # x ^ (x >> 47)
        return x[0], x[1] ^ (x[0] >> 15)

    value = scaled(mixed(scaled(value)))
    state = state[0] ^ high ^ value[0], state[1] ^ low ^ value[1]
    return mixed(scaled(mixed(scaled(state))))

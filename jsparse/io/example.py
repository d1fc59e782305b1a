"""`tf.train.Example` records, to and from tensors and arrays."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np

from jsparse._core.aliases import ArrayLike, DTypeLike
from jsparse._core.dimensions import as_shape
from jsparse._core.indexing import require_fit
from jsparse._core.tensor import SparseTensor
from jsparse.io.example_columns import Column, Place, decode_columns
from jsparse.io.host import encoded, exact_array, host_tensor, ragged_tensor, sorted_entries
from jsparse.io.keys import as_keys
from jsparse.io.messages import messages
from jsparse.io.rounding import narrowed, rounded, warn_of_rounded_ids
from jsparse.io.strings import Item, hash_bucket


@dataclasses.dataclass(frozen=True)
class FixedLenFeature:
    """A feature with the same number of values in every record, which becomes a NumPy array.

    Args:
        shape: Its shape in one record.
        dtype: `np.float32`, `np.int64` or `bytes`.
        default_value: For a record with no values, broadcast to `shape`. Without it, such a
            record is an error.
        num_buckets: Turns strings or integers, the default too, into ids with `hash_bucket`.
        as_keys: Turns them into keys instead, with `as_keys`. That adds an axis of length 2.
        padding: With either of those, the value that marks padding, such as a default of -1. Its
            id is -1.
    """

    shape: Sequence[int]
    dtype: DTypeLike
    default_value: ArrayLike | None = None
    num_buckets: int | None = dataclasses.field(default=None, kw_only=True)
    as_keys: bool = dataclasses.field(default=False, kw_only=True)
    padding: Item | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True)
class VarLenFeature:
    """A feature with any number of values, which becomes a `[records, longest]` tensor.

    Args:
        dtype: `np.float32`, `np.int64` or `bytes`.
        num_buckets: Turns strings or integers into ids with `hash_bucket`.
        as_keys: Turns them into keys instead, with `as_keys`.
        padding: With either of those, the value that marks padding, such as -1. Its id is -1.
    """

    dtype: DTypeLike
    num_buckets: int | None = dataclasses.field(default=None, kw_only=True)
    as_keys: bool = dataclasses.field(default=False, kw_only=True)
    padding: Item | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True)
class SparseFeature:
    """Parallel lists of indices and values, which become a `[records, *size]` tensor.

    Args:
        index_key: The name of the integer feature with the indices, or a name for each axis.
        value_key: The name of the feature with the values.
        dtype: That of the values: `np.float32`, `np.int64` or `bytes`.
        size: The length of the axis, or of each.
        already_sorted: Skips sorting the entries.
    """

    index_key: str | Sequence[str]
    value_key: str
    dtype: DTypeLike
    size: int | Sequence[int]
    already_sorted: bool = False


Feature = FixedLenFeature | VarLenFeature | SparseFeature


def parse_example(
    serialized: Iterable[bytes], features: Mapping[str, Feature]
) -> dict[str, SparseTensor | np.ndarray]:
    """Parses a batch of `tf.train.Example` records, as `tf.io.parse_example` does.

    Outside JAX's 64-bit mode integers become int32, and one that does not fit is refused. In a
    `tf.train.SequenceExample`, a name that the context lacks is looked up in the feature lists,
    and holds the values of all the steps in turn.

    A step without values keeps one place empty. Unlike in TensorFlow, an empty list takes the
    default value, and a `SparseFeature`'s index outside its size is an error. A `SequenceExample`,
    records with unpacked numbers or unknown fields, and all records without the native kernels are
    parsed more slowly.

    Args:
        serialized: The records.
        features: For each name in the result, a `FixedLenFeature`, `VarLenFeature` or
            `SparseFeature`.

    Examples:
        >>> from jsparse.io import FixedLenFeature, VarLenFeature, serialize_example
        >>> records = [serialize_example({"ids": [7, 2], "y": 1.0}), serialize_example({})]
        >>> features = {"ids": VarLenFeature(int), "y": FixedLenFeature([], float, 0.0)}
        >>> batch = jsparse.io.parse_example(records, features)
        >>> batch["ids"], batch["y"].tolist()
        (SparseTensor(int32[2, 2], capacity=2, {(0, 0): 7, (0, 1): 2}), [1.0, 0.0])
    """
    if isinstance(serialized, bytes | str):
        raise TypeError("`serialized` is one string, but must be a batch. Put it in a list.")
    records = list(serialized)
    if strays := {kind for kind in set(map(type, records)) if not issubclass(kind, bytes)}:
        raise TypeError(f"`serialized` must hold bytes, but holds a {strays.pop().__name__}.")
    return parse_records(records, features, "Record {} of `serialized`".format)


def parse_records(
    records: list[bytes], features: Mapping[str, Feature], place: Place
) -> dict[str, SparseTensor | np.ndarray]:
    columns = decode_columns(records, _kinds_in_records(features), place)
    parsed: dict[str, SparseTensor | np.ndarray] = {}
    for name, feature in features.items():
        if isinstance(feature, SparseFeature):
            parsed[name] = _sparse(name, feature, columns, place)
        elif isinstance(feature, VarLenFeature):
            lengths, values, positions = columns[name]
            parsed[name] = ragged_tensor(lengths, _as_ids(name, values, feature), name, positions)
        else:
            dense = _dense(name, feature, columns[name], place)
            parsed[name] = narrowed(_as_ids(name, dense, feature), name)
    return parsed


def _kinds_in_records(features: Mapping[str, Feature]) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for name, feature in features.items():
        if not isinstance(feature, Feature):
            raise TypeError(
                f"`features[{name!r}]` is {feature!r}, but must be a FixedLenFeature, "
                "VarLenFeature or SparseFeature of jsparse.io."
            )
        wanted = [(name, _kind_of(feature.dtype, name))]
        if isinstance(feature, SparseFeature):
            wanted = [(feature.value_key, wanted[0][1])]
            wanted += [(key, "int64") for key in _index_keys(feature)]
        for key, kind in wanted:
            if kinds.setdefault(key, kind) != kind:
                raise ValueError(f"`features` asks for {key!r} as both {kinds[key]} and {kind}.")
    return kinds


def _kind_of(dtype: DTypeLike, name: str) -> str:
    letter = np.dtype(getattr(dtype, "as_numpy_dtype", dtype)).kind
    for letters, kind in [("OSUT", "bytes"), ("f", "float32"), ("i", "int64")]:
        if dtype is not None and letter in letters:
            return kind
    raise TypeError(
        f"`features[{name!r}]` has dtype {dtype}, but a record holds np.float32, np.int64 or bytes."
    )


def _index_keys(feature: SparseFeature) -> list[str]:
    return [feature.index_key] if isinstance(feature.index_key, str) else list(feature.index_key)


def _as_ids(name: str, values: np.ndarray, feature: FixedLenFeature | VarLenFeature) -> np.ndarray:
    if feature.num_buckets is None and not feature.as_keys:
        if feature.padding is not None:
            raise ValueError(
                f"`features[{name!r}]` has `padding`, which needs `num_buckets` or `as_keys`."
            )
        return values
    if values.dtype.kind == "f":
        option = "as_keys" if feature.as_keys else "num_buckets"
        raise TypeError(
            f"`features[{name!r}]` holds floats, but `{option}` needs integers or strings."
        )
    if feature.num_buckets is None:
        return as_keys(values, padding=feature.padding)
    if feature.as_keys:
        raise ValueError(f"`features[{name!r}]` has `num_buckets` and `as_keys`. Pass only one.")
    return hash_bucket(values, feature.num_buckets, padding=feature.padding)


def _dense(name: str, feature: FixedLenFeature, column: Column, place: Place) -> np.ndarray:
    shape = as_shape(feature.shape, f"features[{name!r}].shape")
    (lengths, values, _), size = column, math.prod(shape)
    default = None if feature.default_value is None else _default(name, feature, values.dtype)
    is_whole = lengths == size
    if is_whole.all():
        return values.reshape(len(lengths), *shape)
    is_bad = ~is_whole if default is None else ~is_whole & (lengths > 0)
    if is_bad.any():
        record = int(is_bad.argmax())
        fix = (
            "Use a VarLenFeature" if lengths[record] else "Check the name, or give a default_value"
        )
        raise ValueError(
            f"{place(record)} has {lengths[record]} values of {name!r}, but its shape "
            f"{list(shape)} needs {size}. {fix}."
        )
    dense = np.empty((len(lengths), *shape), values.dtype)
    dense[...] = default
    dense[is_whole] = values.reshape(-1, *shape)
    return dense


def _default(name: str, feature: FixedLenFeature, dtype: np.dtype) -> np.ndarray:
    try:
        default = exact_array(cast(ArrayLike, feature.default_value), "default_value")
        if dtype == default.dtype == object:
            default = np.array(encoded(default), object).reshape(default.shape)
        else:
            if default.dtype.kind == "u" and dtype.kind == "i":
                require_fit(default, dtype, "default_value")
            default = default.astype(dtype, casting="no" if dtype == object else "same_kind")
        if default.size == math.prod(feature.shape):
            return default.reshape(feature.shape)
        return np.broadcast_to(default, feature.shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"`features[{name!r}]` has default_value {feature.default_value!r}, which does not "
            f"fit its dtype and its shape {list(feature.shape)}."
        ) from None


def _sparse(
    name: str, feature: SparseFeature, columns: Mapping[str, Column], place: Place
) -> SparseTensor:
    keys, sizes = _index_keys(feature), as_shape(np.atleast_1d(feature.size), "size")
    if len(keys) != len(sizes):
        raise ValueError(f"`features[{name!r}]` has {len(keys)} index keys but {len(sizes)} sizes.")
    lengths, values, _ = columns[feature.value_key]
    rows, places = np.repeat(np.arange(len(lengths)), lengths), columns[feature.value_key].places()
    for key, size in zip(keys, sizes, strict=True):
        own_lengths, positions, _ = columns[key]
        if (differs := own_lengths != lengths).any():
            record = int(differs.argmax())
            raise ValueError(
                f"{place(record)} has {own_lengths[record]} of {key!r} but {lengths[record]} of "
                f"{feature.value_key!r}. A SparseFeature needs one index for each value."
            )
        if (is_apart := columns[key].places() != places).any():
            raise ValueError(
                f"{place(rows[is_apart.argmax()])} has its empty steps at other places in {key!r} "
                f"than in {feature.value_key!r}. Read each as a VarLenFeature."
            )
        if (is_outside := (positions < 0) | (positions >= size)).any():
            entry = is_outside.argmax()
            raise ValueError(
                f"{place(rows[entry])} has {positions[entry]} in {key!r}, but with size {size} an "
                f"index is from 0 to {size - 1}."
            )
    indices = np.stack([rows, *(columns[key].values for key in keys)], axis=1)
    if not feature.already_sorted:
        indices, values = sorted_entries(indices, values)
    return host_tensor(indices, values, (len(lengths), *sizes), name)


def serialize_example(example: Mapping[str, ArrayLike | None]) -> bytes:
    """Encodes a dict of numbers, strings, lists and arrays as a `tf.train.Example` record.

    Floats become float32, integers and booleans int64, and text UTF-8. Arrays are flattened. None
    and an empty list have no values.

    Examples:
        >>> record = jsparse.io.serialize_example({"words": ["to", "be"]})
        >>> jsparse.io.parse_example([record], {"words": jsparse.io.VarLenFeature(bytes)})
        {'words': SparseTensor(object[1, 2], capacity=2, {(0, 0): b'to', (0, 1): b'be'})}
    """
    entries = [{"key": name.encode(), "value": _feature(name, x)} for name, x in example.items()]
    return messages().Example(features={"entries": entries}).SerializeToString()


def _feature(name: str, value: ArrayLike | None) -> dict[str, object]:
    label = f"example[{name!r}]"
    array = exact_array([] if value is None else value, label).ravel()
    if array.size == 0:
        return {}
    if array.dtype == object:
        return {"bytes": {"values": encoded(array)}}
    if array.dtype.kind in "biu" and int(array.max()) < 2**63:
        return {"int64": {"values": array.astype(np.int64).tolist()}}
    if jnp.issubdtype(array.dtype, jnp.floating):
        warn_of_rounded_ids(array, label)
        floats = rounded(array, np.float32, label, "Rescale it: a record holds only float32.")
        return {"float32": {"values": floats.view(np.uint32).tolist()}}
    raise TypeError(
        f"`{label}` has dtype {array.dtype}, but a record holds only real floats, integers below "
        "2^63 and strings."
    )

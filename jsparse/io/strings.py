"""Hashing and splitting strings, as TensorFlow does."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast, overload

import jax
import numpy as np

from jsparse._core.aliases import ArrayLike, ArrowArray, Shape
from jsparse._core.checks import as_size
from jsparse._core.extras import require
from jsparse._core.indexing import PADDING
from jsparse._core.keys import HostKeys
from jsparse._core.ragged import positions_in_runs
from jsparse._core.strings import as_bytes
from jsparse._core.tensor import SparseTensor
from jsparse.io.arrow import as_arrow, as_chunks, flat_and_shape, nan_as_null
from jsparse.io.host import host_tensor, require_concrete
from jsparse.io.rounding import are_whole
from jsparse.kernels.fingerprint.strings import fingerprint64

# Strings or integers: in lists, or in an array of NumPy, pandas, Polars or Arrow.
Items: TypeAlias = ArrayLike | Sequence[object]
Item: TypeAlias = int | str | bytes


@overload
def hash_bucket(input: Items, num_buckets: int, *, padding: Item | None = None) -> np.ndarray: ...
@overload
def hash_bucket(
    input: SparseTensor, num_buckets: int, *, padding: Item | None = None
) -> SparseTensor: ...
def hash_bucket(
    input: SparseTensor | Items, num_buckets: int, *, padding: Item | None = None
) -> SparseTensor | np.ndarray:
    """Hashes strings to ids, bit for bit as `tf.strings.to_hash_bucket_fast` does.

    Args:
        input: Text or bytes, as lists, a NumPy, pandas, Polars or Arrow array, or a
            `SparseTensor`. A whole number counts as its decimal string, as in Keras's `Hashing`.
            None, NaN and null give -1, which is padding.
        num_buckets: The number of ids.
        padding: An item that gives -1 too. Pass -1 for padded ids, and "" for padded strings.
            By default these are hashed like any other, as in TensorFlow.

    Returns:
        A NumPy array of the same shape, or a `SparseTensor` with the same slots. The ids are
        int32, or int64 for more than 2^31 buckets.

    Examples:
        >>> jsparse.io.hash_bucket(["Hello", "TensorFlow", "2.x", None], 3).tolist()
        [0, 2, 2, -1]
        >>> jsparse.io.hash_bucket([[5, -1, -1]], 1000, padding=-1).tolist()
        [[971, -1, -1]]
    """
    dtype = id_dtype(num_buckets, "num_buckets")

    def hash_items(items: np.ndarray | ArrowArray) -> np.ndarray:
        if padding is None and isinstance(items, np.ndarray) and items.dtype == object:
            with contextlib.suppress(TypeError):  # Not all are strings.
                return _remainders(fingerprint64(items), num_buckets, dtype)
        strings = as_tokens(items, "input", padding)
        ids = _remainders(fingerprint64(strings), num_buckets, dtype)
        if strings.null_count:
            ids[np.asarray(strings.is_null())] = PADDING
        return ids

    return map_items(hash_items, input)


def _remainders(hashes: np.ndarray, divisor: int, dtype: np.dtype) -> np.ndarray:
    quotients = hashes // np.uint64(divisor)  # NumPy vectorises this, but not `%`.
    quotients *= np.uint64(divisor)
    hashes -= quotients
    return hashes.astype(dtype)


def string_split(input: Items, sep: str | bytes | None = None, maxsplit: int = -1) -> SparseTensor:
    """Splits each string into a row of tokens, as `tf.strings.split` does.

    Args:
        input: Text or bytes, of any shape. None, NaN and null give no tokens.
        sep: The separator, around which tokens may be empty. By default, runs of ASCII
            whitespace, which give no empty tokens.
        maxsplit: The most splits in one string, or -1 for no limit. As in TensorFlow, the rest of
            the string after that many tokens is a token too, even if it is empty.

    Returns:
        A tensor of strings with one more axis, as long as the longest row.

    Examples:
        >>> words = jsparse.io.string_split(["to be", "", "or"])
        >>> words.shape, words.indices.tolist(), words.values.tolist()
        ((3, 2), [[0, 0], [0, 1], [2, 0]], ['to', 'be', 'or'])
    """
    if not isinstance(sep, str | bytes | None):
        raise TypeError(f"`sep` must be a string or None, but is {sep!r}.")
    separator = as_bytes(sep) if sep else None

    def split(string: object) -> Sequence[str | bytes]:
        if isinstance(string, str):  # As bytes, because text has more kinds of whitespace.
            return list(map(bytes.decode, _split(string.encode(), separator, maxsplit)))
        if isinstance(string, bytes):
            return _split(string, separator, maxsplit)
        if string is None or (isinstance(string, float) and np.isnan(string)):
            return []
        raise TypeError(f"`input` must hold strings, but holds {string!r}.")

    items, shape = flatten_items(input)
    rows = list(map(split, items.tolist() if isinstance(items, np.ndarray) else items.to_pylist()))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    tokens = np.fromiter(itertools.chain.from_iterable(rows), object, lengths.sum())
    owners = np.repeat(np.arange(len(rows)), lengths)
    leading = np.unravel_index(owners, shape) if shape else ()
    indices = np.stack([*leading, positions_in_runs(lengths)], axis=1)
    return host_tensor(indices, tokens, (*shape, lengths.max(initial=0)), "input")


def _split(string: bytes, separator: bytes | None, maxsplit: int) -> list[bytes]:
    if maxsplit == 0:
        return [string]
    tokens = string.split(separator, maxsplit)
    if separator is None and len(tokens) == maxsplit:
        tokens.append(b"")  # Python drops this one, and TensorFlow keeps it.
    return tokens


def as_token(item: Item, name: str) -> bytes:
    if isinstance(item, bool) or not isinstance(item, Item | np.integer):
        raise TypeError(f"`{name}` is {item!r}, but must be an integer or a string, such as -1.")
    return item if isinstance(item, bytes) else str(item).encode()


def id_dtype(num_ids: int, name: str) -> np.dtype:
    """The narrowest index dtype for this many ids."""
    if not 0 < as_size(num_ids, name) < 2**63:
        raise ValueError(f"`{name}` is {num_ids}, but must be from 1 to 2^63 - 1.")
    dtype = np.dtype(np.int32 if num_ids <= 2**31 else np.int64)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"`{name}` is {num_ids}, but int32 holds only 2^31 ids. Use fewer, or turn on 64-bit "
            "mode with jax.config.update('jax_enable_x64', True)."
        )
    return dtype


def map_items(
    to_ids: Callable[[np.ndarray | ArrowArray], np.ndarray], input: SparseTensor | Items
) -> SparseTensor | np.ndarray:
    """Applies a function of flat items to an array, or to the values of a tensor."""
    if isinstance(input, SparseTensor):
        ids = cast(np.ndarray, map_items(to_ids, input.values))
        return SparseTensor._unchecked(input.indices, ids, input.shape)
    items, shape = flatten_items(input)
    return to_ids(items).reshape(shape)


def flatten_items(input: Items) -> tuple[np.ndarray | ArrowArray, Shape]:
    """The items as a NumPy or Arrow vector, and their shape."""
    require_concrete("input", input)
    if isinstance(input, HostKeys):
        raise TypeError("`input` holds keys, but must hold the strings or integers themselves.")
    if isinstance(input, np.ma.MaskedArray):
        return as_chunks(input.ravel(), "input"), input.shape
    if hasattr(input, "null_count") or hasattr(input, "isna"):  # Arrow, Polars or pandas.
        if len(getattr(input, "shape", ())) < 2:
            return flat_and_shape(input, "input")
        # Polars would join a table's columns as floats.
        input = np.asarray(input.rows() if hasattr(input, "rows") else input, object)
    array = np.asarray(input, None if hasattr(input, "dtype") else object)
    return (array.astype(object) if array.dtype.kind in "SUT" else array).ravel(), array.shape


def as_ids_or_strings(items: Items, name: str) -> ArrowArray:
    """One Arrow array, in which pandas's floats for integers with gaps are integers again."""
    pa, column = require("pyarrow"), nan_as_null(as_arrow(items, name))
    if pa.types.is_floating(column.type) and are_whole(column.drop_null().to_numpy()):
        return column.cast(pa.int64())
    return column


def as_tokens(items: Items, name: str, padding: Item | None = None) -> ArrowArray:
    """Strings, or the decimal strings of integers, as `large_binary` with nulls for padding."""
    pa = require("pyarrow")
    column = as_ids_or_strings(items, name)
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.large_binary())
    if pa.types.is_integer(column.type):
        column = column.cast(pa.large_string())
    if not any(word in str(column.type).partition("<")[0] for word in ("string", "binary")):
        remedy = (
            "Read lists, structs and maps with jsparse.io.from_arrow."
            if pa.types.is_nested(column.type)
            else "Floats lose large ids: in pandas, read such a column with dtype='Int64' or str."
            if pa.types.is_floating(column.type)
            else "Cast it to strings."
        )
        raise TypeError(
            f"`{name}` must hold strings or integers, but holds {column.type}. {remedy}"
        )
    tokens = column.cast(pa.large_binary())
    if padding is None:
        return tokens
    compute = require("pyarrow.compute")
    return compute.if_else(compute.equal(tokens, as_token(padding, "padding")), None, tokens)

"""Hashing and splitting strings, as TensorFlow does."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TypeAlias, cast, overload

import jax
import numpy as np

from jsparse._core.aliases import ArrayLike, ArrowArray, Shape
from jsparse._core.checks import as_size
from jsparse._core.extras import require
from jsparse._core.indexing import PADDING
from jsparse._core.strings import as_bytes
from jsparse._core.tensor import SparseTensor
from jsparse.io.host import host_tensor, positions_in_runs, require_concrete
from jsparse.kernels.fingerprint.strings import fingerprint64

# Strings or integers: in lists, or in an array of NumPy, pandas, Polars or Arrow.
Items: TypeAlias = ArrayLike | Sequence[object]


@overload
def hash_bucket(input: Items, num_buckets: int) -> np.ndarray: ...
@overload
def hash_bucket(input: SparseTensor, num_buckets: int) -> SparseTensor: ...
def hash_bucket(input: SparseTensor | Items, num_buckets: int) -> SparseTensor | np.ndarray:
    """Hashes strings to ids, bit for bit as `tf.strings.to_hash_bucket_fast` does.

    Args:
        input: Text or bytes, as lists, a NumPy, pandas or Arrow array, or a `SparseTensor`. An
            integer counts as its decimal string, as in Keras's `Hashing`. None, NaN and null
            give -1, which is padding.
        num_buckets: The number of ids.

    Returns:
        A NumPy array of the same shape, or a `SparseTensor` with the same slots. The ids are
        int32, or int64 for more than 2^31 buckets.

    Examples:
        >>> jsparse.io.hash_bucket(["Hello", "TensorFlow", "2.x", None], 3).tolist()
        [0, 2, 2, -1]
    """
    dtype = id_dtype(num_buckets, "num_buckets")

    def hash_items(items: np.ndarray | ArrowArray) -> np.ndarray:
        if isinstance(items, np.ndarray) and items.dtype == object:
            with contextlib.suppress(TypeError):  # Not all are strings.
                return _remainders(fingerprint64(items), num_buckets, dtype)
        strings = as_arrow_bytes(items, "input")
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
        maxsplit: The most splits in one string, or -1 for no limit.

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
            return list(map(bytes.decode, string.encode().split(separator, maxsplit)))
        if isinstance(string, bytes):
            return string.split(separator, maxsplit)
        if string is None or (isinstance(string, float) and np.isnan(string)):
            return []
        raise TypeError(f"`input` must hold strings, but holds {string!r}.")

    items, shape = flatten_items(input)
    rows = list(map(split, items.tolist()))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    tokens = np.fromiter(itertools.chain.from_iterable(rows), object, lengths.sum())
    owners = np.repeat(np.arange(len(rows)), lengths)
    leading = np.unravel_index(owners, shape) if shape else ()
    indices = np.stack([*leading, positions_in_runs(lengths)], axis=1)
    return host_tensor(indices, tokens, (*shape, lengths.max(initial=0)), "input")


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
    if hasattr(input, "null_count") or hasattr(input, "isna"):  # Arrow, Polars or pandas.
        if len(getattr(input, "shape", ())) < 2:
            column = as_arrow(input, "input")
            return column, (len(column),)
        input = np.asarray(input, object)
    array = np.asarray(input, None if hasattr(input, "dtype") else object)
    return (array.astype(object) if array.dtype.kind in "SUT" else array).ravel(), array.shape


def as_arrow(column: ArrowArray | ArrayLike, name: str) -> ArrowArray:
    """One Arrow array, with NaN in pandas and lists as null."""
    pa = require("pyarrow")
    if isinstance(column, str | bytes | Mapping) or len(getattr(column, "shape", ())) > 1:
        raise TypeError(f"`{name}` must be one column, but is a {type(column).__name__}.")
    try:
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = _converted_to_arrow(pa, column)
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise TypeError(
            f"`{name}` must be one column of items of one type, with integers that fit in 64 "
            f"bits, but Arrow cannot convert this {type(column).__name__}: {error}"
        ) from None
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _converted_to_arrow(pa: ModuleType, column: ArrowArray | ArrayLike) -> ArrowArray:
    try:
        return pa.array(column, from_pandas=True)
    except OverflowError:  # Arrow takes Python's integers for signed ones.
        return pa.array(column, pa.uint64(), from_pandas=True)


def as_arrow_bytes(items: np.ndarray | ArrowArray, name: str) -> ArrowArray:
    """Strings, or the decimal strings of integers, as an Arrow array of `large_binary`."""
    pa = require("pyarrow")
    column = as_arrow(items, name)
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.large_binary())
    if pa.types.is_integer(column.type):
        column = column.cast(pa.large_string())
    if not any(word in str(column.type).partition("<")[0] for word in ("string", "binary")):
        raise TypeError(
            f"`{name}` must hold strings or integers, but holds {column.type}. For ragged lists "
            "use jsparse.io.from_arrow; in pandas, keep integers with gaps as dtype 'Int64'."
        )
    return column.cast(pa.large_binary())

"""Raw ids as keys, for tables that give each id a row of its own."""

from typing import overload

import numpy as np

from jsparse._core.aliases import ArrowArray
from jsparse._core.extras import require
from jsparse._core.indexing import PADDING
from jsparse._core.keys import PADDING_WORD, HostKeys, keys_of_integers
from jsparse._core.tensor import SparseTensor
from jsparse.io.strings import Item, Items, as_ids_or_strings, as_token, as_tokens, flatten_items
from jsparse.kernels.fingerprint.strings import fingerprint64


@overload
def as_keys(ids: Items, *, padding: Item | None = None) -> np.ndarray: ...
@overload
def as_keys(ids: SparseTensor, *, padding: Item | None = None) -> SparseTensor: ...
def as_keys(ids: SparseTensor | Items, *, padding: Item | None = None) -> SparseTensor | np.ndarray:
    """Integers of up to 64 bits, or strings, as `uint32[..., 2]`, which `jit` does not truncate.

    An integer's key is its low and its high word, so `keys.view("int64")` gives it back. A string's
    key is its FarmHash `Fingerprint64`, and differs from that of the integer that it spells.

    Among a hundred million strings, there is one chance in about 4,000 that any two share a key.

    Args:
        ids: What `hash_bucket` takes. None, NaN, null and -1 are padding, as is 2^64 - 1, which has
            the same bits. For a column of lists use `from_arrow(column, as_keys=True)`.
        padding: A further id that is padding, such as 0 or "".

    Returns:
        A NumPy array with one more axis, which the batchers pad with -1. For a `SparseTensor`, one
        with the same slots and `[capacity, 2]` values.

    Examples:
        >>> jsparse.io.as_keys([2**32 + 5, None]).tolist()
        [[5, 1], [4294967295, 4294967295]]
        >>> jsparse.io.as_keys([["ada", "bo", ""]], padding="").shape
        (1, 3, 2)
    """
    if isinstance(ids, SparseTensor):
        keys = ids.values if ids._holds_keys else as_keys(ids.values, padding=padding)
        return SparseTensor._unchecked(ids.indices, keys, ids.shape)
    if isinstance(ids, HostKeys):
        return ids
    items, shape = flatten_items(ids)
    return _keys_of(items, padding).reshape(*shape, 2)


def _keys_of(items: np.ndarray | ArrowArray, padding: Item | None) -> HostKeys:
    token = None if padding is None else as_token(padding, "padding")
    if isinstance(items, np.ndarray) and items.dtype == object and int in set(map(type, items)):
        # No dtype holds both -1 and 2^63.
        items = np.array([None if type(x) is int and x == PADDING else x for x in items], object)
    if isinstance(items, np.ndarray) and items.dtype.kind in "iu":
        integers, is_missing = items, np.zeros(len(items), bool)
    elif require("pyarrow").types.is_integer((column := as_ids_or_strings(items, "ids")).type):
        integers, is_missing = column.fill_null(0).to_numpy(), np.asarray(column.is_null())
    else:
        strings = as_tokens(column, "ids", token)
        integers, is_missing, padding = fingerprint64(strings), np.asarray(strings.is_null()), None
    keys = keys_of_integers(integers)
    keys[is_missing if padding is None else is_missing | (integers == padding)] = PADDING_WORD
    return keys

"""A fixed numbering of strings, with hash buckets for the rest."""

import functools
import itertools
import json
from pathlib import Path
from typing import Self, overload

import numpy as np

from jsparse._core.aliases import ArrowArray
from jsparse._core.checks import as_size
from jsparse._core.extras import require
from jsparse._core.indexing import PADDING
from jsparse._core.tensor import SparseTensor
from jsparse.io.arrow import as_chunks, holds_lists, unnested
from jsparse.io.files import FilePath, naming, replacing, require_format
from jsparse.io.host import host_entries
from jsparse.io.strings import (
    Item,
    Items,
    as_tokens,
    flatten_items,
    hash_bucket,
    id_dtype,
    map_items,
)

_FORMAT, _VERSION = "jsparse.io.Vocabulary", 1


class Vocabulary:
    """Maps tokens to ids, as `tf.lookup.StaticVocabularyTable` does.

    A known token's id is its position. Any other gets `len(tokens) + hash_bucket(token,
    num_oov_buckets)`, or -1, which is padding, if there are no such buckets. `len(vocabulary)` is
    the number of ids, and so the height of its embedding table.

    Args:
        tokens: Distinct text, bytes or integers. Text counts as UTF-8, and an integer as its
            decimal string.
        num_oov_buckets: The number of ids for tokens that are out of the vocabulary.

    Examples:
        >>> colours = jsparse.io.Vocabulary(["red", "green"], num_oov_buckets=1)
        >>> len(colours), colours.lookup(["green", "mauve", None]).tolist()
        (3, [1, 2, -1])
    """

    def __init__(self, tokens: Items, num_oov_buckets: int = 1) -> None:
        items, shape = flatten_items(tokens)
        if len(shape) != 1:
            raise TypeError(f"`tokens` must be a list or a vector, but has shape {shape}.")
        self._tokens = tuple(as_tokens(items, "tokens").to_pylist())
        self._num_oov_buckets = as_size(num_oov_buckets, "num_oov_buckets")
        self._ids = dict(zip(self._tokens, itertools.count()))
        if None in self._ids:
            raise ValueError(f"`tokens[{self._ids[None]}]` is missing, but must be a string.")
        if len(self._ids) < len(self._tokens):
            twice = next(t for i, t in enumerate(self._tokens) if self._ids[t] != i)
            raise ValueError(
                f"`tokens` holds {twice!r} twice, but must be distinct. To count the tokens in "
                "data, use Vocabulary.from_data."
            )

    @classmethod
    def from_data(
        cls,
        input: SparseTensor | Items,
        *,
        max_tokens: int | None = None,
        min_count: int = 1,
        num_oov_buckets: int = 1,
        padding: Item | None = None,
    ) -> Self:
        """The tokens of an array, lists or a tensor, commonest first, and ties in byte order.

        Missing values are not counted, and nor is the item `padding`, such as -1.

        Examples:
            >>> jsparse.io.Vocabulary.from_data(["c", "b", "a", "b"], max_tokens=2).tokens
            (b'b', b'a')
        """
        if isinstance(input, SparseTensor):
            _, input = host_entries(input, "input")
        items = as_chunks(flatten_items(input)[0], "input")
        while holds_lists(items):
            _, items = unnested(items)
        strings = as_tokens(items, "input", padding).drop_null()
        counted = require("pyarrow").Table.from_struct_array(strings.value_counts())
        counted = counted.filter(counted["counts"].to_numpy() >= min_count)
        tokens = counted.sort_by([("counts", "descending"), ("values", "ascending")])["values"]
        limit = None if max_tokens is None else as_size(max_tokens, "max_tokens")
        return cls(tokens[:limit], num_oov_buckets)

    @property
    def tokens(self) -> tuple[bytes, ...]:
        """The known tokens, in the order of their ids."""
        return self._tokens

    @property
    def num_oov_buckets(self) -> int:
        """The number of ids after those of the known tokens."""
        return self._num_oov_buckets

    def __len__(self) -> int:
        return len(self._tokens) + self._num_oov_buckets

    def __repr__(self) -> str:
        return f"Vocabulary({len(self._tokens)} tokens, num_oov_buckets={self._num_oov_buckets})"

    @overload
    def lookup(self, input: Items, *, padding: Item | None = None) -> np.ndarray: ...
    @overload
    def lookup(self, input: SparseTensor, *, padding: Item | None = None) -> SparseTensor: ...
    def lookup(
        self, input: SparseTensor | Items, *, padding: Item | None = None
    ) -> SparseTensor | np.ndarray:
        """The ids of these tokens. The arrays and `padding` are as in `hash_bucket`.

        Examples:
            >>> jsparse.io.Vocabulary([5, 8]).lookup([[8, 6, -1]], padding=-1).tolist()
            [[1, 2, -1]]
        """
        return map_items(functools.partial(self._lookup_items, padding=padding), input)

    def _lookup_items(self, items: np.ndarray | ArrowArray, padding: Item | None) -> np.ndarray:
        encoded = as_tokens(items, "input", padding).dictionary_encode()
        distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
        found = map(self._ids.get, distinct, itertools.repeat(PADDING))
        ids = np.full(len(distinct) + 1, PADDING, id_dtype(len(self) or 1, "len(vocabulary)"))
        ids[:-1] = np.fromiter(found, ids.dtype, len(distinct))
        if self._num_oov_buckets:
            unknown = np.flatnonzero(ids[:-1] == PADDING)
            ids[unknown] = hash_bucket(distinct[unknown], self._num_oov_buckets)
            ids[unknown] += len(self._tokens)
        return ids[encoded.indices.fill_null(len(distinct)).to_numpy()]

    def save(self, path: FilePath) -> None:
        """Writes a JSON file, all or nothing, which every later release of jsparse can load."""
        contents = {
            "format": _FORMAT,
            "version": _VERSION,
            "num_oov_buckets": self._num_oov_buckets,
            "tokens": [token.decode("utf-8", "surrogateescape") for token in self._tokens],
        }
        with replacing(path) as file:
            file.write(json.dumps(contents, indent=0).encode() + b"\n")

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Reads what `save` wrote."""
        text = Path(path).read_bytes()
        with naming(lambda: f"Cannot load the vocabulary {path}", TypeError, RecursionError):
            contents = json.loads(text)
            require_format(contents, _FORMAT, _VERSION)
            tokens, buckets = contents.get("tokens"), contents.get("num_oov_buckets")
            if not isinstance(tokens, list) or not all(isinstance(x, str) for x in tokens):
                raise ValueError("`tokens` must be a list of strings.")
            if not isinstance(buckets, int):
                raise ValueError(f"`num_oov_buckets` is {buckets!r}, but must be an integer.")
            return cls([token.encode("utf-8", "surrogateescape") for token in tokens], buckets)

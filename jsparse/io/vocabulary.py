"""A fixed numbering of strings, with hash buckets for the rest."""

import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any, Self, overload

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
    as_ids_or_strings,
    as_token,
    as_tokens,
    flatten_items,
    hash_bucket,
    id_dtype,
    map_items,
)
from jsparse.kernels.keys.host import IntegerIndex

_FORMAT = "jsparse.io.Vocabulary"
# Only a vocabulary with tokens after its buckets needs the second, which release 0.1 cannot read.
_VERSIONS = (1, 2)
_is_integer = re.compile(rb"0|-?[1-9][0-9]{0,19}").fullmatch


class Vocabulary:
    """Maps tokens to ids, as `tf.lookup.StaticVocabularyTable` does.

    A known token's id is its position. Any other gets `len(tokens) + hash_bucket(token,
    num_oov_buckets)`, or -1, which is padding, if there are no such buckets. `len(vocabulary)` is
    the number of ids, and so the height of its embedding table. Tokens that `extended` adds come
    after the buckets.

    Args:
        tokens: Distinct text, bytes or integers. Text counts as UTF-8, and an integer as its
            decimal string.
        num_oov_buckets: The number of ids for tokens that are out of the vocabulary.

    Examples:
        >>> colours = jsparse.io.Vocabulary(["red", "green"], num_oov_buckets=1)
        >>> len(colours), colours.lookup(["green", "mauve", None]).tolist()
        (3, [1, 2, -1])
    """

    _num_added = 0  # The last tokens, whose ids follow the buckets.

    def __init__(self, tokens: Items, num_oov_buckets: int = 1) -> None:
        self._tokens = _token_list(tokens)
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

    def extended(self, tokens: Items) -> Self:
        """A vocabulary that also knows these tokens. Known tokens and buckets keep their ids.

        Each new token gets the next id from `len(self)` on. Known, repeated and missing ones are
        skipped. Give the embedding table rows for the new ids with `jsparse.tables.grow`.

        Examples:
            >>> colours = jsparse.io.Vocabulary(["red"]).extended(["blue", "red"])
            >>> len(colours), colours.lookup(["red", "mauve", "blue"]).tolist()
            (3, [0, 1, 2])
        """
        new = [
            x for x in dict.fromkeys(_token_list(tokens)) if x is not None and x not in self._ids
        ]
        larger = type(self)([*self._tokens, *new], self._num_oov_buckets)
        larger._num_added = self._num_added + len(new) if self._num_oov_buckets else 0
        return larger

    @property
    def tokens(self) -> tuple[bytes, ...]:
        """The known tokens, in the order of their ids."""
        return self._tokens

    @property
    def num_oov_buckets(self) -> int:
        """The number of ids for tokens that are not known."""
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
        if not (isinstance(items, np.ndarray) and items.dtype.kind in "iu"):
            items = as_ids_or_strings(items, "input")
            if not require("pyarrow").types.is_integer(items.type):
                return self._lookup_strings(as_tokens(items, "input", padding))
            ids = self._lookup_items(items.fill_null(0).to_numpy(), padding)
            ids[np.asarray(items.is_null())] = PADDING
            return ids
        index, positions = self._integer_tokens(items.dtype.kind)
        found = index.find(items)
        ids = self._ids_at(found if positions is None else positions[found], items)
        if padding is not None and _is_integer(token := as_token(padding, "padding")):
            ids[items == int(token)] = PADDING
        return ids

    def _lookup_strings(self, strings: ArrowArray) -> np.ndarray:
        encoded = strings.dictionary_encode()
        distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
        found = map(self._ids.get, distinct, itertools.repeat(PADDING))
        ids = self._ids_at(np.fromiter(found, np.int64, len(distinct)), distinct)
        places = encoded.indices.fill_null(len(distinct)).to_numpy()
        return np.pad(ids, (0, 1), constant_values=PADDING)[places]

    def _ids_at(self, positions: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The ids of items that stand at these positions among the tokens, or at -1."""
        ids = positions.astype(id_dtype(len(self) or 1, "len(vocabulary)"), copy=False)
        first_bucket = len(self._tokens) - self._num_added
        if self._num_added:
            ids[ids >= first_bucket] += self._num_oov_buckets
        if self._num_oov_buckets:
            unknown = np.flatnonzero(ids == PADDING)
            ids[unknown] = first_bucket
            if self._num_oov_buckets > 1:
                ids[unknown] += hash_bucket(items[unknown], self._num_oov_buckets)
        return ids

    def _integer_tokens(self, kind: str) -> tuple[IntegerIndex, np.ndarray | None]:
        """An index of the tokens that spell signed ("i") or unsigned ("u") integers.

        Also returns their positions among all tokens, then -1; or None if there are no others.
        """
        known = vars(self).setdefault("_integer_indexes", {})
        if kind not in known:
            limits = np.iinfo(f"{kind}8")
            spelled = {i: int(x) for i, x in enumerate(self._tokens) if _is_integer(x)}
            fitting = {i: x for i, x in spelled.items() if limits.min <= x <= limits.max}
            positions = None if len(fitting) == len(self._tokens) else np.array([*fitting, PADDING])
            known[kind] = IntegerIndex(np.array([*fitting.values()], limits.dtype)), positions
        return known[kind]

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name != "_integer_indexes"}

    def save(self, path: FilePath) -> None:
        """Writes a JSON file, all or nothing, which every later release of jsparse can load."""
        contents = {
            "format": _FORMAT,
            "version": _VERSIONS[self._num_added > 0],
            "num_oov_buckets": self._num_oov_buckets,
            **({"num_added": self._num_added} if self._num_added else {}),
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
            require_format(contents, _FORMAT, _VERSIONS[-1])
            tokens, buckets = contents.get("tokens"), contents.get("num_oov_buckets")
            if not isinstance(tokens, list) or not all(isinstance(x, str) for x in tokens):
                raise ValueError("`tokens` must be a list of strings.")
            if not isinstance(buckets, int):
                raise ValueError(f"`num_oov_buckets` is {buckets!r}, but must be an integer.")
            added = contents.get("num_added", 0)
            if not isinstance(added, int) or not 0 <= added <= len(tokens):
                raise ValueError(f"`num_added` is {added!r}, but must be a number of the tokens.")
            loaded = cls([token.encode("utf-8", "surrogateescape") for token in tokens], buckets)
            loaded._num_added = added
            return loaded


def _token_list(tokens: Items) -> tuple[Any, ...]:
    """Bytes, and None for a missing token."""
    items, shape = flatten_items(tokens)
    if len(shape) != 1:
        raise TypeError(f"`tokens` must be a list or a vector, but has shape {shape}.")
    return tuple(as_tokens(items, "tokens").to_pylist())

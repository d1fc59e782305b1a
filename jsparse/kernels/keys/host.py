"""The hash table outside XLA: for a fixed list of integers, and for an index that only serves."""

from typing import NamedTuple

import numpy as np

from jsparse._core.indexing import PADDING
from jsparse._core.keys import keys_of_integers
from jsparse.kernels.keys.chains import LAST_SEEN, NEXT, buckets_of, count_buckets
from jsparse.kernels.shared.host_loops import HostLoop

_find = HostLoop("find_keys_on_host", np.uint32, int, np.uint32, int, np.uint32, int, np.int32)


class Links(NamedTuple):
    """What some rows, which are all that their buckets hold, write into the hash table."""

    entries: np.ndarray
    buckets: np.ndarray
    heads: np.ndarray


def link_on_host(rows: np.ndarray, keys: np.ndarray, num_buckets: int) -> Links:
    """The chains that `linked` makes of ascending rows, which were all seen in the first batch."""
    entries, buckets = np.pad(keys, [(0, 0), (0, 2)]), buckets_of(keys, num_buckets)
    order = np.argsort(buckets, kind="stable")
    buckets, links = buckets[order], (rows[order] + 1).astype(np.uint32)
    is_last = np.diff(buckets, append=-1) != 0
    entries[order[1:], NEXT], entries[:, LAST_SEEN] = np.where(is_last[:-1], 0, links[:-1]), 1
    return Links(entries, buckets[is_last], links[is_last])


def chains_on_host(keys: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The entries and the heads of a hash table in which these keys have the first rows."""
    heads = np.zeros(count_buckets(capacity), np.uint32)
    links = link_on_host(np.arange(len(keys)), keys, len(heads))
    heads[links.buckets] = links.heads
    return np.pad(links.entries, [(0, capacity - len(keys)), (0, 0)]), heads


class IntegerIndex:
    """Finds the positions of integers among some distinct ones of the same signedness."""

    def __init__(self, integers: np.ndarray) -> None:
        keys = np.asarray(keys_of_integers(integers))
        self._entries, self._heads = chains_on_host(keys, len(keys))

    def find(self, integers: np.ndarray) -> np.ndarray:
        """The position of each of a vector of integers, or -1."""
        keys = np.asarray(keys_of_integers(integers))
        rows = np.full(len(integers), PADDING, np.int32)
        table = (self._entries, len(self._entries), self._heads, len(self._heads))
        if not _find(*table, keys, len(keys), rows):
            slots, links = np.arange(len(keys)), self._heads[buckets_of(keys, len(self._heads))]
            while len(slots := slots[links > 0]):
                entries = self._entries[(links := links[links > 0]) - 1]
                is_found = (entries[:, :2] == keys[slots]).all(axis=1)
                rows[slots[is_found]] = links[is_found] - 1
                links = np.where(is_found, 0, entries[:, NEXT])
        return rows

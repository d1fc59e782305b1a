"""The hash table outside XLA, for a fixed list of integers."""

import numpy as np

from jsparse._core.indexing import PADDING
from jsparse._core.keys import keys_of_integers
from jsparse.kernels.keys.chains import NEXT, buckets_of, count_buckets
from jsparse.kernels.shared.host_loops import HostLoop

_find = HostLoop("find_keys_on_host", np.uint32, int, np.uint32, int, np.uint32, int, np.int32)


class IntegerIndex:
    """Finds the positions of integers among some distinct ones of the same signedness."""

    def __init__(self, integers: np.ndarray) -> None:
        keys = np.asarray(keys_of_integers(integers))
        self._heads = np.zeros(count_buckets(len(keys)), np.uint32)
        self._entries = np.pad(keys, [(0, 0), (0, 2)])
        buckets = buckets_of(keys, len(self._heads))
        order = np.argsort(buckets, kind="stable")
        buckets = buckets[order]
        is_first = np.diff(buckets, prepend=-1) != 0
        self._heads[buckets[is_first]] = order[is_first] + 1
        self._entries[order[:-1], NEXT] = np.where(is_first[1:], 0, order[1:] + 1)

    def find(self, integers: np.ndarray) -> np.ndarray:
        """The position of each of a vector of integers, or -1."""
        keys, rows = (
            np.asarray(keys_of_integers(integers)),
            np.full(len(integers), PADDING, np.int32),
        )
        table = (self._entries, len(self._entries), self._heads, len(self._heads))
        if not _find(*table, keys, len(keys), rows):
            slots, links = np.arange(len(keys)), self._heads[buckets_of(keys, len(self._heads))]
            while len(slots := slots[links > 0]):
                entries = self._entries[(links := links[links > 0]) - 1]
                is_found = (entries[:, :2] == keys[slots]).all(axis=1)
                rows[slots[is_found]] = links[is_found] - 1
                links = np.where(is_found, 0, entries[:, NEXT])
        return rows

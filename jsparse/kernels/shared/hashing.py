"""The hash from which the kernels get their buckets and their random bits."""

import numpy as np

from jsparse._core.aliases import SameArray


def scramble(x: SameArray) -> SameArray:
    """MurmurHash3's finaliser, on uint32. Checkpoints of keyed tables depend on its every bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)

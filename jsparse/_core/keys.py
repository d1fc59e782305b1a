"""Keys: 64-bit ids as pairs of uint32, low word first, which `jit` does not truncate."""

import numpy as np

from jsparse._core.aliases import SameArray

# Both words of the key -1, which is padding.
PADDING_WORD = np.uint32(0xFFFFFFFF)
KEYS_NEED_ROWS = (
    "Keys are not ids: get their rows from a jsparse.tables.KeyIndex, or use a table with "
    "keyed=True."
)


class HostKeys(np.ndarray):
    """A `uint32[..., 2]` array that is known to hold keys, so that a batcher pads it with -1."""

    __array_priority__ = 1.0  # Joining such arrays then gives another.


def keys_of_integers(integers: np.ndarray) -> HostKeys:
    """The two words of each integer. A negative one counts in two's complement."""
    wide = np.array(integers, "<i8" if integers.dtype.kind == "i" else "<u8", order="C")
    return wide[..., None].view("<u4").view(HostKeys)


def integers_of_keys(keys: np.ndarray) -> np.ndarray:
    """Each key as one uint64."""
    return np.ascontiguousarray(keys, "<u4").view("<u8")[..., 0]


def has_type_of_keys(x: object) -> bool:
    return getattr(x, "dtype", None) == np.uint32 and getattr(x, "shape", ())[-1:] == (2,)


def is_key(keys: SameArray) -> SameArray:
    """False for padding."""
    return (keys[..., 0] & keys[..., 1]) != PADDING_WORD

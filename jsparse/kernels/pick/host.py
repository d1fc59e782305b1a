"""The slices of a tensor that a vector of ids names, in one native loop. `gather` defines them."""

import numpy as np

from jsparse._core.capacity import MOST_SLOTS
from jsparse.kernels.shared.host_loops import HostLoop

_pick_slices = HostLoop(
    "pick_slices",
    *(np.int64, int, np.int32, int, np.int32),
    *(np.uint8, int, int, int, np.uint8, int),
    *(int, np.uint8, np.uint8),
)


def pick_slices(
    indices: np.ndarray,
    values: np.ndarray,
    axis: int,
    offsets: np.ndarray,
    order: np.ndarray,
    ids: np.ndarray,
) -> tuple[np.ndarray, np.ndarray] | None:
    """The new coordinates and values, or None if the loop declines, as for an id out of range.

    Id `i` has the slots `order[offsets[i] : offsets[i + 1]]`. An empty `order` changes none.
    """
    height, rank, ids = len(offsets) - 1, indices.shape[1], np.ascontiguousarray(ids, np.int64)
    if not (height and indices.flags.c_contiguous and values.flags.c_contiguous):
        return None
    size = int((offsets[1:].take(ids, mode="clip") - offsets.take(ids, mode="clip")).sum())
    if max(size, len(ids)) > MOST_SLOTS:
        return None
    picked = np.empty((size, rank), indices.dtype), np.empty(size, values.dtype)
    is_done = _pick_slices(
        *(ids, len(ids), offsets, height, order if len(order) else None),
        *(indices.view(np.uint8), rank, indices.itemsize, axis),
        *(values.view(np.uint8), values.itemsize),
        *(size, picked[0].view(np.uint8), picked[1].view(np.uint8)),
    )
    return picked if is_done else None

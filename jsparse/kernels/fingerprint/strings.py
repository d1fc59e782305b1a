"""FarmHash fingerprints of strings, which are what TensorFlow hashes strings by.

pyfarmhash defines them. The native loops give the same numbers without a Python call for each.
"""

import contextlib

import numpy as np

from jsparse._core.aliases import ArrayLike, ArrowArray
from jsparse._core.extras import require
from jsparse.kernels.shared.host_loops import HostLoop

_of_packed = HostLoop("fingerprint_packed", np.uint8, np.int64, int, np.uint64)
_of_text = HostLoop("fingerprint_text", str, object, int, np.uint64)
_of_bytes = HostLoop("fingerprint_bytes", str, object, int, np.uint64)


def fingerprint64(strings: ArrayLike | ArrowArray) -> np.ndarray:
    """Each string's `Fingerprint64`, as uint64 in the same shape. Text counts as UTF-8.

    An Arrow array must be of type `large_binary`, and its nulls give any number.
    """
    if hasattr(strings, "buffers"):
        return _of_arrow(strings)
    objects = np.asarray(strings, object, order="C")
    hashes = np.empty(objects.shape, np.uint64)
    if objects.size and isinstance(objects.flat[0], bytes):
        loop, reader = _of_bytes, "PyBytes_AsStringAndSize"
    else:
        loop, reader = _of_text, "PyUnicode_AsUTF8AndSize"
    with contextlib.suppress(TypeError):  # Text and bytes are mixed.
        if loop(reader, objects, objects.size, hashes):
            return hashes
    each = map(require("farmhash").fingerprint64, objects.ravel().tolist())
    return np.fromiter(each, np.uint64, objects.size).reshape(objects.shape)


def _of_arrow(strings: ArrowArray) -> np.ndarray:
    count, (_, offsets, data) = len(strings), strings.buffers()
    hashes = np.empty(count, np.uint64)
    if count == 0:
        return hashes
    bounds = np.frombuffer(offsets, np.int64, count + 1, 8 * strings.offset)
    if _of_packed(np.frombuffer(data, np.uint8), bounds, count, hashes):
        return hashes
    return fingerprint64(strings.fill_null(b"").to_numpy(zero_copy_only=False))

"""FarmHash fingerprints of strings, which are what TensorFlow hashes strings by.

They have no XLA version, so the CPU library computes them whichever kernels are chosen. Where it
was not built, the package pyfarmhash does.
"""

import numpy as np

from jsparse._core.aliases import ArrayLike, ArrowArray
from jsparse._core.implementation import use_implementation
from jsparse.kernels.shared.host_loops import HostLoop

_of_packed = HostLoop("fingerprint_packed", np.uint8, np.int64, int, np.uint64)
_of_text = HostLoop("fingerprint_text", str, object, int, np.uint64)
_of_bytes = HostLoop("fingerprint_bytes", str, object, int, np.uint64)


def fingerprint64(strings: ArrayLike | ArrowArray) -> np.ndarray:
    """Each string's `Fingerprint64`, as uint64 in the same shape. Text counts as UTF-8.

    An Arrow array must be of type `large_binary`, and its nulls give any number.
    """
    with use_implementation("native"):
        if hasattr(strings, "buffers"):
            return _of_arrow(strings)
        objects = np.asarray(strings, object, order="C")
        try:
            return _of_one_type(objects)
        except TypeError:  # Text and bytes are mixed.
            encoded = (x.encode() if isinstance(x, str) else x for x in objects.flat)
            return _of_one_type(np.fromiter(encoded, object).reshape(objects.shape))


def _of_one_type(objects: np.ndarray) -> np.ndarray:
    hashes = np.empty(objects.shape, np.uint64)
    if objects.size and isinstance(objects.flat[0], bytes):
        loop, reader = _of_bytes, "PyBytes_AsStringAndSize"
    else:
        loop, reader = _of_text, "PyUnicode_AsUTF8AndSize"
    return hashes if loop(reader, objects, objects.size, hashes) else _with_package(objects)


def _of_arrow(strings: ArrowArray) -> np.ndarray:
    count, (_, offsets, data) = len(strings), strings.buffers()
    hashes = np.empty(count, np.uint64)
    if count == 0:
        return hashes
    bounds = np.frombuffer(offsets, np.int64, count + 1, 8 * strings.offset)
    if _of_packed(np.frombuffer(data, np.uint8), bounds, count, hashes):
        return hashes
    return _with_package(strings.fill_null(b"").to_numpy(zero_copy_only=False))


def _with_package(objects: np.ndarray) -> np.ndarray:
    try:
        import farmhash
    except ImportError as error:
        raise ImportError(
            "Hashing strings needs jsparse's CPU kernels, which are missing, or else the package "
            "pyfarmhash. Install jsparse from a wheel or with a C++17 compiler, or run "
            "`pip install pyfarmhash`."
        ) from error
    each = map(farmhash.fingerprint64, objects.ravel().tolist())
    return np.fromiter(each, np.uint64, objects.size).reshape(objects.shape)

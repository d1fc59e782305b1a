"""FarmHash fingerprints of strings, which are what TensorFlow hashes strings by.

The hash is pyfarmhash's. A Python call costs ten times as much as hashing a short string, so
where the native kernels are built, their loops call the package's C++ function directly.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jsparse._core.extras import require
from jsparse.kernels.shared.backends import host_library

# `uint64_t util::Fingerprint64(const char*, size_t)` of farmhash.h.
_FINGERPRINT64 = "_ZN4util13Fingerprint64EPKcm"
# Keeps the interpreter's lock, and raises the exception that a loop leaves set.
_Loop = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_size_t, ctypes.c_void_p)


def fingerprint64(strings: Any) -> np.ndarray:
    """Each string's `Fingerprint64`, as uint64 in the same shape. Text counts as UTF-8."""
    strings = np.asarray(strings, object)
    flat = np.ascontiguousarray(strings.ravel())
    if flat.size and isinstance(flat[0], bytes):
        loop, read = _native_loop("bytes"), ctypes.pythonapi.PyBytes_AsStringAndSize
    else:
        loop, read = _native_loop("text"), ctypes.pythonapi.PyUnicode_AsUTF8AndSize
    if loop:
        with contextlib.suppress(TypeError):  # Text and bytes are mixed.
            return loop(read, flat.ctypes.data, flat.size).reshape(strings.shape)
    hashes = map(require("farmhash").fingerprint64, flat.tolist())
    return np.fromiter(hashes, np.uint64, flat.size).reshape(strings.shape)


def fingerprint_arrow(strings: Any) -> np.ndarray:
    """`fingerprint64` of an Arrow array of type `large_binary`. A null gives any number."""
    loop = _native_loop("packed")
    if not loop or len(strings) == 0:
        return fingerprint64(strings.fill_null(b"").to_numpy(zero_copy_only=False))
    _, offsets, data = strings.buffers()
    return loop(data.address, offsets.address + 8 * strings.offset, len(strings))


def _native_loop(kind: str) -> Callable[[Any, int, int], np.ndarray] | None:
    library, name = host_library(), f"jsparse_hash_{kind}"
    hash_function = _exported_hash(require("farmhash").__file__)
    if not hash_function or not library or not hasattr(library, name):
        return None

    def run(source: Any, items: int, count: int) -> np.ndarray:
        hashes = np.empty(count, np.uint64)
        _Loop((name, library))(hash_function, source, items, count, hashes.ctypes.data)
        return hashes

    return run


@functools.cache
def _exported_hash(extension: str) -> Any:
    return getattr(ctypes.CDLL(extension), _FINGERPRINT64, None)

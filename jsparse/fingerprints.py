"""FarmHash fingerprints of strings, which are what TensorFlow hashes strings by."""

from typing import Any

import numpy as np


def fingerprint64(strings: Any) -> np.ndarray:
    """Each string's `Fingerprint64`, as uint64 in the same shape. Text counts as UTF-8."""
    try:
        import farmhash
    except ImportError as error:
        raise ImportError(
            "Hashing strings needs the package pyfarmhash. Install it with "
            "`pip install 'jsparse[io]'`."
        ) from error
    strings = np.asarray(strings, object)
    hashes = map(farmhash.fingerprint64, strings.ravel().tolist())
    return np.fromiter(hashes, np.uint64, strings.size).reshape(strings.shape)

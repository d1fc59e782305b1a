"""A pytest plugin that makes the CPU's native kernels the emulated CUDA ones, for any tests.

`test_cuda_emulated.py` builds the library, and names it in JSPARSE_EMULATED_CUDA.
"""

import ctypes
import functools
import gc
import os
from unittest import mock

# Importing jsparse defines the kernels. The variable keeps it from registering the CPU's own.
with mock.patch.dict(os.environ, JSPARSE_IMPLEMENTATION="xla"):
    from jsparse.kernels.shared import backends
    from jsparse.kernels.shared.kernel import Kernel


def _as_if_on_cuda(native, platform, *operands, **params):
    return native("cuda", *operands, **params)


_library = ctypes.CDLL(os.environ["JSPARSE_EMULATED_CUDA"])
backends._load = lambda platform: _library
backends._why_xla_cannot_call = lambda platform, is_forced: None
backends.NATIVE_PLATFORMS["cuda"] = "cpu"
for _kernel in gc.get_objects():
    if type(_kernel) is Kernel and "cuda" in _kernel._platforms:
        _kernel._native = functools.partial(_as_if_on_cuda, _kernel._native)

"""The versions of jaxlib, and of NVIDIA's driver, with which the compiled kernels run."""

import ctypes
import re

import jaxlib

# The kernels load in every jaxlib from the one that they were built against up to this series.
# XLA promises that for 12 months, so raise this only while the one in pyproject.toml is younger.
NEWEST_JAXLIB = (0, 12)


def why_jaxlib_is_out_of_range(built_for: str) -> str | None:
    """Why kernels that were built against this jaxlib are not promised to load, with the remedy."""
    oldest, installed = _numbers(built_for), _numbers(jaxlib.__version__)
    major, minor = max(NEWEST_JAXLIB, oldest[:2])
    if oldest <= installed < (major, minor + 1):
        return None
    if installed < oldest:
        remedy = "Or reinstall jsparse from a wheel"
    else:
        remedy = "Or upgrade jsparse, or set JSPARSE_IMPLEMENTATION=native to try them all the same"
    return (
        f"its kernels are for jaxlib {built_for} to {major}.{minor}.x, but this is "
        f"{jaxlib.__version__}. Run `pip install 'jax>={built_for},<{major}.{minor + 1}'`. {remedy}"
    )


def why_driver_is_too_old(toolkit: str) -> str | None:
    """Why the GPU's driver cannot run what this toolkit, such as "CUDA 13.0", has compiled."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.pointer(version))
    except OSError:  # A machine without a GPU can still compile for one.
        return None
    needed, supported = _numbers(toolkit)[0], version.value // 1000
    if not 0 < supported < needed:  # The toolkit's stand-in for a driver gives no version.
        return None
    return (
        f"its CUDA kernels need a driver for CUDA {needed}, but this one is for CUDA {supported}. "
        f"Upgrade the driver, or install jsparse from its source with CUDA {supported}'s nvcc"
    )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))

"""Loads the compiled kernels, and chooses between them and their XLA versions."""

import ctypes
import functools
import importlib.resources
import os
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AnyArray
from jsparse._core.implementation import VARIABLE, requested_implementation
from jsparse.kernels.shared.plugins import describe_mismatches
from jsparse.kernels.shared.versions import why_driver_is_too_old, why_jaxlib_is_out_of_range

# The platforms that have native kernels, with XLA's names for them.
NATIVE_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
NATIVE_FLOATS = tuple(map(np.dtype, (np.float32, np.float64, jnp.bfloat16)))

# Every handler of the CPU's library. CUDA's has the first few.
HANDLERS = (
    *("compress", "group", "row_update", "sddmm", "spmm"),
    *("axis_sums", "cholesky", "cholesky_derivative", "cholesky_solve", "gate", "merge", "pool"),
    *("run_sums", "skipping_matmul", "spgemm_entries", "spgemm_offsets", "spgemm_planned"),
    *("extremes", "scores", "sddmm_by_head", "softmax", "spmm_by_head", "ties"),
    *("mark", "pool_quantized", "spmm_gradients", "spmm_narrow", "substitute"),
    *("admit_keys", "find_keys", "insert_keys", "renew_rows", "touch_keys"),
    *("draw_neighbors", "number_nodes"),
)


@functools.cache
def _load(platform: str) -> ctypes.CDLL | str:
    """The platform's library, or why there is none."""
    if platform not in NATIVE_PLATFORMS:
        return "there are native kernels only for CPUs and NVIDIA GPUs"
    path = importlib.resources.files("jsparse.kernels") / f"libjsparse_{platform}.so"
    if not path.is_file():
        tool = "a C++17 compiler" if platform == "cpu" else "nvcc"
        return (
            f"the {platform} kernels were not built. Install jsparse from a wheel that has them, "
            f"or from its source where {tool} is found"
        )
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"the {platform} kernels do not load ({error}). Reinstall jsparse"


def _ask(platform: str, question: str) -> str:
    """The text that the library's function `jsparse_<question>` returns."""
    answer = getattr(_load(platform), f"jsparse_{question}")
    answer.restype = ctypes.c_char_p
    return answer().decode()


def host_library() -> ctypes.CDLL | None:
    """The CPU library, for its loops that run outside XLA, unless it is missing or turned off."""
    library = _load("cpu") if requested_implementation() in (None, "native") else None
    return None if isinstance(library, str) else library


@functools.cache
def _register(library: ctypes.CDLL, platform: str, kernel: str) -> str:
    target = f"jsparse_{kernel}"
    handler = jax.ffi.pycapsule(getattr(library, target))
    jax.ffi.register_ffi_target(target, handler, platform=NATIVE_PLATFORMS[platform])
    return target


@functools.cache
def _why_xla_cannot_call(platform: str, is_forced: bool) -> str | None:
    for library in (_load(platform), _load("cpu")):  # The CPU's knows which jaxlib both are for.
        if isinstance(library, str):
            return library
    try:
        if out_of_range := why_jaxlib_is_out_of_range(_ask("cpu", "jaxlib_version")):
            if not is_forced:
                return out_of_range
            # Until a back end starts, JAX only queues handlers. One that XLA refused then would
            # fail the program's first JAX call, far from this `try`.
            jax.devices()
        _register(_load(platform), platform, "group")
    except (AttributeError, RuntimeError) as error:
        return f"the {platform} kernels do not load ({error}). Upgrade or reinstall jsparse"
    return None


def _register_all() -> None:
    """A serialised executable or export calls handlers that this process has never lowered."""
    for platform in NATIVE_PLATFORMS:
        if not _why_xla_cannot_call(platform, is_forced=False):
            library = _load(platform)
            for kernel in (x for x in HANDLERS if hasattr(library, f"jsparse_{x}")):
                _register(library, platform, kernel)


# Nothing tells us when either is deserialised, so this is done at our own import.
if os.environ.get(VARIABLE) != "xla":
    _register_all()


def native_call_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export` lets a model keep the native kernels.

    Export it inside `use_implementation("native")`. Such a model runs only in a process that has
    imported the same release of jsparse.

    Examples:
        >>> total = jax.jit(lambda x: jsparse.segment_sum(x, [0, 0], 1))
        >>> export = jax.export.export(total, disabled_checks=jsparse.native_call_checks())
        >>> with jsparse.use_implementation("native"):
        ...     exported = export(jnp.ones(2))
    """
    return [jax.export.DisabledSafetyCheck.custom_call(f"jsparse_{x}") for x in HANDLERS]


def _why_not_native(platform: str, implementation: str | None) -> str | None:
    if implementation == "xla":
        return "it was asked for"
    if implementation == "pallas":
        return "it was asked for, with the row update in Pallas"
    if reason := _why_xla_cannot_call(platform, is_forced=implementation == "native"):
        return reason
    return why_driver_is_too_old(_ask(platform, "description")) if platform == "cuda" else None


@functools.cache
def uses_native(platform: str, implementation: str | None) -> bool:
    """Whether to lower to the native kernels. Warns once if the default ones are missing."""
    reason = _why_not_native(platform, implementation)
    if reason and implementation == "native":
        raise RuntimeError(f"implementation='native' cannot run here: {reason}.")
    if reason and implementation is None and platform in NATIVE_PLATFORMS:
        _warn_once(reason)
    return reason is None


@functools.cache
def _warn_once(reason: str) -> None:
    """The CPU and the GPU may have the same reason."""
    warnings.warn(f"jsparse is on its slower XLA path: {reason}.", RuntimeWarning, stacklevel=1)


def call_native(
    platform: str,
    kernel: str,
    results: Sequence[jax.ShapeDtypeStruct],
    /,
    *operands: AnyArray | None,
    aliases: dict[int, int] | None = None,
    **attributes: object,
) -> Sequence[Array]:
    """Calls the handler `jsparse_<kernel>`. An operand of None arrives as an empty buffer."""
    target = _register(_load(platform), platform, kernel)
    buffers = [jnp.zeros(0, np.int32) if x is None else x for x in operands]
    call = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
    return call(*buffers, **attributes)


def describe_kernels(platform: str) -> str:
    """Which kernels this platform uses, and why."""
    if reason := _why_not_native(platform, requested_implementation()):
        return f"XLA ({reason})"
    return f"native ({_ask(platform, 'description')})"


def show_config() -> None:
    """Prints the versions, the devices, and which kernels are in use and why.

    It also names any CUDA or TPU plugin whose version does not match JAX's.

    Examples:
        >>> jsparse.show_config()
        jax ...
        cpu kernels: ...
    """
    for mismatch in describe_mismatches():  # First, since asking for devices may then fail.
        print(mismatch)
    device = jax.devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    print(f"jax {jax.__version__} on {jax.device_count()} x {device.device_kind}")
    for platform in dict.fromkeys(["cpu", "cuda" if is_cuda else device.platform]):
        print(f"{platform} kernels: {describe_kernels(platform)}")

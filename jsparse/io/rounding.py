"""Brings host numbers to JAX's dtypes without changing an id, and says when a float is lost."""

import warnings

import jax
import numpy as np

from jsparse._core.aliases import DTypeLike
from jsparse._core.indexing import PADDING, require_fit

_USE_64_BITS = "turn on 64-bit mode with jax.config.update('jax_enable_x64', True)"


def narrowed(array: np.ndarray, name: str) -> np.ndarray:
    """The array in the dtype that JAX would give it. Raises if an integer does not fit."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "fc":
        return rounded(array, dtype, name, f"Rescale the values, or {_USE_64_BITS}.")
    if array.dtype.kind in "iu":
        require_fit(array, dtype, name)
    return array.astype(dtype, copy=False)


def rounded(floats: np.ndarray, dtype: DTypeLike, name: str, remedy: str) -> np.ndarray:
    """Casts, and warns of a value that overflows or is so small that XLA takes it for zero."""
    if np.can_cast(floats.dtype, dtype):
        return floats.astype(dtype, copy=False)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        result = floats.astype(dtype)
        is_lost = (np.abs(result) < np.finfo(dtype).tiny) & (floats != 0)
    is_lost |= np.isinf(result) & np.isfinite(floats)
    if is_lost.any():
        warnings.warn(
            f"`{name}` holds {floats[is_lost][0]}, which is out of the range of {result.dtype} and "
            f"counts as zero or infinity. {remedy}",
            stacklevel=3,
        )
    return result


def are_whole(floats: np.ndarray) -> bool:
    """Whether all are integers, and small enough for their dtype to have kept them exact."""
    is_small = np.abs(floats) < 2.0 ** (np.finfo(floats.dtype).nmant + 1)
    return bool((is_small & (floats == np.trunc(floats))).all())


def would_round(numbers: np.ndarray) -> bool:
    """Whether JAX's widest float would change one of these whole numbers."""
    with np.errstate(over="ignore", invalid="ignore"):
        floats = numbers.astype(jax.dtypes.canonicalize_dtype(np.float64))
        return bool((floats.astype(numbers.dtype) != numbers).any())


def unrounded(numbers: np.ndarray, has_gaps: bool, name: str) -> np.ndarray:
    """Whole floats as integers, if narrowing would round one: pandas makes floats of ids with gaps.

    Floats without gaps that fit no integer either are measurements, and stay floats.
    """
    if numbers.dtype != np.float64 or not (are_whole(numbers) and would_round(numbers)):
        return numbers
    if (largest := np.abs(numbers).max()) < 2**31:
        return numbers.astype(np.int32)
    if has_gaps:
        raise ValueError(
            f"`{name}` holds whole numbers up to {largest:.0f}, which float32 would round and "
            f"which do not fit in int32. Hash ids with jsparse.io.hash_bucket, convert "
            f"measurements to float32, or {_USE_64_BITS}."
        )
    return numbers


def with_gaps(integers: np.ndarray, is_missing: np.ndarray, name: str) -> np.ndarray:
    """An array in which a missing integer is -1; but NaN in a vector that floats hold exactly."""
    if integers.ndim == 1 and not would_round(integers):
        return np.where(is_missing, np.nan, integers)
    if (integers < PADDING).any():
        raise ValueError(
            f"`{name}` holds negative integers and missing ones, so -1 cannot stand for those. "
            "Fill them in, or make a tensor with jsparse.io.from_arrow."
        )
    require_fit(integers, np.int64, name)
    return np.where(is_missing, PADDING, integers.astype(np.int64))


def unrounded_with_gaps(numbers: np.ndarray, name: str) -> np.ndarray:
    """A vector of floats with NaN as ids with -1, if it looks like ids that would be rounded."""
    is_narrowed = jax.dtypes.canonicalize_dtype(np.float64) == np.float32
    if not (is_narrowed and _are_large_ids_with_gaps(numbers)):
        return numbers
    ids = np.nan_to_num(numbers, nan=PADDING)
    if ids.ndim == 1 and ids.min() >= PADDING and ids.max() < 2**31:
        return ids.astype(np.int32)
    warn_of_rounded_ids(numbers, name)
    return numbers


def warn_of_rounded_ids(numbers: np.ndarray, name: str) -> None:
    """For floats that become float32. They may be measurements, so this is no error."""
    if _are_large_ids_with_gaps(numbers):
        warnings.warn(
            f"`{name}` holds NaN and whole numbers up to {np.nanmax(np.abs(numbers)):.0f}, which "
            "float32 rounds. Pass ids as integers, with -1 for a missing one, and measurements as "
            "float32.",
            stacklevel=3,
        )


def _are_large_ids_with_gaps(numbers: np.ndarray) -> bool:
    if numbers.dtype != np.float64 or not (is_missing := np.isnan(numbers)).any():
        return False
    known = numbers[~is_missing]
    return are_whole(known) and bool((known.astype(np.float32) != known).any())

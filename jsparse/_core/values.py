"""What a user gives as a tensor's values: converted without loss, and checked."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from jsparse._core.aliases import AnyArray, ArrayLike, DTypeLike, Shape
from jsparse._core.indexing import as_array, is_concrete
from jsparse._core.keys import has_type_of_keys


def as_host_values(
    items: ArrayLike | Sequence[object], dtype: DTypeLike | None = None
) -> np.ndarray:
    """Strings become objects, since NumPy's own string dtypes lose trailing zero bytes."""
    if isinstance(items, list | tuple) and items and isinstance(items[0], str | bytes):
        return np.array(items, object)
    array = np.asarray(items, dtype)
    is_inferred_float = dtype is None and array.dtype.kind == "f" and array.size > 0
    if is_inferred_float and isinstance(items, list) and all(map(_is_integer, items)):
        # NumPy joins signed and unsigned 64-bit integers as floats, which rounds them.
        exact = np.array(list(map(int, items)), object)
        return exact.astype(np.int64 if max(exact) < 2**63 else np.uint64)
    return array.astype(object) if array.dtype.kind in "SUT" else array


def _is_integer(x: object) -> bool:
    return isinstance(x, int | np.integer)


def as_values(values: ArrayLike, on_host: bool) -> AnyArray:
    if isinstance(values, Array) or not is_concrete(values):
        return as_array(values, "values", on_host)
    host = as_host_values(values)
    if host.dtype.kind != "O":
        return as_array(host, "values", on_host)
    require_strings(host, "values")
    return host


def require_strings(objects: np.ndarray, name: str) -> None:
    """Raises unless this array of objects holds only text and bytes."""
    if strays := set(map(type, objects.flat)) - {str, bytes, np.str_, np.bytes_}:
        remedy = (
            "Fill in what is missing, or leave it out with jsparse.io.from_arrow."
            if type(None) in strays
            else "Integers must fit in 64 bits."
        )
        raise TypeError(
            f"`{name}` must hold only numbers or only strings, but holds "
            f"{sorted(kind.__name__ for kind in strays)}. {remedy}"
        )


def check_values(values: AnyArray, slots: Shape) -> None:
    if values.shape != slots and not (has_type_of_keys(values) and values.shape[:-1] == slots):
        raise ValueError(
            f"`values` has shape {values.shape}, but there are {math.prod(slots)} slots, so it "
            f"must have shape {slots}: one value for each row of `indices`."
        )

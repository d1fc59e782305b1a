"""Tensors whose leaves are NumPy arrays, so that input pipelines never touch a device."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from jsparse._core.aliases import ArrayLike, ScipyMatrix
from jsparse._core.checks import require_sparse
from jsparse._core.indexing import all_in_range, is_concrete
from jsparse._core.keys import HostKeys
from jsparse._core.ragged import positions_in_runs
from jsparse._core.strings import as_bytes
from jsparse._core.tensor import SparseTensor, holds_strings
from jsparse._core.values import require_strings
from jsparse.io.rounding import narrowed, unrounded_with_gaps


def host_array(data: ArrayLike, name: str) -> np.ndarray:
    """Numbers in the dtype that JAX would give them, but never truncated; strings as objects."""
    if isinstance(data, HostKeys):
        return data
    if isinstance(data, list | tuple) and data and all(isinstance(x, HostKeys) for x in data):
        return np.stack(data)
    return narrowed(unrounded_with_gaps(exact_array(data, name), name), name)


def exact_array(data: ArrayLike, name: str) -> np.ndarray:
    """`np.asarray` of only numbers or only strings, without its lossy conversions."""
    require_concrete(name, data)
    if hasattr(data, "columns"):
        raise TypeError(
            f"`{name}` is a table, whose columns may differ in dtype. Pass a dict of them."
        )
    try:
        array = np.asarray(data)
    except ValueError:
        raise ValueError(
            f"`{name}` holds lists of different lengths. Make a tensor with jsparse.io.from_arrow."
        ) from None
    if array.dtype.kind in "OSUT":
        array = np.asarray(data, object)  # NumPy's own strings lose trailing zero bytes.
        require_strings(array, name)
    if isinstance(data, list | tuple):
        refuse_rounded_integers(data, array, name)
    return array


def refuse_rounded_integers(parts: Sequence[ArrayLike], joined: np.ndarray, name: str) -> None:
    """NumPy joins signed and unsigned 64-bit integers as floats."""
    is_float = joined.dtype.kind == "f" and joined.size > 0
    if is_float and all(np.asarray(part).dtype.kind in "iu" for part in parts):
        raise ValueError(
            f"`{name}` mixes signed and unsigned 64-bit integers, which fit no one dtype. Hash "
            "large ids with jsparse.io.hash_bucket."
        )


def host_tensor(
    indices: np.ndarray, values: np.ndarray, shape: Sequence[int], name: str
) -> SparseTensor:
    """A tensor of parts that are known to fit together."""
    if max(shape, default=0) > 2**31:
        indices = narrowed(indices.astype(np.int64), f"{name}.indices")
    else:
        indices = indices.astype(np.int32, copy=False)
    return SparseTensor._unchecked(indices, narrowed(values, name), tuple(map(int, shape)))


def stored_tensor(
    indices: np.ndarray, values: np.ndarray, shape: Sequence[int], name: str, on_host: bool
) -> SparseTensor:
    """What a reader returns, once it has checked the coordinates."""
    if on_host:
        return host_tensor(indices, np.ascontiguousarray(values), shape, name)
    return SparseTensor(indices, narrowed(values, name), shape)


def ragged_tensor(
    lengths: np.ndarray, values: np.ndarray, name: str, positions: np.ndarray | None = None
) -> SparseTensor:
    """A `[len(lengths), longest]` tensor whose rows hold `values` in turn, or at `positions`."""
    indices = np.empty((len(values), 2), np.int32)
    indices[:, 0] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    indices[:, 1] = positions_in_runs(lengths) if positions is None else positions
    return host_tensor(indices, values, (len(lengths), indices[:, 1].max(initial=-1) + 1), name)


def host_entries(tensor: SparseTensor, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates and values of the slots that are not padding."""
    require_concrete(name, tensor.indices, tensor.values)
    indices, values = np.asarray(tensor.indices), np.asarray(tensor.values)
    kept = all_in_range(indices, tensor.shape)
    return (indices, values) if kept.all() else (indices[kept], values[kept])


def require_concrete(name: str, *arrays: object) -> None:
    if any(isinstance(x, jax.Array) and not is_concrete(x) for x in arrays):
        raise TypeError(f"`{name}` is traced, but this runs on the host. Call it outside jit.")


def scipy_matrix(sp_input: SparseTensor) -> ScipyMatrix:
    """A matrix of numbers as a SciPy array, for the formats that hold nothing else."""
    if require_sparse(sp_input, "sp_input").ndim != 2 or holds_strings(sp_input.values):
        raise ValueError(
            f"`sp_input` is {sp_input.dtype}{list(sp_input.shape)}, but this format holds only "
            "matrices of numbers. Use jsparse.io.save."
        )
    require_concrete("sp_input", sp_input.indices, sp_input.values)
    return sp_input.to_scipy()


def sorted_entries(indices: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The entries in row-major order. Duplicates keep theirs."""
    is_in_order = np.ones(max(len(indices) - 1, 0), bool)
    for axis in indices.T[::-1]:
        is_in_order = (axis[:-1] < axis[1:]) | ((axis[:-1] == axis[1:]) & is_in_order)
    if is_in_order.all():
        return indices, values
    order = np.lexsort(indices.T[::-1])
    return indices[order], values[order]


def encoded(strings: np.ndarray) -> list[bytes]:
    """Each string as bytes, and text as UTF-8."""
    return list(map(as_bytes, strings.flat))


def cut_strings(data: bytes, lengths: list[int]) -> np.ndarray:
    """Cuts `data` into strings of these lengths."""
    if min(lengths, default=0) < 0 or sum(lengths) != len(data):
        raise ValueError("the lengths of its strings do not add up.")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return np.fromiter((data[start:end] for start, end in bounds), object, len(lengths))

"""Zip files of NumPy arrays: SciPy's `.npz`, and jsparse's own format. Neither holds a pickle."""

import contextlib
import json
import math
import tokenize
import zipfile
from collections.abc import Iterator
from typing import IO

import jax.numpy as jnp
import numpy as np

from jsparse._core.aliases import Shape
from jsparse._core.checks import require_sparse
from jsparse._core.dimensions import as_shape
from jsparse._core.indexing import PADDING, all_in_range, require_fit
from jsparse._core.tensor import SparseTensor, holds_strings
from jsparse.io.files import FilePath, naming, replacing, require_format
from jsparse.io.host import cut_strings, encoded, require_concrete, scipy_matrix, stored_tensor

_FORMAT, _VERSION = "jsparse.SparseTensor", 1
_MAX_BYTES = 2**33
_DIA_BYTES_A_ROW = 16
# What zipfile and NumPy also raise for a damaged archive.
_DAMAGE = (KeyError, TypeError, RuntimeError, SyntaxError, tokenize.TokenError)


def read_npz(path: FilePath, *, max_bytes: int = _MAX_BYTES, on_host: bool = False) -> SparseTensor:
    """Reads what `scipy.sparse.save_npz` wrote, in any of its formats.

    Args:
        path: The file.
        max_bytes: A file that would unpack to more is refused. The default is 8 GiB.
        on_host: Gives a tensor of NumPy arrays and starts no device, as a forked worker must.

    Examples:
        >>> jsparse.io.write_npz("a.npz", jsparse.SparseTensor([[0, 2]], [5.0], (2, 3)))
        >>> jsparse.io.read_npz("a.npz")
        SparseTensor(float32[2, 3], capacity=1, {(0, 2): 5.0})
    """
    import scipy.sparse

    with _checked_archive(path, max_bytes) as (file, names):
        if "format.npy" not in names:
            raise ValueError(
                f"it holds {names[:8]}, which is not a SciPy sparse matrix. What jsparse.io.save "
                "wrote is read by jsparse.io.load."
            )
        try:
            matrix = scipy.sparse.load_npz(file)
        except ZeroDivisionError:
            raise ValueError("its blocks are empty, but must be 1 x 1 or larger.") from None
        if matrix.format == "dia" and _DIA_BYTES_A_ROW * matrix.shape[0] > max_bytes:
            raise ValueError(
                f"SciPy takes up to {_DIA_BYTES_A_ROW} bytes a row to unpack diagonals, and the "
                f"shape is {matrix.shape}, but `max_bytes` is {max_bytes}."
            )
        if hasattr(matrix, "indptr"):  # SciPy would follow bad offsets out of bounds.
            if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
                raise ValueError("its offsets, `indptr`, are out of order.")
            matrix.check_format(full_check=True)
        entries = matrix.tocoo()
        _require_numbers(entries.dtype)
        indices = np.stack(entries.coords, axis=1)
        return stored_tensor(indices, entries.data, entries.shape, str(path), on_host)


def write_npz(path: FilePath, sp_input: SparseTensor) -> None:
    """Writes a matrix, all or nothing, for `scipy.sparse.load_npz`.

    Examples:
        >>> import scipy.sparse
        >>> jsparse.io.write_npz("identity.npz", jsparse.eye(3))
        >>> scipy.sparse.load_npz("identity.npz").nnz
        3
    """
    import scipy.sparse

    matrix = scipy_matrix(sp_input)
    with replacing(path) as file:
        scipy.sparse.save_npz(file, matrix)


def save(path: FilePath, sp_input: SparseTensor) -> None:
    """Writes a tensor of any rank and dtype, all or nothing. Every later release can `load` it.

    The slots keep their order and number. What `prepare` adds is not kept.

    Examples:
        >>> jsparse.io.save("a.jsparse", jsparse.SparseTensor([[2]], [5.0], (3,)))
        >>> jsparse.io.load("a.jsparse")
        SparseTensor(float32[3], capacity=1, {(2,): 5.0})
    """
    require_concrete("sp_input", require_sparse(sp_input, "sp_input").indices, sp_input.values)
    indices, values = np.asarray(sp_input.indices), np.ascontiguousarray(sp_input.values)
    arrays = {"indices": np.where(all_in_range(indices, sp_input.shape)[:, None], indices, PADDING)}
    if holds_strings(values):
        dtype = "str" if all(isinstance(x, str) for x in values) else "bytes"
        strings = encoded(values)
        arrays["lengths"] = np.fromiter(map(len, strings), np.int64, len(strings))
        arrays["values"] = np.frombuffer(b"".join(strings), np.uint8)
    else:
        dtype, arrays["values"] = values.dtype.name, values.view(np.uint8)
    header = {"format": _FORMAT, "version": _VERSION, "dense_shape": sp_input.shape, "dtype": dtype}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with replacing(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def load(path: FilePath, *, max_bytes: int = _MAX_BYTES, on_host: bool = False) -> SparseTensor:
    """Reads what `save` wrote.

    Outside JAX's 64-bit mode, 64-bit floats are rounded, and integers that do not fit are refused.

    Args:
        path: The file.
        max_bytes: A file that would unpack to more is refused. The default is 8 GiB.
        on_host: Gives a tensor of NumPy arrays and starts no device, as a forked worker must.

    Examples:
        >>> jsparse.io.save("identity.jsparse", jsparse.eye(3, dtype=jnp.bfloat16))
        >>> print(jsparse.io.load("identity.jsparse").dtype)
        bfloat16
    """
    with _checked_archive(path, max_bytes) as (file, names), np.load(file) as arrays:
        header = json.loads(arrays["header"].tobytes()) if "header.npy" in names else {}
        require_format(header, _FORMAT, _VERSION)
        if header["dtype"] in ("str", "bytes"):
            values = cut_strings(arrays["values"].tobytes(), arrays["lengths"].ravel().tolist())
            if header["dtype"] == "str":
                values = np.fromiter(map(bytes.decode, values), object)
        else:
            _require_numbers(dtype := jnp.dtype(header["dtype"]))
            values = arrays["values"].view(dtype)
        shape = as_shape(header["dense_shape"])
        indices = _checked_indices(arrays["indices"], values, shape)
        return stored_tensor(indices, values, shape, str(path), on_host)


def _require_numbers(dtype: np.dtype) -> None:
    is_number = jnp.issubdtype(dtype, jnp.number) and dtype.char not in "gGm"
    if not (is_number or dtype == bool) or not dtype.isnative:
        raise ValueError(f"its values have the dtype {dtype}, which JAX lacks.")


def _checked_indices(indices: np.ndarray, values: np.ndarray, shape: Shape) -> np.ndarray:
    if (
        indices.dtype.kind not in "iu"
        or values.ndim != 1
        or indices.shape != (len(values), len(shape))
    ):
        raise ValueError(
            f"indices {indices.dtype}{list(indices.shape)}, values {list(values.shape)} and shape "
            f"{list(shape)} do not fit."
        )
    for axis, length in enumerate(shape):
        if len(indices) and (largest := int(indices[:, axis].max())) >= length:
            raise ValueError(
                f"it has the coordinate {largest} on axis {axis} of the shape {shape}."
            )
    require_fit(indices, np.int64, "indices")
    return np.maximum(indices, PADDING) if indices.dtype.kind == "i" else indices


@contextlib.contextmanager
def _checked_archive(path: FilePath, max_bytes: int) -> Iterator[tuple[IO[bytes], list[str]]]:
    """Opens an archive once the sizes that it claims have been checked."""
    with open(path, "rb") as file, naming(lambda: f"Cannot read {path}", *_DAMAGE):
        if not zipfile.is_zipfile(file):
            raise ValueError("it is cut short, or is not a zip archive.")
        with zipfile.ZipFile(file) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > max_bytes:
                raise ValueError(f"it unpacks to {size} bytes, but `max_bytes` is {max_bytes}.")
            for member in archive.infolist():
                with archive.open(member) as array:
                    if _claimed_size(array) != member.file_size:
                        raise ValueError(f"the shape of {member.filename} is not that of its data.")
            names = archive.namelist()
        file.seek(0)
        yield file, names


def _claimed_size(array: IO[bytes]) -> int:
    npy = np.lib.format
    is_short = npy.read_magic(array) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(array)
    if dtype.hasobject:
        raise ValueError("it holds a pickle, which could run code.")
    return array.tell() + math.prod(shape) * dtype.itemsize

"""Matrix Market files.

NumPy reads the entries, because `scipy.io.mmread` ignores what follows a number on its line (it
reads "1,5" as 1) and crashes on some damaged files.
"""

import itertools
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np

from jsparse._core.tensor import SparseTensor
from jsparse.io.files import FilePath, Lines, replacing_compressed, text_lines
from jsparse.io.host import scipy_matrix, stored_tensor

_MAX_ENTRIES = 2**31 - 1
_FIELDS: dict[str, list[tuple[str, type]]] = {
    "real": [("value", np.float64)],
    "double": [("value", np.float64)],
    "complex": [("value", np.float64), ("imaginary", np.float64)],
    "integer": [("value", np.int64)],
    "unsigned-integer": [("value", np.uint64)],
    "pattern": [],
}
_MIRRORS = {
    "general": None,
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}


def read_matrix_market(path: FilePath, *, on_host: bool = False) -> SparseTensor:
    """Reads a Matrix Market file, plain or compressed.

    A symmetric, skew-symmetric or Hermitian matrix gets both triangles, and a pattern gets ones.
    Explicit zeros stay in coordinate format, and are left out in array format. Memory follows the
    lines that are there, whatever the header claims.

    Args:
        path: The file.
        on_host: Gives a tensor of NumPy arrays and starts no device, as a forked worker must.

    Examples:
        >>> jsparse.io.write_matrix_market("a.mtx", jsparse.SparseTensor([[0, 2]], [5.0], (2, 3)))
        >>> jsparse.io.read_matrix_market("a.mtx")
        SparseTensor(float32[2, 3], capacity=1, {(0, 2): 5.0})
    """
    with text_lines(path) as lines:
        is_array, field, symmetry = _read_banner(lines)
        content = (line for line in lines if line.lstrip()[:1] not in ("", "%"))
        shape, count = _read_sizes(next(content, ""), is_array, symmetry)
        entries = _read_entries(itertools.islice(content, count), is_array, field)
        if len(entries) < count:
            raise ValueError(f"it is cut short after {len(entries)} of its {count} entries.")
        if next(content, None):
            raise ValueError(f"the header promises only {count} entries.")
        values = np.ones(count) if field == "pattern" else entries["value"]
        if field == "complex":
            values = np.stack([values, entries["imaginary"]], axis=1).view(np.complex128)[:, 0]
        if is_array:
            kept = np.flatnonzero(values)
            indices, values = _places_in_array(kept, shape, symmetry), values[kept]
        else:
            indices = _coordinates(entries, shape)
        indices, values = _with_mirror_image(indices, values, symmetry)
        return stored_tensor(indices, values, shape, str(path), on_host)


def _read_banner(lines: Lines) -> tuple[bool, str, str]:
    match next((line for line in lines if line.strip()), "").lower().lstrip("% \t").split():
        case ["matrixmarket", "matrix", "coordinate" | "array" as form, field, symmetry] if (
            field in _FIELDS and symmetry in _MIRRORS and (form, field) != ("array", "pattern")
        ):
            return form == "array", field, symmetry
    raise ValueError(
        "a Matrix Market file must start with a line such as "
        "'%%MatrixMarket matrix coordinate real general'."
    )


def _read_sizes(line: str, is_array: bool, symmetry: str) -> tuple[list[int], int]:
    """The shape, and the number of entries that follow."""
    words = line.partition("%")[0].split()
    if len(words) != (2 if is_array else 3) or not all(word.isdecimal() for word in words):
        sizes = "rows and columns" if is_array else "rows, columns and entries"
        raise ValueError(f"expected the numbers of {sizes}.")
    rows, columns, *stated = map(int, words)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"a {symmetry} matrix must be square.")
    side = rows - (symmetry == "skew-symmetric")
    (count,) = stated or [rows * columns if symmetry == "general" else side * (side + 1) // 2]
    if count > _MAX_ENTRIES or max(rows, columns) >= 2**63:
        raise ValueError("the limits are 2^31 - 1 entries, and 2^63 - 1 rows and columns.")
    return [rows, columns], count


def _read_entries(lines: Iterator[str], is_array: bool, field: str) -> np.ndarray:
    place = [] if is_array else [("row", np.int64), ("column", np.int64)]
    dtype = np.dtype([*place, *_FIELDS[field]])
    if (first := next(lines, None)) is None:
        return np.zeros(0, dtype)
    try:
        return np.loadtxt(itertools.chain([first], lines), dtype, comments="%", ndmin=1)
    except ValueError as error:
        expected = " ".join(dtype.names or ())
        raise ValueError(
            f"an entry of a {field} matrix must be the numbers '{expected}'."
        ) from error


def _coordinates(entries: np.ndarray, shape: list[int]) -> np.ndarray:
    places = np.stack([entries["row"], entries["column"]], axis=1)
    if (is_outside := ((places < 1) | (places > shape)).any(axis=1)).any():
        entry = is_outside.argmax()
        raise ValueError(
            f"entry {entry + 1} is at {places[entry].tolist()}, outside the shape {shape}. Rows "
            "and columns count from 1."
        )
    return places - 1


def _places_in_array(entries: np.ndarray, shape: list[int], symmetry: str) -> np.ndarray:
    """An array goes column by column, and with a symmetry only through its lower triangle."""
    if symmetry == "general":
        columns, rows = np.divmod(entries, max(shape[0], 1))
    else:
        columns, rows = np.triu_indices(shape[0], int(symmetry == "skew-symmetric"))
        columns, rows = columns[entries], rows[entries]
    return np.stack([rows, columns], axis=1)


def _with_mirror_image(
    indices: np.ndarray, values: np.ndarray, symmetry: str
) -> tuple[np.ndarray, np.ndarray]:
    if (mirror := _MIRRORS[symmetry]) is None:
        return indices, values
    below, above = indices[:, 0] > indices[:, 1], indices[:, 0] < indices[:, 1]
    if below.any() and above.any():
        raise ValueError(
            f"entries {below.argmax() + 1} and {above.argmax() + 1} lie in different triangles, "
            f"but a {symmetry} file stores one. If it holds the whole matrix, call it 'general'."
        )
    mirrored = below | above
    if symmetry == "skew-symmetric" and values.dtype.kind in "iu":
        is_wrapped = (values[mirrored] != 0) & ((-values[mirrored] < 0) == (values[mirrored] < 0))
        if is_wrapped.any():
            raise ValueError(f"the negative of an entry does not fit in {values.dtype}.")
    return (
        np.concatenate([indices, indices[mirrored, ::-1]]),
        np.concatenate([values, mirror(values[mirrored])]),
    )


def write_matrix_market(path: FilePath, sp_input: SparseTensor) -> None:
    """Writes a matrix, all or nothing. A suffix of .gz, .bz2 or .xz compresses it.

    Examples:
        >>> jsparse.io.write_matrix_market("identity.mtx.gz", jsparse.eye(3))
        >>> jsparse.io.read_matrix_market("identity.mtx.gz").shape
        (3, 3)
    """
    import scipy.io

    matrix = scipy_matrix(sp_input)
    if matrix.dtype.kind in "biu" and matrix.dtype != np.uint64:  # SciPy has no narrow integers.
        matrix = matrix.astype(np.int64)
    with replacing_compressed(path) as file:
        # SciPy seeks in a file that has such a method, which a compressor refuses.
        scipy.io.mmwrite(SimpleNamespace(write=file.write), matrix, symmetry="general")

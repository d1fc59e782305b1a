"""Matrix Market files.

NumPy reads the entries, because `scipy.io.mmread` ignores what follows a number on its line (it
reads "1,5" as 1) and crashes on some damaged files.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jsparse._core.tensor import SparseTensor
from jsparse.io.files import FilePath, Lines, replacing_compressed, text_lines
from jsparse.io.host import scipy_matrix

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


def read_matrix_market(path: FilePath) -> SparseTensor:
    """Reads a Matrix Market file in coordinate format, plain or compressed.

    A symmetric, skew-symmetric or Hermitian matrix gets both triangles, a pattern gets ones, and
    explicit zeros stay. Memory follows the lines that are there, whatever the header claims.

    Examples:
        >>> jsparse.io.write_matrix_market("a.mtx", jsparse.SparseTensor([[0, 2]], [5.0], (2, 3)))
        >>> jsparse.io.read_matrix_market("a.mtx")
        SparseTensor(float32[2, 3], capacity=1, {(0, 2): 5.0})
    """
    with text_lines(path) as lines:
        field, symmetry = _read_banner(lines)
        content = (line for line in lines if line.lstrip()[:1] not in ("", "%"))
        *shape, count = _read_sizes(next(content, ""))
        if symmetry != "general" and shape[0] != shape[1]:
            raise ValueError(f"a {symmetry} matrix must be square.")
        entries = _read_entries(itertools.islice(content, count), field)
        if len(entries) < count:
            raise ValueError(f"it is cut short after {len(entries)} of its {count} entries.")
        if next(content, None):
            raise ValueError(f"the header promises only {count} entries.")
        indices = np.stack([entries["row"], entries["column"]], axis=1) - 1
        if (is_outside := ((indices < 0) | (indices >= shape)).any(axis=1)).any():
            entry = is_outside.argmax()
            raise ValueError(
                f"entry {entry + 1} is at {(indices[entry] + 1).tolist()}, outside the shape "
                f"{shape}. Rows and columns count from 1."
            )
        values = np.ones(count) if field == "pattern" else entries["value"]
        if field == "complex":
            values = np.stack([values, entries["imaginary"]], axis=1).view(np.complex128)[:, 0]
        return SparseTensor(*_with_mirror_image(indices, values, symmetry), shape)


def _read_banner(lines: Lines) -> tuple[str, str]:
    match next((line for line in lines if line.strip()), "").lower().lstrip("% \t").split():
        case ["matrixmarket", "matrix", "coordinate", field, symmetry] if (
            field in _FIELDS and symmetry in _MIRRORS
        ):
            return field, symmetry
        case ["matrixmarket", "matrix", "array", *_]:
            raise ValueError("this matrix is dense. Read it with scipy.io.mmread.")
    raise ValueError(
        "a Matrix Market file must start with a line such as "
        "'%%MatrixMarket matrix coordinate real general'."
    )


def _read_sizes(line: str) -> list[int]:
    words = line.partition("%")[0].split()
    if len(words) != 3 or not all(word.isdecimal() for word in words):
        raise ValueError("expected the numbers of rows, columns and entries.")
    sizes = list(map(int, words))
    if sizes[2] > _MAX_ENTRIES or max(sizes) >= 2**63:
        raise ValueError("the limits are 2^31 - 1 entries, and 2^63 - 1 rows and columns.")
    return sizes


def _read_entries(lines: Iterator[str], field: str) -> np.ndarray:
    dtype = np.dtype([("row", np.int64), ("column", np.int64), *_FIELDS[field]])
    if (first := next(lines, None)) is None:
        return np.zeros(0, dtype)
    try:
        return np.loadtxt(itertools.chain([first], lines), dtype, comments="%", ndmin=1)
    except ValueError as error:
        expected = " ".join(dtype.names or ())
        raise ValueError(
            f"an entry of a {field} matrix must be the numbers '{expected}'."
        ) from error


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
        scipy.io.mmwrite(file, matrix, symmetry="general")

"""SVMlight and LIBSVM files, through scikit-learn."""

from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from jsparse._core.aliases import ArrayLike
from jsparse._core.checks import as_size
from jsparse._core.extras import require
from jsparse._core.tensor import SparseTensor
from jsparse.io.files import FilePath, Lines, replacing_compressed, text_lines
from jsparse.io.host import host_array, scipy_matrix


def read_svmlight(
    path: FilePath, *, num_features: int | None = None, zero_based: bool | None = None
) -> tuple[SparseTensor, np.ndarray]:
    """Reads lines of `label index:value ...`, plain or compressed, as features and labels.

    Args:
        path: The file. Comments and `qid:` fields are skipped.
        num_features: The number of columns. By default, up to the last one in use.
        zero_based: Whether indices count from 0 or from 1. By default from 1, unless the file has
            an index 0. Give both options for files that must agree, such as two halves of a split.

    Examples:
        >>> jsparse.io.write_svmlight("a.svm", jsparse.SparseTensor([[0, 2]], [5.0], (1, 3)), [-1])
        >>> jsparse.io.read_svmlight("a.svm")
        (SparseTensor(float32[1, 3], capacity=1, {(0, 2): 5.0}), array([-1.], dtype=float32))
    """
    load = require("sklearn.datasets").load_svmlight_file
    with text_lines(path) as lines:
        try:
            matrix, labels = load(
                _EncodedLines(lines), zero_based="auto" if zero_based is None else bool(zero_based)
            )
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"{str(error)[:100].rstrip('.')}. A line must be 'label index:value ...', with "
                "rising indices below 2^31."
            ) from error
        if len(labels) == 0:
            raise ValueError("there are no examples.")
        if num_features is not None:
            if as_size(num_features, "num_features") < matrix.shape[1]:
                raise ValueError(
                    f"it has {matrix.shape[1]} features, but `num_features` is {num_features}."
                )
            matrix.resize(len(labels), num_features)
        return SparseTensor.from_scipy(matrix), host_array(labels, "labels")


class _EncodedLines:
    """What scikit-learn takes for a binary file: it has `read`, and is only iterated."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines

    def __iter__(self) -> Iterator[bytes]:
        return map(str.encode, self._lines)

    def read(self) -> NoReturn:
        raise NotImplementedError


def write_svmlight(
    path: FilePath, sp_input: SparseTensor, labels: ArrayLike, *, zero_based: bool = False
) -> None:
    """Writes a matrix and its labels, all or nothing. A suffix of .gz, .bz2 or .xz compresses.

    Examples:
        >>> import pathlib
        >>> jsparse.io.write_svmlight("identity.svm", jsparse.eye(2), [1, -1])
        >>> pathlib.Path("identity.svm").read_text().splitlines()
        ['1 1:1', '-1 2:1']
    """
    dump = require("sklearn.datasets").dump_svmlight_file
    matrix, labels = scipy_matrix(sp_input).tocsr(), np.asarray(labels)
    if labels.shape != matrix.shape[:1]:
        raise ValueError(
            f"`labels` has shape {labels.shape}, but must hold one number for each of the "
            f"{matrix.shape[0]} rows."
        )
    if matrix.dtype.kind == "c":
        raise TypeError(f"`sp_input` is {matrix.dtype}, but SVMlight holds only real numbers.")
    with replacing_compressed(path) as file:
        dump(matrix.astype(np.float64), labels.astype(np.float64), file, zero_based=zero_based)

"""SVMlight, LIBSVM and libFM files, through scikit-learn."""

import re
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from jsparse._core.aliases import ArrayLike, PyTree
from jsparse._core.checks import as_size
from jsparse._core.extras import require
from jsparse._core.indexing import require_fit
from jsparse._core.tensor import SparseTensor
from jsparse.io.files import FilePath, Lines, replacing_compressed, text_lines
from jsparse.io.host import ragged_tensor, scipy_matrix, stored_tensor
from jsparse.io.rounding import are_whole, narrowed, unrounded, would_round

# scikit-learn writes "# Column indices are zero-based".
_BASE = re.compile(r"\b(zero|one|0|1)[- ](?:based|indexed)\b")
_OTHER_SUBJECT = re.compile(r"\b(not|from|labels?|class|classes|qids?|rows?)\b")


def read_svmlight(
    path: FilePath,
    *,
    num_features: int | None = None,
    zero_based: bool | None = None,
    multilabel: bool | None = None,
    on_host: bool = False,
) -> tuple[SparseTensor, PyTree]:
    """Reads lines of `label index:value ...`, plain or compressed, as features and labels.

    Give `num_features`, `zero_based` and `multilabel` for files that must agree, such as two halves
    of a split.

    Args:
        path: The file. A line's indices may come in any order. `qid:` fields are skipped.
        num_features: The number of columns. By default, up to the last one in use.
        zero_based: Whether indices count from 0 or from 1. By default, as a comment at the top
            says; without one, from 1 unless the file has an index 0.
        multilabel: Whether a line has any number of labels, with commas between them. By default,
            if some line has several.
        on_host: Gives a tensor of NumPy arrays and starts no device, as a forked worker must.

    Returns:
        The features, and a NumPy vector of labels. These are floats, unless they are whole numbers
        that floats would round. With several labels a line, they are a `[rows, longest]` tensor of
        bags on the host, which holds integers if all are whole.

    Examples:
        >>> jsparse.io.write_svmlight("a.svm", jsparse.SparseTensor([[0, 2]], [5.0], (1, 3)), [-1])
        >>> jsparse.io.read_svmlight("a.svm")
        (SparseTensor(float32[1, 3], capacity=1, {(0, 2): 5.0}), array([-1.], dtype=float32))
    """
    load = require("sklearn.datasets").load_svmlight_file
    if num_features is not None:
        num_features = as_size(num_features, "num_features")
    with text_lines(path) as lines:
        rows = _Rows(lines, None if zero_based is None else bool(zero_based), multilabel)
        try:
            matrix = load(rows, zero_based=True)[0].tocoo()
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"{str(error)[:150].rstrip('.')}. A line must be 'label index:value ...', with "
                "distinct indices below 2^31."
            ) from error
        if not rows.counts:
            raise ValueError("there are no examples.")
        is_zero_based = (matrix.col == 0).any() if rows.zero_based is None else rows.zero_based
        columns = matrix.col - (0 if is_zero_based else 1)
        width = int(columns.max(initial=0)) + 1
        if num_features is not None and num_features < width:
            raise ValueError(f"it has {width} features, but `num_features` is {num_features}.")
        indices = np.stack([matrix.row, columns], axis=1)
        shape = len(rows.counts), num_features or width
        return stored_tensor(indices, matrix.data, shape, str(path), on_host), rows.labels()


class _Rows:
    """A file as scikit-learn can read it: it wants sorted indices, and would round the labels."""

    def __init__(self, lines: Lines, zero_based: bool | None, multilabel: bool | None) -> None:
        self._lines, self.zero_based, self._multilabel = lines, zero_based, multilabel
        self._labels: list[int | float] = []
        self.counts: list[int] = []

    def read(self) -> NoReturn:
        """Marks a file, which is only iterated."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[bytes]:
        for line in self._lines:
            content, _, comment = line.partition("#")
            if words := content.split():
                self._keep_labels([] if ":" in words[0] else words.pop(0).split(","))
                yield " ".join(["0", *self._sorted(words)]).encode()
            elif self.zero_based is None and not self.counts:
                self.zero_based = _says_zero_based(comment.lower())

    def _keep_labels(self, words: list[str]) -> None:
        if len(words) != 1 and self._multilabel is False:
            raise ValueError(f"it has {len(words)} labels, but `multilabel` is False")
        self._labels += [int(x) if x.lstrip("+-").isdecimal() else float(x) for x in words]
        self.counts.append(len(words))

    def _sorted(self, words: list[str]) -> list[str]:
        features = words[1:] if words and words[0].startswith("qid:") else words
        features.sort(key=_index_of)
        if features and self.zero_based is False and _index_of(features[0]) == 0:
            raise ValueError("it has an index 0, which needs zero_based=True")
        return features

    def labels(self) -> np.ndarray | SparseTensor:
        counts = np.array(self.counts)
        labels: np.ndarray = np.array(self._labels, np.float64)
        is_multilabel = counts.max() > 1 if self._multilabel is None else self._multilabel
        if not is_multilabel and not counts.all():
            raise ValueError(
                f"example {counts.argmin() + 1} has no label. If a line may have any number of "
                "them, pass multilabel=True."
            )
        if all(isinstance(label, int) for label in self._labels):
            if (largest := max(map(abs, self._labels), default=0)) >= 2**63:
                raise ValueError(f"a label of the size {largest} does not fit in 64 bits.")
            integers = np.array(self._labels, np.int64)
            labels = integers if is_multilabel or would_round(integers) else labels
        elif is_multilabel and are_whole(labels):
            labels = labels.astype(np.int64)
        labels = narrowed(unrounded(labels, False, "labels"), "labels")
        return ragged_tensor(counts, labels, "labels") if is_multilabel else labels


def _says_zero_based(comment: str) -> bool | None:
    for clause in re.split("[,;.]", comment):
        if (said := _BASE.search(clause)) and not _OTHER_SUBJECT.search(clause):
            return said[1] in ("zero", "0")
    return None


def _index_of(feature: str) -> int:
    return int(feature.partition(":")[0])


def write_svmlight(
    path: FilePath, sp_input: SparseTensor, labels: ArrayLike, *, zero_based: bool = False
) -> None:
    """Writes a matrix and its labels, all or nothing. A suffix of .gz, .bz2 or .xz compresses.

    With `zero_based`, a comment at the top says so.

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
    if labels.dtype.kind == "u":
        require_fit(labels, np.int64, "labels")
    labels = labels.astype(np.int64 if labels.dtype.kind in "iu" else np.float64)
    if max(*matrix.shape, matrix.nnz) >= 2**31:
        raise ValueError(
            f"`sp_input` has shape {matrix.shape} and {matrix.nnz} entries, but SVMlight counts "
            "only below 2^31. Use jsparse.io.write_matrix_market."
        )
    matrix = matrix.astype(np.float64)
    # scikit-learn writes no 64-bit indices.
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    with replacing_compressed(path) as file:
        if zero_based:
            file.write(b"# Column indices are zero-based\n")
        dump(matrix, labels, file, zero_based=zero_based)

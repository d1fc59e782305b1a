"""Graphs as text files with an edge on each line."""

import itertools

import numpy as np

from jsparse._core.checks import as_size
from jsparse._core.tensor import SparseTensor
from jsparse.io.files import FilePath, text_lines
from jsparse.io.host import stored_tensor

_ENDS = [("source", np.uint64), ("target", np.uint64)]


def read_edge_list(
    path: FilePath,
    *,
    num_nodes: int | None = None,
    weighted: bool | None = None,
    delimiter: str | None = None,
    skip_lines: int = 0,
    on_host: bool = False,
) -> SparseTensor:
    """Reads lines of `source target`, plain or compressed, as a graph's square matrix.

    Each edge gets a slot, in the file's order, whose row is the target and whose column is the
    source, as in `jsparse.graph.from_edge_index`. Nodes are whole numbers from 0. Empty lines are
    skipped, and so are those that start with `#` or `%`.

    Args:
        path: The file.
        num_nodes: The number of nodes. By default, up to the last one that has an edge.
        weighted: Whether a third column holds the weights, which are otherwise ones. If this is
            given, further columns are ignored. If not, there must be just two, since a third may as
            well be a time or a label.
        delimiter: The character between columns, such as ",". By default, any spaces or tabs.
        skip_lines: The number of lines to skip at the top, such as 1 for the columns' names.
        on_host: Gives a tensor of NumPy arrays and starts no device, as a forked worker must.

    Examples:
        >>> import pathlib
        >>> _ = pathlib.Path("edges.txt").write_text("# From, to\\n0 2\\n1 2\\n")
        >>> jsparse.io.read_edge_list("edges.txt")
        SparseTensor(float32[3, 3], capacity=2, {(2, 0): 1.0, (2, 1): 1.0})
    """
    skip_lines = as_size(skip_lines, "skip_lines")
    if num_nodes is not None:
        num_nodes = as_size(num_nodes, "num_nodes")
    if not (delimiter is None or (isinstance(delimiter, str) and len(delimiter) == 1)):
        raise ValueError(f"`delimiter` is {delimiter!r}, but must be None or one character.")
    columns = np.dtype([*_ENDS, ("weight", np.float64)] if weighted else _ENDS)
    blanks = " \t\n" + (delimiter or "")
    with text_lines(path) as lines:
        rest = itertools.islice(lines, skip_lines, None)
        content = (line for line in rest if line.lstrip(blanks)[:1] not in "#%")
        edges = np.zeros(0, columns)
        if (first := next(content, None)) is not None:
            used = None if weighted is None else range(3 if weighted else 2)
            try:
                edges = np.loadtxt(
                    itertools.chain([first], content),
                    columns,
                    delimiter=delimiter,
                    usecols=used,
                    quotechar='"',
                    ndmin=1,
                )
            except ValueError as error:
                raise ValueError(_describe_line(columns, delimiter)) from error
        indices = np.stack([edges["target"], edges["source"]], axis=1)
        size = _count_nodes(indices, num_nodes)
        values = edges["weight"] if weighted else np.ones(len(edges), np.float32)
        return stored_tensor(indices.astype(np.int64), values, (size, size), str(path), on_host)


def _describe_line(columns: np.dtype, delimiter: str | None) -> str:
    expected = (delimiter or " ").join(columns.names or ())
    return (
        f"an edge must be the numbers {expected!r}, in which nodes are whole numbers from 0. Pass "
        "delimiter= for another separator, skip_lines= for a header, and weighted=True or False "
        "for further columns. Nodes with names can be numbered by jsparse.io.Vocabulary."
    )


def _count_nodes(indices: np.ndarray, num_nodes: int | None) -> int:
    needed = int(indices.max()) + 1 if indices.size else 0
    if needed >= 2**63:
        raise ValueError(f"it has the node {needed - 1}, but nodes must be below 2^63 - 1.")
    if num_nodes is None and not needed:
        raise ValueError("there are no edges. For an empty graph, pass num_nodes.")
    if num_nodes is not None and needed > num_nodes:
        raise ValueError(
            f"it has the node {needed - 1}, but `num_nodes` is {num_nodes}, and nodes count from 0."
        )
    return needed if num_nodes is None else num_nodes

"""The host's work on a symmetric pattern: a fill-reducing order, and the factor's structure."""

from typing import TypeAlias

import numpy as np

from jsparse._core.aliases import ScipyMatrix
from jsparse.kernels.cholesky.panels import Panels
from jsparse.kernels.shared.host_loops import HostLoop

# A `scipy.sparse.csr_array` of a lower triangle with its whole diagonal.
Triangle: TypeAlias = ScipyMatrix

_order_by_amd = HostLoop("order_by_amd", int, *[np.int32] * 3)
_walk_rows = HostLoop("walk_rows", int, *[np.int32] * 6)

_WIDEST_PANEL = 64
# What these cost, in multiplications. They decide when zeros are worth storing.
_COST_OF_PANEL = 3000
_COST_OF_STORED_NUMBER = 200
_COST_OF_SCATTERED_NUMBER = 10


def lower_triangle(rows: np.ndarray, cols: np.ndarray, order: int) -> Triangle:
    """The symmetric pattern that holds these entries."""
    import scipy.sparse

    # AMD needs a fifth more room than both triangles take.
    if 2.4 * len(rows) + 4 * order >= 2**31:
        raise ValueError(f"A matrix with {len(rows)} entries is too large for a direct method.")
    diagonal = np.arange(order)
    pairs = tuple(
        np.append(pick(rows, cols), diagonal).astype(np.int32) for pick in (np.maximum, np.minimum)
    )
    return scipy.sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), (order, order))


def fill_reducing_order(triangle: Triangle) -> np.ndarray:
    """By Eigen's approximate minimum degree; without the native kernels, by SuperLU's exact one."""
    order = triangle.shape[0]
    permutation = np.arange(order, dtype=np.int32)
    if order == 0 or _order_by_amd(*_compressed(triangle), permutation):
        return permutation
    import scipy.sparse.linalg

    # SciPy orders only on the way to a factor. That of the identity, stored so, costs little.
    entries = triangle.tocoo()
    identity = scipy.sparse.csc_array((1.0 * (entries.row == entries.col), entries.coords))
    factor = scipy.sparse.linalg.spilu(identity, drop_tol=1, permc_spec="MMD_AT_PLUS_A")
    return np.argsort(factor.perm_c).astype(np.int32)


def factor_pattern(triangle: Triangle) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns of the factor's entries, in row-major order."""
    import scipy.sparse

    order = triangle.shape[0]
    _, offsets, rows = find_panels(triangle, np.arange(order + 1, dtype=np.int32))
    below = scipy.sparse.csc_array((np.ones(len(rows), bool), rows, offsets), (order, order))
    return (below.tocsr() + triangle).tocoo().coords


def group_columns(triangle: Triangle) -> tuple[np.ndarray, np.ndarray, int]:
    """Finds an order with the same fill, in which columns with like rows are neighbours.

    Returns that order, the first column of each panel in it, and the factor's number of entries.
    """
    order = triangle.shape[0]
    counts = np.zeros(order, np.int32)
    parents = _walk(triangle, np.arange(order, dtype=np.int32), counts, None)
    firsts = _merge_columns(np.where(parents < 0, order, parents).tolist(), counts.tolist())
    permutation = np.argsort(firsts, kind="stable")
    starts = np.flatnonzero((np.arange(order) - firsts[permutation]) % _WIDEST_PANEL == 0)
    return permutation, np.append(starts, order).astype(np.int32), order + int(counts.sum())


def _merge_columns(parents: list[int], below: list[int]) -> np.ndarray:
    """For each column, where its group begins when the tree of groups is in postorder."""
    root = len(parents)
    widths, sizes, joins = [1] * (root + 1), [1] * (root + 1), [False] * root
    for column, (parent, rows) in enumerate(zip(parents, below, strict=True)):
        sizes[parent] += sizes[column]
        if parent == root:
            continue
        zero_rows = below[parent] + widths[parent] - rows
        waste = widths[column] * zero_rows * (zero_rows + 2 * rows + _COST_OF_STORED_NUMBER)
        if waste <= _COST_OF_PANEL + _COST_OF_SCATTERED_NUMBER * rows * rows:
            joins[column] = True
            widths[parent] += widths[column]

    # A group takes the end of its subtree's room, and deals the rest out to its children.
    tops, firsts, free = list(range(root + 1)), [0] * root, [root] * (root + 1)
    for column in reversed(range(root)):
        above = tops[parents[column]]
        if joins[column]:
            tops[column], firsts[column] = above, firsts[above]
        else:
            firsts[column] = free[column] = free[above] - widths[column]
            free[above] -= sizes[column]
    return np.array(firsts, np.int64)


def find_panels(triangle: Triangle, starts: np.ndarray) -> Panels:
    """The rows that the factor has below each panel."""
    widths = np.diff(starts)
    owners = np.repeat(np.arange(len(widths), dtype=np.int32), widths)
    counts = np.zeros(len(widths), np.int32)
    _walk(triangle, owners, counts, None)
    size = int((widths.astype(np.int64) + counts) @ widths)
    if size >= 2**31 - 1:
        raise ValueError(
            f"The Cholesky factor would hold {size} numbers, but the limit is 2**31 - 2. Use a "
            "fill-reducing permutation, or solve with method='cg'."
        )
    offsets = np.append(0, np.cumsum(counts)).astype(np.int32)
    rows = np.empty(offsets[-1], np.int32)
    _walk(triangle, owners, offsets.copy(), rows)
    return Panels(starts, offsets, rows)


def _walk(
    triangle: Triangle, owners: np.ndarray, cursors: np.ndarray, rows: np.ndarray | None
) -> np.ndarray:
    """Advances the cursor of each panel, once for each row below it, and notes the row there.

    Returns the panels' elimination tree, as parents.
    """
    parents = np.full(len(cursors), -1, np.int32)
    if not _walk_rows(*_compressed(triangle), owners, parents, cursors, rows):
        _walk_in_python(triangle, owners.data, parents.data, cursors.data, rows)
    return parents


def _walk_in_python(
    triangle: Triangle,
    owners: memoryview,
    parents: memoryview,
    cursors: memoryview,
    rows: np.ndarray | None,
) -> None:
    """A row of the factor lies in the panels on the tree's paths from its entries up to itself."""
    offsets, columns = triangle.indptr.tolist(), triangle.indices.tolist()
    last_rows = [-1] * len(parents)
    for row, own in enumerate(owners):
        last_rows[own] = row
        for column in columns[offsets[row] : offsets[row + 1]]:
            node = owners[column]
            while last_rows[node] != row:
                last_rows[node] = row
                if parents[node] < 0:
                    parents[node] = own
                if rows is not None:
                    rows[cursors[node]] = row
                cursors[node] += 1
                node = parents[node]


def _compressed(triangle: Triangle) -> tuple[int, np.ndarray, np.ndarray]:
    offsets, columns = (
        np.ascontiguousarray(x, np.int32) for x in (triangle.indptr, triangle.indices)
    )
    return triangle.shape[0], offsets, columns

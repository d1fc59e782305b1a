"""The Cholesky kernels in NumPy, which defines them. Each goes through the panels in turn."""

import numpy as np
from numpy import ndarray

from jsparse.kernels.cholesky.panels import HostPanels, Panels


def factorize(
    entries: ndarray, places: ndarray, panels: Panels, *, order: int, stored: int
) -> tuple[ndarray, ndarray, ndarray]:
    host, factor = HostPanels(panels), np.zeros(stored, entries.dtype)
    np.add.at(factor, places[places >= 0], entries[places >= 0])
    diagonal = factor[host.locate(np.arange(order), np.arange(order))].real
    pivots = np.empty_like(diagonal)
    for columns, rows, block in host.blocks(factor):
        width = block.shape[1]
        for j in range(width):
            column = block[j:, j] - block[j:, :j] @ block[j, :j].conj()
            column[0] = pivots[columns.start + j] = column[0].real
            block[j:, j] = column / np.sqrt(column[0].real)
        _subtract_below(host, factor, rows, block[width:] @ block[width:].conj().T)
    return factor, diagonal, pivots


def derivative(
    factor: ndarray, change: ndarray, panels: Panels, *, order: int, adjoint: bool
) -> ndarray:
    change = change.copy()
    (_pull_back if adjoint else _push_forward)(HostPanels(panels), factor, change)
    return change


def _push_forward(host: HostPanels, factor: ndarray, tangent: ndarray) -> None:
    for _, rows, known, block in host.blocks(factor, tangent):
        width = block.shape[1]
        for j in range(width):
            column = block[j:, j] - block[j:, :j] @ known[j, :j].conj()
            column -= known[j:, :j] @ block[j, :j].conj()
            column[0], root = column[0].real, known[j, j].real
            block[:j, j] = 0
            block[j:, j] = (column - known[j:, j] * column[0] / (2 * root)) / root
        half = block[width:] @ known[width:].conj().T
        _subtract_below(host, tangent, rows, half + half.conj().T)


def _pull_back(host: HostPanels, factor: ndarray, cotangent: ndarray) -> None:
    for _, rows, known, block in host.blocks(factor, cotangent, reverse=True):
        height, width = block.shape
        i, j = np.tril_indices(len(rows))
        front = np.zeros((height, height), factor.dtype)
        front[width + i, width + j] = cotangent[host.locate(rows[i], rows[j])]
        front += front.conj().T
        for k in reversed(range(width)):
            rest, root = slice(k + 1, None), known[k, k].real
            column = (block[rest, k] - front[rest, rest] @ known[rest, k]) / root
            front[rest, k], front[k, rest] = column, column.conj()
            front[k, k] = (block[k, k] - np.vdot(known[rest, k], column)).real / root
            block[:k, k], block[k, k], block[rest, k] = 0, front[k, k] / 2, column


def _subtract_below(host: HostPanels, values: ndarray, rows: ndarray, update: ndarray) -> None:
    j, i = np.triu_indices(len(rows))
    values[host.locate(rows[i], rows[j])] -= update[i, j]


def solve(b: ndarray, factor: ndarray, panels: Panels) -> ndarray:
    from scipy.linalg import get_blas_funcs

    substitute = get_blas_funcs("trsm", [factor])
    host, x = HostPanels(panels), b.copy()
    for columns, rows, block in host.blocks(factor):
        width = block.shape[1]
        x[columns] = substitute(1, block[:width], x[columns], lower=True)
        x[rows] -= block[width:] @ x[columns]
    for columns, rows, block in host.blocks(factor, reverse=True):
        width = block.shape[1]
        x[columns] -= block[width:].conj().T @ x[rows]
        x[columns] = substitute(1, block[:width].conj().T, x[columns])
    return x

"""Seeded inputs, as NumPy and SciPy arrays that every contender converts for itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import scipy.io
import scipy.sparse

ZIPF_EXPONENT = 1.05
HEIGHT, BAGS, BAG_LENGTH = 2_000_000, 4096, 32
NUM_BATCHES = 16


class Problem(NamedTuple):
    table: np.ndarray | jax.Array
    batches: Sequence[np.ndarray]  # Each is [bags, length] ids.
    targets: np.ndarray | jax.Array


def zipf_ids(rng: np.random.Generator, num_ids: int, shape: int | tuple[int, ...]) -> np.ndarray:
    """The k-th most frequent id has a share of about k ** -1.05. Ids are as if hashed."""
    cumulative = np.cumsum(np.arange(1, num_ids + 1) ** -ZIPF_EXPONENT)
    ranks = np.searchsorted(cumulative, rng.uniform(0, cumulative[-1], shape))
    return rng.permutation(num_ids).astype(np.int32)[ranks]


def make_problem(width: int, bags: int = BAGS, uniform: bool = False) -> Problem:
    rng = np.random.default_rng(0)
    shape = (NUM_BATCHES, bags, BAG_LENGTH)
    ids = rng.integers(0, HEIGHT, shape, np.int32) if uniform else zipf_ids(rng, HEIGHT, shape)
    table = 0.1 * rng.random((HEIGHT, width), np.float32)
    return Problem(table, list(ids), rng.standard_normal((bags, width), np.float32))


def random_matrix(
    rng: np.random.Generator, size: int, entries: int, power_law: bool = False
) -> scipy.sparse.csr_array:
    """A square float32 matrix with exactly this many distinct entries."""
    positions = np.zeros(0, np.int64)
    while len(positions) < entries:
        rows, cols = (
            zipf_ids(rng, size, entries) if power_law else rng.integers(0, size, entries)
            for _ in range(2)
        )
        positions = np.union1d(positions, rows.astype(np.int64) * size + cols)
    rows, cols = np.divmod(rng.choice(positions, entries, replace=False), size)
    return _with_random_values(rng, rows, cols, size)


def read_graph(rng: np.random.Generator, path: Path) -> scipy.sparse.csr_array:
    """The adjacency matrix of an edge list in SNAP's format, with random values."""
    rows, cols = np.loadtxt(path, np.int64).T
    return _with_random_values(rng, rows, cols, max(rows.max(), cols.max()) + 1)


def read_matrix(rng: np.random.Generator, path: Path) -> scipy.sparse.csr_array:
    """The pattern of a square Matrix Market file, with random values."""
    matrix = scipy.io.mmread(path)
    return _with_random_values(rng, matrix.row, matrix.col, matrix.shape[0])


def _with_random_values(
    rng: np.random.Generator, rows: np.ndarray, cols: np.ndarray, size: int
) -> scipy.sparse.csr_array:
    values = rng.standard_normal(len(rows), np.float32)
    coordinates = (rows.astype(np.int32), cols.astype(np.int32))
    return scipy.sparse.csr_array((values, coordinates), shape=(size, size))

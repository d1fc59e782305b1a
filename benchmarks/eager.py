"""Work outside `jit`, where each call meets a new number of entries, against SciPy.

The matrices have different sizes, and their time is that of one pass from empty caches, so it
includes every compilation. The rows are random ones of an unprepared tensor, and others on each
call. Their time leaves out the first call, which builds an index of the rows. SciPy gets CSR arrays
throughout.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import random_matrix, read_graph
from benchmarks.results import Row, print_table
from benchmarks.timing import race

MATRICES, CAPACITY, PICKED_ROWS, DRAWS = 100, 2**15, 512, 64
COMPILATIONS: list[float] = []


def count_compilation(event: str, seconds: float, **_: object) -> None:
    if event.endswith("backend_compile_duration"):
        COMPILATIONS.append(seconds)


def require_same(ours: Sequence[jsparse.SparseTensor], theirs: Sequence[Any]) -> None:
    for a, b in zip(ours, theirs, strict=True):
        if a.shape != b.shape or (a.to_scipy().tocsr() != b.tocsr()).nnz:
            raise AssertionError("jsparse differs from SciPy")


def convert_slice_and_pad(matrix: Any) -> jsparse.SparseTensor:
    part = jsparse.SparseTensor.from_scipy(matrix)[10:, : matrix.shape[1] // 2]
    return jsparse.with_capacity(part, CAPACITY)


def slice_and_pad(matrix: Any) -> Any:
    part = matrix[10:, : matrix.shape[1] // 2].tocoo()
    np.pad(np.stack(part.coords, axis=1), ((0, CAPACITY - part.nnz), (0, 0)), constant_values=-1)
    np.pad(part.data, (0, CAPACITY - part.nnz))
    return part


def convert_and_symmetrise(matrix: Any) -> jsparse.SparseTensor:
    a = jsparse.SparseTensor.from_scipy(matrix)
    return a + a.T


def first_pass(
    work: str, ours: Callable[[Any], Any], theirs: Callable[[Any], Any], matrices: Sequence[Any]
) -> Row:
    """One pass from empty caches, so that the time holds every compilation."""
    jax.clear_caches()
    COMPILATIONS.clear()
    results, seconds = {}, {}
    for name, run in {"jsparse": ours, "SciPy": theirs}.items():
        start = time.perf_counter()
        results[name] = jax.block_until_ready(list(map(run, matrices)))
        seconds[name] = time.perf_counter() - start
    note = f"{len(COMPILATIONS)} compilations"
    require_same(*results.values())
    return Row(work, seconds, note=note, is_cost=True)


def pick_rows(work: str, graph: Any, convert: Callable[[Any], jsparse.SparseTensor]) -> Row:
    """Each call picks other rows."""
    a = jax.block_until_ready(convert(graph))
    draws = np.random.default_rng(1).integers(0, graph.shape[0], (DRAWS, PICKED_ROWS))
    COMPILATIONS.clear()
    start = time.perf_counter()
    a[draws[0]]
    first_call = time.perf_counter() - start
    require_same([a[rows] for rows in draws], [graph[rows] for rows in draws])
    ours, theirs = itertools.cycle(draws), itertools.cycle(draws)
    seconds = race({"jsparse": lambda: a[next(ours)], "SciPy CSR": lambda: graph[next(theirs)]})
    note = f"{len(COMPILATIONS)} compilations; the first call takes {1e3 * first_call:.0f} ms"
    return Row(work, seconds, note=note, is_cost=True)


def rows(graph: Any, graph_name: str, only: str) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    sizes = rng.choice(np.arange(100, 3000), MATRICES, replace=False).tolist()
    matrices = [random_matrix(rng, size, 10 * size) for size in sizes]
    many, picked = f"{MATRICES} matrices", f"{PICKED_ROWS} rows of {graph_name}"
    cases = {
        f"{many}, each converted, sliced and padded": (
            first_pass,
            *(convert_slice_and_pad, slice_and_pad, matrices),
        ),
        f"{many}, each converted and added to its transpose": (
            first_pass,
            *(convert_and_symmetrise, lambda x: x + x.T, matrices),
        ),
        picked: (pick_rows, graph, jsparse.SparseTensor.from_scipy),
        f"{picked}, slots shuffled": (pick_rows, graph, functools.partial(shuffled, rng)),
    }
    for work, (measure, *arguments) in cases.items():
        if only in work:
            yield measure(work, *arguments)


def shuffled(rng: np.random.Generator, matrix: scipy.sparse.csr_array) -> jsparse.SparseTensor:
    coo, order = matrix.tocoo(), rng.permutation(matrix.nnz)
    return jsparse.SparseTensor(np.stack(coo.coords, axis=1)[order], coo.data[order], coo.shape)


def main() -> None:
    arguments, rng = parse_arguments(__doc__), np.random.default_rng(0)
    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    jax.devices()  # Starts the back end, which is no part of the work.
    if arguments.graph:
        graph, name = read_graph(rng, arguments.graph), arguments.graph.name.partition(".")[0]
    else:
        graph, name = random_matrix(rng, 80_000, 1_000_000, power_law=True), "a power-law graph"
    print_table("Outside jit: float32", rows(graph, name, arguments.only))


if __name__ == "__main__":
    main()

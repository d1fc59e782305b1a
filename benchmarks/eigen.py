"""Six eigenpairs in double precision, against SciPy's `eigsh`, and the cost of their gradients.

The smallest are found with `sigma=0`, and every time includes the factorisation. For a known
pattern jsparse remembers its analysis, for a new one it makes that too, and for a traced one it
factors by LU. "SciPy" gets the same arguments, and "tuned" also gets SuperLU's best settings for a
positive definite matrix. For the largest, jsparse searches a second time for copies of a repeated
eigenvalue, which SciPy does not.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, eigsh

import jsparse
from benchmarks.linalg import measure_all, splu_at_its_best
from benchmarks.results import Row
from benchmarks.timing import race, require_equal
from jsparse.ops.linalg import analysis

K = 6
GRID_SIDE = 300
ROUNDS = 3


def race_equals(contenders: dict[str, Callable[[], Any]]) -> dict[str, float]:
    require_equal({name: np.sort(run()[0]) for name, run in contenders.items()}, 1e-9)
    return race(contenders, ROUNDS)


def smallest(name: str, matrix: csr_array) -> Iterator[Row]:
    a, columns = jsparse.SparseTensor.from_scipy(matrix), matrix.tocsc()

    def on_a_new_pattern() -> Any:
        analysis._analyze.cache_clear()
        return jsparse.eigsh(a, K, sigma=0)

    def with_a_better_factor() -> Any:
        inverse = LinearOperator(matrix.shape, splu_at_its_best(columns).solve, dtype=matrix.dtype)
        return eigsh(columns, K, sigma=0, OPinv=inverse)

    by_lu = jax.jit(lambda a, scale: jsparse.eigsh(a * scale, K, sigma=0)[0][None] / scale)
    scales = itertools.count(1.0, 2.0**-20)  # New values every time, so that no factor is reused.
    ours = {
        "known pattern": functools.partial(jsparse.eigsh, a, K, sigma=0),
        "new pattern": on_a_new_pattern,
        "traced pattern": lambda: by_lu(a, next(scales)),
    }
    peers = {"SciPy": functools.partial(eigsh, columns, K, sigma=0), "tuned": with_a_better_factor}
    seconds = race_equals(ours | peers)
    for kind in ours:
        times = {"jsparse": seconds[kind]} | {peer: seconds[peer] for peer in peers}
        yield Row(f"{name}, {kind}", times, "SciPy", f"{times['tuned'] / seconds[kind]:.2f}x tuned")


def largest(name: str, matrix: csr_array) -> Iterator[Row]:
    if matrix.shape[0] < GRID_SIDE**2:  # That takes both many seconds.
        ours = functools.partial(jsparse.eigsh, jsparse.SparseTensor.from_scipy(matrix), K)
        yield Row(name, race_equals({"jsparse": ours, "SciPy": lambda: eigsh(matrix, K)}))


def gradients(name: str, matrix: csr_array) -> Iterator[Row]:
    a = jsparse.SparseTensor.from_scipy(matrix)

    def pairs(values: jax.Array) -> Any:
        return jsparse.eigsh(a.with_values(values), K, sigma=0)

    gradient = jax.grad(lambda values: pairs(values)[0].sum())
    contenders = {"gradient": jax.jit(gradient), "eigsh": jax.jit(pairs)}
    # The eigenvalues grow in proportion to the matrix.
    found = {who: run(a.values) for who, run in contenders.items()}
    require_equal(
        {"sum": found["eigsh"][0].sum(), "slope": (found["gradient"] @ a.values).real}, 1e-8
    )
    timed = {who: functools.partial(run, a.values) for who, run in contenders.items()}
    yield Row(name, race(timed, 2 * ROUNDS), is_cost=True)


TABLES = {
    "Smallest eigenpairs": smallest,
    "Gradient of eigenvalues": gradients,
    "Largest eigenpairs": largest,
}

if __name__ == "__main__":
    measure_all(__doc__, TABLES, GRID_SIDE)

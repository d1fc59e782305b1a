"""Sparse products and solves in double precision, against SciPy, CHOLMOD and JAX's own.

A kept factor is either the function that `factorized` returns, or the tensor that `cholesky`
returns with two calls of `triangular_solve`. For a gradient, conjugate gradients must iterate a
second time.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io
import scipy.sparse.linalg
from jax.experimental.sparse import BCOO, BCSR
from scipy.sparse import csr_array

import jsparse
from benchmarks import suitesparse
from benchmarks.arguments import parse_arguments
from benchmarks.results import Row, print_table
from benchmarks.timing import race, require_equal

GRID_SIDE = 500
ROUNDS = 5
CG_TOLERANCE = 1e-6

Measure = Callable[[str, csr_array], Iterator[Row]]


def matrices(paths: list[Path], side: int) -> Iterator[tuple[str, csr_array]]:
    for path in paths:
        yield path.name.split(".")[0], csr_array(scipy.io.mmread(path))
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    yield f"grid {side} x {side}", csr_array(scipy.sparse.kronsum(line, line))


def tensor_of(matrix: csr_array) -> jsparse.SparseTensor:
    """Prepared, since the peers get compressed rows too."""
    return jsparse.prepare(jsparse.SparseTensor.from_scipy(matrix))


def right_side(matrix: csr_array) -> np.ndarray:
    return matrix @ np.random.default_rng(0).standard_normal(matrix.shape[0])


def splu_at_its_best(columns: scipy.sparse.csc_array) -> Any:
    """For a positive definite matrix."""
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0}
    return scipy.sparse.linalg.splu(columns, **options, options={"SymmetricMode": True})


def products(name: str, matrix: csr_array) -> Iterator[Row]:
    a = tensor_of(matrix)
    plan = jsparse.plan_matmul(a, a)
    capacity = plan(a, a).capacity
    jitted = jax.jit(lambda a: jsparse.sparse_sparse_matmul(a, a, capacity=capacity))
    ours = {"eager": lambda: a @ a, "jit": lambda: jitted(a), "planned": lambda: plan(a, a)}
    expected = matrix @ matrix
    for kind, run in ours.items():
        if abs(run().to_scipy() - expected).max() > 1e-12 * abs(expected).max():
            raise AssertionError(f"The {kind} product differs from SciPy's")
    seconds = race(ours | {"SciPy": lambda: matrix @ matrix}, ROUNDS)
    for kind in ours:
        yield Row(f"{name}, {kind}", {"jsparse": seconds[kind], "SciPy": seconds["SciPy"]})


def direct_solves(name: str, matrix: csr_array) -> Iterator[Row]:
    a, b, columns = tensor_of(matrix), right_side(matrix), matrix.tocsc()
    analysis = jsparse.analyze_cholesky(a)
    solve = jax.jit(functools.partial(jsparse.solve, analysis=analysis))
    contenders = {
        "jsparse": functools.partial(solve, a, jnp.asarray(b)),
        "splu": lambda: splu_at_its_best(columns).solve(b),
    }
    if suitesparse.CHOLMOD:
        contenders["CHOLMOD"] = functools.partial(suitesparse.Cholmod(matrix).refactor_and_solve, b)
    solutions = {who: np.asarray(run()) for who, run in contenders.items()}
    require_equal({"b": b} | {who: matrix @ x for who, x in solutions.items()}, 1e-10)
    x = solutions["jsparse"]
    scale = scipy.sparse.linalg.norm(matrix, np.inf) * abs(x).max() + abs(b).max()
    note = f"backward error {abs(matrix @ x - b).max() / scale:.0e}"
    if suitesparse.AMD:
        reference = jsparse.analyze_cholesky(a, suitesparse.reference_amd(matrix))
        note += f", fill {analysis.factor_entries / reference.factor_entries:.3f} of AMD's"
    yield Row(name, race(contenders, ROUNDS), "CHOLMOD" if suitesparse.CHOLMOD else None, note)


def kept_factors(name: str, matrix: csr_array) -> Iterator[Row]:
    a, b = tensor_of(matrix), jnp.asarray(right_side(matrix))
    analysis, lu = jsparse.analyze_cholesky(a), splu_at_its_best(matrix.tocsc())

    @jax.jit
    def substitute(factor: jsparse.SparseTensor, order: jax.Array, b: jax.Array) -> jax.Array:
        half = jsparse.triangular_solve(factor, b[order])
        return b.at[order].set(jsparse.triangular_solve(factor, half, adjoint=True))

    factor, order = jsparse.cholesky(a, analysis=analysis), jnp.asarray(analysis.permutation)
    ours = {
        "factorized": functools.partial(jsparse.factorized(a, analysis=analysis), b),
        "cholesky": functools.partial(substitute, factor, order, b),
    }
    solve = jax.jit(functools.partial(jsparse.solve, analysis=analysis))
    peers = {"solve": lambda: solve(a, b), "splu": functools.partial(lu.solve, np.asarray(b))}
    products = {who: matrix @ np.asarray(run()) for who, run in (ours | peers).items()}
    require_equal({"b": b} | products, 1e-10)
    seconds = race(ours | peers, ROUNDS)
    for kind in ours:
        times = {"jsparse": seconds[kind]} | {peer: seconds[peer] for peer in peers}
        yield Row(f"{name}, {kind}", times, "solve")


def conjugate_gradients(name: str, matrix: csr_array) -> Iterator[Row]:
    @jax.jit
    def in_jax(a: BCOO | BCSR, inverse: jax.Array, b: jax.Array) -> jax.Array:
        return jax.scipy.sparse.linalg.cg(a.__matmul__, b, tol=CG_TOLERANCE, M=inverse.__mul__)[0]

    solve = jax.jit(functools.partial(jsparse.solve, method="cg", tol=CG_TOLERANCE))
    b, inverse = jnp.asarray(right_side(matrix)), jnp.asarray(1 / matrix.diagonal())
    contenders = {
        "jsparse": functools.partial(solve, tensor_of(matrix), b),
        "BCSR": functools.partial(in_jax, BCSR.from_scipy_sparse(matrix), inverse, b),
        "BCOO": functools.partial(in_jax, BCOO.from_scipy_sparse(matrix), inverse, b),
    }
    products = {who: matrix @ np.asarray(run()) for who, run in contenders.items()}
    require_equal({"b": b} | products, 100 * CG_TOLERANCE)
    yield Row(name, race(contenders, 3))


def gradients(name: str, matrix: csr_array) -> Iterator[Row]:
    a, b = tensor_of(matrix), jnp.asarray(right_side(matrix))
    methods: dict[str, dict[str, Any]] = {"Cholesky": {"analysis": jsparse.analyze_cholesky(a)}}
    if matrix.shape[0] < GRID_SIDE**2:  # These would take minutes there.
        methods |= {"LU": {}, "CG": {"method": "cg", "tol": CG_TOLERANCE}}
    scales = itertools.count(1.0, 2.0**-20)  # New values every time, so that no factor is reused.
    for method, options in methods.items():

        def loss(
            scale: float, a: jsparse.SparseTensor, values: jax.Array, options: Any = options
        ) -> Any:
            x = jsparse.solve(a.with_values(scale * values), b, **options)
            return jnp.vdot(x, b).real

        def timed(function: Callable[..., Any]) -> Callable[[], Any]:
            jitted = jax.jit(function)
            return lambda: jitted(next(scales), a, a.values)

        seconds = race({"gradient": timed(jax.value_and_grad(loss, 2)), "solve": timed(loss)}, 3)
        yield Row(f"{name}, {method}", seconds, is_cost=True)


TABLES = {
    "A @ A": products,
    "Refactor and solve": direct_solves,
    "A kept factor": kept_factors,
    "Conjugate gradients": conjugate_gradients,
    "Value and gradient of a solve": gradients,
}


def measure_all(description: str | None, tables: dict[str, Measure], grid_side: int) -> None:
    args = parse_arguments(description)
    jax.config.update("jax_enable_x64", True)
    inputs = dict(matrices(args.matrices, grid_side))
    for title, measure in tables.items():
        if names := [name for name in inputs if args.only in f"{title}: {name}"]:
            print_table(title, (row for name in names for row in measure(name, inputs[name])))


if __name__ == "__main__":
    if not (suitesparse.AMD and suitesparse.CHOLMOD):
        print("SuiteSparse is not installed, so CHOLMOD and reference AMD are left out.")
    measure_all(__doc__, TABLES, GRID_SIDE)

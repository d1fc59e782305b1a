"""Every public op of linear algebra under `jit`, `vmap` and both modes, and lowered for a TPU."""

import functools

import numpy as np
import pytest

import jsparse

from helpers import messy_tensor, random_values
from matrices import positive_definite, scrambled
from transforms import check_transforms

ON_THE_HOST = {"amd_ordering", "analyze_cholesky", "CholeskyAnalysis"}  # They read only a pattern.
MADE_BY_AN_OP = {"MatmulPlan"}
# Off the CPU these call back to the host, which `jax.export` refuses.
DIRECT = {"cholesky", "factorized", "logdet", "solve-cholesky", "solve-lu", "triangular_solve"}
# Their loops follow the data: until a solver has converged, or through all the scalar products.
LOOP_UNTIL_DONE = {"lstsq", "plan_matmul", "solve-bicgstab", "sparse_sparse_matmul"}


def any_pattern(rng):
    a = messy_tensor(rng, (4, 4))
    return (a.with_values(np.abs(a.values) + 0.5),)


def table(fixed):
    """For each op: a function, and what makes its arguments. `fixed` is positive definite."""
    nan, analysis = {"on_error": "nan"}, jsparse.analyze_cholesky(fixed)

    def scaled(rng):
        return (fixed.with_values(fixed.values * np.float32(rng.uniform(1, 2))),)

    def system(rng):
        return *scaled(rng), random_values(rng, 4)

    def solve(**options):
        return functools.partial(jsparse.solve, **nan, **options)

    def solve_by_cholesky(scales, b):  # The matrix must stay symmetric as its values move.
        rows, cols = fixed.indices.T
        factors = (1 + scales[rows] ** 2) * (1 + scales[cols] ** 2)
        a = fixed.with_values(factors * np.nan_to_num(fixed.values))
        return jsparse.solve(a, b, analysis=analysis, **nan)

    return {
        "block_array": (lambda a: jsparse.block_array([[a, None], [a, a]]), any_pattern),
        "block_diag": (lambda a, b: jsparse.block_diag([a, b]), system),
        "cholesky": (functools.partial(jsparse.cholesky, analysis=analysis, **nan), scaled),
        "diagonal": (jsparse.diagonal, any_pattern),
        "diags": (lambda x: jsparse.diags(x, 1), lambda rng: (random_values(rng, 3),)),
        "eigsh": (lambda a: jsparse.eigsh(a, 2, **nan), scaled),
        "factorized": (lambda a, b: jsparse.factorized(a, **nan)(b), system),
        "lstsq": (functools.partial(jsparse.lstsq, **nan), system),
        "kron": (lambda a: jsparse.kron(a, jsparse.to_dense(a)), any_pattern),
        "logdet": (functools.partial(jsparse.logdet, analysis=analysis, **nan), scaled),
        "normalize_adjacency": (lambda a: jsparse.normalize_adjacency(a, **nan), any_pattern),
        "plan_matmul": (lambda a: jsparse.plan_matmul(fixed, fixed)(a, a, **nan), scaled),
        "solve-bicgstab": (solve(method="bicgstab", tol=1e-6), system),
        "solve-cholesky": (solve_by_cholesky, lambda rng: tuple(random_values(rng, (2, 4)))),
        "solve-lu": (solve(), system),
        "sparse_sparse_matmul": (lambda a: a @ a, any_pattern),
        "triangular_solve": (functools.partial(jsparse.triangular_solve, **nan), system),
        "tril": (jsparse.tril, any_pattern),
        "triu": (jsparse.triu, any_pattern),
    }


CASES = [
    *sorted(DIRECT),
    *("block_array", "block_diag", "kron"),
    *("diagonal", "diags", "normalize_adjacency", "plan_matmul", "solve-bicgstab"),
    *("eigsh", "lstsq", "sparse_sparse_matmul", "tril", "triu"),
]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", CASES)
def test_transforms(rng, name):
    function, make = table(scrambled(rng, positive_definite(rng, 4, 1, np.float32)))[name]
    check_transforms(
        function,
        [make(rng), make(rng)],
        rng,
        lowers_for_tpu=name not in DIRECT,
        loops_follow_data=name in LOOP_UNTIL_DONE,
    )


def test_every_public_name_is_covered():
    covered = {name.split("-")[0] for name in CASES} | ON_THE_HOST | MADE_BY_AN_OP
    assert covered == set(jsparse.ops.linalg.__all__)

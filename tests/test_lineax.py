import jax
import numpy as np
import pytest

from helpers import assert_close, random_values
from matrices import densify, positive_definite, scrambled

lineax = pytest.importorskip("lineax")
from jsparse.lineax import SparseLinearOperator  # noqa: E402

pytestmark = pytest.mark.promotes


@pytest.mark.parametrize(
    ("solver", "tags", "columns"),
    [
        (lineax.CG(1e-12, 1e-12), lineax.positive_semidefinite_tag, 8),
        pytest.param(lineax.LSMR(1e-12, 1e-12), (), 5, marks=pytest.mark.slow),
    ],
    ids=["CG", "LSMR"],
)
def test_solutions_and_gradients_are_those_of_the_dense_operator(rng, x64, solver, tags, columns):
    a = scrambled(rng, positive_definite(rng, 8, 0.5, np.complex128)[:, :columns].copy())
    b = random_values(rng, 8, np.complex128)

    def sparse(values):
        operator = SparseLinearOperator(a.with_values(values), tags)
        return abs(lineax.linear_solve(operator, b, solver).value).sum()

    def dense(values):
        return abs(jax.numpy.linalg.pinv(densify(a.with_values(values))) @ b).sum()

    assert_close(*(jax.jit(jax.value_and_grad(f))(a.values) for f in (sparse, dense)), 1e-8)


def test_it_answers_lineax_as_a_dense_operator_does(rng):
    dense = np.tril(random_values(rng, (4, 4), np.complex64))
    ours = SparseLinearOperator(scrambled(rng, dense), lineax.lower_triangular_tag)
    assert lineax.is_upper_triangular(ours.T) and not lineax.is_upper_triangular(ours)
    assert_close(lineax.conj(ours.T).as_matrix(), dense.conj().T)
    assert_close(lineax.tridiagonal(ours), tuple(np.diagonal(dense, k) for k in (0, -1, 1)))
    with pytest.raises(ValueError, match="must have two axes"):
        SparseLinearOperator(scrambled(rng, dense[0]))

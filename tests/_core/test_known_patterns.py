import jax
import numpy as np
import pytest

import jsparse

from helpers import assert_close

pytestmark = pytest.mark.promotes
FREE, ONES = np.array([0, 1, 3]), np.ones(3, np.float32)
K = 2.5 * np.eye(4) - np.eye(4, k=1) - 2 * np.eye(4, k=-1)
EXPECTED = np.linalg.solve((K.T @ K + np.eye(4))[FREE][:, FREE], ONES)


@pytest.fixture
def k():
    return jsparse.SparseTensor(np.argwhere(K), np.float32(K[K != 0]), K.shape)


def assemble(k):
    return jsparse.prepare(jsparse.coalesce(k.T @ k + jsparse.eye(4))[FREE][:, FREE])


def test_a_matrix_that_is_assembled_under_jit_can_be_factored(k):
    @jax.jit
    def solution(values):
        return jsparse.solve(assemble(k.with_values(values)), ONES, positive_definite=True)

    assert_close(solution(k.values), EXPECTED)


def test_the_advice_for_traced_indices_works(k):
    with pytest.raises(TypeError, match=r"outside jit.*analyze_cholesky"):
        jax.eval_shape(lambda k: jsparse.solve(assemble(k), ONES, positive_definite=True), k)
    analysis = jsparse.analyze_cholesky(assemble(k))
    solution = jax.jit(lambda k: jsparse.solve(assemble(k), ONES, analysis=analysis))
    assert_close(solution(k), EXPECTED)

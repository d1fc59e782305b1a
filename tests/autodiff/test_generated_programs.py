"""`jsparse.grad` equals `jax.grad`, and outside `jit` compiles no more often."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jsparse

from autodiff.programs import random_program, scanned
from compilations import count_compilations
from helpers import assert_close, dense_of

pytestmark = pytest.mark.promotes

TABLE = np.arange(1, 7, dtype=np.float32)


def as_it_is(function):
    return function


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    ("seed", "transform"), [(x, as_it_is if x in (4, 8, 12, 16) else jax.jit) for x in range(20)]
)
def test_gradients_equal_those_of_jax(seed, transform):
    rng = np.random.default_rng(seed)
    program = random_program(rng)
    arguments = program.arguments(rng)
    ours, theirs = (transform(x.grad(program.loss))(*arguments) for x in (jsparse, jax))
    assert isinstance(ours["table"], jsparse.IndexedSlices) or not program.is_sparse
    for name, expected in theirs.items():
        assert ours[name].dtype == expected.dtype
        actual, expected = (np.asarray(x, np.float64) for x in (dense_of(ours[name]), expected))
        is_finite = np.isfinite(expected)  # JAX's sums in float16 may overflow where ours do not.
        np.testing.assert_allclose(actual[is_finite], expected[is_finite], rtol=2**-7)


@pytest.mark.parametrize("transform", [as_it_is, jax.jit])
@pytest.mark.parametrize(
    "read",
    [
        lambda t: t[np.uint32(2**32 - 1)],
        lambda t: (2 * t[1:])[np.uint32(2**31 + 1)],
        lambda t: t[np.array([2**32 - 1, 1], np.uint32)],
        lambda t: jnp.take(t, np.array([2**32 - 1, 1], np.uint32), mode="clip"),
    ],
)
def test_unsigned_ids_beyond_int32(read, transform):
    ours, theirs = (transform(x.grad(lambda t: read(t).sum()))(TABLE) for x in (jsparse, jax))
    assert_close(ours, theirs, 0)


@pytest.mark.parametrize(("row", "is_bad"), [(2, False), (3, True)])
def test_checkify_reports_an_id_beyond_a_slice(row, is_bad):
    grad = jax.jit(jsparse.grad(lambda t, ids: t[1:4][ids].sum()))
    error, gradient = checkify.checkify(grad, checkify.index_checks)(TABLE, np.array([row]))
    assert ("index 3 is out of bounds for axis 0 with size 3" in str(error.get())) == is_bad
    assert (error.get() is None) != is_bad
    assert_close(gradient, np.eye(6)[3] * (not is_bad))


def test_casts_around_a_while_loop_and_inside_a_branch():
    def loss(table, ids):
        half = lax.stop_gradient((table / 3).astype(jnp.bfloat16))
        found = lax.while_loop(lambda i: half[i] < 1, lambda i: i + 1, 0)
        read = lambda: (table.astype(np.float16)[ids] ** 2).sum()  # noqa: E731
        return table[found] + lax.cond(found > 0, read, lambda: np.float16(0))

    gradient = jax.jit(jsparse.grad(loss, require_sparse=True))(TABLE, np.array([4, 4]))
    assert_close(gradient, np.array([0, 0, 1, 0, 20, 0]))


def test_a_call_that_gives_a_scalar_gradient_beside_the_rows():
    loss = jax.jit(lambda scale, table: scale * table[np.array([2, 2])].sum())
    of_scale, of_table = jsparse.grad(loss, (0, 1))(0.5, TABLE)
    assert of_scale == 6 and isinstance(of_table, jsparse.IndexedSlices)
    assert_close(of_table, np.eye(6)[2])


def score(table, ids):
    return (table[ids] ** 2).sum()


def looped(table, ids):
    return scanned(lambda own: score(table, own), ids)


@pytest.mark.parametrize("loss", [jax.checkpoint(score), jax.jit(looped), jax.checkpoint(looped)])
def test_a_second_call_outside_jit_compiles_nothing(loss):
    table = jnp.asarray(TABLE)
    jsparse.grad(loss)(table, jnp.array([[0], [1]]))
    ids = jnp.array([[4], [4]])
    with count_compilations() as compilations:
        gradient = jsparse.grad(loss)(table, ids)
    assert compilations == []
    assert_close(gradient, 20 * np.eye(6)[4])

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jsparse
from jsparse import train

from helpers import assert_close, random_values
from train.optimizers import messy_slices

pytestmark = pytest.mark.promotes

ADAM = train.adam(0.1)


def assert_reads_the_dense_average(make, decay, rng, dtype=np.float32, place=lambda x: x):
    ema = train.ema(decay)
    tx = make(ema)
    params = {"table": random_values(rng, (8, 2), dtype), "w": random_values(rng, ())}
    params = place(jax.tree.map(jnp.asarray, params))
    state, expected = tx.init(params), jax.tree.map(lambda x: np.asarray(x, np.float64), params)

    @jax.jit
    def step(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(6):
        grads = {"table": messy_slices(rng, (8, 2), dtype), "w": random_values(rng, ())}
        params, state = step(grads, state, params)
        expected = jax.tree.map(
            lambda mean, x: decay * mean + (1 - decay) * np.asarray(x, np.float64), expected, params
        )
        average = ema.read(state, params)
        assert average["table"].dtype == dtype
        assert_close(average, expected, 1e-5 if dtype == np.float32 else 2**-8)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("make", "decay"),
    [
        (lambda ema: optax.chain(ADAM, ema), 0.7),
        (lambda ema: optax.chain(ema, ADAM), 0.0),
        (lambda ema: train.lazy(optax.chain(optax.adam(0.1), ema)), 0.7),
        (lambda ema: optax.chain(train.multi_steps(ADAM, 2, capacity=6), ema), 0.7),
    ],
    ids=["last", "first", "inside lazy", "after multi_steps"],
)
@pytest.mark.parametrize("implementation", ["xla", None], indirect=True)
def test_it_is_exact_when_read(make, decay, implementation, rng):
    assert_reads_the_dense_average(make, decay, rng)


def test_a_narrow_table_is_averaged_in_float32(rng):
    assert_reads_the_dense_average(lambda ema: optax.chain(ADAM, ema), 0.999, rng, jnp.bfloat16)


def test_on_a_mesh(rng):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,))):
        assert_reads_the_dense_average(
            lambda ema: optax.chain(ADAM, ema),
            0.7,
            rng,
            place=lambda x: jax.device_put(x, {"table": P("x"), "w": P()}),
        )


def test_bad_arguments_are_refused():
    ema, table = train.ema(0.5), jnp.ones(3)
    with pytest.raises(ValueError, match="`decay` is 2"):
        train.ema(2)
    with pytest.raises(ValueError, match="`params` is None"):
        ema.update(jsparse.IndexedSlices([1.0], [0], (3,)), ema.init(table))
    with pytest.raises(ValueError, match="states of 0 averages"):
        ema.read(ADAM.init(table), table)

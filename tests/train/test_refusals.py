"""Steps that would be wrong in silence raise, and the remedy in the message works."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsparse
from jsparse import train

from compilations import count_compilations
from helpers import assert_close

pytestmark = pytest.mark.promotes


def row_one(dtype=np.float32):
    return jsparse.IndexedSlices(jnp.ones(1, dtype), [1], (3,))


def step(tx, grads, params):
    return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "run",
    [
        lambda g, p: train.sgd(1.0).apply(g, train.sgd(1.0).init(p), p),
        lambda g, p: step(train.adam(1.0), g, p),
        lambda g, p: step(train.lazy(optax.sgd(1.0)), g, p),
        lambda g, p: step(train.multi_steps(train.sgd(1.0), 2, capacity=None), g, p),
        lambda g, p: train.apply_updates(p, g),
    ],
)
def test_a_table_of_integers_cannot_train(run, is_sparse):
    grads = {"table": row_one() if is_sparse else jnp.ones(3)}
    with pytest.raises(TypeError, match=r"`params\['table'\]` has dtype int8.*as floats"):
        jax.eval_shape(run, grads, {"table": jnp.ones(3, np.int8)})


@pytest.mark.parametrize("tx", [train.sgd(1.0), train.adam(1.0), train.lazy(optax.sgd(1.0))])
def test_a_table_of_integers_cannot_train_where_update_does_not_see_it(tx):
    def run(table):
        return optax.apply_updates(table, tx.update(row_one(), tx.init(table))[0])

    with pytest.raises((TypeError, ValueError), match="as floats"):
        jax.eval_shape(run, jnp.ones(3, np.int8))


def test_other_slices_can_be_added_to_integers():
    assert (jnp.ones(3, np.int8) + row_one() / 2).tolist() == [1, 1.5, 1]


def test_the_dense_side_of_combined_refuses_what_the_sparse_side_does():
    def run(dense, dtype):
        grads, params = [row_one(), jnp.ones(3)], [jnp.ones(3), jnp.ones(3, dtype)]
        return step(train.Combined(train.sgd(1.0), dense, grads), grads, params)

    with pytest.raises(TypeError, match=r"`params\[1\]` has dtype int8"):
        run(optax.sgd(1.0), np.int8)
    with pytest.raises(ValueError, match="`b2` is 1 in bfloat16"):
        run(optax.inject_hyperparams(optax.adam)(0.25), jnp.bfloat16)


@pytest.mark.parametrize("tx", [train.sgd(1.0), train.lazy(optax.sgd(1.0))])
def test_a_table_of_integers_stays_without_a_gradient(tx):
    params = {"table": jnp.ones(3, np.int8), "w": jnp.ones(3)}
    new, _ = tx.apply({"table": None, "w": row_one()}, tx.init(params), params)
    assert_close(new, {"table": np.ones(3), "w": np.array([1, 0, 1])})


def test_an_accumulator_refuses_slices_of_integers():
    with pytest.raises(TypeError, match="float values"):
        train.Accumulator(2).init(row_one(np.int32))


INJECTED = {
    "ours": lambda **options: optax.inject_hyperparams(train.adam, **options),
    "lazy": lambda **options: (
        lambda **settings: train.lazy(
            optax.chain(optax.inject_hyperparams(optax.adam, **options)(**settings))
        )
    ),
}


@pytest.mark.parametrize("name", INJECTED)
@pytest.mark.parametrize(("dtype", "b2"), [(jnp.bfloat16, 0.999), (np.float16, 0.9999)])
def test_a_rate_that_rounds_to_one(name, dtype, b2):
    table, settings = jnp.ones(3, dtype), {"learning_rate": 0.25, "b2": b2, "eps": 1e-4}
    with pytest.raises(ValueError, match=r"`b2` is 1 in b?float16.*hyperparam_dtype"):
        INJECTED[name]()(**settings).init(table)
    tx = INJECTED[name](hyperparam_dtype=jnp.float32)(**settings)
    assert step(tx, row_one(dtype), table).tolist() == [1, 0.75, 1]


@pytest.mark.parametrize("name", INJECTED)
def test_a_rate_that_rounds_to_one_under_jit(name):
    def run(b2):
        tx = INJECTED[name]()(learning_rate=0.25, b2=b2)
        return step(tx, row_one(jnp.bfloat16), jnp.ones(3, jnp.bfloat16))

    assert jax.jit(run)(0.5).tolist() == [1, 0.75, 1]
    with pytest.raises(Exception, match="`b2` is 1 in bfloat16"):
        jax.jit(run)(0.999).block_until_ready()


def test_other_settings_that_were_rounded():
    with pytest.raises(ValueError, match="`decay` is 1 in bfloat16"):
        optax.inject_hyperparams(train.ema)(0.999).init(jnp.ones(3, jnp.bfloat16))
    with pytest.warns(RuntimeWarning, match="`eps` is 0 in float16"):
        optax.inject_hyperparams(train.rmsprop)(0.1).init(jnp.ones(3, np.float16))


def test_injected_settings_compile_once_outside_jit():
    tx, table, grads = optax.inject_hyperparams(train.sgd)(0.5), jnp.ones(3), row_one()
    _, state = tx.update(grads, tx.init(table), table)
    state.hyperparams["learning_rate"] = jnp.float32(0.25)
    with count_compilations() as compilations:
        updates, _ = tx.update(grads, state, table)
    assert compilations == []
    assert_close(updates, np.array([0, -0.25, 0]))


@pytest.mark.parametrize(
    "later", [train.multi_steps(train.sgd(1.0), 2, capacity=2), train.sgd(1.0, lazy=False)]
)
def test_an_average_cannot_come_before_a_step_that_moves_other_rows(later):
    between = train.lazy(optax.clip(1.0))
    tx = optax.chain(train.ema(0.5), train.clip_by_global_norm(1.0), between, later)
    with pytest.raises(ValueError, match="Put ema last"):
        jax.eval_shape(lambda: step(tx, row_one(), jnp.ones(3)))


def squashing(w, g, state, step):
    return w - jnp.tanh(g), state


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize(
    "tx",
    [
        train.Optimizer(squashing, {}, 1.0),
        train.Optimizer(lambda w, g, state, _: (w - g, state), {"n": train.Slot(dtype="int32")}, 1),
        train.lazy(optax.stateless_with_tree_map(lambda g, _: jnp.tanh(g))),
    ],
)
def test_forced_native_refuses_a_rule_that_it_cannot_run(tx, implementation):
    table = jnp.ones(3)
    for run in tx.apply, tx.update:
        with pytest.raises(RuntimeError, match="'native' cannot run this optimiser's rule"):
            jax.jit(run).lower(row_one(), tx.init(table), table)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse.train import Accumulator

from helpers import assert_close, dense_of, random_values
from train.optimizers import loss_fn, messy_slices, model_and_batches, run, touched


def accumulate(accumulator, gradients):
    state = accumulator.init(gradients[0])
    for grads in gradients:
        state = accumulator.add(grads, state)
    return state


def one_row(value, row=1):
    return jsparse.IndexedSlices([value], [row], (3,))


@pytest.mark.sweep(2)
def test_micro_batches_make_one_step(implementation):
    accumulator = Accumulator(1, "sum")
    grads, _ = accumulator.take(accumulate(accumulator, [one_row(1.0), one_row(2.0)]))
    table, _ = run(jsparse.train.adagrad(1.0, 16.0, eps=0.0), jnp.ones(3), [grads])
    assert_close(table, np.array([1, 0.4, 1]))


def test_mean_divides_each_row_by_the_gradients_that_touched_it(implementation, rng):
    accumulator = Accumulator({"table": 1000, "w": 0})
    add, take = jax.jit(accumulator.add, donate_argnums=1), jax.jit(accumulator.take)
    state = None
    for step, count in enumerate([4, 2]):
        gradients = [
            {"table": messy_slices(rng, (7, 2)), "w": random_values(rng, 3)} for _ in range(count)
        ]
        state = accumulator.init(gradients[0]) if state is None else state
        for grads in gradients:
            state = add(grads, state)
        assert (state.step, state.count) == (step, count)
        mean, state = take(state)
        counts = sum(touched(x["table"]).astype(int) for x in gradients)
        rows = sum(dense_of(x["table"]) for x in gradients) / np.maximum(counts, 1)[:, None]
        assert_close(mean, {"table": rows, "w": sum(x["w"] for x in gradients) / count})
        np.testing.assert_array_equal(touched(mean["table"]), counts > 0)
    nothing, _ = take(state)
    assert not touched(nothing["table"]).any()
    assert_close(nothing["w"], np.zeros(3))


def test_sum_in_a_scan_is_the_gradient_of_the_whole_batch(rng):
    params, batches = model_and_batches(rng)
    accumulator, grad_fn = Accumulator(11, "sum", on_error="nan"), jsparse.grad(loss_fn)
    batches = jnp.minimum(batches, 10)
    state, _ = jax.lax.scan(
        lambda state, ids: (accumulator.add(grad_fn(params, ids), state), None),
        accumulator.init(jax.eval_shape(grad_fn, params, batches[0])),
        batches,
    )
    whole = jax.jit(jax.grad(lambda params: 4 * loss_fn(params, batches.reshape(8, 3))))
    assert_close(accumulator.take(state)[0], whole(params))


def test_stale_gradients_are_dropped():
    def grads(value, row):
        return {"table": one_row(value, row), "w": np.float32(value)}

    accumulator = Accumulator(1)
    _, state = accumulator.take(accumulator.init(grads(0.0, 0)))
    add = jax.jit(accumulator.add)
    for value, row, step in [(2.0, 1, 1), (np.nan, 1, 0), (7.0, 2, 0), (4.0, 1, 5)]:
        state = add(grads(value, row), state, step)
    assert state.count == 2
    assert_close(accumulator.take(state)[0], {"table": np.array([0, 3, 0]), "w": np.array(3)})


def test_narrow_floats_are_summed_in_float32():
    values = [jnp.array([x], jnp.bfloat16) for x in (256, 1)]
    gradients = [(jsparse.IndexedSlices(x, [0], (1,)), x, jnp.arange(2)) for x in values]
    sums = accumulate(Accumulator(1), gradients).sums
    assert_close(sums, (np.array([257]), np.array([257]), None))


def test_rows_that_do_not_fit():
    gradients = [one_row(1.0, 2), one_row(2.0, 0)]
    with pytest.raises(ValueError, match="touches 2 rows, but `capacity` is 1"):
        accumulate(Accumulator(1), gradients)
    with pytest.raises(Exception, match="capacity=2 or more"):
        jax.block_until_ready(jax.jit(lambda x: accumulate(Accumulator(1), x))(gradients))
    poisoned = accumulate(Accumulator(1, on_error="nan"), [*gradients, one_row(1.0, 0)])
    assert np.isnan(poisoned.sums.values).all()
    assert_close(accumulate(Accumulator(1, on_error="drop"), gradients).sums, np.array([2, 0, 0]))


def test_bad_arguments_are_refused():
    for arguments, message in [((-1,), "negative"), ((None,), "integer"), ((1, "max"), "one of")]:
        with pytest.raises((TypeError, ValueError), match=message):
            Accumulator(*arguments)
    with pytest.raises(TypeError, match="is dense"):
        accumulate(Accumulator(1), [one_row(1.0), jnp.ones(3)])
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        accumulate(Accumulator(1), [one_row(1.0), jsparse.IndexedSlices([1.0], [1], (4,))])

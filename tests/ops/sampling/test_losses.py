import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jsparse

from helpers import assert_close, random_values
from lowering import lowered_for_tpu

CLASSES, DIM = 30, 5
LABELS = np.array([[1, 4], [7, 7], [29, -1], [-1, -1]], np.int32)
SAMPLED = np.array([4, 0, 29, 11, -1], np.int32)
LOSSES = ["sampled_softmax_loss", "nce_loss"]


@pytest.fixture
def arrays(rng):
    return [random_values(rng, shape) for shape in [(CLASSES, DIM), CLASSES, (len(LABELS), DIM)]]


@pytest.fixture
def drawn(rng):
    counts = [rng.uniform(0.1, 1, x.shape).astype(np.float32) for x in (LABELS, SAMPLED)]
    return jsparse.Candidates(SAMPLED, *counts)


def one_example_at_a_time(name, weights, biases, inputs, drawn, remove_hits):
    losses = np.zeros(len(LABELS))
    for i, logits in enumerate(inputs.astype(float) @ weights.T + biases):
        is_label = LABELS[i] >= 0
        if not is_label.any():
            continue
        is_noise = (SAMPLED >= 0) & ~(remove_hits & np.isin(SAMPLED, LABELS[i]))
        true = (logits[LABELS[i]] - np.log(drawn.true_expected_count[i]))[is_label]
        noise = (logits[SAMPLED] - np.log(drawn.sampled_expected_count))[is_noise]
        if name == "nce_loss":
            losses[i] = np.logaddexp(0, np.r_[true, noise]).sum() - true.mean()
        else:
            losses[i] = scipy.special.logsumexp(np.r_[true, noise]) - true.mean()
    return losses


@pytest.mark.parametrize("remove_hits", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_values_and_sparse_gradients(name, remove_hits, arrays, drawn, rng):
    def total(weights, biases, inputs):
        arguments = (weights, biases, LABELS, inputs, len(SAMPLED), CLASSES, 2, drawn, remove_hits)
        losses = getattr(jsparse, name)(*arguments)
        return losses.sum(), losses

    differentiated = jsparse.grad(total, (0, 1, 2), True, require_sparse=(True, True, False))
    grads, losses = jax.jit(differentiated)(*arrays)
    assert_close(losses, one_example_at_a_time(name, *arrays, drawn, remove_hits))

    def nudged(which, step):
        moved = [x + step if i == which else x for i, x in enumerate(arrays)]
        return one_example_at_a_time(name, *moved, drawn, remove_hits).sum()

    for i, grad in enumerate([*map(jsparse.to_dense, grads[:2]), grads[2]]):
        step = 1e-5 * rng.standard_normal(grad.shape)
        slope = (nudged(i, step) - nudged(i, -step)) / 2e-5
        assert_close((np.asarray(grad) * step).sum() / 1e-5, slope, 1e-4)


@pytest.mark.promotes
@pytest.mark.parametrize("name", LOSSES)
def test_against_tensorflow(name, arrays):
    tf = pytest.importorskip("tensorflow")
    weights, biases, inputs = arrays
    labels = np.array([[0, 4], [1, 2], [29, 3], [0, 1]])
    drawn = tf.random.log_uniform_candidate_sampler(labels, 2, 9, True, CLASSES, seed=1)
    arguments = (weights, biases, labels, inputs, 9, CLASSES, 2)
    ours = getattr(jsparse, name)(*arguments, [x.numpy() for x in drawn])
    assert_close(ours, getattr(tf.nn, name)(*map(tf.constant, arguments[:4]), 9, CLASSES, 2, drawn))


def test_sampling_every_class_gives_the_full_softmax(arrays):
    weights, _, inputs = (x.astype(jnp.bfloat16) for x in arrays)
    labels = np.array([3, 0, 29, CLASSES], np.int32)
    everything = (np.arange(CLASSES), np.ones(4), np.ones(CLASSES))

    @jax.jit
    def loss(labels):
        arguments = (weights, None, labels, inputs, CLASSES, CLASSES, 1, everything)
        return jsparse.sampled_softmax_loss(*arguments)

    logits = inputs.astype(float) @ weights.astype(float).T
    expected = -scipy.special.log_softmax(logits, axis=1)[np.arange(3), labels[:3]]
    assert loss(labels).dtype == np.float32
    assert_close(loss(labels), np.r_[expected, 0])


def test_sharded_classes_and_batch(arrays):
    def loss(weights, biases, inputs, labels):
        drawn, _ = jsparse.learned_unigram_candidate_sampler(
            labels, 2, 5, False, CLASSES, unigrams=np.ones(CLASSES), key=jax.random.key(0)
        )
        return jsparse.sampled_softmax_loss(
            weights, biases, labels, inputs, 5, CLASSES, 2, drawn
        ).sum()

    both = jax.jit(jsparse.value_and_grad(loss, (0, 1), require_sparse=True))
    expected = both(*arrays, LABELS)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        assert_close(both(*jax.device_put((*arrays, LABELS), jax.P("x"))), expected)


def training_step(name, classes):
    """The step, with the types of its arguments."""
    opt = jsparse.train.adagrad(0.1)

    def step(params, state, labels, inputs, key):
        def loss_fn(params):
            return getattr(jsparse, name)(*params, labels, inputs, 16, classes, key=key).mean()

        return opt.apply(jsparse.grad(loss_fn)(params), state, params)

    params = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(classes, 8), (classes,)]]
    batch = (np.zeros(4, np.int32), np.zeros((4, 8), np.float32), jax.random.key(0))
    return jax.jit(step, donate_argnums=(0, 1)), (params, jax.eval_shape(opt.init, params), *batch)


@pytest.mark.sweep(2)
def test_no_temporary_grows_with_the_number_of_classes(implementation):
    step, arguments = training_step("sampled_softmax_loss", 10**6)
    assert step.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 10**5


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", LOSSES)
def test_lowers_for_tpu(name):
    step, arguments = training_step(name, 10**6)
    assert "scatter" in lowered_for_tpu(step, *arguments, loops_follow_data=True)


def test_accidental_hits():
    sampled = np.array([7, 4, -1, 7], np.int32)
    indices, ids, weights = jsparse.compute_accidental_hits(LABELS, sampled, 2)
    assert (indices.tolist(), ids.tolist()) == ([0, 1, 1], [1, 0, 3])
    assert weights.tolist() == [np.finfo(np.float32).min] * 3

    padded = jax.jit(lambda x: jsparse.compute_accidental_hits(x, sampled, 2, capacity=4))(LABELS)
    assert [x.tolist() for x in padded] == [[0, 1, 1, -1], [1, 0, 3, -1], [*weights.tolist(), 0]]
    with pytest.raises(ValueError, match="capacity=3"):
        jsparse.compute_accidental_hits(LABELS, sampled, 2, capacity=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": np.zeros((DIM, CLASSES))}, "transpose"),
        ({"biases": np.zeros(3)}, "`biases` has shape"),
        ({"inputs": np.zeros((3, DIM))}, "`inputs` has shape"),
        ({"num_true": 1}, "`labels` has shape"),
        ({"num_sampled": 4}, "`sampled_values` has the shapes"),
        ({"sampled_values": None}, "random `key`"),
    ],
)
def test_bad_arguments(change, message, arrays, drawn):
    arguments = dict(zip(["weights", "biases", "inputs"], arrays, strict=True), labels=LABELS)
    arguments.update(num_sampled=5, num_classes=CLASSES, num_true=2, sampled_values=drawn)
    with pytest.raises(ValueError, match=message):
        jsparse.nce_loss(**{**arguments, **change})

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsparse

from helpers import assert_close, dense_of, random_values
from train.optimizers import NAMES, make, messy_slices, run, touched

# The definitions of TensorFlow's ops and of FBGEMM, in NumPy. Each updates `s`, a row's state.


def sgd(w, g, s, lr, t, momentum=0.0, nesterov=False):
    s["m"] = momentum * s["m"] + g
    return w - lr * (g + momentum * s["m"] if nesterov else s["m"])


def keras_momentum(w, g, s, lr, t, momentum=0.9, nesterov=False):
    s["v"] = momentum * s["v"] - lr * g
    return w + (momentum * s["v"] - lr * g if nesterov else s["v"])


def proximal_sgd(w, g, s, lr, t, l1, l2):
    moved = w - lr * g
    return np.sign(moved) * np.maximum(np.abs(moved) - lr * l1, 0) / (1 + lr * l2)


def adagrad(w, g, s, lr, t, initial_accumulator_value, eps):
    s["n"] += g**2
    return w - lr * g / (np.sqrt(initial_accumulator_value + s["n"]) + eps)


def rowwise_adagrad(w, g, s, lr, t, initial_accumulator_value, eps):
    s["n"] += np.mean(g**2)
    return w - lr * g / (np.sqrt(initial_accumulator_value + s["n"]) + eps)


def proximal_adagrad(w, g, s, lr, t, l1, l2):
    s["n"] += g**2
    return proximal_sgd(w, g, s, lr / np.sqrt(0.1 + s["n"]), t, l1, l2)


def adagrad_da(w, g, s, lr, t, l1, l2):
    s["z"] += g
    s["n"] += g**2
    excess = np.maximum(np.abs(s["z"]) / t - l1, 0)
    return -np.sign(s["z"]) * excess / (l2 + np.sqrt(0.1 + s["n"]) / (t * lr))


def ftrl(w, g, s, lr, t, l1, l2, l2_shrinkage=0.0, beta=0.0, learning_rate_power=-0.5, **flag):
    old, new = ((0.1 + n) ** -learning_rate_power for n in (s["n"], s["n"] + g**2))
    scale = lr if flag.get("multiply_linear_by_learning_rate") else 1
    s["n"] += g**2
    s["z"] += scale * (g + 2 * l2_shrinkage * w - (new - old) / lr * w)
    z = s["z"] / scale
    return np.where(np.abs(z) > l1, (l1 * np.sign(z) - z) / ((new + beta) / lr + 2 * l2), 0)


def adadelta(w, g, s, lr, t, rho, eps):
    s["n"] = rho * s["n"] + (1 - rho) * g**2
    delta = g * np.sqrt((s["d"] + eps) / (s["n"] + eps))
    s["d"] = rho * s["d"] + (1 - rho) * delta**2
    return w - lr * delta


def rmsprop(w, g, s, lr, t, eps, initial_scale=0.0, centered=False, momentum=0.0):
    s["n"] = 0.9 * s.get("n", initial_scale) + 0.1 * g**2
    s["m"] = 0.9 * s["m"] + 0.1 * g
    s["v"] = momentum * s["v"] + lr * g / np.sqrt(s["n"] - centered * s["m"] ** 2 + eps)
    return w - s["v"]


def adam(w, g, s, lr, t, b2, eps, weight_decay=0.0, keeps_largest=False):
    s["m"] = 0.9 * s["m"] + 0.1 * g
    s["n"] = b2 * s["n"] + (1 - b2) * g**2
    s["v"] = np.maximum(s["n"] / (1 - b2**t), keeps_largest * s["v"])
    return w - lr * (s["m"] / (1 - 0.9**t) / (np.sqrt(s["v"]) + eps) + weight_decay * w)


def amsgrad(*args, **settings):
    return adam(*args, **settings, keeps_largest=True)


adamw = adam
PENALTIES = {"l1": 0.3, "l2": 0.2}
CASES = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.8, "nesterov": True}),
    ("keras_momentum", {}),
    ("keras_momentum", {"momentum": 0.6, "nesterov": True}),
    ("proximal_sgd", PENALTIES),
    ("adagrad", {"initial_accumulator_value": 0.3, "eps": 0.1}),
    ("rowwise_adagrad", {"initial_accumulator_value": 0.3, "eps": 0.1}),
    ("proximal_adagrad", PENALTIES),
    ("adagrad_da", PENALTIES),
    ("ftrl", {**PENALTIES, "l2_shrinkage": 0.1, "beta": 0.5}),
    ("ftrl", {**PENALTIES, "learning_rate_power": -0.3, "multiply_linear_by_learning_rate": True}),
    ("adadelta", {"rho": 0.7, "eps": 0.1}),
    ("rmsprop", {"eps": 0.1, "initial_scale": 1.0}),
    ("rmsprop", {"eps": 0.1, "centered": True, "momentum": 0.5}),
    ("adam", {"b2": 0.5, "eps": 0.1}),
    ("adamw", {"b2": 0.5, "eps": 0.1, "weight_decay": 0.3}),
    ("amsgrad", {"b2": 0.5, "eps": 0.1}),
]


def schedule(count):
    return 0.5 / (1 + jnp.asarray(count, np.float32))


def test_every_optimiser_has_a_case():
    assert {name for name, _ in CASES} == set(NAMES)


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_rule_follows_its_definition_on_touched_rows(name, settings, implementation, rng):
    table = random_values(rng, (6, 5))
    gradients = [messy_slices(rng, table.shape) for _ in range(5)]
    optimizer = make(name, schedule, **settings)
    actual, state = run(optimizer, table, gradients)

    expected = table.astype(np.float64)
    states = [collections.defaultdict(float) for _ in table]
    for t, grads in enumerate(gradients, 1):
        for i in np.flatnonzero(touched(grads)):
            row = (expected[i], dense_of(grads)[i], states[i])
            expected[i] = globals()[name](*row, 0.5 / t, t, **settings)
    assert_close(actual, expected)

    # One more step leaves the bits of the other rows alone.
    grads = messy_slices(rng, table.shape)
    after, new_state = optimizer.apply(grads, state, actual)
    for old, new in zip(
        *map(jax.tree.leaves, [(actual, state.slots), (after, new_state.slots)]), strict=True
    ):
        np.testing.assert_array_equal(
            np.asarray(new)[~touched(grads)], np.asarray(old)[~touched(grads)]
        )


@pytest.mark.promotes
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sgd", {"momentum": 0.8}),
        ("sgd", {"momentum": 0.8, "nesterov": True}),
        ("adagrad", {"eps": 0.0}),
        ("adadelta", {}),
        ("rmsprop", {}),
        ("rmsprop", {"centered": True, "momentum": 0.5}),
        ("adam", {}),
        ("adamw", {"weight_decay": 0.2}),
        ("amsgrad", {"b2": 0.5}),
        ("adamw", {"weight_decay": 0.2, "lazy": False}),
    ],
)
def test_equals_optax_where_all_rows_are_updated(name, settings, rng):
    params = {"table": random_values(rng, (3 if settings.get("lazy", True) else 6, 5))}
    params |= {"matrix": random_values(rng, (2, 3)), "scalar": np.float32(0.5)}
    gradients = [
        jax.tree.map(lambda x: random_values(rng, x.shape), params)
        | {"table": messy_slices(rng, params["table"].shape)}
        for _ in range(4)
    ]
    actual, _ = run(make(name, schedule, **settings), params, gradients)

    theirs = getattr(optax, name)(schedule, **{k: x for k, x in settings.items() if k != "lazy"})
    state, update = theirs.init(params), jax.jit(theirs.update)
    for grads in gradients:
        updates, state = update({k: dense_of(x) for k, x in grads.items()}, state, params)
        params = optax.apply_updates(params, updates)
    assert_close(actual, params)


NO_SAFETY_MARGIN = {
    "adagrad": {"initial_accumulator_value": 0.0, "eps": 0.0},
    "rowwise_adagrad": {"eps": 0.0},
    "proximal_adagrad": {"initial_accumulator_value": 0.0},
    "adagrad_da": {"initial_accumulator_value": 0.0},
    "ftrl": {"initial_accumulator_value": 0.0},
    "adadelta": {"eps": 0.0},
    "rmsprop": {"eps": 0.0, "centered": True},
    "adam": {"eps": 0.0},
    "amsgrad": {"eps": 0.0},
}


@pytest.mark.sweep(5)
@pytest.mark.parametrize("name", NO_SAFETY_MARGIN)
def test_zero_and_tiny_gradients_on_fresh_rows_stay_finite(name, implementation):
    grads = jsparse.IndexedSlices([0.0, 1.0, -1.0, 1e-30], [0, 1, 1, 2], (4,))
    table, state = run(make(name, **NO_SAFETY_MARGIN[name]), jnp.ones(4), [grads] * 2)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    assert_close(table, np.array([0, 0, 0, 1] if name in ("ftrl", "adagrad_da") else [1] * 4))


def test_ftrl_survives_a_warm_up_from_zero(implementation):
    optimizer = jsparse.train.ftrl(
        optax.linear_schedule(0.0, 1.0, 1), initial_accumulator_value=7.0
    )
    grads = jsparse.IndexedSlices([3.0], [1], (3,))
    assert_close(run(optimizer, jnp.ones(3), [grads])[0], np.ones(3))
    # The linear slot is then 3 + 3 - (5 - 4) and the root is 5.
    assert_close(run(optimizer, jnp.ones(3), [grads] * 2)[0], np.array([1, -1, 1]))


def test_duplicate_ids_are_summed_first(implementation):
    grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
    table, state = run(jsparse.train.adagrad(1.0, 16.0, eps=0.0), jnp.ones(3), [grads])
    assert_close(
        [table, state.slots["accumulator"]], [np.array([1, 0.4, 1]), np.array([16, 25, 16])]
    )
    assert jsparse.train.global_norm(grads) == 3


def test_padding_resets_no_weight_in_ftrl(implementation):
    grads = jsparse.IndexedSlices([0.0, 3.0, 0.0], jnp.array([-1, 1, 3]), (3,))
    table, _ = run(jsparse.train.ftrl(1.0, initial_accumulator_value=16.0), jnp.ones(3), [grads])
    assert_close(table, np.array([1, -0.4, 1]))


@pytest.mark.parametrize("name", ["ftrl", "adagrad_da", "proximal_sgd", "proximal_adagrad"])
def test_l1_gives_exact_zeros_through_updates_too(name):
    optimizer, table = make(name, l1=50.0), jnp.full(2, 0.3)
    grads = jsparse.IndexedSlices([0.7], [0], (2,))
    updates, _ = optimizer.update(grads, optimizer.init(table), table)
    assert (
        jsparse.train.apply_updates(table, updates)[0] == 0 == run(optimizer, table, [grads])[0][0]
    )

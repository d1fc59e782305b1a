import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.test_util import check_grads

import jsparse
from jsparse.train import Optimizer, Slot
from jsparse.train.optimizer import Options

from helpers import assert_close, dense_of, random_values
from train.optimizers import ALL_OPTIONS, NAMES, make, messy_slices, run, touched


def zero_gradient(row, shape=(2,), dtype=np.float32):
    return jsparse.IndexedSlices(np.zeros((1, *shape[1:]), dtype), [row], shape)


@pytest.mark.parametrize(("catch_up", "expected"), [(False, 4), (True, 1)])
def test_decay_of_a_row_that_sat_out(catch_up, expected, implementation):
    optimizer = jsparse.train.sgd(0.25, weight_decay=2.0, catch_up_decay=catch_up)
    table, _ = run(optimizer, jnp.full(2, 8.0), [zero_gradient(row) for row in (1, 1, 0)])
    assert_close(table, np.array([expected, 2]))


def test_catching_up_equals_decaying_every_step(implementation, rng):
    gradients = [messy_slices(rng, (9, 20)) for _ in range(6)]
    gradients.append(jsparse.IndexedSlices(np.zeros((8, 20), np.float32), np.arange(8), (9, 20)))
    table = random_values(rng, (9, 20))
    optimizer = jsparse.train.rowwise_adagrad(0.5, weight_decay=0.2, catch_up_decay=True)
    actual, state = run(optimizer, table, gradients)

    sums, last = np.zeros((9, 1)), np.zeros(9, int)
    for step, grads in enumerate(gradients, 1):
        sums += (dense_of(grads) ** 2).mean(1, keepdims=True)
        table = 0.9 * table - 0.5 * dense_of(grads) / (np.sqrt(sums) + 1e-8)
        last[touched(grads)] = step
    assert_close(actual[:8], table[:8])
    np.testing.assert_array_equal(state.slots["last_step"], last)


@pytest.mark.parametrize("catch_up", [False, True])
def test_decay_below_the_weights_precision_is_not_lost(catch_up, implementation, rng):
    table, values = rng.uniform(1, 2, (2, 1, 4096)).astype(np.float32)
    grads = jsparse.IndexedSlices(values, [0], table.shape)
    decayed, _ = run(make("sgd", 1e-3, weight_decay=1e-5, catch_up_decay=catch_up), table, [grads])
    lost = table - 1e-3 * values.astype(np.float64) - np.asarray(decayed)
    assert (lost / table).mean() == pytest.approx(1e-8, rel=0.15)


@pytest.mark.parametrize("name", ["ftrl", "adagrad_da"])
def test_decay_shrinks_weights_that_are_derived_from_slots(name):
    gradients = [jsparse.IndexedSlices([3.0], [0], (2,)), zero_gradient(0)]
    plain, _ = run(make(name, 1.0), jnp.zeros(2), gradients)
    decayed, _ = run(make(name, 1.0, weight_decay=0.25), jnp.zeros(2), gradients)
    assert plain[0] < -0.9
    assert_close(decayed, 0.75 * plain)


def test_bounds_hold_for_summed_gradients_and_touched_rows(implementation):
    optimizer = jsparse.train.sgd(1.0, gradient_bounds=(-2, 3), weight_bounds=(None, 1.5))
    grads = jsparse.IndexedSlices([2.0, 2.0, -9.0, -9.0], [0, 0, 1, 2], (4,))
    table, _ = run(optimizer, jnp.array([1.0, -5.0, 1.0, 7.0]), [grads])
    assert_close(table, np.array([-2, -3, 1.5, 7]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_narrow_tables_have_float32_state_and_no_nan(dtype, implementation):
    grads = zero_gradient(0, dtype=dtype)
    table, state = run(jsparse.train.adam(0.1, eps=1e-8), jnp.ones(2, dtype), [grads])
    assert table.dtype == dtype
    assert table.tolist() == [1, 1]
    assert {x.dtype for x in jax.tree.leaves(state.slots)} == {np.dtype(np.float32)}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("through_updates", [False, True])
def test_stochastic_rounding_keeps_small_updates(dtype, through_updates, implementation):
    shape, steps = (3, 1024), 40
    rate = float(jnp.finfo(dtype).eps) / 16
    grads = jsparse.IndexedSlices(np.full((2, shape[1]), -1, dtype), [0, 2], shape)
    grads = {"a": grads, "b": grads}
    optimizer = jsparse.train.sgd(rate, stochastic_rounding=True)
    params = {name: jnp.ones(shape, dtype) for name in grads}
    state = optimizer.init(params)
    for _ in range(steps):
        if through_updates:
            updates, state = optimizer.update(grads, state, params)
            params = jsparse.train.apply_updates(params, updates)
        else:
            params, state = optimizer.apply(grads, state, params)
    a, b = ((np.asarray(x, np.float64) - 1) / (16 * rate) for x in params.values())
    # In units of the spacing, each weight is binomial if the steps' noises are independent.
    assert a[::2].mean() == pytest.approx(steps / 16, rel=0.06)
    assert a[::2].var() == pytest.approx(steps / 16 * 15 / 16, rel=0.15)
    assert np.abs(np.corrcoef([a[0], a[2], b[0]])[np.triu_indices(3, 1)]).max() < 0.12
    assert not a[1].any()


def test_rounding_to_nearest_loses_them():
    grads = jsparse.IndexedSlices([-1.0], [0], (1,))
    assert run(jsparse.train.sgd(2.0**-11), jnp.ones(1, jnp.bfloat16), [grads] * 40)[0] == 1


def test_fresh_state_can_be_donated(implementation):
    optimizer, table = jsparse.train.adam(0.1), jnp.ones(1)
    state = optimizer.init(table)
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((table, state))]
    assert len(set(buffers)) == len(buffers)
    step = jax.jit(optimizer.apply, donate_argnums=(1, 2))
    table, _ = step(jsparse.IndexedSlices([1.0], [0], (1,)), state, table)
    assert_close(table, np.array([0.9]))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [("x", None), (None, "y"), ("y", "x")])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_state_is_sharded_like_its_table(axis_type, spec, wrap):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    table = jax.device_put(np.full((512, 8), np.nan, np.float32), NamedSharding(mesh, jax.P(*spec)))
    slots = {"whole": Slot(0.5), "rowwise": Slot(2.0, per_row=True)}
    optimizer = Optimizer(None, slots, 0.1, weight_decay=0.1, catch_up_decay=True)
    state = wrap(optimizer.init)(table)
    for name, value in [("whole", 0.5), ("rowwise", 2), ("last_step", 0)]:
        slot = state.slots[name]
        expected = NamedSharding(mesh, jax.P(*spec[: slot.ndim]))
        assert slot.sharding.is_equivalent_to(expected, slot.ndim)
        assert (np.asarray(slot) == value).all()
    compiled = jax.jit(optimizer.init).lower(table).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 8
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("implementation", ["xla", None], indirect=True)
@pytest.mark.parametrize("activation", [jnp.sign, jnp.tanh], ids=["fused", "not fused"])
def test_own_rule_gets_summed_gradients_and_no_padding(activation, implementation, rng):
    def rule(w, g, slots, step):
        visits = slots["visits"] + 1
        return w - step.learning_rate * activation(g) / step.count, {"visits": visits}

    table = random_values(rng, (6, 2, 3))
    gradients = [messy_slices(rng, table.shape) for _ in range(3)]
    actual, state = run(Optimizer(rule, {"visits": Slot(per_row=True)}, 0.5), table, gradients)
    steps = [0.5 * activation(dense_of(x)) / t for t, x in enumerate(gradients, 1)]
    assert_close(actual, table - sum(steps))
    assert_close(state.slots["visits"], sum(touched(x).astype(int) for x in gradients))


def test_leaves_that_are_not_trained_stay(rng):
    matrix = jsparse.SparseTensor([[0, 1], [1, 0]], [1.0, 2.0], (2, 2))
    params = {"matrix": matrix, "frozen": jnp.ones(2)}
    grads = jsparse.grad(lambda p: (p["matrix"] @ p["frozen"]).sum())(params) | {"frozen": None}
    optimizer = jsparse.train.adam(0.5)
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    expected = {"matrix": np.array([[0, 0.5], [1.5, 0]]), "frozen": np.ones(2)}
    assert_close(run(optimizer, params, [grads])[0], expected)
    assert_close(jsparse.train.apply_updates(params, updates), expected)
    assert_close(optax.apply_updates(params, updates), expected)


@pytest.mark.sweep(2)
def test_float64_and_64_bit_ids(implementation, x64, rng):
    table = rng.standard_normal((4, 3))
    grads = jsparse.IndexedSlices(rng.standard_normal((3, 3)), jnp.array([1, 2**32 + 2, 1]), (4, 3))
    optimizer = jsparse.train.adagrad(0.5, 1.0, eps=0.0, weight_decay=0.2, catch_up_decay=True)
    g = dense_of(grads)
    expected = table * np.array([[1], [0.9], [1], [1]]) - 0.5 * g / np.sqrt(1 + g**2)
    assert_close(run(optimizer, table, [grads])[0], expected, 1e-14)
    updates, _ = optimizer.update(grads, optimizer.init(table), table)
    assert_close(jsparse.train.apply_updates(table, updates), expected, 1e-14)


@pytest.mark.sweep(2)
def test_a_step_can_be_mapped_and_differentiated(implementation, rng):
    table, values = random_values(rng, (2, 4, 2))

    @jax.jit
    def after_a_step(rate, values):
        grads = jsparse.IndexedSlices(values, jnp.array([1, -1, 1, 3]), table.shape)
        return run(jsparse.train.adagrad(rate, 1.0), table, [grads])[0]

    check_grads(after_a_step, (np.float32(0.5), values), order=1, eps=1e-2)
    rates = np.array([0.5, 2.0], np.float32)
    expected = np.stack([after_a_step(rate, values) for rate in rates])
    assert_close(jax.vmap(after_a_step, (0, None))(rates, values), expected)


def test_optimisers_compare_by_value():
    schedule, array = optax.constant_schedule(0.1), jnp.array(0.1)

    def distinct():
        return [
            *(make(name) for name in NAMES),
            *(make("adam", **{"weight_decay": 0.2, k: x}) for k, x in ALL_OPTIONS.items()),
            *(make("adam", rate) for rate in (0.2, schedule, array)),
            make("adam", b1=0.5),
            Optimizer(max, {"a": Slot(array)}, 0.1),
            Optimizer(max, {"a": Slot(array, per_row=True)}, 0.1),
            Optimizer(min, {"a": Slot(array)}, 0.1),
        ]

    assert distinct() == distinct()
    assert len({*distinct(), *distinct()}) == len(distinct())
    assert jsparse.train.adam(0.1, 0.9, lazy=True) == jsparse.train.adam(learning_rate=0.1)
    assert repr(make("adam", b1=0.5)) == "adam(learning_rate=0.1, b1=0.5)"


@pytest.mark.parametrize("name", NAMES)
def test_every_rule_takes_and_passes_on_every_option(name):
    options = {**ALL_OPTIONS, "mask": True, "lazy": False, "implementation": "xla"}
    parameters = inspect.signature(Optimizer).parameters
    assert {k for k, x in parameters.items() if x.kind == x.KEYWORD_ONLY} == options.keys()
    assert Options.__annotations__.keys() == options.keys()
    assert {key: getattr(make(name, **options), key) for key in options} == options


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"catch_up_decay": True}, ValueError, "no `weight_decay`"),
        ({"weight_bounds": 1.0}, ValueError, "`weight_bounds` is 1.0"),
        ({"gradient_bounds": (1, -1)}, ValueError, "low <= high"),
        ({"weight_decey": 0.1}, TypeError, "weight_decey"),
        ({"learning_rate": np.ones(2)}, ValueError, "must be a scalar"),
        ({"implementation": "fast"}, ValueError, "'xla', 'native' or 'pallas'"),
    ],
)
def test_bad_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        run(make("sgd", **settings), jnp.ones(2), [zero_gradient(0)])


def test_arguments_that_do_not_belong_together_are_refused():
    optimizer, params, grads = make("adagrad"), {"t": jnp.ones(2)}, {"t": zero_gradient(0)}
    state = optimizer.init(params)
    batch = jax.vmap(lambda x: {"t": jsparse.IndexedSlices(x, [0], (2,))})(jnp.ones((2, 1)))
    complex_params = {"t": jnp.ones(2, np.complex64)}
    for arguments, message in [
        (({"t": zero_gradient(0, (3,))}, state, params), r"`grads\['t'\]`.*\(3,\).*\(2,\)"),
        ((grads, optimizer.init({"t": jnp.ones(1)}), params), r"float32\[1\].*float32\[2\]"),
        ((grads, make("adam").init(params), params), r"has slots \['mu', 'nu'\]"),
        ((grads, params, state), "in that order"),
        ((batch, state, params), "a batch of gradients"),
        ((grads, optimizer.init(complex_params), complex_params), "must be real"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.apply(*arguments)


def test_a_faulty_rule_is_refused():
    with pytest.raises(ValueError, match="Slot objects"):
        Optimizer(None, {"a": 0.0}, 0.1)
    forgetful = Optimizer(lambda w, g, slots, step: (w - g, {}), {"a": Slot()}, 0.1)
    with pytest.raises(ValueError, match="all its slots"):
        run(forgetful, jnp.ones(2), [zero_gradient(0)])

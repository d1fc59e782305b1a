"""State of integers, which a rule declares with its `Slot`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import train

from helpers import assert_close

START = 2**24 + 1  # float32 cannot count from here.
GRADS = [
    jsparse.IndexedSlices(np.ones((3, 2), "f"), ids, (4, 2)) for ids in ([1, 1, 3], [1, 0, -1])
]


def averaging(**options):
    """Each row steps by its gradient over the number of its updates."""

    def rule(w, g, state, step):
        updates = state["updates"] + 1
        return w - g / (updates - START).astype(w.dtype), {"updates": updates}

    slots = {"updates": train.Slot(START, per_row=True, dtype=np.int32)}
    return train.Optimizer(rule, slots, 1.0, **options)


def step_by_changes(optimizer, grads, state, table):
    changes, state = optimizer.update(grads, state, table)
    return train.apply_updates(table, changes), state


@pytest.mark.sweep(4)
@pytest.mark.parametrize("implementation", ["xla", None, "pallas"], indirect=True)
@pytest.mark.parametrize("step", [train.Optimizer.apply, step_by_changes])
def test_a_counter_is_exact_beside_the_last_step(step, implementation):
    optimizer = averaging(weight_decay=0.0, catch_up_decay=True)
    table = jnp.zeros((4, 2))
    state = optimizer.init(table)
    for grads in GRADS:
        table, state = step(optimizer, grads, state, table)
    assert state.slots["updates"].dtype == np.int32
    assert (state.slots["updates"] - START).tolist() == [1, 2, 0, 1]
    assert state.slots["last_step"].tolist() == [2, 2, 0, 1]
    assert_close(table[:, 0], np.array([-1, -2.5, 0, -1]))


def test_a_dense_gradient_counts_for_every_row():
    table = jnp.zeros((4, 2))
    _, state = averaging().apply(jnp.ones((4, 2)), averaging().init(table), table)
    assert state.slots["updates"].tolist() == [START + 1] * 4


@pytest.mark.parametrize("implementation", [None], indirect=True)
@pytest.mark.parametrize("spec", [jax.P("x", None), jax.P(None, "x")])
def test_a_counter_on_a_mesh(spec, implementation):
    optimizer = averaging()
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        table = jax.device_put(np.zeros((4, 2), "f"), spec)
        grads = jax.device_put(GRADS[0], jax.P())
        table, state = optimizer.apply(grads, optimizer.init(table), table)
    assert (np.array(state.slots["updates"]) - START).tolist() == [0, 1, 0, 1]
    assert np.array(table)[:, 1].tolist() == [0, -2, 0, -1]


def test_floats_are_not_cut_to_integers_in_silence():
    def rule(w, g, state, step):
        return w, {"updates": state["updates"].astype(w.dtype) + 0.5}

    optimizer = train.Optimizer(rule, {"updates": train.Slot(dtype=np.int32)}, 1.0)
    with pytest.raises(TypeError, match="floats for 'updates', whose `Slot` declares int32"):
        optimizer.apply(jnp.ones(2), optimizer.init(jnp.ones(2)), jnp.ones(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": np.complex64}, "complex64, but must be one of integers"),
        ({"decays": True}, "`decays` is True, but .* cannot decay"),
        ({"initial": 0.5}, "`initial` is 0.5 .* starts at a whole number"),
    ],
)
def test_what_integers_cannot_hold_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train.Slot(**{"dtype": np.int32} | options)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse

from helpers import assert_close, random_values

RULES = {
    "update": lambda old, new: new,
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "mul": np.multiply,
    "div": np.divide,
}


def one_by_one(rule, ref, coordinates, updates):
    result = ref.copy()
    for k in np.ndindex(coordinates.shape[:-1]):
        at = tuple(coordinates[k])
        if all(0 <= x < length for x, length in zip(at, ref.shape, strict=False)):
            result[at] = RULES[rule](result[at], updates[k])
    return result


@pytest.mark.parametrize(
    ("shape", "count"),
    [((3,), 6), ((3, 2), 6), ((2, 2, 3), 6), ((2, 1, 2, 3), 6), ((3, 0, 2), 6), ((3, 2), 0)],
)
def test_scatters_match_a_loop(rng, shape, count):
    ref, calls = random_values(rng, shape), {}
    for prefix, depth, rules in [("", 1, RULES), ("nd_", min(2, len(shape)), list(RULES)[:5])]:
        at = rng.integers(-1, np.add(shape[:depth], 1), (2, count, depth), np.int32)
        updates = random_values(rng, (2, count, *shape[depth:]))
        updates[(at < 0).any(axis=-1)] = np.nan
        calls |= {prefix + rule: (ref, at, updates) for rule in rules}

    def scatter(name, ref, at, updates):
        return getattr(jsparse, f"scatter_{name}")(ref, at if "nd" in name else at[..., 0], updates)

    results = jax.jit(lambda calls: {name: scatter(name, *x) for name, x in calls.items()})(calls)
    assert_close(results, {name: one_by_one(name.split("_")[-1], *x) for name, x in calls.items()})


def test_only_the_last_update_gets_a_gradient(implementation):
    def total(ref, updates):
        return jsparse.scatter_update(ref, [1, 1, -1], updates).sum()

    for_ref, for_updates = jax.jit(jax.grad(total, (0, 1)))(*np.ones((2, 3), np.float32))
    assert (for_ref.tolist(), for_updates.tolist()) == ([1, 0, 1], [0, 1, 0])


def test_narrow_floats_add_in_float32():
    assert jsparse.scatter_add(jnp.zeros(1, jnp.bfloat16), np.zeros(1024, int), 1.0).item() == 1024


def test_integers_divide_towards_zero_without_overflow():
    quotients = jsparse.scatter_div([-7, 2**30], [0, 1, 1, 1], [2, 2**11, 2**11, 2**10 + 1])
    assert quotients.tolist() == [-3, 0]


@pytest.mark.parametrize("rule", ["update", "add", "mul", "max"])
def test_a_donated_array_is_updated_in_place(rule):
    table = jax.ShapeDtypeStruct((10**6, 8), np.float32)
    step = jax.jit(getattr(jsparse, f"scatter_{rule}"), donate_argnums=0)
    memory = step.lower(table, np.int32([3, 3]), np.ones((2, 8), "f4")).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 4 * table.size
    assert memory.temp_size_in_bytes < 10**4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jsparse.scatter_add(x, [2], 1), IndexError, "holds 2"),
        (lambda x: jsparse.scatter_add(x, np.array([2**32 + 1]), 1), ValueError, "does not fit"),
        (lambda x: jsparse.scatter_add(x, [0], [1, 2, 3]), ValueError, r"shape \(1, 3\)"),
        (lambda x: jsparse.scatter_add(x, [0], 0.5), TypeError, "cannot hold"),
        (lambda x: jsparse.scatter_nd_add(x, [[0, 3]], 1), IndexError, "holds 3"),
        (lambda x: jsparse.scatter_nd_add(x, [[0, 0, 0]], 1), ValueError, "from 1 to 2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros((2, 3), np.int32))

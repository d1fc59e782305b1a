import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jsparse
from jsparse._core.slices import RowTerms
from jsparse.kernels.row_update.program import Op, translate
from jsparse.kernels.row_update.rounding import round_rows
from jsparse.kernels.row_update.rule import Clock, Role

from helpers import assert_close, random_values
from kernels.row_updates import update_all_rows, update_rows
from lowering import lowered_for_tpu

STEP = np.int32(9)


def program_of(function, *shapes):
    traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x, np.float32) for x in shapes))
    return translate(traced.jaxpr, traced.consts)


def mixed(xp, g, w, total, constant, elapsed):
    """Moves between whole rows, one number a row and scalars in every way."""
    total = total + (g * g).mean()
    new = w * 0.5**elapsed - g / xp.sqrt(1 + total) + xp.full_like(w, elapsed).sum() / w.size
    return [new, total, xp.full_like(w, total - 3), elapsed]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("implementation", ["xla", "native", "pallas"], indirect=True)
@pytest.mark.parametrize("row", [(), (3,), (16,), (50,), (2, 35), (600,)], ids=str)
def test_equals_a_loop_over_rows(row, implementation, rng):
    """Several tiles, tasks and pieces, with a hot id, padding and a factored gradient."""
    height, slots = 400, 3000
    ids = np.where(rng.random(slots) < 0.5, 7, rng.integers(-20, height + 20, slots))
    ids = np.where(ids % 5 == 0, -1, ids).astype(np.int32)
    values, sources = random_values(rng, (50, *row)), rng.integers(0, 50, slots, np.int32)
    is_entry = (ids >= 0) & (ids < height)
    weights = np.where(is_entry, rng.standard_normal(slots) / 8, np.nan).astype(np.float32)
    arrays = [
        random_values(rng, (height, *row)),
        rng.random(height, np.float32),
        random_values(rng, (height, *row)),
        rng.integers(0, STEP, height, np.int32),
    ]
    function = functools.partial(mixed, jnp)
    assert program_of(function, row, row, (), row, ()) is not None
    update = jax.jit(functools.partial(update_rows, function, last_role=Role.LAST_STEP))
    actual = update(arrays, RowTerms(ids, values, sources, weights), Clock(STEP, None))

    expected = [x.astype(np.float64) for x in arrays]
    for i in np.unique(ids[is_entry]):
        g = np.tensordot(weights[ids == i].astype(np.float64), values[sources[ids == i]], 1)
        *rows, last = (x[i] for x in expected)
        for array, new in zip(expected, [*mixed(np, g, *rows, STEP - last)[:3], STEP], strict=True):
            array[i] = new
    assert_close(actual, expected)


def arithmetic(g, w):
    return [g + w, g - w, g * w, g / w, -g, g**2, jnp.abs(g) ** w]


def functions(g, w):
    size = jnp.abs(g)
    return [
        jnp.sign(g),
        jnp.sqrt(size),
        lax.rsqrt(size),
        jnp.exp(g),
        jnp.expm1(g),
        jnp.log(size),
        g**3,
    ]


def choices(g, w):
    order = sum(2.0**i * x.astype(g.dtype) for i, x in enumerate([g < w, g <= w, g > w, g >= w]))
    logic = jnp.where((g == w) | ~(w != 0) & g.astype(bool), g, 1 - w)
    return [order, logic, jnp.minimum(g, w), jnp.maximum(g, w), lax.clamp(-0.5, g, w), g.sum() * w]


def sequences(g, w):
    """Two that are fused, and one that cannot be, because its product is also a result."""
    kept = g * g
    return [w + g * w, g / (0.5 + jnp.sqrt(w)), kept + w, kept]


GROUPS = [arithmetic, functions, choices, sequences]


def test_the_groups_cover_every_instruction():
    programs = [program_of(group, (3,), (3,)) for group in GROUPS]
    assert {op for program in programs for op in program.instructions[::5]} == set(Op)


@pytest.mark.parametrize("implementation", ["xla", "native", "pallas"], indirect=True)
@pytest.mark.parametrize("group", GROUPS)
def test_instructions_equal_jax(group, implementation):
    special = np.array([0, 1, -2, 0.3, 1e-6, np.inf, -np.inf, np.nan], np.float32)
    g, w = np.meshgrid(special, special, indexing="ij")
    expected = jax.jit(jax.vmap(group))(g, w)
    terms = RowTerms(np.arange(len(g), dtype=np.int32), g)
    update = jax.jit(functools.partial(update_rows, lambda g, w, *others: group(g, w)))
    actual = update([w] * len(expected), terms, Clock(STEP, None))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("group", GROUPS)
def test_every_instruction_lowers_for_tpu_in_pallas(group):
    rows = [jax.ShapeDtypeStruct((9, 128), np.float32)] * len(group(*np.ones((2, 1), "f")))
    terms = RowTerms(np.arange(2, dtype=np.int32), np.ones((2, 128), np.float32))
    update = jax.jit(functools.partial(update_rows, lambda g, w, *others: group(g, w)))
    with jsparse.use_implementation("pallas"):
        assert "@tpu_custom_call" in lowered_for_tpu(update, rows, terms, Clock(STEP, None))


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
def test_powers_are_accurate_over_the_whole_range(implementation, rng):
    exponents = rng.uniform(-9, 9, (64, 500)).astype(np.float32)
    bases = (2 ** (rng.uniform(-126, 126, (64, 500)) / np.maximum(1, abs(exponents)))).astype("f")
    update = jax.jit(functools.partial(update_rows, lambda g, w: [w**g]))
    (actual,) = update(
        [bases], RowTerms(np.arange(64, dtype=np.int32), exponents), Clock(STEP, None)
    )
    tolerance = 2**-23 if jax.default_backend() == "cpu" else 1e-6
    np.testing.assert_allclose(actual, bases.astype(np.float64) ** exponents, rtol=tolerance)


@pytest.mark.parametrize(
    "function",
    [
        lambda g, w: w - jnp.tanh(g),
        lambda g, w: w - g[::-1],
        lambda g, w: w - g * jnp.array([1.0, 2.0, 3.0]),
        lambda g, w: w - g.astype(np.int32).astype(g.dtype),
        lambda g, w: functools.reduce(lambda w, _: w - g, range(200), w),
    ],
)
def test_other_rules_fall_back_to_xla(function, rng):
    assert program_of(function, (3,), (3,)) is None
    g, w = 3 * random_values(rng, (2, 2, 3))
    update = jax.jit(functools.partial(update_rows, lambda g, w: [function(g, w)]))
    (actual,) = update([w], RowTerms(np.array([1, -1], np.int32), g), Clock(STEP, None))
    assert_close(actual, np.stack([w[0], function(g[0], w[1])]))


@pytest.mark.parametrize("seed", [None, np.uint32(0xFFFFFFFE)])
def test_bfloat16_rounds_as_the_dense_form_does(seed, implementation, rng):
    table, values = random_values(rng, (40, 21), jnp.bfloat16), random_values(rng, (40, 21))
    values[0, :3] = np.inf, -np.inf, np.nan
    order, clock = rng.permutation(40).astype(np.int32), Clock(STEP, seed)

    @jax.jit
    def both(table, values):
        sparse = update_rows(lambda g, w: [w + g], [table], RowTerms(order, values[order]), clock)
        return sparse, update_all_rows(lambda g, w: [w + g], [table], values, clock)

    np.testing.assert_array_equal(*np.array(both(table, values), np.float32))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_stochastic_rounding_is_unbiased_between_neighbours(dtype):
    exact = np.array([0, 1, 1.0001, -1.0001, 2 - 1e-4, 1e-7, -777.77], np.float32)
    rows, ids = np.repeat(exact[:, None], 20_000, axis=1), np.arange(len(exact))
    rounded = jax.jit(round_rows, static_argnums=1)(rows, dtype, ids, np.uint32(3))
    info = jnp.finfo(dtype)
    spacing = 2.0 ** (np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    errors = (np.asarray(rounded, np.float64) - rows) / spacing[:, None]
    assert np.abs(errors).max() < 1
    assert np.abs(errors.mean(axis=1)).max() < 0.015
    assert not errors[:2].any()

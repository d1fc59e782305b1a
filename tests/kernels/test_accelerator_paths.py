"""The XLA versions that only accelerators take, and the Pallas row update, run on any device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import tpu as pltpu

import jsparse
from jsparse._core.slices import RowTerms
from jsparse.kernels.group.kernel import group_with_xla
from jsparse.kernels.row_update.pallas import update_distinct
from jsparse.kernels.row_update.program import translate
from jsparse.kernels.row_update.rule import Clock, Operands, Role, RowUpdate, Traced
from jsparse.kernels.row_update.runs import running_sums
from jsparse.kernels.row_update.xla import update_with_xla
from jsparse.kernels.shared import chunks

from helpers import assert_close, messy_tensor, random_values
from lowering import lowered_for_tpu
from train import test_steps as steps
from train.optimizers import ALL_OPTIONS, NAMES, make, messy_slices, run


@pytest.mark.parametrize("count", [1, 15, 16, 17, 256, 700])
def test_running_sums(rng, count):
    ids = np.sort(rng.zipf(1.5, count)).astype(np.int32)
    terms = rng.integers(-3, 4, (count, 2)).astype(np.float32)
    terms[count // 2, 0] = np.inf  # It must reach no other id.
    runs = np.split(terms, np.flatnonzero(np.diff(ids)) + 1)
    expected = np.concatenate([run.cumsum(axis=0) for run in runs])
    np.testing.assert_array_equal(jax.jit(running_sums)(terms, ids), expected)


def update_as_on_a_tpu(arrays, terms):
    rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (arrays[0], *arrays)]
    rule = jax.make_jaxpr(lambda g, w, count: [w - g * g, count + 1])(*rows).jaxpr
    operands = Operands(arrays, terms, Clock(np.int32(1), None), [])
    return update_with_xla("tpu", operands, rule=Traced(rule, (Role.REAL,) * 2))


@pytest.mark.parametrize("slots", [5, 40, 120, 333])
def test_runs_cross_chunks(rng, monkeypatch, slots):
    """Chunks are 40 long. One id fills several of them, and the last overlaps the one before."""
    monkeypatch.setattr(chunks, "_ACCELERATOR_ELEMENTS", 40 * 3)
    ids = np.where(rng.random(slots) < 0.4, 7, rng.integers(0, 30, slots)).astype(np.int32)
    ids[: 3 * (slots % 2)] = [-1, 30, -9][: 3 * (slots % 2)]
    is_entry = (ids >= 0) & (ids < 30)
    values = np.where(is_entry[:, None], rng.integers(-3, 4, (slots, 3)), np.nan).astype("f")
    arrays = [np.ones((30, 3), np.float32), np.zeros(30, np.float32)]
    table, updates = jax.jit(update_as_on_a_tpu)(arrays, RowTerms(ids, values))

    sums = np.zeros((30, 3))
    np.add.at(sums, ids[is_entry], values[is_entry])
    np.testing.assert_array_equal(table, 1 - sums**2)
    np.testing.assert_array_equal(updates, np.isin(np.arange(30), ids))


@pytest.mark.sweep(5)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "bounds", [(9,), (2**31,), (7, 0), (65535, 65537), (65536, 65536), (3, 2**31, 5, 2**20, 2)]
)
def test_packed_keys_sort_as_their_columns_do(rng, platform, bounds):
    choices = [[-1, 0, 1, n // 2, n - 1, n - 1] for n in bounds]
    keys = np.stack([rng.choice(x, 200) for x in choices], axis=1).astype(np.int32)
    groups = jax.jit(functools.partial(group_with_xla, platform, bounds=bounds))(keys)
    is_entry = ((keys >= 0) & (keys < np.array(bounds))).all(axis=1)
    cleaned = np.where(is_entry[:, None], keys, -1)
    order = np.lexsort([*cleaned.T[::-1], ~is_entry])
    np.testing.assert_array_equal(groups.order, order)
    np.testing.assert_array_equal(groups.keys, cleaned[order])


IDS = np.int32([2, -1, 2, 1, -1, 0])
HINTED = {
    "scatter_update": lambda rng: jsparse.scatter_update(jnp.ones(4), jnp.array(IDS), jnp.ones(6)),
    "scatter_nd_update": lambda rng: jsparse.scatter_nd_update(
        jnp.ones((4, 3)), jnp.stack([IDS, IDS], 1), jnp.ones(6)
    ),
    "softmax": lambda rng: jsparse.softmax(messy_tensor(rng, (4, 5))),
    "dense_cwise_add": lambda rng: jsparse.dense_cwise_add(messy_tensor(rng, (4, 5)), jnp.ones(5)),
    "row update": lambda rng: update_as_on_a_tpu(
        [jnp.ones((4, 2)), jnp.ones(4)], RowTerms(jnp.array(IDS), jnp.ones((6, 2)))
    ),
}


@pytest.mark.parametrize("name", HINTED)
def test_scatters_keep_their_promises(rng, monkeypatch, name):
    """A CPU ignores the hints, so only a look at the indices shows a false one."""
    promises, scatter = [], lax.scatter_p.impl

    def checked(operand, indices, updates, **params):
        rows = list(map(tuple, np.reshape(indices, (-1, indices.shape[-1])).tolist()))
        if params["unique_indices"]:
            promises.append(len(set(rows)) == len(rows))
        if params["indices_are_sorted"]:
            promises.append(sorted(rows) == rows)
        return scatter(operand, indices, updates, **params)

    monkeypatch.setattr(lax.scatter_p, "impl", checked)
    with jax.disable_jit():
        HINTED[name](rng)
    assert promises and all(promises)


def train_with(implementation, name, options, table, gradients):
    optimizer = make(name, implementation=implementation, **options)
    jitted = jax.jit(functools.partial(run, optimizer))
    return jitted(table, gradients), jitted.lower(table, gradients).as_text()


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    ("name", "options", "row", "dtype"),
    [
        *((name, {}, (128,), np.float32) for name in NAMES),
        ("adam", ALL_OPTIONS, (128,), jnp.bfloat16),
        ("rowwise_adagrad", ALL_OPTIONS, (2, 5), np.float32),
        ("ftrl", {"l1": 0.1}, (), np.float32),
    ],
    ids=str,
)
def test_pallas_equals_xla(rng, name, options, row, dtype):
    table = random_values(rng, (9, *row), dtype)
    gradients = [messy_slices(rng, table.shape, dtype) for _ in range(2)]
    (expected, xla_text), (actual, text) = (
        train_with(kind, name, options, table, gradients) for kind in ("xla", "pallas")
    )
    assert text != xla_text
    assert_close(actual, expected, 2**-7 if dtype == jnp.bfloat16 else 1e-5)


@pytest.mark.promotes
def test_pallas_copies_finish_before_their_rows_are_used(rng):
    """This interpreter imitates a TPU's memories, and delays each copy until it is waited for."""
    table, sums = random_values(rng, (300, 128)), random_values(rng, (200, 128))
    ids = np.where(rng.random(200) < 0.3, -1, rng.permutation(300)[:200]).astype(np.int32)
    program = translate(jax.make_jaxpr(lambda g, w: [w - g])(sums[0], table[0]).jaxpr, [])
    rule = RowUpdate(None, (Role.REAL,), Clock(np.int32(1), None))
    update = functools.partial(update_distinct, "tpu", program, rule)
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(dma_execution_mode="on_wait")):
        (actual,) = jax.jit(update)([table.copy()], ids, sums)
    np.subtract.at(table, ids[ids >= 0], sums[ids >= 0])
    np.testing.assert_array_equal(actual, table)


@pytest.mark.sweep(7)
@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        *((name, 128, "float32") for name in NAMES),
        ("adam", 128, "bfloat16"),
        ("ftrl", 8, "float32"),
    ],
)
def test_pallas_lowers_for_tpu_only_when_asked(name, width, dtype):
    def kernels(implementation):
        optimizer = make(name, implementation=implementation, **ALL_OPTIONS)
        step, arguments = steps.step_and_arguments(steps.fused, optimizer, 10**6, dtype, width)
        text = lowered_for_tpu(step, *arguments, has_own_products=True)
        return text.count("custom_call @tpu_custom_call")

    assert (kernels(None), kernels("pallas")) == (0, 1)

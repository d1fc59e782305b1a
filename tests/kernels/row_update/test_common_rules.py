"""The rules that the CPU has loops of its own for, and the sort inside its row update."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import jsparse
from jsparse._core.slices import RowTerms
from jsparse.kernels.row_update.rule import Clock

from helpers import assert_close, random_values
from kernels.row_updates import update_rows

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "specialise_rules.py"))
RULES = SCRIPT["OWN_RULES"] | SCRIPT["OPTAX_RULES"]
native = pytest.mark.parametrize("implementation", ["native"], indirect=True)


@native
@pytest.mark.parametrize("name", SCRIPT["OWN_RULES"])
def test_the_header_is_up_to_date(name, implementation):
    """If not, run the script. Optax's rules are left out, since they change with its version."""
    assert SCRIPT["entry_of"](name, RULES[name]) in SCRIPT["HEADER"].read_text("utf-8")


@native
@pytest.mark.promotes
@pytest.mark.parametrize("name", RULES)
def test_equal_the_dense_rule(name, implementation, rng):
    """Every row is touched, twice. The widths have whole cache lines, a rest, and both."""
    tables = [random_values(rng, (300, width)) for width in (11, 32, 53)]
    gradients = [random_values(rng, x.shape) for x in tables]
    ids, optimizer = rng.permutation(300), RULES[name]
    slices = [jsparse.IndexedSlices(x[ids], ids, x.shape) for x in gradients]

    @jax.jit
    def two_steps(gradients):
        new, state = optimizer.apply(gradients, optimizer.init(tables), tables)
        return optimizer.apply(gradients, state, new)

    assert_close(jax.tree.leaves(two_steps(slices)), jax.tree.leaves(two_steps(gradients)))


DRAWS = {
    "spread": lambda rng, n: rng.integers(-9, 70_009, n),
    "one id": lambda rng, n: np.full(n, 69_999),
    "two hot ids": lambda rng, n: rng.choice([0, 5, 6, 40_000], n, p=[0.48, 0.02, 0.02, 0.48]),
    "low ids": lambda rng, n: rng.zipf(1.3, n).clip(0, 2**31 - 1) - 1,
    "almost all padding": lambda rng, n: np.where(np.arange(n) == 77, 3, np.iinfo(np.int32).min),
    "all padding": lambda rng, n: np.full(n, -1),
}
add = jax.jit(lambda table, terms: update_rows(lambda g, w: [w + g], [table], terms, _CLOCK)[0])
_CLOCK = Clock(np.int32(1), None)


@native
@pytest.mark.parametrize("draw", DRAWS)
def test_threads_share_any_ids(draw, implementation, rng):
    """Whole numbers, whose sums are exact."""
    slots, table = 50_000, np.zeros((70_000, 2), np.float32)
    ids, sources = DRAWS[draw](rng, slots).astype(np.int32), rng.integers(0, 64, slots, np.int32)
    values, weights = (rng.integers(-3, 4, x).astype(np.float32) for x in ((64, 2), slots))
    is_entry = (ids >= 0) & (ids < len(table))
    for own, rows in ((None, values[sources]), (weights, weights[:, None] * values[sources])):
        expected = table.copy()
        np.add.at(expected, ids[is_entry], rows[is_entry])
        np.testing.assert_array_equal(add(table, RowTerms(ids, values, sources, own)), expected)

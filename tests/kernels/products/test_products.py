"""spmm and sddmm against SciPy, at sizes that reach every vector width, long rows and threads."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.test_util import check_grads

from jsparse.kernels.compress.kernel import CompressedRows, compress
from jsparse.kernels.products.kernel import sddmm, spmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.products.spmm import LONG_ROW

from helpers import assert_close, random_values

NUM_ROWS, NUM_COLS = 37, 53
WIDTHS = (1, 2, 3, 4, 5, 8, 15, 16, 17, 50, 64, 200, 257, 530)


def skewed_entries(rng, slots, dtype=np.int32, in_order=False):
    """Two long rows, some empty ones, duplicates, and padding up to the dtype's limits."""
    rows = np.where(rng.random(slots) < 0.6, rng.choice([3, 20], slots), rng.integers(0, 30, slots))
    rows, cols = np.sort(rows) if in_order else rows, rng.integers(0, NUM_COLS, slots)
    limits = np.iinfo(dtype)
    for ids, bound in ((rows, NUM_ROWS), (cols, NUM_COLS)):
        ids[rng.random(slots) < 0.05] = -1
        ids[rng.integers(0, slots, 3)] = limits.min, bound, limits.max
    is_entry = (rows >= 0) & (rows < NUM_ROWS) & (cols >= 0) & (cols < NUM_COLS)
    return rows.astype(dtype), cols.astype(dtype), is_entry


def as_scipy(weights, rows, cols, is_entry):
    entries = (weights[is_entry].astype(np.float64), (rows[is_entry], cols[is_entry]))
    return scipy.sparse.coo_array(entries, shape=(NUM_ROWS, NUM_COLS))


def check_products(rng, slots, widths, dtype, index_dtype, tolerance, in_order=False):
    rows, cols, is_entry = skewed_entries(rng, slots, index_dtype, in_order)
    weights = np.where(is_entry, rng.standard_normal(slots) / 32, np.nan).astype(dtype)
    lefts, rights = (
        [random_values(rng, (height, width), dtype) for width in widths]
        for height in (NUM_ROWS, NUM_COLS)
    )

    @jax.jit
    def products(weights, lefts, rights, pattern):
        sums = [spmm(weights, x, pattern, NUM_ROWS) for x in rights]
        return sums, [sddmm(a, b, pattern) for a, b in zip(lefts, rights, strict=True)]

    sums, dots = products(weights, lefts, rights, Pattern(rows, cols))
    assert {x.dtype for x in sums} == {np.dtype(dtype)}
    matrix = as_scipy(weights, rows, cols, is_entry)
    for a, b, total, dot in zip(lefts, rights, sums, dots, strict=True):
        a, b = a.astype(np.float64), b.astype(np.float64)
        assert_close(total, matrix @ b, tolerance)
        expected = (a @ b.T)[rows.clip(0, NUM_ROWS - 1), cols.clip(0, NUM_COLS - 1)]
        assert_close(dot, np.where(is_entry, expected, 0), min(tolerance, 1e-4))


@pytest.mark.parametrize("in_order", [False, True])
def test_every_width(in_order, implementation, rng):
    check_products(rng, 5 * LONG_ROW, WIDTHS, np.float32, np.int32, 1e-4, in_order)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float32, 1e-4), (np.float64, 1e-12), (jnp.bfloat16, 2**-8), (np.float16, 2**-10)],
)
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_every_dtype(dtype, tolerance, index_dtype, implementation, x64, rng):
    check_products(rng, 5 * LONG_ROW, (3, 21, 140), dtype, index_dtype, tolerance)


@pytest.mark.parametrize("in_order", [False, True])
def test_enough_entries_for_several_threads(in_order, implementation, rng):
    check_products(rng, 150_000, (1, 24), np.float32, np.int32, 1e-3, in_order)


@pytest.mark.parametrize("width", [1, 21, 140])
def test_rounded_rows_are_those_of_a_cast(width, implementation, rng):
    rows, cols, _ = skewed_entries(rng, 5 * LONG_ROW)
    weights, x = random_values(rng, len(rows)) / 32, random_values(rng, (NUM_COLS, width))
    x[:4, 0] = 1 + 2**-8, 1 + 3 * 2**-8, np.finfo(np.float32).max, 0  # Two ties, and an overflow.
    x.view(np.uint32)[3, 0] = 2**31 - 1  # A NaN that rounding up would turn into zero.
    cols[(rows != 5) & (cols == 2) | (rows != 6) & (cols == 3)] = 0
    rows[:2], cols[:2] = (5, 6), (2, 3)

    def sums_and_gradient(x, **options):
        def product(weights):
            return spmm(weights, x, Pattern(rows, cols), NUM_ROWS, np.float32, **options)

        sums, pullback = jax.vjp(product, weights)
        return sums, *pullback(jnp.ones_like(sums))

    ours = jax.jit(lambda x: sums_and_gradient(x, is_rounded=True))(x)
    theirs = jax.jit(sums_and_gradient)(jnp.asarray(x).astype(jnp.bfloat16))
    assert np.isnan(ours[0][6, 0]) and not np.isfinite(ours[0][5, 0])
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_weights_rows_or_columns_left_out(implementation, rng):
    rows, cols, is_entry = skewed_entries(rng, 200)
    rows, cols = np.where(is_entry, rows, -1), np.where(is_entry, cols, -1)
    x, terms = random_values(rng, (NUM_COLS, 6)), random_values(rng, (200, 6))
    matrix = as_scipy(np.ones(200), rows, cols, is_entry)
    assert_close(spmm(None, x, Pattern(rows, cols), NUM_ROWS), matrix @ x)
    assert_close(spmm(None, x, Pattern(None, cols), 200), x[cols] * is_entry[:, None])
    in_row = rows == np.arange(NUM_ROWS)[:, None]
    assert_close(spmm(None, terms, Pattern(rows, None), NUM_ROWS), in_row @ terms)
    assert_close(sddmm(terms, x, Pattern(None, cols)), (terms * x[cols]).sum(1) * is_entry)


@pytest.mark.parametrize("empty", range(4))
def test_nothing_to_do(empty, implementation):
    slots, num_rows, num_cols, width = (0 if i == empty else 5 + i for i in range(4))
    pattern = Pattern(np.zeros(slots, np.int32), np.zeros(slots, np.int32))
    a, b = jnp.ones((num_rows, width)), jnp.ones((num_cols, width))
    assert_close(spmm(jnp.ones(slots), b, pattern, num_rows), np.zeros((num_rows, width)))
    assert_close(sddmm(a, b, pattern), np.zeros(slots))


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("slots", [1, 30, 100_000])
def test_compress(slots, in_order, implementation, rng):
    rows, cols, is_entry = skewed_entries(rng, slots, in_order=in_order)
    compressed = compress(rows, cols, NUM_ROWS, NUM_COLS)
    order = np.flatnonzero(is_entry)[np.argsort(rows[is_entry], kind="stable")]
    padding = np.full(slots - len(order), -1)
    np.testing.assert_array_equal(compressed.slots, np.concatenate([order, padding]))
    np.testing.assert_array_equal(compressed.sources, np.concatenate([cols[order], padding]))
    np.testing.assert_array_equal(
        compressed.offsets, np.searchsorted(rows[order], range(NUM_ROWS + 1))
    )


@pytest.mark.parametrize("slots", [64, 3 * LONG_ROW])  # No back end has a long row of 64.
def test_false_compressed_rows_read_nothing_foreign(slots, implementation, rng):
    """Any sum of ones is a count of slots. AddressSanitizer sees what this cannot."""
    rows, cols, _ = skewed_entries(rng, slots)
    ones, product = jnp.ones((NUM_COLS, 20)), jax.jit(spmm, static_argnums=3)
    for scale in (60, 4 * LONG_ROW, 2**31 - 1):
        lengths = (NUM_ROWS + 1, slots, slots)
        compressed = CompressedRows(*(rng.integers(-scale, scale, n, np.int32) for n in lengths))
        out = product(np.ones(slots, np.float32), ones, Pattern(rows, cols, compressed), NUM_ROWS)
        # A long row of a false compressed may add up partial sums that were never written.
        assert np.isin(out, np.arange(slots + 1)).all() or slots > LONG_ROW


@pytest.mark.sweep(2)
def test_derivatives_to_second_order(implementation, x64, rng):
    rows, cols, _ = skewed_entries(rng, 40)
    pattern = Pattern(jnp.asarray(rows), jnp.asarray(cols))

    @jax.jit
    def both(weights, a, b):
        return spmm(weights * sddmm(a, b, pattern), b, pattern, NUM_ROWS)

    shapes = [40, (NUM_ROWS, 5), (NUM_COLS, 5)]
    check_grads(both, [random_values(rng, x, np.float64) for x in shapes], 2, ("fwd", "rev"))


@pytest.mark.sweep(2)
def test_vmap_over_any_operands(implementation, rng):
    def both(weights, a, b, rows, cols):
        pattern = Pattern(rows, cols)
        return spmm(weights, b, pattern, NUM_ROWS), sddmm(a, b, pattern)

    def example():
        arrays = [random_values(rng, x) for x in (60, (NUM_ROWS, 5), (NUM_COLS, 5))]
        return [*arrays, *skewed_entries(rng, 60)[:2]]

    first, second, one_example = example(), example(), jax.jit(both)
    for mapped in list(itertools.product([False, True], repeat=5))[1::3]:
        other = [(first, second)[is_mapped][i] for i, is_mapped in enumerate(mapped)]
        stacked = [x if x is y else np.stack([x, y], -1) for x, y in zip(first, other, strict=True)]
        batched = jax.jit(jax.vmap(both, [-1 if is_mapped else None for is_mapped in mapped]))
        expected = jax.tree.map(lambda *xs: np.stack(xs), one_example(*first), one_example(*other))
        assert_close(batched(*stacked), expected)

"""The CUDA kernels against NumPy, at the sizes where they share work out differently.

These run on a GPU, and without one inside `test_cuda_emulated.py`. Most inputs are small whole
numbers, whose sums are exact in any order, so that one lost or doubled entry shows.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse._core.slices import RowTerms
from jsparse.kernels.compress.kernel import CompressedRows, compress
from jsparse.kernels.group.kernel import group, sort_scratch
from jsparse.kernels.products.kernel import sddmm, spmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.row_update.rule import Clock, Role
from jsparse.kernels.shared.backends import call_native

from kernels.row_updates import expected_reports, update_rows, visit_with_reports

F32, F64, BF16, I32, I64 = np.float32, np.float64, jnp.bfloat16, np.int32, np.int64


@pytest.fixture(autouse=True)
def _cuda_kernels(x64):
    if "JSPARSE_EMULATED_CUDA" not in os.environ and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU; test_cuda_emulated.py runs these on the CPU")
    with jsparse.use_implementation("native"):
        yield


def run(kernel, function, *arguments):
    """Calls `function`, having seen that it does use the native kernel."""
    lowered = jax.jit(function).lower(*arguments)
    assert f"custom_call @jsparse_{kernel}" in lowered.as_text()
    return jax.tree.map(np.asarray, lowered.compile()(*arguments))


def whole_numbers(rng, shape, dtype):
    return rng.integers(-3, 4, shape).astype(dtype)


def ids_with_padding(rng, lengths, bound, dtype):
    """Each id `i` stands `lengths[i]` times, shuffled among some that are out of range."""
    padding = [-1, -1, -5, bound, bound + 7, np.iinfo(dtype).max, np.iinfo(dtype).min]
    if dtype == I64:
        padding.append(2**32)  # Id 0, if it were cut to 32 bits.
    ids = np.concatenate([np.repeat(np.arange(len(lengths)), lengths), padding])
    return rng.permutation(ids).astype(dtype)


def in_range(ids, bound):
    return (ids >= 0) & (ids < bound)


def row_sums(rows, cols, weights, x, num_rows):
    kept = in_range(rows, num_rows) & in_range(cols, len(x))
    out = np.zeros((num_rows, x.shape[1]))
    np.add.at(out, rows[kept], weights[kept, None].astype(F64) * x[cols[kept]].astype(F64))
    return out


# Pieces are 64 entries long here, and a chunk is 8 of them for the widest subwarps.
LENGTHS = [0, 1, 63, 64, 65, 0, 0, 127, 2, 3, 130, 5, 0]
CHUNKS = [512, 1024, 3, 513, 0, 1500, 70]


@pytest.mark.parametrize(
    ("width", "dtype", "out_dtype", "index", "lengths"),
    [
        (1, F32, F32, I32, [1, 0, 2] * 40 + [9000]),
        (2, F64, F64, I64, LENGTHS),
        (3, BF16, BF16, I32, LENGTHS),
        (4, F32, BF16, I32, CHUNKS),
        (16, F32, F32, I64, [3, 0, 7] * 60 + LENGTHS),
        (50, F32, F32, I32, LENGTHS),
        (64, BF16, F32, I32, [0] * 100 + [2100, 1]),
        (128, F32, F32, I32, CHUNKS),
        (260, BF16, BF16, I64, LENGTHS),
        (8, F32, F32, I32, [1]),
    ],
)
def test_spmm(rng, width, dtype, out_dtype, index, lengths):
    rows = ids_with_padding(rng, lengths, len(lengths), index)
    cols = rng.integers(1, 20, len(rows)).astype(index)
    is_padding = ~in_range(rows, len(lengths))
    x, weights = whole_numbers(rng, (20, width), dtype), whole_numbers(rng, len(rows), F32)
    x[0] = weights[is_padding] = np.nan

    def product(weights, x, rows, cols):
        return spmm(weights, x, Pattern(rows, cols), len(lengths), out_dtype)

    expected = row_sums(rows, cols, weights, x, len(lengths)).astype(F32).astype(out_dtype)
    np.testing.assert_array_equal(run("spmm", product, weights, x, rows, cols), expected)


def test_spmm_repeats_bit_for_bit(rng):
    rows = ids_with_padding(rng, CHUNKS, len(CHUNKS), I32)
    x = rng.standard_normal((len(rows), 8)).astype(F32)
    total = jax.jit(lambda x, rows: spmm(None, x, Pattern(rows, None), len(CHUNKS)))
    np.testing.assert_array_equal(total(x, rows), total(x, rows))
    expected = row_sums(rows, np.arange(len(rows)), np.ones(len(rows)), x, len(CHUNKS))
    np.testing.assert_allclose(total(x, rows), expected, atol=1e-4)


def test_corrupt_compressed_rows_stay_in_bounds(rng):
    """The sanitizers judge the corrupt rows. The sound one after them must still be right."""
    slots, x = 700, whole_numbers(rng, (9, 4), F32)

    @jax.jit
    def product(compressed):
        ids = jnp.zeros(slots, I32)
        return spmm(jnp.ones(slots, F32), x, Pattern(ids, ids, compressed), 7)

    wild = [-(2**31), -1, 0, 1, 64, 65, 600, slots, slots + 1, 2**31 - 1]
    for _ in range(6):
        offsets = np.append(rng.choice(wild, 6), [slots - 3, slots]).astype(I32)
        sources, order = rng.choice([*wild, 2, 8, 9], (2, slots)).astype(I32)
        sources[-3:], order[-3:] = [1, 8, 9], 0
        np.testing.assert_array_equal(
            product(CompressedRows(offsets, sources, order))[-1], x[1] + x[8]
        )


@pytest.mark.parametrize(
    ("width", "a_dtype", "b_dtype", "index"),
    [
        (1, F32, F32, I32),
        (2, F64, F64, I64),
        (8, BF16, BF16, I32),
        (12, BF16, F32, I64),
        (37, F32, BF16, I32),
        (132, F32, F32, I32),
    ],
)
def test_sddmm(rng, width, a_dtype, b_dtype, index):
    rows, cols = (ids_with_padding(rng, [280 // n] * n, n, index) for n in (7, 10))
    a, b = whole_numbers(rng, (7, width), a_dtype), whole_numbers(rng, (10, width), b_dtype)
    own = whole_numbers(rng, (len(rows), width), a_dtype)

    def dots(a, b, own, rows, cols):
        return sddmm(a, b, Pattern(rows, cols)), sddmm(own, b, Pattern(None, cols))

    both, by_slot = run("sddmm", dots, a, b, own, rows, cols)
    right = np.where(in_range(cols, 10)[:, None], b.astype(F64)[cols % 10], 0)
    np.testing.assert_array_equal(
        both, (a.astype(F64)[rows % 7] * right).sum(1) * in_range(rows, 7)
    )
    np.testing.assert_array_equal(by_slot, (own.astype(F64) * right).sum(1))


@pytest.mark.parametrize(
    ("bounds", "index", "slots"),
    [
        ((50,), I32, 1500),
        ((300,), I32, 9000),  # Two blocks, each with a full tile and a part of one.
        ((2**32 - 1,), I64, 100),
        ((2**32,), I64, 100),
        ((0,), I32, 5),
        ((2**31,), I32, 1),
        ((70000, 70000), I32, 600),
        ((3, 2**40, 1), I64, 600),
    ],
)
def test_group(rng, bounds, index, slots):
    choices = [np.append(rng.integers(0, n or 1, 20), [n - 1, -1, n]) for n in bounds]
    keys = np.stack([rng.choice(x, slots) for x in choices], axis=1).astype(index)
    groups = run("group", functools.partial(group, bounds=bounds), keys)

    is_entry = in_range(keys, np.array(bounds)).all(axis=1)
    entries, cleaned = is_entry.sum(), np.where(is_entry[:, None], keys, -1)
    order = np.lexsort([*cleaned.T[::-1], ~is_entry])
    _, firsts, numbers = np.unique(cleaned[order][:entries], True, True, axis=0)
    np.testing.assert_array_equal(groups.order, order)
    np.testing.assert_array_equal(groups.keys, cleaned[order])
    assert groups.numbers.tolist() == [*numbers.ravel(), *[-1] * (slots - entries)]
    assert groups.starts.tolist() == [*firsts, *[entries] * (slots + 1 - len(firsts))]
    assert groups.size == len(firsts)


def in_order_around_padding(rng, rows, num_rows):
    is_entry = in_range(rows, num_rows)
    rows[is_entry] = np.sort(rows[is_entry])
    return rows


def out_of_order_between_two_blocks(rng, rows, num_rows):
    return np.tile(np.sort(rng.integers(0, num_rows, 1024)), 2).astype(rows.dtype)


@pytest.mark.parametrize(
    ("num_rows", "index", "arrange"),
    [
        (16, I32, lambda rng, rows, num_rows: rows),
        (3000, I64, lambda rng, rows, num_rows: rows),
        (16, I32, in_order_around_padding),
        (3000, I64, in_order_around_padding),
        (1, I32, in_order_around_padding),
        (16, I32, out_of_order_between_two_blocks),
        (16, I32, lambda rng, rows, num_rows: np.full_like(rows, -1)),
    ],
)
def test_compress(rng, num_rows, index, arrange):
    rows = arrange(rng, ids_with_padding(rng, [*LENGTHS, 900], num_rows, index), num_rows)
    cols = rng.integers(0, 9, len(rows)).astype(index)
    cols[-2:] = [-1, 9]
    compressed = run("compress", lambda *ids: compress(*ids, num_rows, 9), rows, cols)

    slots = np.flatnonzero(in_range(rows, num_rows) & in_range(cols, 9))
    slots = slots[np.argsort(rows[slots], kind="stable")]
    padding = [-1] * (len(rows) - len(slots))
    np.testing.assert_array_equal(
        compressed.offsets, np.searchsorted(rows[slots], range(num_rows + 1))
    )
    assert compressed.slots.tolist() == [*slots, *padding]
    assert compressed.sources.tolist() == [*cols[slots], *padding]


@pytest.mark.parametrize("is_in_order", [True, False])
def test_compress_sorts_only_rows_that_are_out_of_order(rng, is_in_order):
    """The entries stand in the scratch's first array, and only a sort copies them to its second."""
    slots, num_rows = 300, 5000
    rows = rng.choice(num_rows, slots, replace=False).astype(I32)
    rows = np.sort(rows) if is_in_order else rows

    def scratch(rows):
        results = [*jax.eval_shape(lambda: compress(rows, rows, num_rows, num_rows))]
        results += sort_scratch("cuda", slots)
        return call_native("cuda", "compress", results, rows, rows, num_cols=I64(num_rows))[-1]

    first, second = run("compress", scratch, rows).reshape(-1, 2)[: 2 * slots].reshape(2, slots, 2)
    entries = set(zip(rows.tolist(), range(slots), strict=True))
    assert set(map(tuple, first.tolist())) == entries
    assert (set(map(tuple, second.tolist())) != entries) == is_in_order


def every_op(xp, g, w, state, norm, idle):
    """Has two row sums, the second of which needs the first, and both kinds of state for a row."""
    norm = norm + (g * g).sum()
    state = xp.where(g > 0, xp.maximum(state, -g), xp.minimum(state, xp.abs(g)))
    scale = xp.abs(state / xp.sqrt(1 + norm)).sum()
    flags = xp.where(g <= 1, state, w) + xp.where(g == 0, w, norm) + xp.where(g != 2, idle, w)
    w = w * 0.5**idle - xp.sign(g) * xp.log(2 + xp.exp(-scale) + xp.expm1(-norm)) + flags
    return [w, state, norm, idle]


def many_registers(xp, g, w, state, norm, idle):
    terms = [g + w]
    for _ in range(37):
        terms.append(terms[-1] + state)
    return [sum(terms[1:], terms[0]), state + g, norm + 1, idle]


@pytest.mark.parametrize(
    ("rule", "width", "dtype", "index", "lengths"),
    [
        (every_op, 1, F32, I32, [1, 0, 2] * 50 + LENGTHS),
        (every_op, 7, BF16, I32, LENGTHS),
        (every_op, 64, F32, I32, [1, 0, 2] * 10 + [2100]),
        (every_op, 33, F64, I64, [0, 3, 70, 1]),
        (every_op, 264, BF16, I64, [0, 3, 70, 1]),
        (every_op, 8, F32, I32, [0, 0]),
        (many_registers, 16, F32, I32, LENGTHS),
    ],
)
def test_row_update(rng, rule, width, dtype, index, lengths):
    height, real = len(lengths), F64 if dtype == F64 else F32
    ids = ids_with_padding(rng, lengths, height, index)
    sources, weights = (
        rng.integers(0, 9, len(ids)).astype(index),
        whole_numbers(rng, len(ids), real),
    )
    weights[~in_range(ids, height)] = np.nan
    terms = RowTerms(ids, whole_numbers(rng, (9, width), dtype), sources, weights)
    arrays = [
        whole_numbers(rng, (height, width), dtype),
        whole_numbers(rng, (height, width), real),
        rng.random(height).astype(real),
        rng.integers(0, 5, height).astype(I32),
    ]

    def update(arrays, terms):
        return update_rows(
            functools.partial(rule, jnp), arrays, terms, Clock(I32(5), None), Role.LAST_STEP
        )

    updated = run("row_update", update, arrays, terms)
    gradient = row_sums(ids, sources, weights, terms.values, height)
    expected = [x.astype(F64) for x in arrays]
    for row in np.flatnonzero(lengths):
        *own, last_step = (x[row] for x in expected)
        *new, _ = rule(np, gradient[row], *own, 5 - last_step)
        for array, value in zip(expected, [*new, 5], strict=True):
            array[row] = value
    for ours, theirs in zip(updated, expected, strict=True):
        relative = 2**-8 if ours.dtype == BF16 else 1e-5
        np.testing.assert_allclose(ours.astype(F64), theirs, relative, 1e-6, equal_nan=False)


@pytest.mark.parametrize("width", [1, 7, 264])
def test_row_update_with_reports(rng, width):
    ids = ids_with_padding(rng, LENGTHS, len(LENGTHS), I32)
    arrays = [whole_numbers(rng, (len(LENGTHS), width), F32) for _ in range(3)]
    terms = RowTerms(ids, whole_numbers(rng, (len(ids), width), F32))
    actual = run("row_update", visit_with_reports, arrays, terms)
    jax.tree.map(np.testing.assert_array_equal, actual, expected_reports(arrays, terms))


@pytest.mark.parametrize("width", [3, 136])
def test_stochastic_rounding_has_the_same_noise_everywhere(rng, width):
    table = whole_numbers(rng, (30, width), BF16)
    terms = RowTerms(rng.permutation(30)[:20].astype(I32), rng.random((20, width), F32))

    def update(table, terms):
        return update_rows(lambda g, w: [w - g], [table], terms, Clock(I32(1), np.uint32(7)))[0]

    with jsparse.use_implementation("xla"):
        expected = jax.jit(update)(table, terms)
    np.testing.assert_array_equal(run("row_update", update, table, terms), expected)


def on_both(function, *arguments):
    """Sees that the CUDA and the XLA kernels give the same bits."""
    with jsparse.use_implementation("xla"):
        expected = jax.jit(function)(*arguments)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(function)(*arguments), expected)


def hot_ids(rng, count, bound):
    """Enough to fill every multiprocessor, with some in most slots, and with padding."""
    return (rng.zipf(1.1, count) * 7919 % (bound + 2) - 1).astype(I32)


@pytest.mark.parametrize("bounds", [(10_000_000,), (200,), (100_000, 100_000)])
def test_large_groups_equal_xla(rng, bounds):
    keys = np.stack([hot_ids(rng, 3_000_001, bound) for bound in bounds], axis=1)
    on_both(functools.partial(group, bounds=bounds), keys)


@pytest.mark.parametrize("is_in_order", [True, False])
@pytest.mark.parametrize(("width", "dtype"), [(16, F32), (64, BF16)])
def test_large_products_equal_xla(rng, width, dtype, is_in_order):
    rows, cols = (hot_ids(rng, 1_500_001, 50_000) for _ in range(2))
    rows = in_order_around_padding(rng, rows, 50_000) if is_in_order else rows

    def products(weights, x, rows, cols):
        pattern = Pattern(rows, cols)
        compressed = compress(rows, cols, len(x), len(x))
        return compressed, spmm(weights, x, pattern, len(x)), sddmm(x, x, pattern)

    x = whole_numbers(rng, (50_000, width), dtype)
    on_both(products, whole_numbers(rng, len(rows), F32), x, rows, cols)


@pytest.mark.parametrize(("width", "dtype"), [(1, F32), (64, F32), (64, BF16)])
def test_large_row_update_equals_xla(rng, width, dtype):
    ids = hot_ids(rng, 1_000_001, 100_000)
    sources = rng.integers(0, 999, len(ids)).astype(I32)
    terms = RowTerms(ids, whole_numbers(rng, (999, width), dtype), sources)
    arrays = [whole_numbers(rng, (100_000, width), x) for x in (dtype, F32)]

    def update(arrays, terms):
        clock = Clock(I32(1), np.uint32(7))
        return update_rows(lambda g, w, top: [w - g, jnp.maximum(top, g)], arrays, terms, clock)

    on_both(update, arrays, terms)

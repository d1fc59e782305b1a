import jax
import numpy as np
import pytest

from jsparse._core.slices import RowTerms

from kernels.row_updates import expected_reports, visit_with_reports


@pytest.mark.sweep(4)
@pytest.mark.parametrize(("height", "slots", "width"), [(9, 40, 1), (50, 7, 19), (3000, 9000, 40)])
def test_reports_and_arrays_that_are_only_read(height, slots, width, implementation, rng):
    """Whole numbers, whose sums are exact. The largest case is shared among threads."""
    *arrays, values = (
        rng.integers(-3, 4, (rows, width)).astype(np.float32) for rows in (*[height] * 3, slots)
    )
    terms = RowTerms(rng.integers(-2, height + 2, slots, np.int32), values)
    actual = jax.jit(visit_with_reports)(arrays, terms)
    jax.tree.map(np.testing.assert_array_equal, actual, expected_reports(arrays, terms))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("stale", [np.s_[:], np.s_[::97, -1], np.s_[-1, -1]])
def test_padding_of_a_report_keeps_nothing_of_its_memory(stale, implementation, rng):
    """The report takes over a donated buffer, and has enough padding to share among threads."""
    *arrays, values = rng.integers(-3, 4, (4, 9000, 67)).astype(np.float32)
    terms = RowTerms(rng.integers(0, 50, len(values), np.int32), values)
    memory = np.zeros_like(values)
    memory[stale] = np.nan
    report = jax.jit(
        lambda _, *args: visit_with_reports(*args)[1][0], donate_argnums=0, keep_unused=True
    )
    donated = jax.numpy.array(memory)
    address = donated.unsafe_buffer_pointer()
    actual = report(donated, arrays, terms)
    assert actual.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(actual, expected_reports(arrays, terms)[1][0])

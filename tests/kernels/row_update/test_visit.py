import jax
import numpy as np
import pytest

from jsparse._core.slices import RowTerms

from kernels.row_updates import expected_reports, visit_with_reports


@pytest.mark.parametrize(("height", "slots", "width"), [(9, 40, 1), (50, 7, 19), (3000, 9000, 40)])
def test_reports_and_arrays_that_are_only_read(height, slots, width, implementation, rng):
    """Whole numbers, whose sums are exact. The largest case is shared among threads."""
    *arrays, values = (
        rng.integers(-3, 4, (rows, width)).astype(np.float32) for rows in (*[height] * 3, slots)
    )
    terms = RowTerms(rng.integers(-2, height + 2, slots, np.int32), values)
    actual = jax.jit(visit_with_reports)(arrays, terms)
    jax.tree.map(np.testing.assert_array_equal, actual, expected_reports(arrays, terms))

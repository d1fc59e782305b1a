import jax.numpy as jnp
import numpy as np

from jsparse.kernels.mark.kernel import mark


def test_rows_out_of_range_are_skipped(implementation, rng):
    before, rows = rng.random(500) < 0.2, rng.integers(-50, 550, 200, np.int32)
    rows[:2] = [-(2**31), 2**31 - 1]
    expected = before | np.isin(np.arange(500), rows)
    np.testing.assert_array_equal(mark(jnp.array(before), jnp.array(rows)), expected)

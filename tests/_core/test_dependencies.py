import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse._core.dependencies import after


@pytest.mark.parametrize("read", [0.0, -1.0, np.inf, np.nan])
def test_no_value_changes(read):
    values = {"ids": np.array([-7, -1, 3], np.int32), "x": np.array([np.nan, -0.0], np.float32)}
    actual = jax.jit(after)([np.float32(read), jax.random.key(0)], values)
    assert jax.tree.all(
        jax.tree.map(lambda x, y: np.array(x).tobytes() == y.tobytes(), actual, values)
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the copy is the CPU compiler's")
def test_a_read_that_the_write_does_not_need_costs_no_copy():
    def temporary_bytes(wait):
        def step(table, ids):
            seen = table[ids].sum()
            return table.at[wait(seen, ids)].set(1.0), seen

        compiled = jax.jit(step, donate_argnums=0).lower(jnp.ones(10**5), jnp.arange(3)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(after) < 10**4

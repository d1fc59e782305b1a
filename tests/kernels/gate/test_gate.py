import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse.kernels.gate.kernel import quick_gate


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap])
def test_the_gate_is_false_whatever_was_read(transform, implementation):
    reads = [jnp.array([np.nan, np.inf]), jnp.ones((2, 0)), jnp.array([1, 2])]
    assert not transform(quick_gate)(reads).any()


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
def test_a_step_grows_as_its_number_of_tables(implementation):
    optimizer = jsparse.train.adagrad(0.1)

    def loss_fn(tables, ids):
        return sum((table[ids] ** 2).sum() for table in tables)

    def step(tables, state, ids):
        return optimizer.apply(jsparse.grad(loss_fn)(tables, ids), state, tables)

    def size(count):
        tables = [jax.ShapeDtypeStruct((100 + i, 8), np.float32) for i in range(count)]
        arguments = tables, jax.eval_shape(optimizer.init, tables), np.arange(16)
        return jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile().as_text().count("%")

    assert size(16) < 4.2 * size(4)

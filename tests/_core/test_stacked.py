import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jsparse
from jsparse import SparseTensor

from helpers import assert_close, dense_of

DENSE = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
ROW_SUMS = [[1, 5], [9, 13], [17, 21]]


def row_sums(tensor):
    return tensor @ np.ones(2, np.float32)


@pytest.fixture(scope="module")
def batch():
    return jax.vmap(jsparse.from_dense)(DENSE)


def test_a_result_of_vmap_is_refused_until_it_is_joined(batch):
    for use in [row_sums, abs, lambda x: x[0], lambda x: x * x, lambda x: x > 0]:
        with pytest.raises(ValueError, match=r"from vmap.*jsparse\.stack"):
            use(batch)
    assert row_sums(jsparse.stack(batch)).tolist() == ROW_SUMS
    assert_close(jsparse.to_dense(batch), DENSE)
    assert_close(jsparse.stack(batch, axis=-1), np.moveaxis(DENSE, 0, -1))


def test_vmap_and_scan_map_over_a_stacked_tensor(batch):
    parts = [SparseTensor(np.argwhere(x), x[x != 0], x.shape) for x in DENSE]
    for stacked in [jsparse.stack(batch), jsparse.stack(parts, mappable=True)]:
        assert jax.vmap(row_sums)(-stacked).tolist() == (-np.array(ROW_SUMS)).tolist()
    assert lax.scan(lambda _, x: (None, row_sums(x)), None, stacked)[1].tolist() == ROW_SUMS


def test_mapping_along_the_slots_is_refused(batch):
    stacked = jsparse.stack(batch)
    with pytest.raises(ValueError, match="along axis 1"):
        jax.vmap(jsparse.to_dense, in_axes=1)(stacked)
    ordinary = SparseTensor(stacked.indices, stacked.values, stacked.shape)
    with pytest.raises(ValueError, match=r"single slot.*mappable=True"):
        jax.vmap(row_sums)(ordinary)


def test_examples_may_share_their_pattern():
    eye = jsparse.eye(2)
    out_axes = jax.tree.unflatten(jax.tree.structure(eye), [None, 0])
    batch = jax.vmap(eye.with_values, out_axes=out_axes)(DENSE[0])
    assert_close(jsparse.stack(batch), np.stack([np.diag(x) for x in DENSE[0]]))


def test_a_stacked_tensor_has_a_gradient(batch):
    gradient = jsparse.grad(lambda x: jnp.sum(x.values**2))(jsparse.stack(batch))
    assert_close(dense_of(gradient), 2 * DENSE)


def test_stacked_results_can_be_stacked_again(batch):
    pairs = jax.vmap(lambda x: jsparse.stack([x, -x], mappable=True))(batch)
    assert_close(jsparse.stack(pairs, axis=1), np.stack([DENSE, -DENSE]))


def test_flax_stores_a_stacked_tensor(batch):
    serialization, stacked = pytest.importorskip("flax.serialization"), jsparse.stack(batch)
    assert_close(serialization.from_bytes(-stacked, serialization.to_bytes(stacked)), DENSE)

import jax
import numpy as np
import pytest
from jax import P

import jsparse
from jsparse import SparseTensor, io

from helpers import dense_of

TABLE = np.arange(9, dtype=np.float32)
IDS, WEIGHTS = [[1, None], [2, 3]], [[1.0, 100.0], [1.0, 2.0]]


def summed(ids, weights, table=TABLE):
    return jsparse.embedding_lookup_sparse(table, ids, weights, "sum")


def batch_of(ids, weights, capacity=4):
    return io.batches((io.from_arrow(ids), io.from_arrow(weights)), 2, capacity=capacity)[0].data


@pytest.mark.parametrize("run", [summed, jax.jit(summed)])
def test_a_weight_without_an_id_is_left_out(run):
    assert run(*batch_of(IDS, WEIGHTS)).tolist() == [1, 8]
    longer = io.collate([([1], [1.0, 9.0, 9.0]), ([2, 3], [1.0, 2.0])])
    assert run(*longer.data).tolist() == [1, 8]


def test_an_id_without_a_weight():
    column = [[None, 5.0], [None, 2.0]]
    ids, weights = batch_of(IDS, column)
    assert jax.jit(summed)(ids, weights).tolist() == [0, 6]
    with pytest.raises(ValueError, match=r"id at \[0, 0\].*like=sp_ids"):
        summed(ids, weights)
    assert summed(ids, io.from_arrow(column, like=ids)).tolist() == [0, 6]


def test_duplicates_pair_off_in_turn():
    ids = SparseTensor([[0, 0], [1, 1], [0, 0], [-1, -1]], [1, 2, 3, 8], (2, 2))
    weights = SparseTensor([[1, 1], [0, 0], [1, 1], [0, 0]], [1.0, 10.0, 2.0, 100.0], (2, 2))
    assert jax.jit(summed)(ids, weights).tolist() == [310, 6]


def test_gradients_go_to_the_slots_of_the_weights():
    ids, weights = batch_of(IDS, WEIGHTS)
    loss = jsparse.grad(lambda table, weights, ids: summed(ids, weights, table).sum(), (0, 1))
    of_table, of_weights = jax.jit(loss)(TABLE, weights, ids)
    assert jsparse.to_dense(of_table).tolist() == [0, 1, 1, 2, 0, 0, 0, 0, 0]
    assert of_weights.values.tolist() == [1, 0, 2, 3]


def test_under_vmap_and_on_a_mesh():
    stacked = jax.tree.map(
        lambda *x: np.stack(x), batch_of(IDS, WEIGHTS), batch_of([[1, 2], [3, 4]], WEIGHTS)
    )
    assert jax.vmap(summed)(*stacked).tolist() == [[1, 8], [201, 11]]
    with jax.set_mesh(jax.make_mesh((2,), ("batch",))):
        split = jax.device_put(batch_of(IDS, WEIGHTS), P("batch"))
        assert jax.jit(summed)(*split).tolist() == summed(*split).tolist() == [1, 8]


def test_merge_and_bincount_pair_by_coordinates_too():
    ids, weights = batch_of(IDS, WEIGHTS)
    expected = [[0, 1, 0, 0], [0, 0, 1, 2]]
    assert dense_of(jax.jit(lambda *x: jsparse.merge(*x, 4))(ids, weights)).tolist() == expected
    assert dense_of(jsparse.bincount(ids, weights, axis=-1)).tolist() == expected
    words = jsparse.merge(io.from_arrow(IDS), io.from_arrow([["a", "b"], ["c", "d"]]), 4)
    assert words.values.tolist() == ["a", "c", "d"]


@pytest.mark.parametrize(
    "lookup", [jsparse.embedding_lookup_sparse, jsparse.safe_embedding_lookup_sparse]
)
def test_a_lookup_that_is_forced_to_xla_pairs_with_xla(lookup):
    run = jax.jit(lambda *bags: lookup(TABLE, *bags, "sum", implementation="xla"))
    assert "custom_call" not in run.lower(*batch_of(IDS, WEIGHTS)).as_text()

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import jsparse
from jsparse import graph
from jsparse.graph import Graph

from compilations import count_compilations
from helpers import assert_close, dense_of, entries_of, messy_tensor


def random_graph(rng, size, label=0):
    """Its padding slots would be entries of its neighbours in the batch, and hold NaN."""
    a = jax.device_get(messy_tensor(rng, (size, size), 2 * size))
    nodes = {"x": rng.random((size, 3)), "kind": rng.integers(0, 9, size)}
    return Graph(a, nodes, np.stack([a.values, -a.values], axis=1), label)


def pair(**features):
    return Graph(graph.from_edge_index([[0], [1]], on_host=True), **features)


@pytest.fixture
def graphs(rng):
    return [random_graph(rng, size, label) for label, size in enumerate([3, 0, 5, 1])]


def test_a_batch_is_block_diagonal(graphs):
    batch = graph.batch(graphs, 5, sizes=[(99, 99), (11, 20), (9, 17)])
    blocks = [dense_of(x.adjacency) for x in graphs]
    assert_close(batch.adjacency, scipy.linalg.block_diag(*blocks, np.zeros((2, 2))))
    assert batch.node_graph.tolist() == [0] * 3 + [2] * 5 + [3, -1, -1]
    assert batch.mask.tolist() == [True] * 4 + [False]
    assert batch.globals.tolist() == [0, 1, 2, 3, -1]
    assert_close(batch.nodes["x"], np.vstack([*(x.nodes["x"] for x in graphs), np.zeros((2, 3))]))
    assert_close(batch.edges[:, 1], -batch.adjacency.values)
    assert batch.edges.shape == (20, 2) and not batch.edges[18:].any()
    assert all(type(x) is np.ndarray and x.itemsize <= 4 for x in jax.tree.leaves(batch))


def test_the_way_back(graphs):
    returned = graph.unbatch(jax.device_put(graph.batch(graphs, 6)))
    for ours, given in zip(returned, graphs, strict=True):
        assert ours.adjacency.shape == given.adjacency.shape
        assert entries_of(ours.adjacency) == entries_of(given.adjacency)
        assert_close(ours[1:], (given.nodes, given.edges[given.adjacency.entry_mask()], given[3]))


def test_the_way_back_from_a_changed_batch(graphs):
    """The loops follow all other edges, and padding nodes get them too."""
    batch = graph.batch(graphs)
    a = graph.add_self_loops(batch.adjacency)
    results = batch._replace(adjacency=a, nodes=a @ batch.nodes["x"], edges=None)
    for ours, given in zip(graph.unbatch(results), graphs, strict=True):
        dense = dense_of(given.adjacency) + np.eye(given.adjacency.shape[0])
        assert_close(ours[:2], (dense, dense @ given.nodes["x"]))


def test_other_types_and_empty_lists():
    on_device = Graph(jsparse.prepare(jsparse.eye(1)), jnp.array([[1, 2]]), [0.5], "a")
    of_scipy = Graph(scipy.sparse.csr_array((2, 2)), [[3, 4], [5, 6]], [], "b")
    batch = graph.batch(iter([of_scipy, on_device, Graph(jsparse.eye(0), [], [], "c")]))
    assert batch.nodes.tolist() == [[3, 4], [5, 6], [1, 2], [-1, -1]]
    assert entries_of(batch.adjacency) == [((2, 2), 1)] and batch.edges.tolist() == [0.5]
    assert batch.globals.tolist() == ["b", "a", "c"]


@pytest.mark.parametrize("spread", [0.1, 2.5])
def test_epochs_hold_every_graph_in_a_few_sizes(rng, spread):
    sizes = np.ceil(rng.lognormal(3, spread, 203)).astype(int)
    chains = (graph.from_edge_index([range(n)] * 2, on_host=True) for n in sizes)
    graphs = [Graph(a, globals=label) for label, a in enumerate(chains)]
    with count_compilations() as compilations:
        batches = graph.batches(graphs, 8, seed=1, epochs=2)
        labels = np.concatenate([x.globals[x.mask] for x in batches]).reshape(2, -1)
    assert not compilations
    assert (np.sort(labels) == np.arange(203)).all() and (labels[0] != labels[1]).any()
    assert sum(x.adjacency.count_entries() for x in batches) == 2 * sizes.sum()
    shapes = {(x.adjacency.shape, x.adjacency.capacity, x.mask.shape) for x in batches}
    assert len(shapes) == 1 if spread < 1 else 1 < len(shapes) <= 4
    assert sum(len(x.node_graph) for x in batches) < 2 * 2.5 * sizes.sum()
    assert_close(pickle.loads(pickle.dumps(batches[30:]))[0], batches[30])
    assert len(graph.batches(graphs, 8, drop_remainder=True)) == 25
    assert not graph.batches([], 8) and not graph.batches(graphs[:1], 8, drop_remainder=True)


def test_a_graph_that_does_not_fit_raises_before_the_first_step(graphs):
    assert len(graph.batches(graphs, 1, sizes=(5, 10))) == 4
    with pytest.raises(ValueError, match=r"graphs \[2\] have 5 nodes and 10 edges"):
        graph.batches(graphs, 1, sizes=[(4, 10), (5, 9)])


@pytest.mark.parametrize(
    ("graphs", "options", "message"),
    [
        ([], {}, "is empty"),
        ([pair()] * 2, {"batch_size": 1}, "There are 2 graphs"),
        ([pair()] * 2, {"sizes": (4, 1)}, r"Add the size \(4, 2\)"),
        ([pair()], {"sizes": 4}, "must be .nodes, edges"),
        ([pair().adjacency], {}, "Make one as Graph"),
        ([Graph(scipy.sparse.eye(2, 3))], {}, "square"),
        # The lengths add up, so only each graph's own shows the mistake.
        ([pair(nodes=[1]), pair(nodes=[2, 3, 4])], {}, r"graphs\[0\].nodes` has shape \(1,\)"),
        ([pair(edges=[[1]]), pair(edges=[[1, 2]])], {}, r"graphs\[1\].edges.*\(1, 1\)"),
        ([pair(globals=1), pair(globals=[1])], {}, "same shape in every graph"),
        ([pair(nodes={"x": [1, 2]}), pair(nodes={"y": [1, 2]})], {}, "structure"),
        ([pair(), pair(nodes=[1, 2])], {}, "structure"),
        ([pair(nodes=[1, 2]), pair()], {}, r"graphs\[1\].nodes` must be a dense array"),
        ([pair(nodes=scipy.sparse.eye(2))], {}, "to_dense"),
        ([pair(nodes=[1, 2**40])], {}, "does not fit"),
    ],
)
def test_refusals(graphs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        graph.batch(graphs, **options)


def test_refusals_on_the_way_back():
    batch = graph.batch([pair(), pair()])
    with pytest.raises(ValueError, match="must have 4 rows"):
        graph.unbatch(batch._replace(nodes=np.zeros(2)))
    with pytest.raises(ValueError, match="joins two graphs"):
        graph.unbatch(batch._replace(adjacency=graph.from_edge_index([[0], [3]])))

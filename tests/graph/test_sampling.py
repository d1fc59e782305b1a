import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import jsparse
from jsparse import graph

from compilations import count_compilations
from helpers import assert_close, dense_of, entries_of, messy_tensor
from lowering import lowered_for_tpu

KEY = jax.random.key(0)
NODES, SEEDS = 30, [7, -1, 3, 7, 29]
FORMS = {
    "plain": lambda a: a,
    "prepared": jsparse.prepare,
    "transposed": lambda a: jsparse.prepare(a.T).T,
}


@pytest.fixture
def a(rng):
    return messy_tensor(rng, (NODES, NODES), 120)


def star(weights):
    """Node 1 gets a message from each node, and its row is neither the first nor the last."""
    size = len(weights)
    edges = [[0, *range(size), 0], [0, *[1] * size, 2]]
    return jsparse.prepare(graph.from_edge_index(edges, np.float32([1, *weights, 1])))


def assert_sample_of(a, nodes, fanout, neighbors, slots, allowed=True):
    """Each row has as many distinct entries of its node as it can, and then padding."""
    indices, allowed = np.asarray(a.indices), np.asarray(a.entry_mask()) & allowed
    for node, columns, drawn in zip(nodes, neighbors.tolist(), slots.tolist(), strict=True):
        own = np.flatnonzero(allowed & (indices[:, 0] == node))
        count = min(len(own), fanout)
        assert len(set(drawn[:count]) & set(own)) == count
        assert columns[:count] == indices[drawn[:count], 1].tolist()
        assert columns[count:] == drawn[count:] == [-1] * (fanout - count)


def assert_fits(counts, probabilities):
    """Neither too far from what is expected, nor too close to be random."""
    expected = np.asarray(probabilities) * np.sum(counts)
    assert 1e-3 < scipy.stats.chisquare(counts, expected).pvalue < 1 - 1e-3


@pytest.mark.sweep(4)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_weighted", [False, True], ids=["uniform", "weighted"])
def test_both_versions_draw_the_same_distinct_entries(rng, form, is_weighted):
    a = FORMS[form](messy_tensor(rng, (NODES, 11), 120))
    weights = np.maximum(np.asarray(a.values), 0) if is_weighted else None  # NaN in the padding.
    nodes = [*range(NODES), -1, 4, 4]
    drawn = graph.sample_neighbors(KEY, a, nodes, 3, weights=weights)
    assert_sample_of(a, nodes, 3, *drawn, allowed=weights > 0 if is_weighted else True)
    with_xla = graph.sample_neighbors(KEY, a, nodes, 3, weights=weights, implementation="xla")
    np.testing.assert_array_equal(drawn, with_xla)


def test_every_subset_is_equally_likely(implementation):
    """Also for two rows of one call together, and for one row under two keys."""
    a, nodes = star([9, 1, 1, 1, 1, 0]), np.ones(40_000, np.int32)

    def subsets(key):
        members = np.asarray(graph.sample_neighbors(key, a, nodes, 3)[0])
        return np.unique((1 << members).sum(axis=1), return_inverse=True)[1]

    first, second = map(subsets, jax.random.split(KEY))
    assert_fits(np.bincount(first), np.full(20, 1 / 20))
    assert_fits(np.bincount(20 * first[::2] + first[1::2]), np.full(400, 1 / 400))
    assert_fits(np.bincount(20 * first + second), np.full(400, 1 / 400))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("is_weighted", [False, True], ids=["uniform", "weighted"])
def test_a_hub_reaches_all_its_neighbours(implementation, is_weighted):
    """The row is longer than the native kernel's marks, so those collide."""
    weights = 1.0 + is_weighted * (np.arange(6000) // 100 % 3)
    a, nodes = star(weights), np.ones(300, np.int32)
    prepared = graph.prepare_weights(a) if is_weighted else None
    drawn = np.sort(graph.sample_neighbors(KEY, a, nodes, 40, weights=prepared)[0], axis=1)
    assert (np.diff(drawn) > 0).all()
    assert_fits(np.bincount(drawn.ravel() // 100), weights[::100] / weights[::100].sum())


@pytest.mark.sweep(3)
@pytest.mark.parametrize("heavy", [0, 1e30])
def test_each_draw_follows_the_remaining_weights(implementation, heavy):
    """Beside a huge weight, the others would be lost in a cumulative sum."""
    light = np.array([1, 5, 0.5, 2, 3.5])
    a = star([heavy, *light, 0])
    weights, nodes = graph.prepare_weights(a), np.ones(20_000, np.int32)
    drawn = np.asarray(graph.sample_neighbors(KEY, a, nodes, 3, weights=weights)[0]) - 1
    if heavy:
        assert (drawn[:, 0] == -1).all()
    first, second = drawn[:, 1:].T if heavy else drawn[:, :2].T
    pairs = list(itertools.permutations(range(5), 2))
    counts = [((first == i) & (second == j)).sum() for i, j in pairs]
    assert sum(counts) == len(nodes)
    assert_fits(counts, [light[i] / 12 * light[j] / (12 - light[i]) for i, j in pairs])


@pytest.mark.sweep(3)
@pytest.mark.parametrize("form", ["prepared", "transposed"])
def test_layers_are_relabelled_samples(a, form, implementation):
    a = FORMS[form](a)
    sample = graph.sample_layers(KEY, a, SEEDS, [2, 3])
    nodes = np.asarray(sample.nodes)
    assert [x.shape for x in sample.adjacencies] == [(15, 15 + NODES), (5, 15)]
    assert nodes[:5].tolist() == SEEDS
    added = nodes[5:][nodes[5:] >= 0]
    assert len(set(added) - set(SEEDS)) == len(added)
    for layer, slots, fanout in zip(sample.adjacencies, sample.slots, [3, 2], strict=True):
        (rows, columns), slots = np.asarray(layer.indices).T, np.asarray(slots)
        neighbors = np.where(columns >= 0, nodes[columns], -1).reshape(-1, fanout)
        assert_sample_of(a, nodes[: layer.shape[0]], fanout, neighbors, slots.reshape(-1, fanout))
        assert (rows == np.where(slots >= 0, np.arange(len(rows)) // fanout, -1)).all()
        assert [x for _, x in entries_of(layer)] == np.asarray(a.values)[slots[slots >= 0]].tolist()
        new = nodes[slice(*layer.shape)]
        assert set(new[new >= 0]) == set(neighbors.ravel()) - {-1, *nodes[: layer.shape[0]]}


@pytest.mark.sweep(2)
def test_with_all_neighbours_the_layers_are_those_of_the_whole_graph(a, rng, implementation):
    """So are the gradients, of which that of the embeddings holds only the sampled nodes."""
    a, seeds = jsparse.prepare(a), np.array([7, 3, 7])
    fanout = int(np.diff(a.row_offsets()).max())
    table = rng.standard_normal((NODES, 2), np.float32)

    def sampled(table, values):
        sample = graph.sample_layers(KEY, a.with_values(values), seeds, [fanout] * 2)
        h = jsparse.embedding_lookup(table, sample.nodes)
        for layer in sample.adjacencies:
            h = jnp.tanh(h[: layer.shape[0]] + layer @ h)
        return h.sum(), sample.nodes

    def whole(h, values):
        dense = jsparse.to_dense(a.with_values(values))
        for _ in range(2):
            h = jnp.tanh(h + dense @ h)
        return h[seeds].sum()

    (value, nodes), grads = jax.jit(jsparse.value_and_grad(sampled, (0, 1), has_aux=True))(
        table, a.values
    )
    assert_close((value, grads), jax.jit(jax.value_and_grad(whole, (0, 1)))(table, a.values))
    assert set(grads[0].indices.tolist()) == set(nodes.tolist())


@pytest.mark.sweep(2)
def test_a_step_holds_nothing_of_the_size_of_the_graph(implementation):
    size, optimizer = 10**7, jsparse.train.adam(0.1)
    edges = jax.ShapeDtypeStruct((2, 10 * size), np.int32)
    a = jax.eval_shape(lambda x: jsparse.prepare(graph.from_edge_index(x, num_nodes=size)), edges)
    weights = jax.eval_shape(graph.prepare_weights, a)
    table = jax.ShapeDtypeStruct((size, 4), np.float32)

    def step(table, state, a, weights):
        nodes, (outer, inner), _ = graph.sample_layers(KEY, a, SEEDS, [3, 2], weights=weights)
        grads = jsparse.grad(lambda x: (inner @ (outer @ jsparse.embedding_lookup(x, nodes))).sum())
        return optimizer.apply(grads(table), state, table)

    state = jax.eval_shape(optimizer.init, table)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(table, state, a, weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**6


def test_other_seeds_and_keys_compile_nothing(a):
    a, other = jsparse.prepare(a), jax.random.key(1)
    first = graph.sample_layers(KEY, a, SEEDS, [2, 3])
    with count_compilations() as compilations:
        second = graph.sample_layers(other, a, [0, 1, 2, -1, -1], [2, 3])
    assert not compilations and first.nodes.shape == second.nodes.shape


@pytest.mark.sweep(2)
def test_nodes_that_do_not_fit(implementation):
    a = star([1] * 6)

    def sample(capacity, on_error="raise"):
        return graph.sample_layers(KEY, a, [1], [6], capacities=[capacity], on_error=on_error)

    assert sample(5).nodes.tolist() == [1, 0, 2, 3, 4, 5]
    with pytest.raises(Exception, match="Hop 1 adds 5 nodes"):
        jax.block_until_ready(jax.jit(lambda: sample(3))())
    assert np.isnan(sample(3, "nan").adjacencies[0].values).all()
    nodes, (layer,), (slots,) = sample(3, "drop")
    assert nodes.tolist() == [1, 0, 2, 3] and slots.tolist() == [1, 2, 3, 4, -1, -1]
    assert dense_of(layer).tolist() == [[1, 1, 1, 1]]


def test_vmap_gives_what_a_loop_does(a):
    a, keys, seeds = jsparse.prepare(a), jax.random.split(KEY), jnp.array([SEEDS, SEEDS[::-1]])
    mapped = jax.vmap(lambda key, nodes: graph.sample_layers(key, a, nodes, [2, 3]))(keys, seeds)
    last = graph.sample_layers(keys[1], a, seeds[1], [2, 3])
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x[1], y), mapped, last)


def test_seeds_that_are_split_over_devices(a):
    a, seeds = jsparse.prepare(a), np.array(SEEDS[1:])
    expected = graph.sample_layers(KEY, a, seeds, [2]).nodes
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        a, seeds = jax.device_put((a, seeds), (jax.P(), jax.P("data")))
        assert graph.sample_layers(KEY, a, seeds, [2]).nodes.tolist() == expected.tolist()


@pytest.mark.sweep(2)
def test_64_bit_ids_and_values(x64, implementation):
    a = jsparse.prepare(graph.from_edge_index(np.array([[1, 2], [0, 0]]), [1e-200, 1e-190]))
    weights = graph.prepare_weights(a)

    @jax.jit
    def sample(nodes):
        return graph.sample_layers(KEY, a, nodes, [2], weights=weights)

    nodes, (layer,), _ = sample(np.array([2**32, 0]))  # The first would be 0 in 32 bits.
    assert nodes.tolist() == [-1, 0, 2, 1, -1]
    assert entries_of(layer) == [((1, 2), 1e-190), ((1, 3), 1e-200)]


@pytest.mark.sweep(4)
@pytest.mark.parametrize(("edges", "nodes", "fanout"), [(0, [1], 2), (1, [], 2), (1, [1], 0)])
def test_empty_samples(implementation, edges, nodes, fanout):
    a = jsparse.prepare(graph.from_edge_index(np.ones((2, edges), np.int32), num_nodes=2))
    sample = graph.sample_layers(KEY, a, nodes, [fanout], weights=a.values if edges else None)
    assert [x for x in sample.nodes.tolist() if x >= 0] == nodes
    assert sample.adjacencies[0].capacity == len(nodes) * fanout
    assert not entries_of(sample.adjacencies[0])


def test_a_corrupt_matrix_is_read_within_bounds(a, rng):
    a = jsparse.prepare(a.T).T
    weights = graph.prepare_weights(a, on_error="drop")

    def damaged(x):
        return rng.choice([-(2**31), -1, 0, 5, 100, 2**31 - 1], x.shape).astype(x.dtype)

    for given in (None, jax.tree.map(damaged, weights)):
        sample = graph.sample_layers(KEY, jax.tree.map(damaged, a), SEEDS, [2, 3], weights=given)
        assert sample.nodes[:5].tolist() == SEEDS


@pytest.mark.parametrize("is_weighted", [False, True])
def test_lowers_for_a_tpu(a, is_weighted):
    def sample(a):
        weights = graph.prepare_weights(a, on_error="drop") if is_weighted else None
        return tuple(graph.sample_layers(KEY, a, SEEDS, [2, 3], weights=weights)[::2])

    lowered_for_tpu(jax.jit(sample), jsparse.prepare(a), loops_follow_data=is_weighted)


def test_work_on_the_whole_graph_is_never_silent(a, recwarn):
    def trace(a, weights=None):
        return graph.sample_neighbors(KEY, a, SEEDS, 2, weights=weights)

    # What is concrete is prepared once, while tracing.
    program = jax.make_jaxpr(lambda: trace(a, np.ones(a.capacity)))()
    assert "compress" not in str(program) and not recwarn
    with pytest.warns(UserWarning, match=r"jsparse\.prepare once") as warnings:
        jax.eval_shape(trace, a)
    assert warnings[0].filename == __file__
    with pytest.warns(UserWarning, match="prepare_weights once"):
        jax.eval_shape(trace, jsparse.prepare(a), a.values)


def test_row_offsets_are_scipys(a):
    rows = np.asarray(a.indices)[np.asarray(a.entry_mask()), 0]
    own_columns = scipy.sparse.coo_array((rows, (rows, range(len(rows)))), (NODES, len(rows)))
    np.testing.assert_array_equal(jsparse.prepare(a).row_offsets(), own_columns.tocsr().indptr)
    for unsorted in (a, jsparse.prepare(a).T):
        with pytest.raises(ValueError, match=r"jsparse\.prepare\(tensor\)"):
            unsorted.row_offsets()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: graph.sample_neighbors(KEY, a, [3], 1), "holds 3, but the graph's number"),
        (lambda a: graph.sample_neighbors(KEY, a, [0], -1), "largest degree"),
        (lambda a: graph.sample_neighbors(KEY, a.indices.T, [0], 1), "from_edge_index"),
        (lambda a: graph.sample_neighbors(KEY, a, [0], 1, weights=[1.0]), r"must be \[5\]"),
        (lambda a: graph.prepare_weights(a, [1, -2, 1, 1, np.nan]), "holds -2"),
        (lambda a: graph.prepare_weights(a, [1, 1, 1, 1, np.nan]), "holds nan"),
        (
            lambda a: graph.sample_layers(KEY, a.T, [0], [1], weights=graph.prepare_weights(a)),
            "for",
        ),
        (lambda a: graph.sample_layers(KEY, a, [[0]], [1]), "vector"),
        (lambda a: graph.sample_layers(KEY, a, [0], 1), "sequence"),
        (lambda a: graph.sample_layers(KEY, a, [0], [1], capacities=[1, 1]), "each of the 1 hops"),
        (lambda a: graph.sample_layers(KEY, jsparse.eye(2, 3), [0], [1]), "square"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call(star([1, 1, 1]))

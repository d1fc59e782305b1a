import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import graph

from compilations import count_compilations
from helpers import assert_close, assert_coalesced, dense_of, entries_of, messy_tensor, stored

REDUCTIONS = {"max": np.max, "min": np.min, "mean": np.mean, "sum": np.sum}

ON_HOST = graph.from_edge_index([[0], [1]], on_host=True)


@pytest.fixture(params=["device", "host"])
def a(request, rng):
    a = messy_tensor(rng, (5, 5), 20)
    return jax.device_get(a) if request.param == "host" else a


def test_messages_flow_from_the_first_row_to_the_second():
    """PyG's `SimpleConv()(x, edge_index, weights)` gives the same."""
    edge_index, weights = np.array([[0, 1, 1, 3], [1, 2, 2, 0]]), np.float32([1, 2, 3, 4])
    x = np.float32([1, 10, 100, 1000])
    a = graph.from_edge_index(edge_index, weights)
    assert (a @ x).tolist() == [4000, 1, 50, 0]
    np.testing.assert_array_equal(a.indices[:, ::-1].T, edge_index)
    traced = jax.jit(lambda edges: graph.from_edge_index(edges, weights, num_nodes=4) @ x)
    assert traced(edge_index).tolist() == [4000, 1, 50, 0]


def test_shapes():
    assert graph.from_edge_index([[4, -1], [1, 0]], num_nodes=(6, 2)).shape == (2, 6)
    assert graph.from_edge_index(np.uint8([[255], [0]])).shape == (256, 256)
    assert graph.from_edge_index(np.transpose([]), num_nodes=3).capacity == 0
    assert graph.from_edge_index([[], []]).shape == (0, 0)


def test_concrete_edges_stay_concrete_under_jit():
    def solved(weights):
        a = graph.add_self_loops(graph.from_edge_index([[0, 1], [1, 1]], weights), fill_value=2.0)
        both = graph.to_undirected(graph.remove_self_loops(a))
        return np.asarray(both.indices)

    assert jax.jit(solved)(jnp.ones(2))[:2].tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: graph.from_edge_index([[0, 1], [1, 2], [2, 0]]), "transpose"),
        (lambda: graph.from_edge_index([[0.0], [1.0]]), "integers"),
        (lambda: graph.from_edge_index([[0], [2**32]]), "does not fit"),
        (lambda: graph.from_edge_index(jnp.array([[0], [3]]), num_nodes=3), "the target 3"),
        (lambda: graph.from_edge_index([[0], [1]], [[1.0, 2.0]]), "one number an edge"),
        (lambda: jax.jit(graph.from_edge_index)(np.ones((2, 1), int)), "Pass num_nodes"),
        (lambda: graph.to_undirected(jsparse.eye(2, 3)), "square"),
        (lambda: graph.to_undirected(jsparse.eye(2), reduce="add"), "one of"),
        (lambda: graph.to_undirected(ON_HOST, on_error="ignore"), "one of"),
        (lambda: graph.to_undirected(jsparse.eye(2), capacity=1), "capacity=2"),
        (
            lambda: graph.add_self_loops(jsparse.eye(2, dtype=np.int32), fill_value=0.5),
            "cannot hold",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_self_loops(a):
    dense, looped, plain = (
        dense_of(a),
        graph.add_self_loops(a, fill_value=3.0),
        graph.remove_self_loops(a),
    )
    assert_close(looped, dense + 3 * np.eye(5))
    assert_close(plain, dense * (1 - np.eye(5)))
    np.testing.assert_array_equal(looped.indices[: a.capacity], a.indices)
    kept = np.asarray(plain.entry_mask())
    np.testing.assert_array_equal(plain.indices[kept], a.indices[kept])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_to_undirected(a, reduce):
    entries = entries_of(a)
    entries += [(at[::-1], x) for at, x in entries]
    result, order = graph.to_undirected(a, reduce=reduce, return_order=True)
    assert_coalesced(result, stored(a) | stored(a).T)
    assert result.capacity == len(order) == len(entries_of(result))
    slots = list(map(tuple, a.indices.tolist()))
    for (at, value), slot in zip(entries_of(result), order, strict=True):
        assert_close(value, REDUCTIONS[reduce]([x for other, x in entries if other == at]))
        assert slot == slots.index(at if at in slots else at[::-1])


def test_to_undirected_under_jit_and_grad(rng):
    a, cotangent = messy_tensor(rng, (5, 5), 20), rng.standard_normal((5, 5), np.float32)

    @jax.jit
    @jax.grad
    def gradient(values):
        return (
            jsparse.to_dense(graph.to_undirected(a.with_values(values), reduce="sum")) * cotangent
        ).sum()

    expected = (cotangent + cotangent.T)[*np.clip(a.indices, 0, 4).T]
    assert_close(gradient(a.values), np.where(a.entry_mask(), expected, 0))


@pytest.mark.parametrize(
    ("dtype", "reduce", "expected"),
    [(np.int8, "sum", np.int32(200)), (np.int8, "mean", np.float32(100)), (bool, "max", np.True_)],
)
@pytest.mark.parametrize("on_host", [False, True])
def test_narrow_weights(dtype, reduce, expected, on_host):
    a = graph.from_edge_index([[0, 1], [1, 0]], np.full(2, 100).astype(dtype), on_host=on_host)
    result = graph.to_undirected(a, reduce=reduce)
    assert result.dtype == expected.dtype and result.values.tolist() == [expected] * 2


@pytest.mark.parametrize("on_host", [False, True])
def test_graphs_of_new_sizes_compile_nothing(rng, on_host):
    def make(size):
        a = graph.from_edge_index(
            rng.integers(0, 9, (2, size)), num_nodes=9 + size, on_host=on_host
        )
        a, order = graph.to_undirected(a, return_order=True)
        return graph.add_self_loops(graph.remove_self_loops(a)), order

    make(5)
    with count_compilations() as compilations:
        made = [make(size) for size in (0, 7, 13)]
    assert not compilations
    assert all(isinstance(x, np.ndarray) == on_host for x in jax.tree.leaves(made))

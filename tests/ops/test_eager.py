"""Outside `jit` a new number of entries compiles nothing, and the results are those of `jit`."""

import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import IndexedSlices, SparseTensor
from jsparse._core import host
from jsparse._core.round_sizes import FEW_SLOTS, round_size
from jsparse._core.tensor import is_sparse

from compilations import count_compilations
from helpers import assert_close, dense_of, entries_of, messy_tensor

pytestmark = pytest.mark.promotes
IDS = np.array([3, 0, -1, 3])


def ids_of(a):
    return a.with_values(np.arange(a.capacity, dtype=np.int32) % 3)


def slices_of(a):
    return IndexedSlices(np.ones((a.capacity, 2)), np.arange(a.capacity) % 7 - 1, (9, 2))


def through_csr(a):
    csr = a.to_scipy().tocsr()
    return SparseTensor.from_csr(csr.data, csr.indices.astype(np.uint16), csr.indptr, csr.shape)


# These run on the host, so they never compile.
ON_HOST = {
    "scipy": lambda a: SparseTensor.from_scipy(a.to_scipy()),
    "csr": through_csr,
    "bcoo": lambda a: SparseTensor.from_bcoo(a.to_bcoo()),
    "dense": lambda a: jsparse.from_dense(a.toarray()),
    "padded ids": lambda a: SparseTensor.from_padded(np.eye(a.capacity, dtype=int) - 1),
    "eye": lambda a: (jsparse.eye(a.capacity), jsparse.diags(np.ones(a.capacity))),
    "ranges": lambda a: (a[1:, ::-2], a[None, 2], *jsparse.split(a, 2, 1)),
    "ids": lambda a: (a[IDS], a[:, IDS.reshape(2, 2)], a[IDS, IDS], a[1, 2]),
    "capacity": lambda a: (jsparse.with_capacity(a), jsparse.with_capacity(a, 99), a.nnz),
    "moves": lambda a: (a.T, jsparse.concat(1, [a, a]), jsparse.stack([a, -a]), jsparse.tril(a)),
    "values": lambda a: (a.astype(np.complex64).conj().imag, a.real),
    "retain": lambda a: jsparse.retain(a, np.arange(a.capacity) % 2 == 0),
    "blocks": lambda a: (jsparse.kron(a, a), jsparse.block_diag([a, a])),
    "mask": lambda a: jsparse.mask(slices_of(a), IDS),
    "setdiff1d": lambda a: jsparse.setdiff1d(np.arange(a.capacity), IDS),
}
# These compile once for a round capacity and a round shape.
ANY_SHAPE = {
    "coalesce": jsparse.coalesce,
    "reorder": lambda a: jsparse.reorder(a, return_order=True),
    "add": lambda a: (a + a[::-1], a + a),
    "multiply": lambda a: a * a[::-1],
    "compare": lambda a: jsparse.retain(a, a > 0),
    "drop_zeros": jsparse.drop_zeros,
    "power": lambda a: abs(a) ** 2,
    "bcsr": lambda a: SparseTensor.from_bcsr(a.to_bcsr()),
    "bincount": lambda a: jsparse.bincount(ids_of(a), axis=-1, maxlength=3),
}
# These compile once for a round capacity and each shape.
ONE_SHAPE = {
    "matmul": lambda a: (a @ a.T, a @ np.ones(a.shape[1], np.float32), a * 2.0),
    "reductions": lambda a: (a.sum(0), a.max(1)),
    "prepare": lambda a: jsparse.prepare(a, return_order=True),
    "reshape": lambda a: a.reshape(-1),
    "fill_empty_rows": lambda a: jsparse.fill_empty_rows(a, 1.0),
    "sets": lambda a: jsparse.sets.union(ids_of(a), ids_of(a[::-1])),
    "cross": lambda a: jsparse.cross_hashed([ids_of(a), ids_of(a)], 100, padding=0),
    "slices": lambda a: jsparse.to_dense(jsparse.coalesce(slices_of(a))),
}
OPS = ON_HOST | ANY_SHAPE | ONE_SHAPE


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", OPS)
def test_a_new_number_of_entries_compiles_nothing(rng, name):
    shapes = [(5, 4)] * 3 if name in ONE_SHAPE else [(5, 4), (6, 9), (31, 7)]
    first, *others = (messy_tensor(rng, s, n) for s, n in zip(shapes, (7, 18, 40), strict=True))
    if name not in ON_HOST:
        OPS[name](first)
    with count_compilations() as compilations:
        results = [OPS[name](a) for a in others]
    assert compilations == []
    assert all(isinstance(x, jax.Array | int) for x in jax.tree.leaves(results))


@pytest.mark.parametrize("name", ["ranges", "ids", "moves", "blocks", "reorder", "prepare", "add"])
def test_the_slots_are_those_of_jit_without_the_padding(rng, name):
    a = messy_tensor(rng, (5, 4), 20)
    results = OPS[name](a), jax.jit(OPS[name])(a)
    for ours, theirs in zip(*(jax.tree.leaves(x, is_sparse) for x in results), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if is_sparse(ours):
            assert entries_of(ours) == entries_of(theirs)
            jax.tree.map(np.testing.assert_array_equal, ours._compressed, theirs._compressed)
        else:
            assert_close(ours, theirs)


def test_round_sizes_are_few_and_waste_little():
    sizes = np.geomspace(1, 2**31 - 2, 2000).astype(int).tolist()
    assert all(n <= round_size(n) <= max(FEW_SLOTS, min(2 * n, 2**31 - 2)) for n in sizes)
    assert all(round_size(n) <= 1.25 * n for n in sizes if n > 2**20)
    assert len({round_size(n) for n in sizes if n <= 2**20}) == 9


def test_coordinates_beyond_the_shape_stay_padding_in_a_round_shape():
    a = SparseTensor(jnp.array([[5, 0], [1, 1], [1, 4]]), [np.nan, 2.0, np.nan], (5, 4))
    assert entries_of(jsparse.coalesce(a)) == [((1, 1), 2.0)]


@pytest.mark.parametrize("shape", [(50, 9), (10**9, 9), (2**31 - 1,) * 3], ids=str)
def test_ids_are_found_in_any_shape_and_order(rng, shape):
    indices = rng.integers(0, 5, (30, len(shape))) * (np.array(shape) // 5)
    values = np.arange(30, dtype=np.float32)
    for slots in (np.arange(30), np.lexsort(indices.T[::-1])):
        a = SparseTensor(indices[slots], values[slots], shape)
        rows = indices[:6, 0]
        expected = [
            ((k, *at[1:]), x)
            for k, row in enumerate(rows)
            for at, x in entries_of(a)
            if at[0] == row
        ]
        assert entries_of(a[rows]) == expected
        assert entries_of(jsparse.gather(a, rows, capacity=5, on_error="drop")) == expected[:5]
        sums = [values[(indices == at).all(axis=1)].sum() for at in indices[:6]]
        assert dense_of(a[tuple(indices[:6].T)]).tolist() == sums


@pytest.mark.parametrize("dtype", [bool, jnp.bfloat16, np.float32, np.complex128])
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_slices_are_picked_alike_by_both_versions(rng, implementation, x64, dtype, index_dtype):
    messy = messy_tensor(rng, (9, 4, 30), 200, dtype)
    indices, values = np.asarray(messy.indices, index_dtype), np.asarray(messy.values)
    for axis, length in enumerate(messy.shape):
        for slots in (np.arange(len(values)), np.argsort(indices[:, axis].astype(np.uint64))):
            a = SparseTensor(jax.device_put(indices[slots]), values[slots], messy.shape)
            for ids in (rng.integers(0, length, 40)[::2], np.zeros(0, int), np.array([1, -1])):
                expected = [
                    ((*at[:axis], k, *at[axis + 1 :]), x)
                    for k, wanted in enumerate(ids)
                    for at, x in entries_of(a)
                    if at[axis] == wanted
                ]
                picked = jsparse.gather(a, ids, axis)
                assert (entries_of(picked), picked.capacity) == (expected, len(expected))
                assert (picked.indices.dtype, picked.dtype) == (index_dtype, dtype)
            with pytest.raises(IndexError, match=f"holds {length}"):
                jsparse.gather(a, np.array([0, length]), axis)


def test_the_index_of_rows_lives_as_long_as_the_coordinates(rng):
    a = messy_tensor(rng, (5, 4))
    stored, key = pickle.dumps(a), id(a.indices)
    a[IDS]
    assert key in host._remembered and pickle.dumps(a) == stored
    taller = SparseTensor(a.indices, np.ones(a.capacity), (20, 20))  # It has other padding.
    assert_close(taller[np.arange(20)], dense_of(taller))
    del a, taller
    gc.collect()
    assert key not in host._remembered


def test_changes_to_numpy_arrays_are_seen():
    a = SparseTensor([[0, 1]], [2.0], (2, 2), on_host=True)
    assert a[np.array([1])].nnz == 0
    a.indices[0, 0] = 1
    assert a[np.array([1])].nnz == 1


def test_a_tensor_shares_no_memory_with_its_source():
    for source in np.lib.stride_tricks.sliding_window_view(memory := np.ones(99, np.float32), 80):
        a = SparseTensor(np.zeros((80, 1), int), source, (1,))  # One source is aligned for XLA.
        assert not np.shares_memory(np.asarray(a.values), memory)


def test_results_stay_on_the_device_of_their_operands(rng):
    if jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    free = messy_tensor(rng, (5, 4))
    bound = jax.device_put(free, device := jax.devices()[1])
    for op in (lambda a: a[IDS], jsparse.coalesce, jsparse.reorder):
        assert not any(x.committed for x in jax.tree.leaves(op(free)))
        assert all(x.committed and x.device == device for x in jax.tree.leaves(op(bound)))


def test_operands_and_results_can_be_donated(rng):
    a = messy_tensor(rng, (90, 90), FEW_SLOTS - 99)
    summed, padded = jsparse.coalesce(a), jsparse.with_capacity(a, FEW_SLOTS)
    expected, clear = dense_of(a), jax.jit(lambda x: x * 0, donate_argnums=0)
    clear(a.values)
    assert_close((summed, padded), (expected, expected))
    assert not np.asarray(clear(summed.values)).any()


def test_a_weak_type_stays_weak():
    a = SparseTensor([[0], [1]], jnp.full(2, 1.0), (2,))
    assert (-a * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16


def test_padding_on_the_host_is_no_implicit_transfer():
    a, x = jsparse.SparseTensor([[1, 0], [1, 0]], [1.0, 2.0], (2, 2)), jnp.ones(2)
    with jax.transfer_guard("disallow"):
        results = jsparse.coalesce(a).values, a @ x, (a + a.T).values, a[1:].values
    assert [x.tolist() for x in results] == [[3], [0, 3], [3, 3], [1, 2]]

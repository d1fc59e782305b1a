import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import jsparse
from jsparse.io import as_keys
from jsparse.kernels.keys import chains
from jsparse.tables import KeyIndex, grow

from lowering import lowered_for_tpu
from tables.key_cases import drifting_zipf, spread


class Reference:
    """The index as a dict. It is told which rows were evicted, and checks that they could be."""

    def __init__(self, index):
        self.index, self.rows, self.seen = index, {}, collections.Counter()
        self.admissions = self.evictions = self.refusals = 0

    def check(self, ids, rows, is_new):
        batch = [x for x in ids if x != -1]
        self.seen.update(x for x in batch if x not in self.rows)
        given = dict(zip(ids, rows, strict=True))
        owners = {row: key for key, row in self.rows.items()}
        new = [x for x in dict.fromkeys(batch) if x not in self.rows]
        for key in new:
            if given[key] >= 0:
                assert self.seen[key] >= self.index.admit_after
                self._admit(key, given[key], owners, batch)
        refused = [x for x in new if given[x] < 0 and self.seen[x] >= self.index.admit_after]
        if refused:
            assert len(self.rows) == self.index.capacity
            assert self.index.evict is None or self.rows.keys() <= set(batch)
        self.refusals += len(refused)
        assert rows == [self.rows.get(x, -1) for x in ids]
        assert is_new == [x in new and x in self.rows for x in ids]

    def _admit(self, key, row, owners, batch):
        if len(self.rows) < self.index.capacity:
            assert row == len(self.rows)
        else:
            assert self.index.evict is not None and owners[row] not in batch
            del self.rows[owners[row]]
            self.evictions += 1
        self.rows[key], owners[row] = row, key
        self.admissions += 1


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("capacity", "evict", "length", "num_ids"),
    [(1, "lru", 3, 5), (37, "lfu", 64, 150), (300, None, 64, 500), (20_000, "lru", 700, 10**5)],
)
def test_long_streams_agree_with_a_dict_on_both_kernels(rng, capacity, evict, length, num_ids):
    index = KeyIndex(capacity, evict=evict)
    reference, states = Reference(index), {"xla": index.init(), None: index.init()}
    for _ in range(120):
        ids = spread(rng.integers(0, rng.integers(1, num_ids), length))
        ids[rng.random(length) < rng.random() ** 3] = -1
        results = []
        for kernels, state in states.items():
            with jsparse.use_implementation(kernels):
                *placed, states[kernels] = index.assign(state, as_keys(ids))
                results.append((*placed, index.find(states[kernels], as_keys(ids[::-1]))))
        assert_same((results[0], states["xla"]), (results[1], states[None]))
        rows, is_new, found = (x.tolist() for x in results[0])
        reference.check(ids.tolist(), rows, is_new)
        assert found == rows[::-1]
    state = states[None]
    totals = [reference.admissions, reference.evictions, reference.refusals]
    assert [state.admissions, state.evictions, state.refusals] == totals
    assert state.size == capacity and reference.evictions + reference.refusals > capacity / 4
    assert index.keys(state).view(np.int64)[:, 0].tolist() == sorted(
        reference.rows, key=reference.rows.get
    )


@pytest.mark.promotes
def test_batches_that_are_split_among_threads_agree_too(rng, x64):
    index, results = KeyIndex(300_001, admit_after=2, evict="lfu"), []
    stream = spread(rng.integers(0, 200_000, (4, 150_000)) + 150_000 * np.arange(4)[:, None])
    for kernels in ["xla", None]:
        state = index.init(as_keys(-2 - np.arange(250_000)))
        with jsparse.use_implementation(kernels):
            for ids in stream:
                rows, is_new, state = index.assign(state, as_keys(ids))
        results.append((rows, is_new, state))
    assert_same(*results)
    assert state.evictions > 50_000


@pytest.mark.sweep(2)
def test_a_key_is_admitted_at_its_third_sighting(rng, implementation):
    index = KeyIndex(1000, admit_after=3)
    reference, state = Reference(index), index.init()
    for ids in spread(rng.integers(-1, 400, (20, 50))):
        rows, is_new, state = index.assign(state, as_keys(ids))
        reference.check(ids.tolist(), rows.tolist(), is_new.tolist())
    assert 100 < state.size < 300 and state.refusals == 0


def test_counts_go_beyond_a_byte(implementation):
    index, keys = KeyIndex(1000, admit_after=300), as_keys([5] * 50)
    state, rows = index.init(), []
    for _ in range(6):
        found, _, state = index.assign(state, keys)
        rows.append(found[0])
    assert rows == [-1] * 5 + [0]


def test_old_sightings_are_forgotten_alike_and_admit_no_stranger(rng):
    """Far more keys wait than the index counts, and a batch overfills some sets."""
    index, results = KeyIndex(50, admit_after=2, evict="lfu"), []
    strangers, regulars = (
        np.arange(30 * 1500).reshape(30, -1),
        10**6 + rng.integers(0, 40, (30, 10)),
    )
    for kernels in ["xla", None]:
        state = index.init()
        with jsparse.use_implementation(kernels):
            for ids in spread(np.hstack([strangers, regulars])):
                state = index.assign(state, as_keys(ids))[2]
        results.append(state)
    assert_same(*results)
    admitted = set(index.keys(state).view(np.int64)[:, 0])
    assert len(admitted) > 30 and admitted <= set(spread(regulars).flat)


def test_lru_hits_as_often_as_the_exact_one(rng):
    index, stream = KeyIndex(20_000), drifting_zipf(rng, 400, 1000, drift=20)
    state, recent, hits, exact_hits = index.init(), collections.OrderedDict(), 0, 0
    for ids in stream:
        _, is_new, state = index.assign(state, as_keys(ids))
        hits += len(ids) - len(set(ids[np.asarray(is_new)]))
        for key in ids.tolist():
            exact_hits += recent.pop(key, 0)
            recent[key] = 1
            if len(recent) > index.capacity:
                recent.popitem(last=False)
    assert state.evictions > 2 * index.capacity
    assert abs(hits - exact_hits) / stream.size < 0.005


@pytest.mark.sweep(2)
@pytest.mark.parametrize(("evict", "lost"), [("lru", 10), ("lfu", 30), (None, 40)])
def test_which_key_goes(evict, lost, implementation):
    index = KeyIndex(3, evict=evict)
    state = index.init()
    for ids in [[10, 10, 10], [20, 20, -1], [30, -1, -1], [40, -1, -1]]:
        state = index.assign(state, as_keys(ids))[2]
    assert {10, 20, 30, 40} - set(index.keys(state)[:, 0]) == {lost}


@pytest.mark.sweep(2)
def test_shapes_tensors_and_vmap(implementation):
    index = KeyIndex(4)
    state = index.init(as_keys([2**63, 5]))
    keys = as_keys([[[5, 9]], [[-1, 2**63]]])
    rows, is_new, _ = index.assign(state, keys)
    assert rows.tolist() == [[[1, 2]], [[-1, 0]]] and is_new.tolist() == [[[0, 1]], [[0, 0]]]
    assert index.find(state, keys[0, 0, 0]) == 1
    assert index.assign(state, keys[:0])[0].shape == (0, 1, 2)
    assert jax.vmap(index.find, (None, 0))(state, keys).tolist() == [[[1, -1]], [[-1, 0]]]
    bags = jsparse.SparseTensor([[0, 1], [-1, -1], [1, 0]], as_keys([7, 8, 5]), (2, 2))
    rows, _, state = index.assign(state, bags)
    assert jsparse.to_dense(rows, default_value=-1).tolist() == [[-1, 2], [1, -1]]
    assert state.size == 3


def test_sharded_keys_give_sharded_rows():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    keys = jax.device_put(as_keys([9, 8, 9, 7]), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        rows, _, state = KeyIndex(4).assign(KeyIndex(4).init(), keys)
    assert rows.tolist() == [0, 1, 0, 2] and rows.sharding.spec == P("x") and state.size == 3


def test_growing_keeps_every_row(rng):
    small, large = (KeyIndex(x, evict="lfu") for x in (37, 100))
    state = small.init()
    for ids in spread(rng.integers(0, 150, (3, 64))):
        state = small.assign(state, as_keys(ids))[2]
    keys, grown = small.keys(state), grow(state, large.init())
    assert large.find(grown, keys).tolist() == list(range(37))
    assert grown.chains.counts[:37].tolist() == state.chains.counts.tolist()
    assert large.assign(grown, as_keys([1000]))[0].tolist() == [37]
    with pytest.raises(ValueError, match="has 37 keys, but now a capacity of 5"):
        grow(state, KeyIndex(5).init())


@pytest.mark.sweep(2)
def test_the_stored_layout_stays(implementation):
    """Checkpoints hold the chains and the sightings, so their layout and hashes must stay."""
    index = KeyIndex(4, admit_after=2)
    state = index.assign(index.init(), as_keys([2**40, 5, 6, 2**40, 5, 6, 9]))[2]
    assert state.chains.entries.tolist() == [
        [0, 256, 0, 1],
        [5, 0, 0, 1],
        [6, 0, 0, 1],
        [0, 0, 0, 0],
    ]
    assert state.chains.heads.tolist() == [2, 0, 3, 0, 0, 1, 0, 0]
    assert state.sightings[106, 0] == state.sightings.sum() == 0x5B946D01


@pytest.mark.parametrize("num_buckets", [1, 2**16 + 3, 2**31 - 1])
def test_buckets_are_the_high_word_of_a_product(rng, num_buckets):
    keys = rng.integers(0, 2**32, (1000, 2), np.uint32)
    expected = chains.hashed(keys, chains.Salt.BUCKET).astype(np.int64) * num_buckets >> 32
    np.testing.assert_array_equal(chains.buckets_of(keys, num_buckets), expected)


def test_a_damaged_state_gives_rows_in_range(rng, implementation):
    index = KeyIndex(37, evict="lfu")
    for largest in [40, 2**32]:  # The first makes rings.
        state = jax.tree.map(
            lambda x, top=largest: rng.integers(0, top, x.shape).astype(x.dtype), index.init()
        )
        rows = index.assign(state, as_keys(rng.integers(0, 40, 64)))[0]
        assert -1 <= rows.min() <= rows.max() < 37


@pytest.mark.sweep(3)
@pytest.mark.parametrize("options", [{}, {"admit_after": 2, "evict": "lfu"}])
def test_it_works_in_place_and_lowers_for_a_tpu(options, implementation):
    index, keys = KeyIndex(2**21 + 1, **options), jnp.zeros((100, 2), np.uint32)
    state, step = jax.eval_shape(index.init), jax.jit(index.assign, donate_argnums=0)
    memory = step.lower(state, keys).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**6
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1000
    assert memory.alias_size_in_bytes < (37 if options else 25) * index.capacity
    if implementation == "xla":
        lowered_for_tpu(step, state, keys, loops_follow_data=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda i, s: i.find(s, np.array([2**40, 3])), TypeError, r"int64\[2\].*as_keys, outside"),
        (lambda i, s: i.assign(s, [1, 2]), TypeError, "is list, but must hold keys"),
        (lambda i, s: i.assign(as_keys([1]), s), TypeError, "in that order"),
        (lambda i, s: KeyIndex(5).find(s, as_keys([1])), ValueError, "has 4 rows.*grow"),
        (lambda i, s: i.init(as_keys([3, 2, 3])), ValueError, "holds 3 twice"),
        (lambda i, s: i.init(as_keys([3, -1])), ValueError, "padding"),
        (lambda i, s: i.init(as_keys(range(5))), ValueError, "at most 4"),
        (lambda i, s: KeyIndex(0), ValueError, "`capacity` is 0"),
        (lambda i, s: KeyIndex(2**31), ValueError, "from 1 to 1,073,741,824"),
        (lambda i, s: KeyIndex(4, admit_after=2**16), ValueError, "1 to 65,535"),
        (lambda i, s: KeyIndex(4, evict="fifo"), ValueError, "`evict` is 'fifo'"),
        (lambda i, s: jsparse.embedding_lookup(s.hand[None], as_keys([0])), TypeError, "not ids"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(KeyIndex(4), KeyIndex(4).init())

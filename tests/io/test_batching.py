import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jsparse
from jsparse import io

from helpers import assert_close, dense_of, messy_tensor

BAGS = [[1, 2, 3, 4], [], [5], [6, 7], [8]]


def bags_of(tensor):
    return [row.values.tolist() for row in io.unbatch(tensor)]


def signatures(batches):
    """What a jitted step would be compiled for."""
    traces = []
    step = jax.jit(lambda batch: traces.append(batch))
    for batch in batches:
        jax.eval_shape(step, batch)
    return len(traces)


@pytest.mark.parametrize("capacity", [40, "auto", "power_of_two", {"x": 40, "m": "auto"}])
def test_each_epoch_holds_each_example_once_and_compiles_once(capacity, rng):
    x, m = (
        messy_tensor(rng, (10, 3, 2), 30),
        scipy.sparse.random_array((10, 5), density=0.5, rng=rng),
    )
    data = ({"x": x, "m": m}, np.arange(10))
    batches = io.batches(data, 4, seed=1, epochs=2, capacity=capacity)
    assert [batch.mask.sum() for batch in batches] == [4, 4, 2] * 2
    for (tensors, rows), mask, num_dropped in batches:
        assert (rows[~mask] == -1).all() and num_dropped == 0
        assert_close(tensors["x"], dense_of(x)[rows] * mask[:, None, None])
        assert_close(tensors["m"], m.toarray()[rows] * mask[:, None])
    first, second = np.concatenate([b.data[1][b.mask] for b in batches]).reshape(2, 10).tolist()
    assert first != second and sorted(first) == sorted(second) == list(range(10))
    assert signatures(batches) == 1


def test_a_seed_fixes_the_order_and_a_slice_resumes():
    def order(batches):
        return [batch.data.tolist() for batch in batches]

    batches = io.batches(np.arange(7), 2, seed=3, epochs=2, drop_remainder=True)
    assert len(batches) == 6 and all(batch.mask.all() for batch in batches)
    assert order(pickle.loads(pickle.dumps(batches))[4:]) == order(batches)[4:]
    assert order(io.batches(np.arange(7), 2, seed=4, drop_remainder=True)) != order(batches[:3])
    assert order(io.batches(np.arange(3), 2)) == [[0, 1], [2, -1]]
    assert len(io.batches(io.from_arrow(BAGS), 9, drop_remainder=True)) == 0


def test_capacity_comes_from_the_fullest_batch():
    bags = io.from_arrow(BAGS)
    assert [b.data.capacity for b in io.batches(bags, 3, capacity="auto")] == [5, 5]
    assert [b.data.capacity for b in io.batches(bags, 3)] == [8, 8]
    assert [b.data.capacity for b in io.batch_examples(BAGS, 3)] == [8, 4]


@pytest.mark.parametrize(
    "batch",
    [
        lambda **options: io.batches(io.from_arrow(BAGS), 5, **options)[0],
        lambda **options: io.pad_batch(io.from_arrow(BAGS), **options),
        lambda **options: io.collate(BAGS, **options),
    ],
)
def test_overflow_raises_or_cuts_the_longest_rows(batch):
    with pytest.raises(ValueError, match="capacity=8 or more"):
        batch(capacity=6)
    cut = batch(capacity=6, truncate=True)
    assert bags_of(cut) == [[1, 2], [], [5], [6, 7], [8]] and cut.num_dropped == 2


def test_a_stream_of_ragged_examples_compiles_once_and_unbatches():
    examples = [
        {"ids": bag or None, "weights": np.array(bag) / 2, "y": (n / 2, np.ones(2))}
        for n, bag in enumerate(BAGS)
    ]
    batches = list(io.batch_examples(iter(examples), 2, capacity=4, ragged=["weights"]))
    assert signatures(batches) == 1 and batches[-1].mask.tolist() == [True, False]
    again = [example for batch in batches for example in io.unbatch(batch)]
    assert [example["ids"].values.tolist() for example in again] == BAGS
    assert [(2 * example["weights"].values).tolist() for example in again] == BAGS
    assert [example["y"][0] for example in again] == [0, 0.5, 1, 1.5, 2]
    assert_close(io.collate(again[:2]).data, batches[0].data)
    assert len(list(io.batch_examples(BAGS, 2, drop_remainder=True))) == 2


def test_strings_are_batched_whole():
    words, names = io.collate([(["a\0", "b"], b"x\0"), ([], b"")], 3, capacity=3).data
    assert words.values.tolist() == ["a\0", "b", ""] and names.tolist() == [b"x\0", b"", b""]


def test_a_host_batch_feeds_the_ops():
    bags, table = io.collate(BAGS, 6).data, np.arange(9, dtype=np.float32)
    sums = jsparse.embedding_lookup_sparse(table, bags, combiner="sum")
    assert sums.tolist() == [10, 0, 5, 13, 8, 0]


def test_records_are_batched_across_files_and_errors_name_theirs(tmp_path):
    paths, features = [tmp_path / "a", tmp_path / "b"], {"ids": io.VarLenFeature(int)}
    records = [io.serialize_example({"ids": bag}) for bag in BAGS]
    io.write_tfrecord(paths[0], records[:1])
    io.write_tfrecord(paths[1], records[1:])
    batches = list(io.read_examples(paths, features, 2, capacity=4))
    assert [bag for batch in batches for bag in bags_of(batch.data["ids"])] == [*BAGS, []]
    assert signatures(batches) == 1
    io.write_tfrecord(paths[1], [*records[:2], b"text"])
    with pytest.raises(ValueError, match=r"b, record 2 is not a tf\.train\.Example"):
        list(io.read_examples(paths, features, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: io.batches({"a": np.ones(2), "b": np.ones(3)}, 2), "one row for each example"),
        (lambda: io.batches(np.ones(2), 0), "1 or more"),
        (lambda: io.batches({"ids": np.array([2**32 + 1])}, 1), "ids.*does not fit"),
        (lambda: io.batches({"ids": BAGS}, 1), "ids.*from_arrow"),
        (lambda: io.collate([[2**63, -1]]), "signed and unsigned"),
        (lambda: io.collate([np.uint64([1]), np.int64([1])], ragged=True), "signed and unsigned"),
        (lambda: io.batches(pd.DataFrame({"id": [1], "y": [0.5]}), 1), "Pass a dict"),
        (lambda: io.batches(np.ones(2), 1, seed=0.5), "`seed`"),
        (lambda: io.collate([np.ones(1), np.ones(2)]), "name it in `ragged`"),
        (lambda: io.collate([{"a": 1}, {"b": 1}]), "Example 1"),
        (lambda: io.collate([{"a": 1}, {"a": None}]), "is None"),
        (lambda: io.collate([[1], ["a"]]), "only numbers or only strings"),
        (lambda: io.collate([{"a": [1]}], capacity={"b": 1}), "`capacity` names"),
        (lambda: io.collate([{"a": [1]}], ragged="b"), "`ragged` names"),
        (lambda: io.collate(BAGS, capacity="exact"), "must be one of"),
        (lambda: io.collate(BAGS, 2), "5 examples"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

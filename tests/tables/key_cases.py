"""Streams of keys, and a collection that has keyed tables."""

import functools

import jax
import numpy as np

import jsparse
from jsparse.io import as_keys
from jsparse.tables import FeatureConfig, KeyIndex, TableCollection, TableConfig

KEY = jax.random.key(0)
ADAGRAD = jsparse.train.adagrad(0.5)


def spread(ids):
    """Distinct 64-bit integers, of which many share a low word or a high one. -1 stays."""
    ids = np.asarray(ids, np.int64)
    return np.where(ids < 0, -1, (ids // 7 << 32) + ids % 7 - (ids % 3 << 60))


def drifting_zipf(rng, batches, length, drift):
    ranks = rng.zipf(1.2, (batches, length)) % 10**6
    return spread(ranks + drift * np.arange(batches)[:, None])


def make_collection(capacity=16, optimizer=ADAGRAD, mesh=None, plain_rows=5, **options):
    """All three tables share a stack."""
    index = KeyIndex(capacity, **options)
    users = TableConfig(capacity, 6, name="users", sharded=True, keyed=index)
    items = TableConfig(capacity, 6, combiner="sum", name="items", sharded=True, keyed=index)
    features = {
        "user": FeatureConfig(users),
        "bought": FeatureConfig(items),
        "recent": FeatureConfig(items, max_sequence_length=1),
        "day": FeatureConfig(TableConfig(plain_rows, 6, name="days", sharded=True)),
    }
    return TableCollection(features, optimizer, mesh=mesh)


def make_batch(rng, num_ids):
    """The features, and the same as integers. At most 12 items are read."""
    raw = {
        "user": spread(rng.integers(-1, num_ids, 4)),
        "bought": spread(rng.integers(-1, num_ids, (4, 2))),
        "recent": spread(rng.integers(-1, num_ids, (4, 2))),
    }
    batch = {name: as_keys(x) for name, x in raw.items()}
    slots = np.argwhere(np.ones((4, 2)))
    slots[0], raw["bought"][0, 0] = -1, -1  # The slot keeps its key, but is padding.
    batch["bought"] = jsparse.SparseTensor(slots, batch["bought"].reshape(8, 2), (4, 2))
    raw["day"] = batch["day"] = rng.integers(0, 5, 4).astype(np.int32)
    return batch, raw


def loss_of(rows):
    return sum(((x - 1) ** 2).sum() for x in rows.values())


def start(collection):
    tables = collection.init(KEY)
    return collection.init_index(KEY), tables, collection.init_state(tables)


def make_step(collection):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(training, batch):
        index, tables, state = training
        ids, index, tables, state = collection.assign(index, batch, tables, state)
        loss, grads = jsparse.value_and_grad(lambda x: loss_of(collection.lookup(x, ids)))(tables)
        return (index, *collection.apply(grads, state, tables)), loss

    return step


def train(step, training, batches):
    losses = []
    for batch in batches:
        training, loss = step(training, batch)
        losses.append(float(loss))
    return training, losses


def weights_by_key(collection, training, name):
    keys, rows = collection.read_keyed(training[0], name, training[1])
    return dict(zip(keys.view(np.int64)[:, 0].tolist(), rows, strict=True))

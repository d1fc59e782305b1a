"""A model with plain, keyed and dense parts, and the files that its training writes.

Run as `python -m tables.serving_cases FOLDER`, it wrote `fixtures/serving_1`, which every later
release must read. Never write those anew.
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jsparse
from jsparse.io import as_keys
from jsparse.tables import Changes, quantize, save

from tables.key_cases import KEY, make_collection, spread


class Trainer:
    """Its keyed tables have 16 rows, so they soon evict."""

    def __init__(self, mesh=None):
        self.collection = make_collection(mesh=mesh)
        tables, index = self.collection.init(KEY), self.collection.init_index(KEY)
        self.tree = {"tables": tables, "index": index, "w": jnp.arange(6.0), "bias": jnp.ones(())}
        self.state, self.changes = self.collection.init_state(tables), Changes.init(self.tree)
        self.step, self.rng, self.steps = _step_on(mesh), np.random.default_rng(0), 0

    def batch(self):
        keys = as_keys(spread(self.rng.integers(0, 12, (4, 3)) + 4 * self.steps))
        return {"user": keys[:, 0], "bought": keys, "day": self.rng.integers(0, 5, 4, np.int32)}

    def train(self, steps):
        for _ in range(steps):
            carried = self.step(self.tree, self.state, self.changes, self.batch())
            (self.tree, self.state, self.changes), self.steps = carried, self.steps + 1

    def served(self, bits):
        return self.tree | ({"tables": quantize(self.tree["tables"], bits)} if bits else {})

    def write_series(self, folder, bits):
        """A base, two deltas, and the whole tables that they lead to."""
        self.train(1)
        self.changes = self.changes.save_base(folder / "base", self.served(bits))
        for number in (1, 2):
            self.train(2)
            self.changes = self.changes.save_delta(folder / f"delta{number}", self.tree)
        save(folder / "full", self.served(bits))


@functools.cache
def _step_on(mesh):
    collection = make_collection(mesh=mesh)

    def loss(params, ids):
        rows = sum(collection.lookup(params["tables"], ids).values())
        return ((rows @ params["w"] + params["bias"]) ** 2).sum()

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(tree, state, changes, keys):
        ids, index, tables, state = collection.assign(tree["index"], keys, tree["tables"], state)
        grads = jsparse.grad(loss)({"tables": tables, "w": tree["w"], "bias": tree["bias"]}, ids)
        tables, state = collection.apply(grads["tables"], state, tables)
        dense = {name: tree[name] - 1e-3 * grads[name] for name in ("w", "bias")}
        return {"tables": tables, "index": index, **dense}, state, changes.record(grads)

    return step


def assert_same_bits(actual, expected):
    def compare(ours, theirs):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()

    jax.tree.map(compare, actual, expected)


if __name__ == "__main__":
    trainer = Trainer()
    trainer.write_series(Path(sys.argv[1]), bits=4)
    keys = trainer.batch()["bought"]
    ids = trainer.collection.find(trainer.tree["index"], {"bought": keys})
    rows = trainer.collection.lookup(trainer.served(4)["tables"], ids)["bought"]
    np.savez(Path(sys.argv[1], "answer.npz"), keys=keys, rows=rows)

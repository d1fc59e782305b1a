"""A training run that has every kind of state that release 0.2 puts in a checkpoint.

That release ran `python -m released.stored_training` to write its files in `files_0_2`. Later ones
must open those: never run it again.
"""

import functools
import gzip
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jsparse
from jsparse import tables, train
from jsparse.tables import FeatureConfig, KeyIndex, TableCollection, TableConfig

FOLDER = Path(__file__).with_name("files_0_2")


def counting(w, g, state, step):
    return w - g, {"visits": state["visits"] + 1}


RULES = {
    "adadelta": train.adadelta(0.5),
    "adagrad": train.adagrad(0.5),
    "adagrad_da": train.adagrad_da(0.5),
    "adam": train.adam(0.5, mu_dtype=jnp.bfloat16),
    "adamw": train.adamw(0.5, weight_decay=0.5, catch_up_decay=True),
    "amsgrad": train.amsgrad(0.5),
    "ftrl": train.ftrl(0.5),
    "keras_momentum": train.keras_momentum(0.5),
    "proximal_adagrad": train.proximal_adagrad(0.5),
    "proximal_sgd": train.proximal_sgd(0.5),
    "rmsprop": train.rmsprop(0.5, centered=True, momentum=0.5),
    "rowwise_adagrad": train.rowwise_adagrad(0.5),
    "sgd": train.sgd(0.5, 0.5),
    "own": train.Optimizer(counting, {"visits": train.Slot(dtype=jnp.int32)}, 1.0),
}
# These train a `SparseTensor` too. The checkpoint falls between two of `multi_steps`' steps.
WRAPPERS = {
    "lazy": train.lazy(optax.adam(0.5)),
    "multi_steps": train.multi_steps(train.sgd(0.5), 3, capacity=3, on_error="nan"),
    "ema": optax.chain(train.lazy(optax.sgd(0.5)), train.ema(0.5)),
}
INDEX = KeyIndex(3, admit_after=2, evict="lfu")
KEYS = jsparse.io.as_keys(["ada", "bo", "cy"])


def collection():
    ones = jax.nn.initializers.ones
    features = {
        "user": FeatureConfig(TableConfig(2, 1, ones, name="users", keyed=True)),
        "day": FeatureConfig(TableConfig(3, 1, ones, name="days")),
    }
    return TableCollection(features, train.adagrad(0.5))


def tensor():
    return jsparse.SparseTensor([[1, 0], [0, 1], [-1, -1]], [2.0, 3.0, 0.0], (2, 2))


@jax.jit
def start():
    table, own, key = jnp.ones((4, 2)), collection(), jax.random.key(0)
    params = {"table": table, "tensor": tensor()}
    served = {"tables": own.init(key), "index": own.init_index(key)}
    return {
        "rules": {name: (table, x.init(table)) for name, x in RULES.items()},
        "wrappers": {name: (params, x.init(params)) for name, x in WRAPPERS.items()},
        "served": served,
        "state": own.init_state(served["tables"]),
        "changes": tables.Changes.init(served),
        "index": INDEX.init(),
        "constants": {
            "prepared": jsparse.prepare(tensor()),
            "stacked": jsparse.stack([tensor(), tensor()], mappable=True),
            "gradient": jsparse.grad(lambda x: x.values.sum())(tensor()),
            "quantized": {
                f"{bits} bits": tables.quantize(jnp.array([[1.0, 16.0, 6.0]]), bits)
                for bits in (8, 4)
            },
        },
    }


@jax.jit
def step(run, number):
    """Step `number`, from 0, reads that row and that key."""
    ids = number[None]

    def stepped(tx, loss_fn, params, state):
        updates, state = tx.update(jsparse.grad(loss_fn)(params), state, params)
        return optax.apply_updates(params, updates), state

    def of_both(params):
        return params["table"][ids].sum() + (params["tensor"].values ** 2).sum()

    slices = jsparse.IndexedSlices(jnp.array([[1.0, -2.0]]), ids, (4, 2))
    own, keys = collection(), jnp.asarray(KEYS)
    rows, index, weights, state = own.assign(
        run["served"]["index"],
        {"user": keys[ids], "day": ids},
        run["served"]["tables"],
        run["state"],
    )
    grads = jsparse.grad(lambda x: sum(own.lookup(x, rows).values()).sum())(weights)
    weights, state = own.apply(grads, state, weights)
    return run | {
        "rules": {k: RULES[k].apply(slices, x[1], x[0]) for k, x in run["rules"].items()},
        "wrappers": {k: stepped(WRAPPERS[k], of_both, *x) for k, x in run["wrappers"].items()},
        "served": {"tables": weights, "index": index},
        "state": state,
        "changes": run["changes"].record({"tables": grads}),
        "index": INDEX.assign(run["index"], keys[jnp.append(ids, 0) % 2])[2],
    }


@functools.cache
def after_two_steps():
    return step(step(start(), 0), 1)


def assert_same_run(actual, expected):
    """`Changes` holds random numbers, so only its delta can be compared."""

    def numbers(x):
        is_sealed = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_sealed else x).astype(np.float64)

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = (jax.tree.leaves_with_path(x | {"changes": None}) for x in (actual, expected))
    for (path, ours), (_, theirs) in zip(*pairs, strict=True):
        name = jax.tree_util.keystr(path)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        is_exact = not jnp.issubdtype(ours.dtype, jnp.floating)
        tolerance = 0 if is_exact else 1e-5
        np.testing.assert_allclose(numbers(ours), numbers(theirs), tolerance, err_msg=name)


def predict(served, prepared, rows, keys, state):
    """Takes each of the pytrees that a serialised model can."""
    own = collection()
    ids = own.find(served["index"], {"user": keys})
    found = [own.lookup(served["tables"], x)["user"] for x in (ids, {"user": rows})]
    return *found, prepared @ jnp.ones(2), state.size


def arguments_of_predict(run):
    served = run["served"] | {"tables": tables.quantize(run["served"]["tables"])}
    rows = tables.KeyRows(jnp.array([1, -1]))
    return served, run["constants"]["prepared"], rows, jnp.asarray(KEYS), run["index"]


def write_checkpoint(path, tree):
    """Orbax's folder, as one small file."""
    import orbax.checkpoint as ocp

    with tempfile.TemporaryDirectory() as folder:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path(folder, "checkpoint"), tree)
        Path(folder, "checkpoint", "commit_success.txt").write_text("")  # It names the folder.
        shutil.make_archive(path.with_suffix(""), "zip", Path(folder, "checkpoint"))


def read_checkpoint(path, like):
    import orbax.checkpoint as ocp

    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), like)
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        shutil.unpack_archive(path, folder)
        return checkpointer.restore(folder, shapes)


if __name__ == "__main__":
    from flax import serialization

    jax.config.update("jax_traceback_in_locations_limit", 0)  # They would hold this file's path.
    FOLDER.mkdir(exist_ok=True)
    run = step(start(), 0)
    run["changes"] = run["changes"].save_base(FOLDER / "base.safetensors", run["served"])
    run = step(run, 1)
    write_checkpoint(FOLDER / "training.zip", run)
    by_table = {name: run[name] for name in ("served", "state", "changes")}
    write_checkpoint(FOLDER / "unstacked.zip", tables.unstack_tables(by_table))
    (FOLDER / "training.msgpack.gz").write_bytes(gzip.compress(serialization.to_bytes(run)))
    exported = jax.export.export(jax.jit(predict))(*arguments_of_predict(run))
    (FOLDER / "model.jax.gz").write_bytes(gzip.compress(exported.serialize()))

"""One of each kind of object that is new or has changed in release 0.2.

That release ran `python -m released.stored_objects_0_2` to write `pickles_0_2`. Later ones must
open those: never run it again.
"""

import importlib
import pickle
import types
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jsparse
from jsparse import graph, io, tables, train

from released import stored_training
from released.stored_objects import matrix

FOLDER = Path(__file__).with_name("pickles_0_2")
FRAMEWORKS = {"keras": "keras", "lineax": "lineax", "nnx": "flax.nnx"}
MODULES = ["jsparse", "graph", "io", "sets", "tables", "train", *FRAMEWORKS]


def names_in(module):
    """A function or a class is stored by its name, for example inside a model."""
    if module in FRAMEWORKS:
        importlib.import_module(f"jsparse.{module}")
    own = jsparse if module == "jsparse" else getattr(jsparse, module)
    found = {name: getattr(own, name) for name in own.__all__}
    if module == "nnx":  # A model's graph holds these too.
        found |= {"Index": own.keyed.Index, "QuantizedEmbed": own.quantization.QuantizedEmbed}
    return {name: x for name, x in found.items() if isinstance(x, type | types.FunctionType)}


def graphs():
    pair = graph.Graph(matrix(), np.ones(2, np.float32))
    sample = graph.SampledLayers(jnp.array([0, 1]), (matrix(),), (jnp.arange(4),))
    return [pair, graph.batch([pair], sizes=(3, 5)), sample]


def collection():
    options = {"name": "users", "keyed": stored_training.INDEX}
    table = tables.TableConfig(3, 2, optimizer=train.adagrad(0.5), **options)
    return tables.TableCollection({"user": tables.FeatureConfig(table)})


def transformations():
    sgd = train.sgd(0.5)
    wrappers = [train.lazy(sgd), train.multi_steps(sgd, 2, capacity=3), train.ema(0.5)]
    return [*wrappers, train.clip_by_global_norm(1.0)]


MAKERS = {
    "tensor_on_host": lambda: jsparse.SparseTensor.from_lists([[1], [2, 3]], on_host=True),
    "keys": lambda: [io.as_keys([2**40, -1]), tables.KeyRows(jnp.array([0, -1]))],
    "slices": lambda: jsparse.IndexedSlices([1.0, 2.0], [2, -1], (3,)),
    "rules": lambda: stored_training.RULES,
    "transformations": transformations,
    "combined": lambda: train.Combined(*transformations()[::3], MAKERS["slices"]()),
    "collection": collection,
    "replica": lambda: tables.Replica(stored_training.FOLDER / "base.safetensors"),
    "explanation": lambda: jsparse.Explanation({"t": True}, {"t": False}, {"t": ("a problem",)}),
    "graphs": graphs,
    "graph_weights": lambda: graph.prepare_weights(matrix()),
    "vocabulary": lambda: io.Vocabulary(["red"]).extended(["blue"]),
    "example_features": lambda: [
        io.VarLenFeature("int64", as_keys=True, padding=-1),
        io.FixedLenFeature((2,), "int64", as_keys=True),
        io.SparseFeature("index", "value", "float32", 3),
    ],
}

if __name__ == "__main__":
    made = {name: make() for name, make in MAKERS.items()}
    made["training"] = stored_training.after_two_steps()
    made["solvers"] = [jsparse.factorized(matrix(), positive_definite=x) for x in (True, False)]
    made |= {f"names_in_{module}": names_in(module) for module in MODULES}
    FOLDER.mkdir()
    for name, x in made.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(x))

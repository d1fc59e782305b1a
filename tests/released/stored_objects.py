"""One of each kind of object that a user of release 0.1 could pickle.

That release ran this file to write `pickles_0_1`. Later ones must open those: never run it again.
"""

import pickle
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jsparse
from jsparse import io, train

FOLDER = Path(__file__).with_name("pickles_0_1")


def matrix():
    return jsparse.SparseTensor([[1, 0], [0, 0], [0, 1], [1, 1]], [1.0, 4.0, 1.0, 2.0], (2, 2))


def pooled_gradient():
    bags = jsparse.SparseTensor.from_lists([[0, 2], [2]], capacity=4)
    weights = jnp.array([1.0, 2.0, 3.0, 0.0])
    grad = jsparse.grad(lambda t: jsparse.embedding_lookup_sparse(t, bags, weights, "sum").sum())
    return jax.jit(grad)(jnp.ones((4, 2)))


def adam():
    return train.adam(0.5, b1=0.5, b2=0.75, eps=0.0, weight_decay=0.0, catch_up_decay=True)


def state_after_a_step(optimizer, params, grads):
    return optimizer.apply(grads, optimizer.init(params), params)[1]


def combined_state():
    grads = {"table": pooled_gradient(), "w": jnp.ones(2)}
    optimizer = train.Combined(train.sgd(1.0, 0.5), optax.sgd(1.0, 0.5), grads)
    return state_after_a_step(optimizer, {"table": jnp.ones((4, 2)), "w": jnp.ones(2)}, grads)


def accumulator_state():
    accumulator = train.Accumulator(3)
    return accumulator.add(pooled_gradient(), accumulator.init(pooled_gradient()))


def features():
    return {"item": train.FeatureConfig(train.TableConfig(3, 2, name="items"))}


def collection():
    return train.TableCollection(features(), train.adagrad(1.0, 16.0))


def tables():
    like = jax.eval_shape(collection().init, jax.random.key(0))
    return train.stack_tables({"items": np.arange(6.0).reshape(3, 2)}, like)


MAKERS = {
    "tensor": matrix,
    "prepared_tensor": lambda: jsparse.prepare(matrix()),
    "tensor_of_strings": lambda: jsparse.SparseTensor.from_lists([["a", "b"], ["c"]]),
    "slices": lambda: jsparse.IndexedSlices([1.0, 2.0], [2, -1], (3,)),
    "pooled_gradient": pooled_gradient,
    "state": lambda: state_after_a_step(adam(), jnp.ones((4, 2)), pooled_gradient()),
    "combined_state": combined_state,
    "accumulator_state": accumulator_state,
    "accumulator": lambda: train.Accumulator(3),
    "slot": lambda: train.Slot(1.0, per_row=True),
    "tables": tables,
    "tables_state": lambda: collection().init_state(tables()),
    "collection": lambda: train.TableCollection(features()),
    "unigrams": lambda: jsparse.Unigrams.from_counts([1, 2, 4]),
    "candidates": lambda: jsparse.Candidates(jnp.array([1]), jnp.ones(1), jnp.ones(1)),
    "matmul_plan": lambda: jsparse.plan_matmul(matrix(), matrix()),
    "cholesky_analysis": lambda: jsparse.analyze_cholesky(matrix(), [1, 0]),
    "vocabulary": lambda: io.Vocabulary(["red", "green"]),
    "batch": lambda: io.pad_batch({"x": matrix()}, 3, capacity=5),
    "example_features": lambda: [io.VarLenFeature("int64"), io.FixedLenFeature((2,), "float32")],
    # A function or a class is stored by its name, for example inside a model.
    "public_names": lambda: {
        f"{prefix}{name}": getattr(module, name)
        for prefix, module in [
            ("", jsparse),
            ("sets.", jsparse.sets),
            ("io.", io),
            ("train.", train),
        ]
        for name in module.__all__
        if isinstance(getattr(module, name), type | types.FunctionType)
    },
}

if __name__ == "__main__":
    FOLDER.mkdir()
    for name, make in MAKERS.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(make()))

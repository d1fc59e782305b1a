import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import jsparse
import jsparse.nnx
from jsparse.io import as_keys
from jsparse.tables import Changes, FeatureConfig, Replica, TableCollection, TableConfig, quantize

from helpers import assert_close
from tables.serving_cases import assert_same_bits

pytestmark = pytest.mark.promotes
IDS = jnp.array([[1, -1], [4, 2]])


class Model(nnx.Module):
    def __init__(self):
        rngs, features = nnx.Rngs(0), {"day": FeatureConfig(TableConfig(5, 4, name="days"))}
        self.users = nnx.Embed(5, 4, rngs=rngs)
        self.items = jsparse.nnx.EmbeddingBag(3, 4, keyed=True, rngs=rngs)
        self.rest = jsparse.nnx.EmbeddingCollection(TableCollection(features), rngs=rngs)
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, ids, keys):
        return self.head(self.users(ids).sum(1) + self.items(keys) + self.rest({"day": ids})["day"])


@nnx.jit
def step(model, optimizer, changes, keys):
    model.items.assign(keys, model, optimizer)
    grads = jsparse.nnx.grad(lambda x: x(IDS, keys).sum())(model)
    optimizer.update(model, grads)
    return changes.record(grads)


def test_a_model_is_quantised_published_and_kept_up_to_date(tmp_path):
    model, run = Model(), nnx.jit(Model.__call__)
    optimizer = nnx.Optimizer(model, jsparse.train.lazy(optax.sgd(0.1)), wrt=nnx.Param)
    graph, small = nnx.split(jsparse.nnx.quantize(model))
    changes = Changes.init(nnx.state(model)).save_base(tmp_path / "base", small)
    for keys in (as_keys([["a"], ["b"]]), as_keys([["c"], ["d"]])):
        changes = step(model, optimizer, changes, keys)
    changes = serialization.from_bytes(changes, serialization.to_bytes(changes))
    changes.save_delta(tmp_path / "delta", nnx.state(model))
    replica = Replica(tmp_path / "base", like=small)
    replica.apply(tmp_path / "delta")
    served, expected = nnx.merge(graph, replica.tables), jsparse.nnx.quantize(model)
    assert_same_bits(nnx.state(served, nnx.Param), nnx.state(expected, nnx.Param))
    assert_close(run(served, IDS, keys), run(model, IDS, keys), 0.02)
    with pytest.raises(TypeError, match="QuantizedTable cannot be trained"):
        jsparse.nnx.grad(lambda x: x(IDS, keys).sum())(served)


def test_a_linear_layer_reads_a_quantised_kernel():
    layer = jsparse.nnx.Linear(5, 4, rngs=nnx.Rngs(0))
    kernel = quantize(layer.kernel[...])
    kernel = serialization.from_bytes(kernel, serialization.to_bytes(kernel))
    layer.kernel.set_value(kernel)
    inputs = jsparse.SparseTensor([[0, 3]], [2.0], (1, 5))
    assert_close(jax.jit(lambda x: layer(x))(inputs), 2 * np.asarray(kernel[3:4]))
    with pytest.raises(ValueError, match="has no table"):
        jsparse.nnx.quantize(layer)

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jsparse
import jsparse.nnx
from jsparse import IndexedSlices, SparseTensor
from jsparse.train import FeatureConfig, TableCollection, TableConfig, stack_tables, unstack_tables

from helpers import assert_close, dense_of, messy_tensor

pytestmark = pytest.mark.promotes

IDS = np.array([[3, 7, 3], [5, -1, -1], [-1, -1, -1]], np.int32)


@pytest.mark.parametrize("combiner", ["sum", "mean"])
def test_embedding_bag(combiner):
    layer = jsparse.nnx.EmbeddingBag(10, 4, combiner=combiner, rngs=nnx.Rngs(0))
    table, weights = np.asarray(layer.embedding[...]), np.arange(1, 10.0).reshape(3, 3)
    sums = np.stack([4 * table[3] + 2 * table[7], 4 * table[5], np.zeros(4)])
    expected = sums if combiner == "sum" else sums / [[6], [4], [1]]
    assert_close(layer(IDS, weights), expected)
    assert_close(layer(SparseTensor.from_padded(IDS), weights.ravel()), expected)
    with pytest.raises(ValueError, match="`weights` has shape"):
        layer(IDS, weights.ravel())


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"bias_init": nnx.initializers.ones}, np.float32),
        ({"use_bias": False, "param_dtype": jnp.bfloat16}, np.float32),
        ({"dtype": jnp.bfloat16}, jnp.bfloat16),
    ],
)
def test_linear_equals_flax_on_the_dense_input(options, dtype, rng):
    inputs = messy_tensor(rng, (2, 3, 20))
    ours, theirs = (x.Linear(20, 4, rngs=nnx.Rngs(0), **options) for x in (jsparse.nnx, nnx))
    dense = dense_of(inputs).astype(np.float32)
    assert ours(inputs).dtype == dtype
    # Flax rounds the operands to `dtype`, and jsparse only the result.
    assert_close(ours(inputs), theirs(dense), 1e-5 if dtype == np.float32 else 2**-6)
    np.testing.assert_array_equal(ours(dense), theirs(dense))
    assert jax.eval_shape(lambda: ours(inputs.to_bcoo())).shape == (2, 3, 4)


def rounding(arrays, dtype):
    return [x if x is None else jnp.round(4 * x) for x in arrays]


@pytest.mark.parametrize(
    "options",
    [
        {"preferred_element_type": np.float32, "dtype": jnp.bfloat16},
        {"preferred_element_type": np.float32, "param_dtype": jnp.bfloat16},
        {"preferred_element_type": np.float16, "use_bias": False},
        {"dtype": np.float32, "param_dtype": jnp.bfloat16},
        {"promote_dtype": rounding},
    ],
)
def test_linear_honours_its_options_on_sparse_input(options, rng):
    values = jnp.asarray(rng.standard_normal(4), jnp.bfloat16)
    inputs = SparseTensor([[1, 7], [0, 3], [-1, -1], [1, 2]], values, (2, 20))
    options = {"bias_init": nnx.initializers.ones, **options}
    ours, theirs = (x.Linear(20, 4, rngs=nnx.Rngs(0), **options) for x in (jsparse.nnx, nnx))
    actual, expected = ours(inputs), theirs(dense_of(inputs).astype(jnp.bfloat16))
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, 2**-9 if actual.dtype == np.float16 else 1e-6)


def test_linear_shards_its_result_and_refuses_another_product():
    inputs = SparseTensor([[1, 7]], [1.0], (2, 20))
    with pytest.raises(TypeError, match="`dot_general` of its own"):
        jsparse.nnx.Linear(20, 4, dot_general=jnp.tensordot, rngs=nnx.Rngs(0))(inputs)
    layer = jsparse.nnx.Linear(20, 4, rngs=nnx.Rngs(0))
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        result = jax.eval_shape(lambda: layer(inputs, out_sharding=jax.P("x", None)))
    assert result.sharding.spec == jax.P("x", None)


class Model(nnx.Module):
    def __init__(self, rngs):
        features = {x: FeatureConfig(TableConfig(10, 4, name=x)) for x in ("user", "item")}
        self.ids = jsparse.nnx.EmbeddingCollection(TableCollection(features), rngs=rngs)
        self.bag = jsparse.nnx.EmbeddingBag(10, 4, rngs=rngs)
        self.wide = jsparse.nnx.Linear(10, 4, rngs=rngs)

    def __call__(self, ids, tensor):
        rows = self.ids({"user": ids[:, 0], "item": ids})
        return jnp.sin(rows["user"] * rows["item"] + self.bag(ids) + self.wide(tensor)).sum()


def test_a_model_trains_sparsely_and_saves_by_table(rng, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    graph, params = nnx.split(Model(nnx.Rngs(0)))
    opt, tensor = jsparse.train.sgd(1.0), messy_tensor(rng, (3, 10))

    @jax.jit
    def step(params):
        def loss_fn(params):
            return nnx.merge(graph, params)(IDS, tensor)

        grads = jsparse.grad(loss_fn)(params)
        expected = jax.tree.map(jnp.subtract, params, jax.grad(loss_fn)(params))
        return opt.apply(grads, opt.init(params), params)[0], expected, grads

    trained, expected, grads = step(params)
    assert_close(trained, expected)
    leaves = jax.tree.leaves(grads, lambda x: isinstance(x, IndexedSlices))
    assert [isinstance(x, IndexedSlices) for x in leaves] == [True, True, False, True]

    like = nnx.state(nnx.eval_shape(lambda: Model(nnx.Rngs(1))))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", unstack_tables(trained))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", unstack_tables(like))
    assert restored["ids"]["tables"].get_value().keys() == {"user", "item"}
    jax.tree.map(np.testing.assert_array_equal, stack_tables(restored, like), trained)


def test_missing_flax_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax", None)
    monkeypatch.delitem(sys.modules, "jsparse.nnx")
    with pytest.raises(ModuleNotFoundError, match=r"jsparse\[flax\]"):
        importlib.import_module("jsparse.nnx")

"""Gradients of Flax NNX modules, against Flax's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jsparse
import jsparse.nnx
from jsparse import IndexedSlices, SparseTensor
from jsparse.tables import FeatureConfig, TableCollection, TableConfig

from helpers import assert_close

pytestmark = pytest.mark.promotes

IDS = np.array([3, 7, 3, 5], np.int32)
TABLES = nnx.PathContains("embedding")


def ramp(key, shape, dtype=np.float32):
    """An initialiser that compiles nothing."""
    return jnp.asarray(np.sin(np.arange(np.prod(shape))).reshape(shape), dtype)


class Tower(nnx.Module):
    def __init__(self, rate=0.5, height=10):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(height, 4, embedding_init=ramp, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs if rate else None)

    def __call__(self, ids):
        return self.dropout(self.norm(self.embed(ids)))


def loss_fn(model, ids=IDS):
    return jnp.sin(model(ids)).sum()


def is_slices(x):
    return isinstance(x, IndexedSlices)


def count_slices(tree):
    return sum(map(is_slices, jax.tree.leaves(tree, is_slices)))


def assert_same(ours, theirs):
    def plain(x):
        if is_slices(x):
            return jsparse.to_dense(x)
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    ours, theirs = jax.tree.map(plain, (ours, theirs), is_leaf=is_slices)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert_close(ours, theirs)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit, nnx.jit], ids=["eager", "jax", "nnx"])
def test_two_steps_equal_flax_with_all_state(jit):
    def run(library):
        step = jit(lambda model: (library.value_and_grad(loss_fn)(model), model))
        first, model = step(Tower())
        return first, *step(model)

    first, second, model = ours = run(jsparse.nnx)
    assert_same(ours, run(nnx))
    assert count_slices(first) == 1 and first[0] != second[0]
    assert model.dropout.rngs.count[...] == 2 and model.norm.mean[...].any()


def test_several_arguments_with_filters_shared_variables_and_aux():
    def run(library):
        @library.grad(argnums=(nnx.DiffState(1, TABLES), 0, 2), has_aux=True)
        def gradient(users, items, scale, fixed, rngs, name="label"):
            rows = users["a"](IDS) * items(IDS + 1) * fixed(IDS) * rngs.normal((4, 4))
            items.rows = nnx.Intermediate(rows)
            return scale * (rows + users["b"](IDS + 2)).sum(), (items, name)

        a, items, fixed, rngs = Tower(0), Tower(0), Tower(0), nnx.Rngs(1)
        b = nnx.Sequential(a.embed)
        grads, (same, name) = gradient({"a": a, "b": b}, items, 2.0, rngs=rngs, fixed=fixed)
        assert same is items and name == "label"
        return grads, nnx.state((a, b, items, fixed, rngs))

    ours = run(jsparse.nnx)
    assert_same(ours, run(nnx))
    assert count_slices(ours[0]) == 2 and "rows" in ours[1][2]


@pytest.mark.parametrize("mode", [{"graph": False}, {"graph_updates": False}])
def test_flaxs_simpler_modes_give_a_module(mode):
    def run(library):
        model = Tower(0)
        return library.grad(loss_fn, **mode)(model), model

    ours = run(jsparse.nnx)
    assert isinstance(ours[0], Tower) and is_slices(ours[0].embed.embedding.get_value())
    assert_same(ours, run(nnx))


@pytest.mark.parametrize(
    ("required", "error"),
    [
        (TABLES, None),
        (lambda params: jax.tree.map(lambda x: x.ndim == 2, params), None),
        (lambda params: jax.tree.map(lambda x: x.ndim == 1, params), "required to be sparse"),
        (True, r"\['norm'\]\['bias'\].* is required to be sparse"),
        (nnx.Param, "is required to be sparse"),
        (nnx.PathContains("embeding"), "selects none"),
    ],
)
def test_require_sparse(required, error):
    gradient = jsparse.nnx.grad(loss_fn, require_sparse=required)
    if error is None:
        assert count_slices(gradient(Tower())) == 1
    else:
        with pytest.raises(ValueError, match=error):
            gradient(Tower())


def test_misuse_names_the_remedy():
    with pytest.raises(ValueError, match="bound method"):
        jsparse.nnx.grad(Tower().__call__)
    with pytest.raises(ValueError, match="only once"):
        jsparse.nnx.grad(loss_fn, argnums=(0, nnx.DiffState(0, TABLES)))(Tower())
    with pytest.raises(TypeError, match="Return a pair"):
        jsparse.nnx.grad(loss_fn, has_aux=True)(Tower())


class Counter(nnx.Module):
    def __init__(self):
        self.calls = jnp.zeros(())

    def __call__(self, ids):
        self.calls += 1
        return self.calls


def split_and_merge(model):
    graph, state = nnx.split(model)
    return jsparse.grad(lambda state: loss_fn(nnx.merge(graph, state)))(state)


@pytest.mark.parametrize(
    "program",
    [
        lambda: jsparse.grad(loss_fn)(Tower(0)),
        lambda: jsparse.grad(loss_fn)(Tower()),
        lambda: jsparse.grad(loss_fn)(Counter()),
        lambda: jsparse.grad(loss_fn, allow_int=True)(Tower()),
        lambda: jsparse.grad(nnx.remat(loss_fn))(Tower(0)),
        lambda: jax.jit(jsparse.grad(loss_fn))(Tower(0)),
        lambda: jsparse.grad(lambda m: (loss_fn(m), jnp.ones(4)), has_aux=True)(Tower(0)),
        lambda: jsparse.grad(lambda x, model: x * loss_fn(model))(1.0, Tower()),
        lambda: jsparse.grad(lambda m: loss_fn(m) if m(IDS).any() else 0.0)(Tower(0)),
        lambda: split_and_merge(Tower(0)),
    ],
)
def test_plain_grad_does_not_lose_state_in_silence(program):
    with pytest.raises(Exception, match=r"jsparse\.nnx\.grad"):
        program()


def scanned(model):
    body = nnx.scan(lambda m, ids: (m, loss_fn(m, ids)), in_axes=(nnx.Carry, 0))
    return body(model, IDS.reshape(2, 2))[1].sum()


def mapped(model):
    return nnx.vmap(loss_fn, in_axes=(None, 0))(model, IDS.reshape(2, 2)).sum()


def rescaled(model):
    model.embed.embedding[...] *= 2
    return loss_fn(model)


@pytest.mark.parametrize(
    "loss", [loss_fn, nnx.remat(loss_fn), nnx.jit(loss_fn), scanned, mapped, rescaled]
)
def test_plain_grad_takes_a_module_whose_state_stays(loss):
    model = Tower(0)
    model.eval()
    grads = jax.eval_shape(jsparse.grad(loss), model)
    assert is_slices(grads.embed.embedding.get_value())


@pytest.mark.parametrize(
    "state_of",
    [
        lambda model: (model.norm.mean[...], model.norm.var[...]),
        lambda model: jax.tree.map(lambda x: x / 1, nnx.state(model, nnx.BatchStat)),
    ],
)
def test_plain_grad_takes_a_loss_that_returns_the_state(state_of):
    _, state = jsparse.grad(lambda m: (loss_fn(m), state_of(m)), has_aux=True)(Tower(0))
    loss_fn(model := Tower(0))
    assert_same(state, state_of(model))


class WithFixedArrays(Tower):
    def __init__(self, height):
        super().__init__(0, height)
        self.frozen = nnx.Param(jnp.ones((height, 4)))
        self.counts = nnx.Variable(jnp.ones(height))


@pytest.mark.parametrize("loss", [loss_fn, nnx.remat(loss_fn)])
def test_keeping_state_reads_no_table_whole(loss):
    model = nnx.eval_shape(lambda: WithFixedArrays(1234))
    gradient = jsparse.nnx.grad(loss, argnums=nnx.DiffState(0, TABLES))
    text = jax.jit(gradient).lower(model).as_text()
    assert "1234x4" in text
    assert not [x for x in text.splitlines() if "reduce" in x and "1234" in x]


def test_a_loss_that_returns_its_table_does_not_read_it_whole():
    gradient = jsparse.grad(lambda table: (table[IDS].sum(), table), has_aux=True)
    text = jax.jit(gradient).lower(np.ones((1234, 4), np.float32)).as_text()
    assert not [x for x in text.splitlines() if "reduce" in x and "1234" in x]


class Pruned(nnx.Module):
    def __init__(self):
        matrix = SparseTensor([[0, 1], [2, 2], [-1, -1]], [1.0, 2.0, 0.0], (3, 3))
        self.weights, self.fixed = nnx.Param(matrix), jax.tree.map(jnp.copy, matrix)

    def loss(self):
        """Both entries get a gradient of 2."""
        return (self.weights.get_value() @ (self.fixed @ np.ones(3) + np.array([0, 2, 0]))).sum()


CLIPPED_MOMENTUM = optax.chain(optax.clip_by_global_norm(2**0.5), optax.sgd(0.5, momentum=0.5))


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (jsparse.train.sgd(0.25, momentum=0.0), [0, 1, 0]),
        (jsparse.train.lazy(CLIPPED_MOMENTUM), [-0.25, 0.75, 0]),
    ],
)
def test_a_sparse_tensor_trains_as_a_parameter(tx, expected):
    model = Pruned()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, jsparse.nnx.grad(Pruned.loss)(model))

    step(model, optimizer)
    step(model, optimizer)
    trained = model.weights.get_value()
    assert trained.indices.tolist() == [[0, 1], [2, 2], [-1, -1]]
    assert_close(trained.values, np.float32(expected))
    assert model.fixed.values.tolist() == [1, 2, 0]


def test_a_collection_trains_with_state():
    table = TableConfig(10, 2, initializer=ramp, name="items")
    model = jsparse.nnx.EmbeddingCollection(
        TableCollection({"id": FeatureConfig(table)}), rngs=nnx.Rngs(0)
    )
    tx = jsparse.train.lazy(optax.sgd(1.0, momentum=0.5))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    (before,) = jax.tree.leaves(model)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, jsparse.nnx.grad(lambda m: m({"id": IDS})["id"].sum())(model))

    step(model, optimizer)
    step(model, optimizer)
    counts = np.bincount(IDS, minlength=10)[:, None]
    assert_close(jax.tree.leaves(model), [before - 2.5 * counts])

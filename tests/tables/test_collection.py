import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jsparse
from jsparse import SparseTensor
from jsparse.train import FeatureConfig, TableCollection, TableConfig, stack_tables, unstack_tables

from helpers import assert_close
from lowering import lowered_for_tpu
from tables import cases
from tables.cases import ADAGRAD, FEATURES, KEY, TABLES


@pytest.fixture(scope="module")
def collection():
    return cases.make_collection()


@pytest.fixture
def tables(collection):
    return collection.init(KEY)


def collection_of(*tables, optimizer=ADAGRAD):
    return TableCollection({x.name: FeatureConfig(x) for x in tables}, optimizer)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("as_tensors", [False, True])
def test_step_equals_separate_dense_tables(collection, tables, as_tensors, implementation, rng):
    ids, weights = cases.padded_batch(rng)
    batch = cases.with_tensors(rng, ids, weights) if as_tensors else (ids, weights)
    before = cases.rows_of(tables)
    tables, state, results = cases.make_step(collection)(
        tables, collection.init_state(tables), *batch
    )
    assert_close(results, cases.lookup_densely(before, ids, weights))

    grads = jax.jit(jax.grad(lambda x: cases.score(cases.lookup_densely(x, ids, weights))))(before)
    expected = {x: before[x] - 0.5 * g / np.sqrt(0.1 + g * g) for x, g in grads.items()}
    expected["words"] = before["words"] - 0.1 * np.sign(grads["words"])
    assert_close(cases.rows_of(tables), expected, 1e-4)
    state = cases.rows_of(state)
    assert_close(state["users"].slots, {"accumulator": 0.1 + grads["users"] ** 2})
    assert_close(state["words"].slots["mu"], 0.1 * grads["words"])


@pytest.mark.sweep(3)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_bad_ids_never_reach_a_neighbour(dtype, implementation):
    ones = jax.nn.initializers.ones
    configs = [TableConfig(3, 8, ones, name=name, dtype=dtype) for name in "abc"]
    collection = collection_of(*configs, optimizer=jsparse.train.sgd(1.0))
    tables = collection.init(KEY)
    bad = np.array([3, 4, 6, -1, -3, 2**31 - 1, -(2**31), 2], np.int32)

    @jax.jit
    def step(tables, ids):
        def loss_fn(tables):
            rows = collection.lookup(tables, {"b": ids})["b"]
            return rows.sum(), rows

        grads, rows = jsparse.grad(loss_fn, has_aux=True)(tables)
        return unstack_tables(
            collection.apply(grads, collection.init_state(tables), tables)[0]
        ), rows

    updated, rows = step(tables, bad)
    assert rows.dtype == dtype and rows[:, 0].tolist() == [0] * 7 + [1]
    assert [updated[name][:, 0].tolist() for name in "abc"] == [[1, 1, 1], [1, 1, 0], [1, 1, 1]]


def test_too_large_ids_are_reported(collection, tables):
    for ids in ([7], SparseTensor.from_lists([[7]])):
        with pytest.raises(IndexError, match=r"ids\['user'\]` holds 7"):
            collection.lookup(tables, {"user": ids})
    lookup = checkify.checkify(jax.jit(collection.lookup), checkify.index_checks)
    assert lookup(tables, {"user": jnp.array([6, -1])})[0].get() is None
    assert "index 7" in lookup(tables, {"user": jnp.array([7, -1])})[0].get()


def test_wide_ids_are_not_truncated(x64):
    collection = collection_of(TableConfig(3, 1, jax.nn.initializers.ones, name="a"))
    rows = jax.jit(collection.lookup)(collection.init(KEY), {"a": jnp.array([2**32 + 1, 1])})
    assert rows["a"].tolist() == [[0], [1]]


def test_some_features_with_their_own_batch_sizes(collection, tables):
    ids = {"tags": np.zeros((0, 2), int), "seen": [[1], [2], [2]], "user": np.array([6], np.uint8)}
    results, rows = collection.lookup(tables, ids), cases.rows_of(tables)
    assert list(results) == ["user", "seen", "tags"]
    expected = {"user": rows["users"][6:], "seen": rows["items"][[1, 2, 2]]}
    assert_close(results, {**expected, "tags": np.zeros((0, 6))})


def test_plain_transforms(collection, tables, rng):
    """`vmap` over batches, and `jax.grad` with respect to the weights."""
    ids, weights = rng.integers(0, 10, (2, 4, 3)), rng.uniform(1, 2, (2, 4, 3)).astype(np.float32)
    items = cases.rows_of(tables)["items"]

    def ours(weights, ids):
        single = collection.lookup(tables, {"bought": ids[:, 0]})["bought"]
        return (collection.lookup(tables, {"seen": ids}, {"seen": weights})["seen"] * single).sum()

    def dense(weights, ids):
        rows = jnp.asarray(items)[ids]
        return (
            jnp.einsum("bl,bld->bd", weights / weights.sum(1)[:, None], rows) * rows[:, 0]
        ).sum()

    actual, expected = (jax.jit(jax.vmap(jax.grad(f)))(weights, ids) for f in (ours, dense))
    assert_close(actual, expected)


def abstract_step(size):
    """26 tables with one id, a padded bag or a tensor each."""
    configs = [
        TableConfig(size + i, 8, None, jsparse.train.adagrad(0.1), name=f"{i}") for i in range(26)
    ]
    collection = collection_of(*configs)
    padded = np.zeros((16, 2), np.int32)
    kinds = [padded[:, 0], padded, SparseTensor.from_padded(padded)]

    def step(tables, state, ids):
        def loss_fn(tables):
            return sum(x.sum() for x in collection.lookup(tables, ids).values())

        return collection.apply(jsparse.grad(loss_fn)(tables), state, tables)

    tables = jax.eval_shape(collection.init, KEY)
    ids = {x.name: kinds[i % 3] for i, x in enumerate(configs)}
    arguments = (tables, jax.eval_shape(collection.init_state, tables), ids)
    return jax.jit(step, donate_argnums=(0, 1)), arguments


def test_like_tables_take_one_lookup_and_one_update_in_place():
    step, arguments = abstract_step(10**6)
    traced = step.trace(*arguments)
    text = str(traced.jaxpr)
    assert text.count("name=look_up") == text.count("jsparse_row_update") == 1
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 10**6
    assert "scatter" in lowered_for_tpu(step, *arguments)


def test_which_tables_are_stacked():
    def count_stacks(*configs):
        return len(jax.tree.leaves(jax.eval_shape(collection_of(*configs).init, KEY)))

    a = TableConfig(2**30, 1, jax.nn.initializers.zeros, name="a")
    b = dataclasses.replace(a, vocabulary_size=5, name="b")
    assert count_stacks(a, dataclasses.replace(b, optimizer=ADAGRAD, combiner="sum")) == 1
    others = {"dim": 2, "dtype": jnp.bfloat16, "optimizer": jsparse.train.adagrad(0.1)}
    for field, value in {**others, "vocabulary_size": 2**30}.items():
        assert count_stacks(a, dataclasses.replace(b, **{field: value})) == 2


def test_initial_values_depend_on_the_name_alone(tables):
    twin = dataclasses.replace(TABLES["users"], name="twin")
    others = unstack_tables(collection_of(twin, TABLES["users"]).init(KEY))
    np.testing.assert_array_equal(others["users"], unstack_tables(tables)["users"])
    assert not np.isclose(others["twin"], others["users"]).any()


def test_an_ordinary_optimiser_trains_tables_among_other_parameters(collection, tables):
    opt, params = jsparse.train.adagrad(1.0, 16.0, 0.0), {"tables": tables, "w": jnp.full(6, 3.0)}

    @jax.jit
    def step(params):
        def loss_fn(params):
            return collection.lookup(params["tables"], {"user": [2]})["user"][0] @ params["w"]

        return opt.apply(jsparse.grad(loss_fn)(params), opt.init(params), params)

    trained = step(params)
    saved = unstack_tables(trained)
    assert_close(saved[0]["tables"]["users"][2], cases.rows_of(tables)["users"][2] - 0.6)
    assert saved[1].slots["accumulator"]["tables"]["users"][:3, 0].tolist() == [16, 16, 25]
    jax.tree.map(np.testing.assert_array_equal, stack_tables(saved, trained), trained)


def test_stacking_refuses_what_does_not_fit(collection, tables):
    rows, state = cases.rows_of(tables), collection.init_state(tables)
    with pytest.raises(ValueError, match=r"'items' has shape \(9, 6\), but needs \(10, 6\)"):
        stack_tables({**rows, "items": rows["items"][1:]}, tables)
    with pytest.raises(ValueError, match=r"`tree` has \['items'\]"):
        stack_tables({"items": rows["items"]}, tables)
    saved = unstack_tables(state)
    with pytest.raises(ValueError, match=r"count of steps, but have \[0, 3\]"):
        stack_tables({**saved, "users": saved["users"]._replace(count=np.int32(3))}, state)
    grads = jax.eval_shape(jsparse.grad(lambda x: 0.0), tables)
    with pytest.raises(ValueError, match="holds a IndexedSlices"):
        unstack_tables(grads)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (({"usr": [1]},), ValueError, r"keys \['usr'\]"),
        (([1],), TypeError, "dict of features"),
        (({"user": [1]}, {"seen": [1.0]}), ValueError, r"`weights` has the keys \['seen'\]"),
        (({"user": [1]}, {"user": [1.0, 2.0]}), ValueError, "but the ids have"),
        (({"recent": [1]},), ValueError, r"must be \[batch, length\]"),
        (({"user": [1.0]},), TypeError, "must hold integers"),
    ],
)
def test_bad_batches(collection, tables, arguments, error, message):
    with pytest.raises(error, match=message):
        collection.lookup(tables, *arguments)


def test_bad_configurations(collection, tables):
    items = TABLES["items"]
    impostor = FeatureConfig(dataclasses.replace(items, dim=3))
    automatic = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    failures = {
        "must be positive": lambda: TableConfig(0, 4, name="a"),
        "`combiner` is 'max'": lambda: TableConfig(1, 4, combiner="max", name="a"),
        "floating-point": lambda: TableConfig(1, 4, name="a", dtype=np.int32),
        "one of jsparse's": lambda: TableCollection(FEATURES, optax.sgd(0.1)),
        "must be a TableConfig": lambda: FeatureConfig("items"),
        "FeatureConfig": lambda: TableCollection({"a": items}),
        "Two different tables": lambda: TableCollection({**FEATURES, "other": impostor}),
        "all explicit": lambda: TableCollection(FEATURES, mesh=automatic),
        "`axis_name` is 'x'": lambda: TableCollection(FEATURES, axis_name="x"),
        "int32 cannot": lambda: collection_of(TableConfig(2**31, 1, name="a")),
        "Tables of this collection": lambda: collection_of(items).lookup(tables, {}),
    }
    for message, fail in failures.items():
        with pytest.raises((TypeError, ValueError), match=message):
            fail()
    untrained = collection_of(items, optimizer=None)
    with pytest.raises(ValueError, match="have no optimiser"):
        untrained.init_state(jax.eval_shape(untrained.init, KEY))

"""`train.lazy` in the places where users' programs put a transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jsparse
from jsparse import train

from helpers import assert_close, dense_of, messy_tensor, random_values
from train.optax_list import RATE, is_matrix
from train.optimizers import (
    dense_step,
    loss_fn,
    messy_slices,
    model_and_batches,
    only_rows,
    touched,
)

pytestmark = pytest.mark.promotes

CHAIN = optax.chain(
    optax.clip_by_global_norm(0.5), optax.adamw(RATE, weight_decay=0.1, mask=is_matrix)
)
GUARDED = optax.apply_if_finite(CHAIN, 2)
ROW_SCALES = np.arange(7, dtype=np.float32)[:, None]


def statistics(grads):
    """Untouched rows count in each of these."""
    table = grads["table"]
    return [table.max(0), (-abs(table)).max(), (table + 1).sum(), (table == 0).sum(), table.all()]


def assert_steps_equal_dense(tx, rng, shape=(7, 3), dtype=np.float32, tolerance=1e-5, grads=None):
    lazy = train.lazy(tx)
    params = {"table": random_values(rng, shape, dtype), "w": random_values(rng, 2, dtype)}
    params = jax.tree.map(jnp.asarray, params)
    state = lazy.init(params)

    @jax.jit
    def every_way(grads, state, params):
        updates, new_state = lazy.update(grads, state, params)
        # Mapping over the updates keeps them from fusing with the sum.
        written_out = optax.apply_updates(params, jax.tree.map(lambda x: x, updates)), new_state
        return lazy.apply(grads, state, params), written_out, dense_step(tx, grads, state, params)

    for _ in range(2):
        table = messy_slices(rng, shape, dtype) if grads is None else grads
        fused, written_out, dense = every_way({"table": table, "w": params["w"]}, state, params)
        expected = only_rows(touched(table), dense, (params, state))
        assert_close((fused, written_out), (expected, expected), tolerance)
        assert jax.tree.map(jnp.result_type, fused) == jax.tree.map(jnp.result_type, dense)
        params, state = fused


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "tx",
    [
        GUARDED,
        optax.chain(
            optax.adagrad(0.1), optax.snapshot("x", statistics), optax.clip_by_block_rms(0.01)
        ),
        optax.adafactor(0.1, min_dim_size_to_factor=2, multiply_by_parameter_scale=False),
        optax.chain(optax.snapshot("x", statistics), optax.sgd(0.1)),
        optax.chain(optax.adam(0.1), optax.freeze({"table": True, "w": False})),
        optax.masked(optax.stateless_with_tree_map(lambda g, _: g * ROW_SCALES), is_matrix),
        optax.stateless_with_tree_map(lambda g, _: g.astype(jnp.bfloat16).astype(g.dtype)),
        optax.chain(optax.clip(0.5), train.ftrl(0.1, weight_decay=0.1, catch_up_decay=True)),
    ],
    ids=["guarded", "clip last", "factored", "statistics", "frozen", "by row", "cast", "ours"],
)
@pytest.mark.parametrize("implementation", ["xla", None], indirect=True)
def test_transformations_of_every_build(tx, implementation, rng):
    assert_steps_equal_dense(tx, rng)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("shape", "ids"), [((5,), [4, 0, 4]), ((3, 2, 4), [0, 2, 1, 1]), ((1, 3), [0]), ((5, 5), [])]
)
@pytest.mark.parametrize("implementation", [None], indirect=True)
def test_tables_of_every_shape(shape, ids, implementation, rng):
    grads = jsparse.IndexedSlices(random_values(rng, (len(ids), *shape[1:])), ids, shape)
    tx = optax.chain(optax.snapshot("x", lambda g: (g["table"] - 9).max()), GUARDED)
    assert_steps_equal_dense(tx, rng, shape, grads=grads)


@pytest.mark.sweep(2)
def test_narrow_tables_and_state(implementation, rng):
    assert_steps_equal_dense(CHAIN, rng, dtype=jnp.bfloat16, tolerance=2**-5)
    assert_steps_equal_dense(optax.adam(0.1, mu_dtype=jnp.bfloat16), rng, tolerance=2**-7)


def test_float64_with_narrower_state(x64, rng):
    assert_steps_equal_dense(CHAIN, rng, dtype=np.float64, tolerance=1e-12)
    assert_steps_equal_dense(optax.adam(0.1, mu_dtype=np.float32), rng, dtype=np.float64)


def test_a_step_that_is_not_finite_is_skipped(implementation):
    lazy, table = train.lazy(GUARDED), jnp.ones((4, 2))
    state = lazy.init(table)
    for first, second in [(np.nan, 1), (3e38, 3e38)]:  # Only the second's sum is not finite.
        grads = jsparse.IndexedSlices(np.float32([[first, 1], [second, 1]]), [2, 2], (4, 2))
        table, state = lazy.apply(grads, state, table)
    assert state.notfinite_count == 2
    assert_close((table, state.inner_state), (np.ones((4, 2)), CHAIN.init(table)))


def test_a_dense_run_goes_on_lazily_with_two_tables_of_one_shape(rng):
    params = {key: jnp.array(random_values(rng, (7, 3))) for key in ("a", "b", "dense")}
    params, state = dense_step(GUARDED, params, GUARDED.init(params), params)
    grads = params | {key: messy_slices(rng, (7, 3)) for key in "ab"}
    expected, _ = dense_step(GUARDED, grads, state, params)
    for key in "ab":
        expected[key] = only_rows(touched(grads[key]), expected[key], params[key])
    assert_close(train.lazy(GUARDED).apply(grads, state, params)[0], expected)


def test_leaves_without_a_gradient_come_back_as_they_are():
    params = {"table": jnp.ones(3), "activation": jnp.tanh, "rate": 0.5}
    grads = dict.fromkeys(params) | {"table": jsparse.IndexedSlices([1.0], [1], (3,))}
    lazy = train.lazy(optax.sgd(1.0))
    new, _ = lazy.apply(grads, lazy.init(params), params)
    assert new["table"].tolist() == [1, 0, 1]
    assert new["activation"] is jnp.tanh and new["rate"] is params["rate"]


def test_extra_arguments_pass_through_a_chain_and_params_may_be_missing():
    def update(grads, state, params=None, *, mode, factor):
        return jax.tree.map({"up": jnp.multiply}[mode], grads, factor), state

    own = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    tx = optax.chain(train.lazy(optax.chain(own, optax.sgd(1.0, 0.5))))
    grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
    updates, _ = tx.update(grads, tx.init(jnp.ones(3)), mode="up", factor=jnp.arange(1.0, 4))
    assert dense_of(updates).tolist() == [0, -6, 0]


@pytest.mark.parametrize("prepare", [lambda x: x, jsparse.prepare])
def test_a_sparse_tensor_has_its_values_trained(prepare, rng):
    matrix = prepare(messy_tensor(rng, (4, 5)))
    grads = jsparse.grad(lambda x: (x @ jnp.ones(5)).sum())(matrix)
    lazy = train.lazy(optax.chain(optax.clip_by_global_norm(12**0.5 / 2), optax.sgd(0.2)))
    updates, _ = lazy.update(grads, lazy.init(matrix), matrix)
    expected = dense_of(matrix.with_values(matrix.values - 0.1))
    for new in (
        optax.apply_updates(matrix, updates),
        lazy.apply(grads, lazy.init(matrix), matrix)[0],
    ):
        assert_close(new, expected)
        assert_close(new @ jnp.eye(5), expected)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_a_sharded_table_stays_so(spec, rng):
    lazy, (params, batches) = train.lazy(GUARDED), model_and_batches(rng)
    params = {"table": jnp.tile(params["table"], 2), "w": jnp.tile(params["w"], 2)}

    @jax.jit
    def step(params, ids):
        grads = jsparse.grad(lambda p: (jsparse.embedding_lookup(p["table"], ids) ** 2).sum())(
            params
        )
        updates, state = lazy.update(grads, lazy.init(params), params)
        return optax.apply_updates(params, updates), state, updates

    expected, ids = step(params, batches[0]), np.asarray(batches[0])
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,))):
        params = jax.device_put(params, {"table": spec, "w": P()})
        actual = step(params, ids)
        assert_close(jax.jit(lambda *x: step(*x)[:2])(params, ids), expected[:2])
    assert_close(actual, expected)
    tables = [x for x in jax.tree.leaves(actual[:2]) if x.ndim == 2]
    assert [x.sharding.is_equivalent_to(params["table"].sharding, 2) for x in tables] == [True] * 3


def test_inside_shard_map_and_vmap(rng):
    lazy, (params, batches) = train.lazy(CHAIN), model_and_batches(rng)

    def step(ids, reduce=lambda grads: grads):
        grads = reduce(jsparse.grad(loss_fn)(params, ids))
        updates, state = lazy.update(grads, lazy.init(params), params)
        return optax.apply_updates(params, updates), state

    expected = jax.jit(step)(batches[0])
    assert_close(jax.tree.map(lambda x: x[0], jax.jit(jax.vmap(step))(batches)), expected)
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))
    split = jax.shard_map(
        lambda ids: step(ids, lambda grads: train.all_reduce_gradients(grads, "x")),
        mesh=mesh,
        in_specs=P("x"),
        out_specs=P(),
    )
    assert_close(
        jax.jit(split)(jax.device_put(batches[0], jax.NamedSharding(mesh, P("x")))), expected
    )


def test_a_step_can_be_differentiated():
    def loss_after_a_step(rate, step):
        tx, table = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate)), jnp.ones(3)
        grads = jsparse.IndexedSlices(jnp.stack([rate, 2.0, 3.0]), [1, 1, 0], (3,))
        return (step(tx, grads, tx.init(table), table)[0] ** 2).sum()

    def lazy_step(tx, grads, state, table):
        return [optax.apply_updates(table, train.lazy(tx).update(grads, state, table)[0])]

    slope = jax.jit(jax.grad(loss_after_a_step), static_argnums=1)
    assert_close(slope(0.5, lazy_step), slope(0.5, dense_step))


def collection_with(optimizer, widths):
    configs = [train.TableConfig(5, x, name=f"table {i}") for i, x in enumerate(widths)]
    collection = train.TableCollection({x.name: train.FeatureConfig(x) for x in configs}, optimizer)
    tables, ids = collection.init(jax.random.key(0)), {x.name: jnp.array([3, 1]) for x in configs}
    grad_fn = jsparse.grad(lambda x: optax.tree.norm(collection.lookup(x, ids), squared=True))
    return collection, tables, jax.jit(grad_fn)(tables)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(("tx", "widths"), [(optax.adam(0.1), (2, 2, 3)), (CHAIN, (2, 2))])
def test_as_a_collections_optimiser(tx, widths):
    collection, tables, grads = collection_with(train.lazy(tx), widths)
    new, state = collection.apply(grads, collection.init_state(tables), tables)
    dense, _ = jax.jit(dense_step, static_argnums=0)(tx, grads, tx.init(tables), tables)
    new, dense, old, state = train.unstack_tables((new, dense, tables, state))
    assert_close(new, only_rows(np.isin(range(5), [1, 3]), dense, old))
    assert optax.tree.get(state["table 1"], "mu").any(axis=1).tolist() == [0, 1, 0, 1, 0]


def test_a_norm_is_never_taken_over_part_of_a_collection():
    collection, tables, grads = collection_with(train.lazy(CHAIN), (2, 3))
    with pytest.raises(ValueError, match="one stack at a time"):
        collection.apply(grads, collection.init_state(tables), tables)
    new, _ = train.lazy(CHAIN).apply(grads, CHAIN.init(tables), tables)
    dense, _ = jax.jit(dense_step, static_argnums=0)(CHAIN, grads, CHAIN.init(tables), tables)
    assert_close(new, only_rows(np.isin(range(5), [1, 3]), dense, tables))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1.0)), "first in the chain"),
        (optax.stateless_with_tree_map(lambda g, w: g.cumsum(0)), r"test_lazy.py:\d+"),
        (optax.stateless_with_tree_map(lambda g, w: g - w.mean()), "the untouched ones too"),
        (optax.stateless(lambda g, w: {"a": g["a"] + g["b"], "b": g["b"]}), "another table"),
    ],
)
def test_refusals_say_why(tx, message, rng):
    params = {key: jnp.ones((7, 3)) for key in "ab"}
    grads = {key: messy_slices(rng, (7, 3)) for key in "ab"}
    with pytest.raises(ValueError, match=message):
        train.lazy(tx).update(grads, tx.init(params), params)


def test_what_is_refused_for_tables_serves_dense_parameters(rng):
    others = optax.MultiSteps(optax.lamb(0.1), 2).gradient_transformation()
    assert_steps_equal_dense(optax.partition({True: CHAIN, False: others}, is_matrix), rng)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="`tx` is a function"):
        train.lazy(optax.adam)
    with pytest.raises(ValueError, match=r"`grads` is a IndexedSlices of shape \(4,\)"):
        train.lazy(optax.sgd(0.1)).update(jsparse.IndexedSlices([1.0], [0], (4,)), (), jnp.ones(3))

"""Tables that are cast, scaled or sliced before their lookup: the values, and the step's memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax
from jax.experimental import checkify

import jsparse
from jsparse import SparseTensor
from jsparse._core.slices import is_slices
from jsparse.tables import FeatureConfig, TableCollection, TableConfig, unstack_tables

from helpers import assert_close, dense_of, random_values
from lowering import lowered_for_tpu

BF16, F16, F32 = jnp.bfloat16, np.float16, np.float32
HEIGHT, WIDTH = 101, 8
# Without repeats, no sum of a gradient depends on where it is rounded.
IDS = np.array([[1, 20, 7], [4, -1, 2 * HEIGHT]], np.int32)
ADAM = jsparse.train.adam(0.1)


def score(x):
    return jnp.sin(1.3 * x.astype(F32)).sum()


def loop(body, xs):
    return lax.scan(lambda total, x: (0.5 * total + body(x), None), 0.0, xs)[0]


def pooled(table, ids, weights=None, combiner="sum"):
    bags = SparseTensor.from_padded(ids.reshape(-1, ids.shape[-1]))
    return jsparse.embedding_lookup_sparse(table, bags, weights, combiner)


def product(table, ids):
    ids = ids.ravel()
    indices = jnp.stack([jnp.arange(len(ids)) // 2, ids], axis=1)
    matrix = SparseTensor(indices, jnp.full(len(ids), 0.5, table.dtype), (len(ids), len(table)))
    return matrix @ table


def make_mesh(kind):
    return jax.make_mesh((2,), ("d",), axis_types=(kind,))


def data_parallel(read, table, ids):
    mesh = make_mesh(jax.sharding.AxisType.Auto)
    return jax.shard_map(read, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))(table, ids)


def temporary_bytes(loss, params):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, ids):
        return ADAM.apply(jsparse.grad(loss)(params, ids), state, params)

    compiled = step.lower(params, jax.eval_shape(ADAM.init, params), IDS).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def assert_memory_ignores_the_height(loss, params_of_height):
    small, large = (temporary_bytes(loss, params_of_height(rows)) for rows in (10**5, 10**7))
    assert small == large < 10**5


def table_of(dtype):
    return lambda rows: jax.ShapeDtypeStruct((rows, WIDTH), dtype)


def assert_same_as_jax(loss, params, ids=IDS, tolerance=1e-6):
    value, grads = jax.jit(jsparse.value_and_grad(loss))(params, ids)
    expected = jax.jit(jax.value_and_grad(loss))(params, ids)
    assert is_slices(gradient := jax.tree.leaves(grads, is_slices)[0])
    assert gradient.dtype == jax.tree.leaves(params)[0].dtype
    assert_close(value, expected[0], 1e-5)
    assert_close(grads, expected[1], tolerance)


def cast_outside(wrap):
    def loss(table, ids):
        half = table.astype(BF16)
        return wrap(lambda i: score(half[i]) + score(pooled(half, i + 30)), ids % 25)

    return loss


LOSSES = {
    "pooled": lambda t, i: score(pooled(t.astype(BF16), i, combiner="mean")),
    "pooled in float16": lambda t, i: score(pooled(t.astype(F16), i)),
    "pooled and scaled": lambda t, i: score(pooled(-t * 3.0 / 7.0, i)),
    "scaled, then cast": lambda t, i: score(pooled((t * 0.3).astype(BF16), i)),
    "cast, then scaled": lambda t, i: score(jsparse.embedding_lookup(t.astype(BF16) * 0.3, i)),
    "product": lambda t, i: score(product(t.astype(BF16), i)),
    "changed in jit": lambda t, i: score(pooled(jax.jit(lambda t: 2 * t[5:].astype(BF16))(t), i)),
    "slice": lambda t, i: score(t[3:-9:2][i]) + score(pooled(t[50:], i)),
    "scan": cast_outside(loop),
    "remat and cond": cast_outside(
        lambda f, i: lax.cond(i[0, 0] > 0, jax.checkpoint(f), lambda i: f(i[0]), i)
    ),
    "shard_map": lambda t, i: score(data_parallel(pooled, t.astype(BF16), i)),
}


@pytest.mark.sweep(3)
@pytest.mark.filterwarnings("ignore:This mesh has automatic axes")
@pytest.mark.parametrize("name", LOSSES)
def test_changes_move_to_after_the_lookup(name, rng):
    assert_same_as_jax(LOSSES[name], random_values(rng, (HEIGHT, WIDTH)))
    if name in ("pooled", "slice", "scan"):
        assert_memory_ignores_the_height(LOSSES[name], table_of(F32))
    else:  # One compilation fewer.
        assert temporary_bytes(LOSSES[name], table_of(F32)(10**7)) < 10**5


def test_on_the_xla_kernels_and_for_a_tpu(rng):
    loss = LOSSES["pooled"]
    with jsparse.use_implementation("xla"):
        assert_same_as_jax(loss, random_values(rng, (HEIGHT, WIDTH)))
        assert temporary_bytes(loss, table_of(F32)(10**7)) < 10**5
    text = lowered_for_tpu(jax.jit(jsparse.grad(loss)), table_of(F32)(HEIGHT), IDS)
    assert f"{HEIGHT}x{WIDTH}xbf16" not in text


@pytest.mark.sweep(2)
def test_bfloat16_table_in_a_loop(implementation):
    def loss(table, ids):
        def read(i):
            rows = table[i], table[i[0]], jsparse.embedding_lookup(table, i), pooled(table, i)
            return sum(map(score, rows))

        return loop(read, ids)

    if implementation == "native":
        assert_memory_ignores_the_height(loss, table_of(BF16))
    else:  # On jax 0.10, XLA's version of the update widens the table.
        grad = jax.jit(jsparse.value_and_grad(loss)).lower(table_of(BF16)(10**7), IDS)
        assert grad.compile().memory_analysis().temp_size_in_bytes < 10**5


def test_learned_scale_and_weights(rng):
    def loss(params, ids):
        table, scale, weights = params
        rows = pooled((table * scale).astype(BF16), ids, weights)
        return score(rows) + score((table / scale)[ids % 9 + 40])

    others = jnp.float32(0.7), jnp.array([1, 2, 0.5, 4, 1, 1])
    assert_same_as_jax(loss, (random_values(rng, (HEIGHT, WIDTH)), *others), tolerance=1e-5)
    assert temporary_bytes(loss, (table_of(F32)(10**7), *others)) < 10**5


@pytest.mark.promotes
def test_flax_embed_in_mixed_precision_inside_scan():
    linen = pytest.importorskip("flax.linen")

    def loss(table, ids):
        embed = linen.Embed(*table.shape, dtype=BF16)
        return loop(lambda i: score(embed.apply({"params": {"embedding": table}}, i)), ids)

    assert_memory_ignores_the_height(loss, table_of(F32))


@pytest.mark.parametrize(
    ("loss", "dtype", "expected"),
    [
        (lambda t: (t / 1e5).astype(F16)[np.array([1])].sum(), F32, 1e-5),
        (lambda t: pooled((t * 1e5).astype(F16), np.array([[1]])).sum(), F32, 1e5),
        # Each term is too small for float16, but their sum is not.
        (lambda t: (t.astype(F32)[np.ones(1024, int)] * 2.0**-30).sum(), F16, 2.0**-20),
        (lambda t: ((t * 2.0**-14)[np.ones(1024, int)] * 2.0**-14).sum(), F16, 2.0**-18),
        (lambda t: (t.astype(F16).astype(F32)[np.array([1])] * 1e-10).sum(), F32, 0.0),
    ],
)
def test_each_step_of_the_gradient_has_its_own_dtype(loss, dtype, expected):
    table = jnp.zeros(3, dtype)
    gradient = jax.jit(jsparse.grad(loss))(table)
    np.testing.assert_allclose(dense_of(gradient), [0, expected, 0], rtol=1e-6)


def test_under_jit_aux_keeps_what_is_not_traced():
    constant = np.arange(3)

    def loss(table):
        rows = table.astype(BF16)[IDS]
        return score(rows), ("text", constant, 2, rows)

    @jax.jit
    def run(table):
        _, (text, array, number, rows) = jsparse.grad(loss, has_aux=True)(table)
        assert text == "text" and array is constant and type(number) is int
        return rows

    assert run(jnp.ones((HEIGHT, WIDTH))).dtype == BF16


def test_checkify_still_reports_a_bad_id():
    grad = jax.jit(jsparse.grad(lambda table: score(table.astype(BF16)[jnp.array([7])])))
    error, _ = checkify.checkify(grad, checkify.index_checks)(jnp.ones(3))
    assert "index 7 is out of bounds" in error.get()


def test_python_may_branch_under_vmap_outside_jit():
    def loss(table, sign):
        return table[1] * (1.0 if jnp.sum(sign) > 0 else -1.0)

    grads = jax.vmap(jsparse.grad(loss), (0, None))(jnp.ones((2, 3)), -jnp.ones(1))
    assert grads.values.tolist() == [[-1], [-1]]


def test_transforms_around_a_deferred_lookup(rng):
    def loss(table, ids):
        frozen = lax.stop_gradient(table * 2)
        return score(pooled(table[1:] / 2, ids) * pooled(frozen, ids)) + score((-table)[ids % 9])

    def curvature(grad, table):
        def one(ids):
            return score(jnp.zeros_like(table) + grad(loss)(table, ids))

        return jax.vmap(one)(IDS).sum()

    table = random_values(rng, (HEIGHT, WIDTH))
    ours, theirs = (
        jax.jit(jax.grad(functools.partial(curvature, grad)))(table)
        for grad in (jsparse.grad, jax.grad)
    )
    assert_close(ours, theirs, 1e-4)


def random_loss(rng):
    """Changes a table a few times, outside and inside some call, and looks it up there."""

    def change():
        dtype, scale = (BF16, F16, F32)[rng.integers(3)], float(rng.uniform(0.5, 1.5))
        start, stride = int(rng.integers(9)), int(rng.integers(1, 3))

        def scalar(dtype, ids):  # XLA would fold neighbouring constants, and so round only once.
            return (scale + (ids.sum() > 0).astype(F32)).astype(dtype)

        return rng.choice(
            [
                lambda t, i: t.astype(dtype),
                lambda t, i: (scalar(t.dtype, i) * t).astype(dtype),
                lambda t, i: -t.astype(dtype) / 2,  # XLA may turn another division into a product.
                lambda t, i: t.reshape(len(t), *((2, -1) if t.ndim == 2 else (-1,))),
                lambda t, i: t[start:-1:stride],
                lambda t, i: lax.dynamic_slice_in_dim(t, i.ravel()[0], len(t) - start),
            ]
        )

    read = rng.choice(
        [
            lambda t, i: t[i],
            lambda t, i: jnp.take(t, i, axis=0, fill_value=3),
            lambda t, i: jax.vmap(lambda j: t[j])(i.ravel()),
            jsparse.embedding_lookup,
            pooled,
        ]
    )
    call = rng.choice(
        [
            lambda f, i: jax.jit(f)(i),
            lambda f, i: loop(jax.checkpoint(f), i),
            lambda f, i: lax.cond(i[0, 0] > 0, f, lambda _: F32(0), i),
            loop,
        ]
    )
    outer, inner = [change() for _ in range(rng.integers(1, 4))], change()

    def loss(table, ids):
        table = functools.reduce(lambda t, own: own(t, ids), outer, table)
        return call(lambda i: read(inner(table, i), i).astype(F32).sum(), ids)

    return loss


@pytest.mark.sweep(3)
@pytest.mark.parametrize("seed", range(9))
def test_generated_programs(seed, rng):
    loss, dtype = random_loss(rng), (F32, BF16, F16)[seed % 3]
    table = random_values(rng, (4 * HEIGHT, WIDTH), dtype)
    ids = np.array([[1, 20, 1], [4, -1, 9 * HEIGHT]], np.int32)
    value, gradient = jax.jit(jsparse.value_and_grad(loss, require_sparse=True))(table, ids)
    expected = jax.jit(jax.value_and_grad(loss))(table, ids)
    assert gradient.capacity <= ids.size
    assert_close(value, expected[0], 1e-5)
    assert_close(gradient, expected[1], 2**-6)  # Repeated ids are summed before or after rounding.
    large = jax.jit(jsparse.value_and_grad(loss)).lower(table_of(dtype)(10**7), ids)
    assert large.compile().memory_analysis().temp_size_in_bytes < 10**5


def make_collection(rows, mesh=None):
    sizes = {"ads": 9, "items": rows, "users": 11}
    configs = {x: TableConfig(size, WIDTH, name=x, sharded=True) for x, size in sizes.items()}
    return TableCollection({x: FeatureConfig(own) for x, own in configs.items()}, mesh=mesh)


def shapes_of(collection):
    tables = jax.eval_shape(collection.init, jax.random.key(0))
    (stack,) = tables.layout
    return jax.tree.map(lambda x: x.update(sharding=stack.sharding), tables)


def test_collection_in_mixed_precision():
    def loss(tables, ids):
        half = jax.tree.map(lambda x: x.astype(BF16), tables)
        collection = make_collection(tables.layout[0].size("items"))
        plain = collection.lookup(half, {"items": ids[0]})["items"]
        return score(plain) + score(collection.lookup(half, {"items": ids + 30})["items"])

    tables = make_collection(HEIGHT).init(jax.random.key(0))
    assert_same_as_jax(loss, tables)
    assert_memory_ignores_the_height(loss, lambda rows: shapes_of(make_collection(rows)))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("is_sharded", [True, False])
def test_one_table_of_a_collection(is_sharded):
    mesh = make_mesh(jax.sharding.AxisType.Explicit) if is_sharded else None

    def loss(tables, ids):
        items = unstack_tables(tables)["items"]
        if is_sharded:
            rows = items.at[ids].get(out_sharding=NamedSharding(mesh, P()))
        else:
            rows = items[ids]
        return score(rows) + score(pooled(items, ids + 30))

    tables = make_collection(HEIGHT, mesh).init(jax.random.key(0))
    assert_same_as_jax(loss, tables)
    gradient = jax.jit(jsparse.grad(loss, require_sparse=True))(tables, jnp.array([[3, 7]]))
    decay = jsparse.train.sgd(0.1, weight_decay=1.0)
    new, _ = jax.jit(lambda t: decay.apply(gradient, decay.init(t), t))(tables)
    old, new = unstack_tables((tables, new))
    changed = {x: np.flatnonzero(np.any(np.asarray(new[x] != old[x]), 1)).tolist() for x in old}
    assert changed == {"ads": [], "items": [3, 7, 33, 37], "users": []}
    assert_memory_ignores_the_height(loss, lambda rows: shapes_of(make_collection(rows, mesh)))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_whole_table_of_a_collection_is_not_sparse(is_sharded):
    def loss(tables):
        return (unstack_tables(tables)["ads"] ** 2).sum()

    mesh = make_mesh(jax.sharding.AxisType.Explicit) if is_sharded else None
    tables = make_collection(HEIGHT, mesh).init(jax.random.key(0))
    with pytest.raises(ValueError, match="required to be sparse"):
        jsparse.grad(loss, require_sparse=True)(tables)
    gradient = jax.tree.map(dense_of, jax.jit(jsparse.grad(loss))(tables), is_leaf=is_slices)
    (stack,) = tables.layout
    gradient = jax.device_put(jax.tree.map(F32, gradient), stack.sharding)
    actual, ads = unstack_tables(gradient), unstack_tables(tables)["ads"]
    assert_close(actual["ads"], 2 * ads)
    assert not np.any(actual["items"])


@pytest.mark.parametrize(
    "loss",
    [
        lambda t: score(t[1:]),
        lambda t: score(t[:30][IDS]) + score(jax.jit(lambda t: t[:90_000])(t)),
        lambda t: (lambda part: score(jnp.take(part, IDS, axis=0)) + score(part))(t[10:40]),
        lambda t: score(jnp.tanh(t[10:40])[IDS]),
        lambda t: score(jax.jit(lambda t: 2 * t)(t)[1:]),
    ],
)
def test_required_sparsity_refuses_a_slice_as_large_as_a_table(loss):
    table = table_of(F32)(100_000)
    with pytest.raises(ValueError, match=r"as large as a table.*test_deferral.py"):
        jax.eval_shape(jsparse.grad(loss, require_sparse=True), table)


def test_required_sparsity_allows_a_few_leading_rows():
    grad = jsparse.grad(lambda t: score(t[:3] + t[IDS[0]]), require_sparse=True)
    assert jax.eval_shape(grad, table_of(F32)(HEIGHT)).capacity == 6

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import jsparse
from jsparse import SparseTensor, train
from jsparse.kernels.shared import kernel

from helpers import assert_close, messy_tensor, random_values
from lowering import lowered_for_tpu

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")

HEIGHT, WIDTH, BAGS, LENGTH, STEPS = 64, 8, 16, 3, 10
OPTIMIZERS = {
    "adagrad": train.adagrad(0.1),
    "ftrl": train.ftrl(0.1, l1=0.01),
    "adam": train.adam(0.01, eps=1e-3),
}
# A mesh's shape, then the table's spec and the batch's axes.
PLACEMENTS = {
    "1 device": ((1,), P("x", None), "x"),
    "2 devices": ((2,), P("x", None), None),
    "4 devices": ((4,), P("x", None), "x"),
    "8 devices": ((8,), P("x", None), "x"),
    "2 x 2": ((2, 2), P("x", None), "y"),
    "2 x 2, rows on both": ((2, 2), P(("x", "y"), None), ("x", "y")),
    "2 x 2, rows and columns": ((2, 2), P("x", "y"), "y"),
    "columns": ((4,), P(None, "x"), "x"),
    "replicated": ((4,), P(), "x"),
}


def make_mesh(shape, kind=AxisType.Explicit):
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape))


def place(tree, mesh, spec):
    return jax.device_put(tree, NamedSharding(mesh, spec))


def loss_fn(params, bags, labels):
    pooled = jsparse.embedding_lookup_sparse(params["table"], bags, combiner="mean")
    return ((pooled @ params["w"] - labels) ** 2).mean()


def make_step(opt, loss_fn=loss_fn):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, *batch):
        loss, grads = jsparse.value_and_grad(loss_fn)(params, *batch)
        params, state = opt.apply(grads, state, params)
        return params, state, loss

    return step


def problem():
    """With padding, empty bags, a hot id, and one batch whose ids all lie in the first shard."""
    rng = np.random.default_rng(0)
    ids = rng.integers(-8, HEIGHT, (STEPS, BAGS, LENGTH))
    ids[:, ::2, 0], ids[:, 5], ids[3] = 41, -1, ids[3] % 4
    labels = random_values(rng, (STEPS, BAGS))
    params = {"table": random_values(rng, (HEIGHT, WIDTH)), "w": random_values(rng, WIDTH)}
    return params, list(zip(map(SparseTensor.from_padded, ids), labels, strict=True))


def run_steps(opt, mesh=None, table_spec=None, batch_axes=None, loss_fn=loss_fn):
    params, batches = problem()
    if mesh is not None:
        params = {
            "table": place(params["table"], mesh, table_spec),
            "w": place(params["w"], mesh, P()),
        }
        batches = place(batches, mesh, P(batch_axes))
    state, step = opt.init(params), make_step(opt, loss_fn)
    for batch in batches:
        params, state, loss = jax.block_until_ready(step(params, state, *batch))
    return params, state, loss


@functools.cache
def on_one_device(opt, loss_fn=loss_fn):
    with jsparse.use_implementation("xla"):
        return run_steps(opt, loss_fn=loss_fn)


def check_steps(opt, placement, loss_fn=loss_fn):
    shape, table_spec, batch_axes = PLACEMENTS[placement]
    expected, mesh = on_one_device(opt, loss_fn), make_mesh(shape)
    with jax.set_mesh(mesh):
        params, state, loss = run_steps(opt, mesh, table_spec, batch_axes, loss_fn)
    assert_close((params, state, loss), expected)
    for array in (params["table"], *(slot["table"] for slot in state.slots.values())):
        spec = P(*table_spec[: array.ndim])
        assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("placement", list(PLACEMENTS)[:5])
def test_ten_steps_equal_one_device(name, placement):
    check_steps(OPTIMIZERS[name], placement)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("placement", list(PLACEMENTS)[4:])
def test_placements_on_each_back_end(placement, implementation):
    check_steps(OPTIMIZERS["adagrad"], placement)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("placement", ["4 devices", "2 x 2, rows and columns"])
def test_rule_that_sees_whole_rows(placement, implementation):
    check_steps(train.rowwise_adagrad(0.1, weight_decay=0.1), placement)


@pytest.mark.sweep(2)
def test_the_mesh_need_not_be_set(implementation):
    opt = OPTIMIZERS["adagrad"]
    assert_close(run_steps(opt, make_mesh((4,)), P("x", None), "x"), on_one_device(opt))


def loss_of_other_lookups(params, bags, labels):
    table, ids = params["table"], bags.values.reshape(BAGS, LENGTH)
    weights = jnp.cos(bags.values.astype(float))
    rows = jsparse.embedding_lookup(table, ids, max_norm=2.0).sum(axis=1)
    rows += jsparse.safe_embedding_lookup_sparse(table, bags, weights, "sqrtn", default_id=3)
    rows += jsparse.sparse_segment_mean(table, bags.values, bags.indices[:, 0], BAGS)
    return ((rows @ params["w"] - labels) ** 2).mean()


@pytest.mark.sweep(3)
@pytest.mark.parametrize("placement", ["4 devices", "2 x 2", "2 x 2, rows and columns"])
def test_other_lookups(placement):
    check_steps(OPTIMIZERS["adagrad"], placement, loss_of_other_lookups)


def loss_under_vmap(params, bags, labels):
    def one(ids):
        bag = SparseTensor.from_padded(ids[None])
        pooled = jsparse.embedding_lookup_sparse(params["table"], bag)[0]
        return pooled + jsparse.embedding_lookup(params["table"], ids[0])

    return ((jax.vmap(one)(bags.values.reshape(BAGS, LENGTH)) @ params["w"] - labels) ** 2).mean()


@pytest.mark.sweep(2)
@pytest.mark.parametrize("placement", ["2 devices", "2 x 2"])
def test_lookups_under_vmap(placement):
    check_steps(OPTIMIZERS["adagrad"], placement, loss_under_vmap)


def test_automatic_axes_are_right_and_say_so_once(monkeypatch):
    monkeypatch.delenv("JSPARSE_IMPLEMENTATION", raising=False)  # XLA's kernels need no warning.
    opt, mesh = OPTIMIZERS["adagrad"], make_mesh((4,), AxisType.Auto)
    kernel._warn_of_automatic_axes.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(run_steps(opt, mesh, P("x", None), "x"), on_one_device(opt))
    (warning,) = (str(x.message) for x in caught if x.category is RuntimeWarning)
    assert "AxisType.Explicit" in warning


@pytest.mark.sweep(3)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(("reduction", "scale"), [("mean", 1), ("sum", 1 / 4)])
def test_data_parallel_in_shard_map(check_vma, reduction, scale):
    opt, mesh = OPTIMIZERS["adagrad"], make_mesh((4,))
    params, batches = problem()
    specs = (P(), P(), P("x"), P("x"))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)
    def step(params, state, ids, labels):
        bags = SparseTensor.from_padded(ids)
        grads = jsparse.grad(lambda params: scale * loss_fn(params, bags, labels))(params)
        grads = train.all_reduce_gradients(grads, "x", reduction)
        assert grads["table"].capacity == BAGS * LENGTH
        return opt.apply(grads, state, params)

    params = place(params, mesh, P())
    state = opt.init(params)
    for bags, labels in batches:
        batch = place((bags.values.reshape(BAGS, LENGTH), labels), mesh, P("x"))
        params, state = jax.block_until_ready(step(params, state, *batch))
    assert_close((params, state), on_one_device(opt)[:2])


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("entries", "dense"), [("x", P()), (None, P(None, "x")), ("y", P(None, "x")), ("x", P("x"))]
)
@pytest.mark.parametrize("prepared", [False, True])
def test_matmul_and_its_gradients(entries, dense, prepared, rng):
    a, x = messy_tensor(rng, (6, 10), entries=21), random_values(rng, (10, 4))
    a, mesh = jsparse.prepare(a) if prepared else a, make_mesh((2, 2))

    @jax.jit
    def product_and_gradients(a, x):
        product, pullback = jax.vjp(lambda values, x: a.with_values(values) @ x, a.values, x)
        return product, pullback(jnp.sin(product))

    specs = jax.tree.map(lambda leaf: P(entries) if len(leaf) == a.capacity else P(), a)
    with jax.set_mesh(mesh):
        result = product_and_gradients(jax.device_put(a, specs), place(x, mesh, dense))
    assert_close(result, product_and_gradients(a, x))
    assert result[0].sharding.shard_shape((6, 4))[1] == (2 if dense == P(None, "x") else 4)


def abstract_step_arguments(opt, mesh, height):
    def shaped(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    params = {"table": shaped((height, WIDTH), np.float32, "x"), "w": shaped((WIDTH,), np.float32)}
    bags = jax.tree.map(lambda x: shaped(x.shape, x.dtype, "x"), problem()[1][0][0])
    return params, jax.eval_shape(opt.init, params), bags, shaped((BAGS,), np.float32, "x")


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sharded_step_lowers_for_tpu(name):
    opt, mesh = OPTIMIZERS[name], make_mesh((8,))
    with jax.set_mesh(mesh):
        arguments = abstract_step_arguments(opt, mesh, 2**30)
        assert "all_reduce" in lowered_for_tpu(make_step(opt), *arguments, has_own_products=True)


def test_table_is_made_shard_by_shard():
    normal, key = jax.nn.initializers.normal(), jax.random.key(1)
    sharding = NamedSharding(make_mesh((8,)), P("x", None))
    table = train.init_table(normal, key, (HEIGHT, WIDTH), sharding)
    assert table.sharding == sharding
    assert_close(table, normal(key, (HEIGHT, WIDTH)))
    traced = jax.jit(lambda key: train.init_table(normal, key, (HEIGHT, WIDTH), sharding))
    assert_close(traced(key), table)
    assert f"[{HEIGHT},{WIDTH}]" not in traced.lower(key).compile().as_text()


@pytest.mark.parametrize("num_rows", [0, 1, 2, 10, 1000, 4099, 100_003])
def test_interleave_is_a_permutation(num_rows):
    ids = np.arange(-2, num_rows + 2)
    rows = np.asarray(jax.jit(train.interleave, static_argnums=1)(ids, num_rows))
    np.testing.assert_array_equal(np.sort(rows), ids)
    np.testing.assert_array_equal(rows[[0, 1, -2, -1]], ids[[0, 1, -2, -1]])


@pytest.mark.sweep(3)
@pytest.mark.parametrize("shards", [2, 3, 8, 24])
def test_interleave_spreads_frequent_ids(shards):
    num_rows = 1_200_000
    rows = np.asarray(train.interleave(np.arange(40 * shards), num_rows))
    assert np.ptp(np.bincount(rows // (num_rows // shards), minlength=shards)) <= 4


def test_interleaved_rows_never_move():
    """Stored tables depend on them."""
    rows = train.interleave([1, 2, 4097, 10**8 - 1], 10**8)
    assert rows.tolist() == [49_999_872, 24_999_936, 49_999_873, 10**8 - 1]

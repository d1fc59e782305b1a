import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P

import jsparse
from jsparse.io import as_keys
from jsparse.tables import (
    FeatureConfig,
    KeyIndex,
    TableCollection,
    TableConfig,
    grow,
    stack_tables,
    unstack_tables,
)

from compilations import count_compilations
from helpers import assert_close
from lowering import lowered_for_tpu
from tables.key_cases import (
    KEY,
    make_batch,
    make_collection,
    make_step,
    start,
    train,
    weights_by_key,
)


def make_mesh(size):
    return jax.make_mesh((size,), ("x",), (jax.sharding.AxisType.Explicit,))


def one_table(capacity, width=4, optimizer=None, **options):
    config = TableConfig(capacity, width, name="t", keyed=True, **options)
    return TableCollection({"id": FeatureConfig(config)}, optimizer)


def first_weights(name, ids):
    """What a key starts with, as a new collection with room for all shows it."""
    collection, feature = make_collection(), {"users": "user", "items": "bought"}[name]
    index, tables, state = start(collection)
    weights = {}
    for part in np.resize(ids, (-(-len(ids) // 16), 16)):
        training = collection.assign(index, {feature: as_keys(part)}, tables, state)[1:]
        weights |= weights_by_key(collection, training, name)
    return weights


@pytest.mark.sweep(2)
def test_training_equals_adagrad_on_a_dict(rng, implementation):
    collection = make_collection()
    step, training = make_step(collection), start(collection)
    batches, raws = zip(*(make_batch(rng, 40) for _ in range(12)), strict=True)
    fresh = first_weights("items", np.unique([[x["bought"], x["recent"]] for x in raws])[::-1])
    held, returns, gone = {}, 0, set()
    for batch, raw in zip(batches, raws, strict=True):
        training, _ = step(training, batch)
        bags = [bag[bag != -1].tolist() for bag in (*raw["bought"], *raw["recent"][:, :1])]
        for key in {key for bag in bags for key in bag} - held.keys():
            held[key], returns = (fresh[key], 0.1), returns + (key in gone)
        grads = {}
        for bag in bags:
            for key in bag:
                grads[key] = grads.get(key, 0) + 2 * (sum(held[x][0] for x in bag) - 1)
        for key, grad in grads.items():
            squares = held[key][1] + grad**2
            held[key] = (held[key][0] - 0.5 * grad / (np.sqrt(squares) + 1e-7), squares)
        actual = weights_by_key(collection, training, "items")
        assert grads.keys() <= actual.keys() <= held.keys()
        gone |= held.keys() - actual.keys()
        held = {key: held[key] for key in actual}
        assert_close(actual, {key: np.float32(x[0]) for key, x in held.items()})
    assert returns > 5


def test_evaluation_admits_nothing_and_reads_strangers_as_padding():
    collection = one_table(4, initializer=jax.nn.initializers.ones, optimizer=jsparse.train.sgd(1))
    index, tables, state = start(collection)
    _, index, tables, _ = collection.assign(index, {"id": as_keys([2**40])}, tables, state)
    ids = collection.find(index, {"id": as_keys([[2**40, 7], [7, 2**41]])})
    assert collection.lookup(tables, ids)["id"].tolist() == [[1] * 4, [0] * 4]
    assert ids["id"].rows.tolist() == [[0, -1], [-1, -1]]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (7, "bfloat16"), (64, "float16")])
def test_first_weights_follow_the_initialiser_on_both_kernels(width, dtype):
    def by_column(key, shape, dtype):
        normal = jax.random.normal(key, shape)
        return (normal + 3 * jnp.arange(shape[1], dtype=np.float32)[None]).astype(dtype)

    collection = one_table(2000, width, jsparse.train.sgd(1), initializer=by_column, dtype=dtype)
    index, tables, state = start(collection)
    keys, results = {"id": as_keys(np.arange(2000) << 32)}, []
    for kernels in ["xla", None]:
        with jsparse.use_implementation(kernels):
            results.append(unstack_tables(collection.assign(index, keys, tables, state)[2])["t"])
    np.testing.assert_array_equal(*results)
    noise = np.asarray(results[0], float) - 3 * np.arange(width)
    assert abs(noise.mean(0)).max() < 0.3 and abs(noise.std(0) - 1).max() < 0.2
    assert len(np.unique(noise, axis=0)) > (1995 if width > 1 else 250)


OPTIMIZERS = {
    "lazy Adam": jsparse.train.lazy(optax.chain(optax.clip(1.0), optax.adam(0.1))),
    "state from the weights": optax.chain(jsparse.train.ftrl(0.1), jsparse.train.ema(0.5)),
    "row-wise, decay caught up": jsparse.train.rowwise_adagrad(
        0.1, weight_decay=0.5, catch_up_decay=True
    ),
    "few sums": jsparse.train.multi_steps(jsparse.train.adagrad(0.1), 2, capacity=2),
    "all sums": jsparse.train.multi_steps(jsparse.train.adagrad(0.1), 2, capacity=None),
}


@pytest.mark.sweep(4)
@pytest.mark.promotes
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_row_keeps_nothing_of_its_former_key(name):
    """Two runs differ only in what the keys that are evicted learn."""
    collection, tx = one_table(3), OPTIMIZERS[name]

    @jax.jit
    def step(index, params, state, keys, target):
        ids, index, params, state = collection.assign(index, keys, params, state, optimizer=tx)
        grads = jsparse.grad(
            lambda p: (
                ((collection.lookup(p["tables"], ids)["id"] - target) ** 2).sum()
                + (p["other"] ** 2).sum()
            )
        )(params)
        updates, state = tx.update(grads, state, params)
        return index, optax.apply_updates(params, updates), state

    def run(first_target):
        params = {"tables": collection.init(KEY), "other": jnp.ones((2, 4))}
        training = collection.init_index(KEY), params, tx.init(params)
        for _ in range(3):
            training = step(*training, {"id": as_keys([1, 2, -1])}, first_target)
        training = (
            step(*training, {"id": as_keys([-1] * 3)}, 0.0) if "sums" not in name else training
        )
        index, params, state = training
        keys = {"id": as_keys([7, 8, 9])}
        return collection.assign(index, keys, params, state, optimizer=tx)[2:], params

    (renewed, before), (other, other_before) = run(5.0), run(-5.0)
    assert not np.allclose(*(unstack_tables(x)["tables"]["t"] for x in (before, other_before)))
    if name == "all sums":  # A sum whose id is -1 is never read.
        assert unstack_tables(renewed[1].acc_ids)["tables"]["t"].tolist() == [-1] * 3
        renewed, other = ((x[0], x[1]._replace(acc_grads=None)) for x in (renewed, other))
    jax.tree.map(np.testing.assert_array_equal, renewed, other)
    assert_close(renewed[0]["other"], before["other"])
    if "decay" in name:
        assert unstack_tables(renewed[1].slots["last_step"])["tables"]["t"].tolist() == [4] * 3


def test_a_table_as_tall_as_the_pool_is_renewed():
    collection = one_table(256, optimizer=jsparse.train.adagrad(0.1))
    index, tables, state = start(collection)
    state = jax.tree.map(lambda x: x + 1, state)
    state = collection.assign(index, {"id": as_keys([5])}, tables, state)[3]
    (squares,) = unstack_tables(state)["t"].slots.values()
    assert_close(squares[:2, 0], np.float32([0.1, 1.1]))


@pytest.mark.sweep(2)
def test_the_step_works_in_place_and_lowers_for_a_tpu(rng, implementation):
    collection = make_collection(10**6, admit_after=2)
    arguments = jax.eval_shape(functools.partial(start, collection)), make_batch(rng, 9)[0]
    step = make_step(collection)
    memory = step.lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**6
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1000
    assert jsparse.explain(step, *arguments)
    if implementation == "xla":
        lowered_for_tpu(step, *arguments, loops_follow_data=True)


@pytest.fixture(scope="module")
def batches():
    rng = np.random.default_rng(0)
    return [make_batch(rng, 23)[0] for _ in range(8)]


@pytest.mark.slow
def test_a_mesh_trains_as_one_device_and_fills_every_row(batches):
    """23 rows do not divide, and 23 keys fill them."""
    mesh, whole = make_mesh(4), make_collection(23, evict=None)
    expected, losses = train(make_step(whole), start(whole), batches * 2)
    with jax.set_mesh(mesh):
        sharded = make_collection(23, mesh=mesh, evict=None)
        placed = jax.device_put(batches * 2, NamedSharding(mesh, P("x")))
        actual = start(sharded)
        with count_compilations() as compilations:
            actual, own_losses = train(make_step(sharded), actual, placed)
        assert len(compilations) == 1
        weights = weights_by_key(sharded, actual, "items")
    assert_close(np.float32(own_losses), np.float32(losses))
    assert list(weights) == list(weights_by_key(whole, expected, "items")) and len(weights) == 23
    assert_close(weights, weights_by_key(whole, expected, "items"))
    assert actual[0]["items"].chains.entries.addressable_shards[0].data.shape == (6, 4)


@pytest.mark.slow
def test_a_checkpoint_resumes_and_loads_larger_and_elsewhere(rng, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    options, batches = (
        {"admit_after": 2, "evict": "lfu"},
        [make_batch(rng, 40)[0] for _ in range(24)],
    )
    collection = make_collection(18, mesh=make_mesh(4), **options)
    step = make_step(collection)
    training, _ = train(step, start(collection), batches[:16])
    assert training[0]["items"].evictions > 4
    saved = weights_by_key(collection, training, "items")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", unstack_tables(training))

    def restored(collection):
        like = jax.eval_shape(functools.partial(start, collection))
        with ocp.StandardCheckpointer() as checkpointer:
            tree = checkpointer.restore(tmp_path / "step", unstack_tables(like), strict=False)
        return stack_tables(tree, like)

    ends = [train(step, x, batches[16:]) for x in (training, restored(collection))]
    jax.tree.map(np.testing.assert_array_equal, *map(unstack_tables, ends))
    keys = {"bought": as_keys(list(saved))}
    for other in [
        make_collection(18, **options),
        make_collection(50, mesh=make_mesh(2), **options),
    ]:
        index, tables, _ = restored(other)
        rows = other.lookup(tables, other.find(index, keys))["bought"]
        np.testing.assert_array_equal(rows, list(saved.values()))


@pytest.mark.slow
def test_growing_keeps_keys_rows_and_state(batches):
    small, large = make_collection(), make_collection(40, mesh=make_mesh(2), plain_rows=9)
    training, _ = train(make_step(small), start(small), batches)
    new = start(large)
    grown = grow(training, new)
    assert_close(grow(jax.device_get(unstack_tables(training)), new), grown, 0)
    assert_close(*(weights_by_key(*x, "items") for x in [(large, grown), (small, training)]), 0)
    old, new, grown = (jax.device_get(unstack_tables(x[1:])) for x in (training, new, grown))
    np.testing.assert_array_equal(grown[0]["days"][:9], [*old[0]["days"], *new[0]["days"][5:9]])
    (squares,), (old_squares,) = (x[1]["days"].slots.values() for x in (grown, old))
    np.testing.assert_array_equal(squares[:9], [*old_squares, *np.full((4, 6), 0.1, np.float32)])
    assert grown[1]["days"].count == len(batches)
    with pytest.raises(ValueError, match="only the number of rows may grow"):
        grow(jnp.zeros((3, 2)), jnp.zeros((4, 3)))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("shards", [2, None])
def test_pretrained_rows_come_in_and_go_out(rng, shards):
    collection = make_collection(5, mesh=shards and make_mesh(shards), admit_after=9, evict=None)
    (index, *training), rows = start(collection), rng.random((5, 6), np.float32)
    words = as_keys(["a", "b", "c", "d", "e", "f"])
    index, *training = collection.write_keyed(index, "users", words[:3], -rows[:3], *training)
    index, *training = collection.write_keyed(index, "users", words[1:4], rows[1:4], *training)
    keys, weights = collection.read_keyed(index, "users", training[0])
    assert_close((keys, weights), (words[:4], np.vstack([-rows[:1], rows[1:4]])), 0)
    with pytest.raises(ValueError, match="no room for 1 of the 3 keys"):
        collection.write_keyed(index, "users", words[3:], rows[:3], *training)


def test_flax_serialises_the_index(batches):
    serialization = pytest.importorskip("flax.serialization")
    collection = make_collection()
    index, tables, state = start(collection)
    changed = collection.assign(index, batches[0], tables, state)[1]
    assert_close(serialization.from_bytes(index, serialization.to_bytes(changed)), changed, 0)


def test_errors():
    collection = one_table(4, optimizer=jsparse.train.adagrad(0.1))
    (index, tables, state), keys = start(collection), {"id": as_keys([1, 2])}
    with pytest.raises(TypeError, match=r"its table is keyed. Pass what `assign`"):
        collection.lookup(tables, keys)
    with pytest.raises(TypeError, match=r"`keys\['id'\]` is int32\[2\].*as_keys"):
        collection.assign(index, {"id": jnp.array([1, 2])}, tables, state)
    with pytest.raises(TypeError, match="pass it as `optimizer`"):
        collection.assign(index, keys, {"tables": tables}, state)
    with pytest.raises(ValueError, match="not what the optimiser's `init` makes"):
        collection.assign(index, keys, tables, state, optimizer=optax.adam(0.1))
    with pytest.raises(ValueError, match="TableKeys of this collection"):
        one_table(5).find(index, keys)
    with pytest.raises(ValueError, match="KeyIndex with a capacity of 4"):
        TableConfig(4, 2, name="t", keyed=KeyIndex(5))
    with pytest.raises(ValueError, match=r"must have \(2, 4\)"):
        collection.write_keyed(index, "t", keys["id"], np.zeros((2, 3)), tables)

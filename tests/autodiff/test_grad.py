import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jsparse
from jsparse import IndexedSlices, SparseTensor
from jsparse._core.slices import is_slices

from helpers import assert_close, messy_tensor, random_values

HEIGHT, WIDTH = 101, 4
GOOD_IDS = np.array([[1, 2, 2], [4, 1, HEIGHT - 1]], np.int32)
BAD_IDS = np.array([[-1, -HEIGHT, -HEIGHT - 5], [HEIGHT, HEIGHT + 7, 3]], np.int32)


@pytest.fixture
def table(rng):
    return jnp.asarray(random_values(rng, (HEIGHT, WIDTH)))


def score(x):
    return jnp.sin(1.3 * x.astype(np.float32)).sum()


def loop(body, xs):
    return lax.scan(lambda total, x: (0.5 * total + body(x), None), 0.0, xs)[0]


def data_parallel(function, **options):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"), **options)


def pooled(table, ids):
    bags = SparseTensor.from_padded(ids.reshape(-1, ids.shape[-1]))
    return jsparse.embedding_lookup_sparse(table, bags, jnp.linspace(0.5, 2, ids.size))


doubled = jax.custom_vjp(lambda t, i: t[i])
doubled.defvjp(
    lambda t, i: (t[i], i), lambda i, g: (jnp.zeros((HEIGHT, WIDTH)).at[i].add(2 * g), None)
)
tripled = jax.custom_jvp(lambda t, i: t[i])
tripled.defjvp(lambda primals, tangents: (primals[0][primals[1]], 3 * tangents[0][primals[1]]))

SPARSE_LOSSES = {
    "twice": lambda t, i: score(t[i]) * score(jnp.take(t, i[0], axis=0, mode="clip")),
    "take": lambda t, i: score(jnp.take(t, i, axis=0, fill_value=0)),
    "scalar and static ids": lambda t, i: score(t[i[1, 0]]) + score(t[2:9:3]),
    "computed ids": lambda t, i: score(t[7 * jnp.argmax(t[i], -1)]),
    "scaled": lambda t, i: score((-2.0 * t / 3.0)[i]),
    "reshaped rows": lambda t, i: score(t.reshape(HEIGHT, 2, 2)[i]),
    "frozen": lambda t, i: score(lax.stop_gradient(t)[i]),
    "jit": lambda t, i: jax.jit(lambda t: score(t[i]))(t),
    "vmap": lambda t, i: score(jax.vmap(jax.vmap(lambda j: t[j]))(i)),
    "nested scan": lambda t, i: loop(lambda j: loop(lambda k: score(t[k]), j), i),
    "remat in scan": lambda t, i: loop(jax.checkpoint(lambda j: score(t[j])), i),
    "cond": lambda t, i: lax.cond(i[0, 0] > 0, lambda: score(t[i]), lambda: score(t[i[0]])),
    "custom derivatives": lambda t, i: score(doubled(t, i)) + score(tripled(t, i)),
    "shard_map": lambda t, i: score(data_parallel(lambda t, i: t[i])(t, i)),
    "unchecked shard_map": lambda t, i: score(
        data_parallel(lambda t, i: t[i], check_vma=False)(t, i)
    ),
    "lookup": lambda t, i: score(jsparse.embedding_lookup(t, i, max_norm=1.5)),
    "pooled": lambda t, i: score(pooled(t, i)),
    "pooled in vmap": lambda t, i: score(jax.vmap(pooled, (None, 0))(t, i)),
    "pooled in scan": lambda t, i: loop(lambda j: score(pooled(t, j)), i) + score(t[i]),
    "pooled in remat": lambda t, i: score(jax.checkpoint(pooled)(t, i)),
    "pooled in cond": lambda t, i: lax.cond(
        i[0, 0] > 0, lambda: score(pooled(t, i)), lambda: score(t[i[0]])
    ),
    "pooled in shard_map": lambda t, i: score(data_parallel(pooled)(t, i)),
}
DENSE_LOSSES = {
    "tied": lambda t, i: score(0.1 * t[i] @ t.T),
    "tied in cond": lambda t, i: lax.cond(i[0, 0] > 0, lambda: score(t[i]), lambda: score(t)),
    "penalty": lambda t, i: score(pooled(t, i)) + (t * t).sum(),
    "part of a row": lambda t, i: score(t[i, :2]),
    "changed before the lookup": lambda t, i: score(t.at[0].set(0.0)[i]),
    "changed in a loop": lambda t, i: lax.scan(lambda t, j: (t * t, score(t[j])), t, i)[1].sum(),
}


def check_against_jax(loss, params, num_sparse, tolerance=1e-4, **options):
    ours = jax.jit(jsparse.value_and_grad(loss, **options))
    theirs = jax.jit(jax.value_and_grad(loss, **options))
    for ids in (GOOD_IDS, BAD_IDS):
        result = ours(params, ids)
        assert sum(map(is_slices, jax.tree.leaves(result, is_slices))) == num_sparse
        assert_close(result, theirs(params, ids), tolerance)


@pytest.mark.parametrize("name", SPARSE_LOSSES)
def test_lookups_give_slices(name, table):
    check_against_jax(SPARSE_LOSSES[name], table, 1)


@pytest.mark.parametrize("name", DENSE_LOSSES)
def test_other_uses_give_the_dense_gradient(name, table):
    check_against_jax(DENSE_LOSSES[name], table, 0)


def test_vector_table(table):
    check_against_jax(lambda t, i: score(t[i]) + score(pooled(t, i)), table[:, 0], 1)


def test_table_cast_before_the_lookup(table):
    check_against_jax(lambda t, i: score(t.astype(jnp.bfloat16)[i]), table, 1, tolerance=2e-2)


def test_aux_and_mixed_leaves(table):
    def loss(params, ids):
        return score(params[0][ids] @ params[1]), {"rows": params[0][ids]}

    check_against_jax(loss, (table, table[:WIDTH]), 1, has_aux=True)


def test_outside_jit_python_may_branch_on_values(table):
    def loss(a, mode, b):
        sign = 1 if a[0, 0] > 0 else -1
        return sign * score(a[GOOD_IDS]) * score(b), mode

    (value, mode), grads = jsparse.value_and_grad(loss, (0, 2), True)(table, "eager", table[0])
    expected = jax.value_and_grad(lambda a, b: loss(a, "", b)[0], (0, 1))(table, table[0])
    assert mode == "eager" and is_slices(grads[0])
    assert_close((value, grads), expected)


@pytest.mark.promotes
def test_linen_embed():
    linen = pytest.importorskip("flax.linen")
    embed = linen.Embed(HEIGHT, WIDTH, dtype=jnp.bfloat16)
    params = embed.init(jax.random.key(0), GOOD_IDS)
    check_against_jax(lambda p, i: score(jnp.nan_to_num(embed.apply(p, i))), params, 1, 2e-2)


@pytest.mark.promotes
def test_nnx_embed():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    graph, state = nnx.split(nnx.Embed(HEIGHT, WIDTH, rngs=nnx.Rngs(0)))
    check_against_jax(lambda p, i: score(jnp.nan_to_num(nnx.merge(graph, p)(i))), state, 1)


def test_equinox_embedding(table):
    equinox = pytest.importorskip("equinox")
    model = equinox.nn.Embedding(weight=table)
    check_against_jax(lambda m, i: score(jax.vmap(jax.vmap(m))(i)), model, 1)


def test_pooled_gradient_stays_factored(table):
    gradient = jsparse.grad(lambda t: score(pooled(t, jnp.asarray(GOOD_IDS))))(table)
    assert max(x.size for x in jax.tree.leaves(gradient)) == len(GOOD_IDS) * WIDTH
    assert gradient.values.shape == (GOOD_IDS.size, WIDTH)


def test_gradient_of_a_sparse_gradient(table):
    def norm(grad):
        return lambda t: score(jsparse.to_dense(g) if is_slices(g := grad(t)) else g)

    def loss(t):
        return score(pooled(t, jnp.asarray(GOOD_IDS)))

    ours, theirs = (jax.jit(jax.grad(norm(grad(loss)))) for grad in (jsparse.grad, jax.grad))
    assert_close(ours(table), theirs(table), 1e-4)


def test_sparse_tensor_gets_the_gradient_of_its_values(rng):
    a, x = messy_tensor(rng, (3, 5)), random_values(rng, (5, 2))
    gradient = jsparse.grad(lambda a: score(a @ x))(a)
    assert isinstance(gradient, SparseTensor)
    assert_close(gradient.values, jax.grad(lambda v: score(a.with_values(v) @ x))(a.values))


@pytest.mark.parametrize("required", [True, {"table": True, "w": False}, lambda p: True])
def test_required_sparsity_names_the_operation(required, table):
    def loss(params):
        return score(params["table"][GOOD_IDS] @ params["w"]) + jnp.tanh(params["table"]).sum()

    with pytest.raises(ValueError, match=r"\['table'\] is required to be sparse.*test_grad.py"):
        jsparse.grad(loss, require_sparse=required)({"table": table, "w": table[0]})


def test_required_sparsity_passes_for_lookups(table):
    def loss(params):
        return score(params["table"][GOOD_IDS] @ params["w"])

    grad = jsparse.grad(loss, require_sparse={"table": True, "w": False})
    assert isinstance(grad({"table": table, "w": table[0]})["table"], IndexedSlices)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jsparse.grad(lambda x: x)(jnp.ones(2)), "must return a real"),
        (lambda: jsparse.grad(lambda x: x.sum())(jnp.ones(2, int)), "Only floats"),
        (lambda: jsparse.grad(lambda x: x.sum(), 1)(jnp.ones(2)), "only 1 positional"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.promotes
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_loss_may_have_side_effects_as_under_jax_grad(dtype):
    def step(grad, table, key, calls):
        noted = {"key": key}

        def loss_fn(table):
            noted["key"], own = jax.random.split(noted["key"])
            rows = jax.nn.relu(table.astype(dtype)[jnp.array([2, 0])])
            noted["best"] = rows.argmax()
            jax.debug.callback(calls.append, rows.sum())
            return (rows * jax.random.uniform(own, (2,))).sum()

        gradient = grad(loss_fn)(table)
        return gradient, noted["best"], jax.random.bits(noted["key"])

    calls = []
    ours, theirs = (
        jax.jit(lambda *x, grad=grad: step(grad, *x, calls))(jnp.arange(3.0), jax.random.key(0))
        for grad in (jsparse.grad, jax.grad)
    )
    jax.effects_barrier()
    assert_close(ours, theirs)
    assert calls == [2, 2]


def test_most_of_a_table_of_positions_counts_as_sparse():
    gradient = jsparse.grad(lambda table: table[:7].sum(), require_sparse=True)(jnp.ones((8, 2)))
    assert gradient.indices.tolist() == [*range(7)]


def test_the_callers_program_has_each_operation_once_and_no_dense_gradient():
    gradient = jsparse.grad(lambda table, ids: jnp.tanh(table[ids]).sum())
    text = str(jax.make_jaxpr(gradient)(jnp.ones((999, 2)), jnp.array([1])))
    assert text.count("tanh") == text.count("f32[999,2]") == 1

"""`explain` names the right line, and says what the compiled step does."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsparse
from jsparse.tables import FeatureConfig, TableCollection, TableConfig

pytestmark = pytest.mark.promotes

HEIGHT = 100_000
TABLE = jax.ShapeDtypeStruct((HEIGHT, 4), np.float32)
TABLE_BYTES = 16 * HEIGHT
IDS = jax.ShapeDtypeStruct((8,), np.int32)
ADAGRAD = jsparse.train.adagrad(0.1)
STATE = jax.eval_shape(ADAGRAD.init, TABLE)


def loss_fn(table, ids):
    return jnp.sin(table[ids]).sum()


def update(table, state, ids, loss=loss_fn):
    return ADAGRAD.apply(jsparse.grad(loss)(table, ids), state, table)


def donating(step, donated=(0, 1)):
    return jax.jit(step, donate_argnums=donated)


def last_line_of(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + len(lines) - 1}: "


def penalised(table, ids):
    loss = loss_fn(table, ids)
    return loss + (table**2).sum()


@jax.jit
def penalised_under_jit(table, ids):
    loss = loss_fn(table, ids)
    return loss + jnp.linalg.norm(table)


def tied(table, ids):
    rows = table[ids]
    return jnp.sin(rows @ table.T).sum()


def normalised(table, ids):
    return loss_fn(table / jnp.linalg.norm(table, axis=1, keepdims=True), ids)


def part_of_row(table, ids):
    return table[ids, :2].sum()


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (penalised, "L2 penalty"),
        (penalised_under_jit, "L2 penalty"),
        (tied, "tied weights"),
        (normalised, "`div` before its lookup"),
        (part_of_row, "parts of rows"),
    ],
)
def test_a_dense_gradient_is_traced_to_its_line_of_the_loss(loss, cause):
    report = jsparse.explain(functools.partial(update, loss=loss), TABLE, STATE, IDS)
    problem, donation = report.problems["table"]
    assert problem.startswith(last_line_of(loss)) and cause in problem
    assert "does not donate table" in donation
    assert report.sparse == report.in_place == {"table": False} and not report


def plain_grad(table, state, ids):
    return ADAGRAD.apply(jax.grad(loss_fn)(table, ids), state, table)


def densifies(table, state, ids):
    grads = jsparse.grad(loss_fn)(table, ids)
    return ADAGRAD.apply(jsparse.to_dense(grads), state, table)


def maps_gradients(table, state, ids):
    grads = jsparse.grad(loss_fn)(table, ids)
    return ADAGRAD.apply(jax.tree.map(lambda p, g: g + 0.1 * p, table, grads), state, table)


def maps_parameters(table, state, ids):
    table, state = update(table, state, ids)
    return jax.tree.map(lambda x: 0.99 * x, table), state


def reads_the_old_table(table, state, ids):
    new = update(table, state, ids)
    return new, table[ids + 1]


def logs_a_norm(table, state, ids):
    table, state = update(table, state, ids)
    return table, state, optax.tree.norm(table)


def logs_a_dense_gradient(table, state, ids):
    grads = jsparse.grad(loss_fn)(table, ids)
    return ADAGRAD.apply(grads, state, table), jsparse.to_dense(grads).max()


def scores_all_rows(table, state, ids):
    table, state = update(table, state, ids)
    return table, state, (table[ids] @ table.T).argmax(axis=1)


def counts_ids(table, state, ids):
    return update(table, state, ids), jnp.zeros(HEIGHT).at[ids].add(1).max()


@pytest.mark.parametrize(
    ("step", "is_sparse", "is_in_place", "cause"),
    [
        (plain_grad, False, False, "taken by jax.grad"),
        (densifies, False, False, "jsparse.to_dense"),
        (maps_gradients, False, False, "jax.tree.map"),
        (maps_parameters, True, False, "jax.tree.map"),
        (logs_a_norm, True, True, "optax runs"),
        (logs_a_dense_gradient, True, True, "jsparse.to_dense"),
        (scores_all_rows, True, True, "works on the whole table"),
        (counts_ids, True, True, "as long as the table"),
    ],
)
def test_table_sized_work_is_traced_to_its_line_of_the_step(step, is_sparse, is_in_place, cause):
    report = jsparse.explain(donating(step), TABLE, STATE, IDS)
    (problem,) = report.problems["table"]
    assert problem.startswith(last_line_of(step)) and cause in problem
    assert (report.sparse["table"], report.in_place["table"]) == (is_sparse, is_in_place)


def copies_nothing(step):
    memory = step.lower(TABLE, STATE, IDS).compile().memory_analysis()
    new = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return new < TABLE_BYTES


def swaps_its_results(table, state, ids):
    return update(table, state, ids)[::-1]


def has_dead_code(table, state, ids):
    jnp.linalg.norm(table)
    table, state = update(table, state, ids)
    return table, state, table[ids]


def loops(table, state, ids):
    return jax.lax.fori_loop(0, ids[0], lambda i, carry: update(*carry, ids + i), (table, state))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (donating(has_dead_code), None),
        (donating(loops), None),
        (donating(update, 0), "does not donate state.slots['accumulator'],"),
        (donating(swaps_its_results), "another result of the same shape"),
        (donating(lambda table, *rest: (update(table, *rest), table)), "both old and new"),
    ],
)
def test_in_place_is_what_the_compiler_counts(step, cause):
    report = jsparse.explain(step, TABLE, STATE, IDS)
    assert copies_nothing(step) == report.in_place["table"] == bool(report) == (cause is None)
    assert cause is None or cause in report.problems["table"][0]


def test_a_read_of_the_old_table_is_named_if_it_costs_a_copy():
    step = donating(reads_the_old_table)
    report = jsparse.explain(step, TABLE, STATE, IDS)
    # XLA of jax 0.12 orders the read before the write by itself.
    assert copies_nothing(step) == report.in_place["table"] == bool(report)
    for problem in report.problems["table"]:
        assert problem.startswith(last_line_of(reads_the_old_table)) and "old table" in problem


def test_work_after_the_compiled_call_is_seen():
    def step(table, state, ids):
        table, state = donating(update)(table, state, ids)
        return 0.99 * table, state

    report = jsparse.explain(step, TABLE, STATE, IDS)
    assert report.problems["table"][0].startswith(last_line_of(step))
    assert not report.in_place["table"]


def test_it_prints_and_neither_runs_nor_consumes(capsys):
    calls = []

    @functools.partial(jax.jit, donate_argnames="table", static_argnames="name")
    def step(name, *, table, ids):
        jax.debug.callback(calls.append, ids, ordered=True)
        return table - jsparse.grad(loss_fn)(table, ids)

    table = jax.device_put(np.ones((100, 4), np.float32))
    assert jsparse.explain(step, "run", table=table, ids=IDS)
    jax.effects_barrier()
    assert not calls and not table.is_deleted()
    assert capsys.readouterr().out == "table: sparse gradient, updated in place\n"


def test_an_optimisers_state_is_no_table_and_a_linear_one_is():
    tx = jsparse.train.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9)))
    tx = optax.chain(jsparse.train.multi_steps(tx, 2, capacity=16), jsparse.train.ema(0.9))

    def step(params, state, ids):
        grads = jsparse.grad(lambda x: loss_fn(x[0], ids) + x[1][ids].sum())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [TABLE, jax.ShapeDtypeStruct((HEIGHT // 2,), np.float32)]
    report = jsparse.explain(step, params, jax.eval_shape(tx.init, params), IDS)
    assert report.sparse == {"params[0]": True, "params[1]": True}
    (problem,) = report.problems["params[1]"]
    assert "does not donate params[1], state" in problem and ".trace[1]" in problem


def test_a_sharded_collection():
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))
    features = {"id": FeatureConfig(TableConfig(HEIGHT, 4, name="items"))}
    collection = TableCollection(features, jsparse.train.sgd(0.1), mesh=mesh)
    tables = jax.eval_shape(collection.init, jax.random.key(0))

    def step(tables, state, ids):
        grads = jsparse.grad(lambda x: jnp.sin(collection.lookup(x, {"id": ids})["id"]).sum())
        return collection.apply(grads(tables), state, tables)

    state = jax.eval_shape(collection.init_state, tables)
    with jax.set_mesh(mesh):
        report = jsparse.explain(donating(step), tables, state, IDS)
    assert report and list(report.in_place.values()) == [True]


def test_a_layer_whose_output_is_indexed_by_a_label_is_no_table():
    def loss(params, ids):
        return jax.nn.log_softmax(params["w"] @ params["table"][ids[0]] + params["b"])[ids[1]]

    def step(params, ids):
        return jax.tree.map(lambda p, g: p - g, params, jsparse.grad(loss)(params, ids))

    params = {"table": TABLE, "w": np.ones((9, 4), np.float32), "b": np.ones(9, np.float32)}
    assert jsparse.explain(step, params, IDS).sparse == {"params['table']": True}


def test_a_variable_that_two_layers_share_is_one_tied_table():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    import jsparse.nnx

    def build():
        model = nnx.Dict({x: nnx.Embed(HEIGHT, 4, rngs=nnx.Rngs(0)) for x in "abc"})
        model.b.embedding = model.a.embedding
        return model, nnx.Optimizer(model, ADAGRAD, wrt=nnx.Param)

    def loss(model, ids):
        return jnp.sin(model.b.attend(model.a(ids) + model.c(ids))).sum()

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids):
        optimizer.update(model, jsparse.nnx.grad(loss)(model, ids))

    report = jsparse.explain(step, *nnx.eval_shape(build), IDS)
    assert report.in_place == {"model.a.embedding": False, "model.c.embedding": True}
    (problem,) = report.problems["model.a.embedding"]
    assert problem.startswith(last_line_of(loss)) and "tied weights" in problem


def test_arithmetic_on_the_ids_fails_with_its_line():
    def step(table, ids):
        return jax.tree.map(lambda g: g / 2, jsparse.grad(loss_fn)(table, ids))

    with pytest.raises(TypeError) as error:
        jsparse.explain(step, TABLE, IDS)
    note = error.value.__notes__[-1]
    assert note.startswith(last_line_of(step)) and "is_leaf" in note


def test_a_step_without_a_table_cannot_pass():
    with pytest.raises(ValueError, match="has no table"):
        jsparse.explain(loss_fn, TABLE, IDS)

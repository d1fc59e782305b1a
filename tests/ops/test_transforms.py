"""Every public op under `jit`, `vmap`, both derivative modes and lowering for a TPU."""

import functools

import jax
import numpy as np
import pytest

import jsparse
from jsparse import ops

from helpers import assert_close, messy_tensor, random_values
from transforms import check_transforms

# Types, and the one op that makes strings.
NOT_TRACED = {"Candidates", "Unigrams", "cross"}


def matrix(rng):
    return messy_tensor(rng, (4, 5))


def bags(rng):
    return messy_tensor(rng, (4, 5), dtype=np.int32)


def reals(*shape):
    return lambda rng: random_values(rng, shape)


def far_from_zero(*shape):
    return lambda rng: (rng.choice([-1, 1], shape) * rng.uniform(1, 2, shape)).astype(np.float32)


def ids(*shape, low=-1):
    return lambda rng: rng.integers(low, 4, shape, np.int32)


def key(rng):
    return jax.random.key(rng.integers(100))


def call(name, *args, **kwargs):
    """The op, on the table's inputs and then these static arguments."""
    return lambda *inputs: getattr(jsparse, name)(*inputs, *args, **kwargs)


def sampler(name, **options):
    return lambda classes, key: getattr(jsparse, name)(classes, 1, 2, True, 5, key=key, **options)


def sampled_loss(name):
    return lambda *inputs: getattr(jsparse, name)(*inputs[:-1], 2, 5, key=inputs[-1])


def lookup(name):
    return lambda table, bags, weights: getattr(jsparse, name)(table, bags, weights, "sqrtn")


SEGMENTS = ["logsumexp", "max", "mean", "min", "prod", "softmax", "sqrt_n", "sum"]
SCATTERS = ["update", "add", "sub", "min", "max"]
TABLE, WEIGHTS, CLASSES = reals(5, 2), far_from_zero(15), ids(3, low=0)
# Every segment has a row, so that the results are finite.
SEGMENT_IDS = lambda rng: rng.permutation(np.int32([0, 0, 1, 1, -1]))  # noqa: E731
COUNTS = np.arange(1.0, 6.0, dtype=np.float32)

# Each op's name, a function that calls it, and what makes that function's inputs.
CASES = {
    "add": (call("add", capacity=20), matrix, matrix),
    "bincount": (call("bincount", -1, maxlength=4), bags, WEIGHTS),
    "coalesce": (call("coalesce", capacity=12, on_error="nan"), matrix),
    "compute_accidental_hits": (call("compute_accidental_hits", 1), CLASSES, ids(2, low=0)),
    "concat": (lambda a, b: jsparse.concat(1, [a, b]), matrix, matrix),
    "cross_hashed": (lambda *inputs: jsparse.cross_hashed(inputs, 1000), bags, bags),
    "dense_cwise_add": (call("dense_cwise_add"), matrix, reals(5)),
    "drop_zeros": (call("drop_zeros"), matrix),
    "embedding_lookup": (call("embedding_lookup"), TABLE, ids(3)),
    "embedding_lookup_sparse": (lookup("embedding_lookup_sparse"), TABLE, bags, WEIGHTS),
    "expand_dims": (call("expand_dims", 1), matrix),
    "eye": (lambda x: jsparse.eye(5) * x, reals(5)),
    "fill_empty_rows": (call("fill_empty_rows"), matrix, reals()),
    "from_dense": (call("from_dense"), far_from_zero(5, 2)),
    "gather": (call("gather", capacity=30, on_error="nan"), matrix, ids(3)),
    "map_fn": (functools.partial(jsparse.map_fn, lambda row: -row), matrix),
    "map_values": (functools.partial(jsparse.map_values, jax.numpy.sin), matrix),
    "mask": (
        lambda values, rows, masked: jsparse.mask(
            jsparse.IndexedSlices(values, rows, (4, 2)), masked
        ),
        TABLE,
        ids(5),
        ids(1),
    ),
    "maximum": (call("maximum"), matrix, matrix),
    "merge": (lambda a, values: jsparse.merge(a, a.with_values(values), 4), bags, WEIGHTS),
    "minimum": (call("minimum"), matrix, matrix),
    "prepare": (lambda a, x: jsparse.prepare(a) @ x, matrix, TABLE),
    "random": (call("random", (40, 50), 3), key),
    "reduce_max": (call("reduce_max", 1), matrix),
    "reduce_max_sparse": (call("reduce_max_sparse", 0), matrix),
    "reduce_min": (call("reduce_min", [], output_is_sparse=True), matrix),
    "reduce_sum": (call("reduce_sum", 1), matrix),
    "reduce_sum_sparse": (call("reduce_sum_sparse"), matrix),
    "reorder": (call("reorder"), matrix),
    "reset_shape": (call("reset_shape", (10**5, 10**5)), matrix),
    "reshape": (
        lambda a: jsparse.reshape(jsparse.reset_shape(a, (10**5, 10**6)), (10**6, -1)),
        matrix,
    ),
    "retain": (lambda a, x: jsparse.retain(a, x > 0), matrix, WEIGHTS),
    "safe_embedding_lookup_sparse": (lookup("safe_embedding_lookup_sparse"), TABLE, bags, WEIGHTS),
    "sampled_addmm": (
        lambda a, x, y: jsparse.sampled_addmm(a.indices, a.values, a.shape, x, y.T)[:2],
        matrix,
        reals(4, 2),
        TABLE,
    ),
    "sampled_matmul": (call("sampled_matmul", transpose_b=True), reals(4, 2), TABLE, matrix),
    "setdiff1d": (call("setdiff1d"), reals(5), reals(2)),
    "sets.size": (jsparse.sets.size, bags),
    "slice": (call("slice", (1, 1), (2, 9), capacity=12, on_error="nan"), matrix),
    "softmax": (call("softmax"), matrix),
    "sparse_dense_matmul": (call("sparse_dense_matmul"), matrix, TABLE),
    "sparse_matmul": (call("sparse_matmul", True, False, True), TABLE, TABLE),
    "split": (call("split", 2, 1), matrix),
    "squeeze": (lambda a: jsparse.squeeze(a[:1]), matrix),
    "stack": (lambda *inputs: jsparse.stack(inputs), matrix, matrix),
    "to_dense": (call("to_dense"), matrix, reals()),
    "to_indicator": (call("to_indicator", 4), bags),
    "transpose": (call("transpose"), matrix),
    "with_capacity": (call("with_capacity", 13, on_error="nan"), matrix),
    "operators": (
        lambda a, b, x: (a * b, a / x, a + b[0, 0] * x[None].repeat(4, 0)),
        matrix,
        matrix,
        far_from_zero(5),
    ),
}
for _name in SEGMENTS:
    CASES[f"segment_{_name}"] = (call(f"segment_{_name}", 2), TABLE, SEGMENT_IDS)
for _name in ["sparse_segment_mean", "sparse_segment_sqrt_n", "sparse_segment_sum"]:
    CASES[_name] = (call(_name, 4), TABLE, ids(6), ids(6))
for _name in [*SCATTERS, "mul", "div"]:
    CASES[f"scatter_{_name}"] = (call(f"scatter_{_name}"), TABLE, ids(6), far_from_zero(6, 2))
for _name in SCATTERS:
    CASES[f"scatter_nd_{_name}"] = (call(f"scatter_nd_{_name}"), TABLE, ids(6, 2), reals(6))
for _name in ["difference", "intersection", "union"]:
    CASES[f"sets.{_name}"] = (getattr(jsparse.sets, _name), bags, ids(4, 2))
for _name in ["nce_loss", "sampled_softmax_loss"]:
    CASES[_name] = (sampled_loss(_name), TABLE, reals(5), CLASSES, reals(3, 2), key)
for _name in ["uniform", "log_uniform", "fixed_unigram", "learned_unigram"]:
    _options = {"unigrams": COUNTS} if "unigram" in _name else {}
    _name += "_candidate_sampler"
    CASES[_name] = (sampler(_name, **_options), CLASSES, key)

# How many draws these need depends on how many repeat, so their loops have no fixed length.
DRAW_UNTIL_DISTINCT = {name for name in CASES if name.endswith(("_sampler", "_loss"))}


def test_the_table_has_every_public_op():
    public = {*ops.__all__, *(f"sets.{name}" for name in ops.sets.__all__)} - {"sets"}
    assert public - NOT_TRACED == CASES.keys() - {"operators"}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", CASES)
def test_transforms(rng, name):
    function, *makers = CASES[name]
    examples = [tuple(make(rng) for make in makers) for _ in range(2)]
    check_transforms(function, examples, rng, loops_follow_data=name in DRAW_UNTIL_DISTINCT)


def test_second_derivatives_are_those_of_the_dense_function(rng):
    a, b = (jsparse.coalesce(matrix(rng)) for _ in range(2))

    def sparse(values):
        x = a.with_values(values)
        return jsparse.reduce_sum(jsparse.softmax(x) * (x + b), 1)[0]

    def dense(values):
        x = jsparse.to_dense(a.with_values(values))
        shares = jax.nn.softmax(x, where=jsparse.to_dense(a.astype(bool)))
        return (shares * (x + jsparse.to_dense(b)))[0].sum()

    assert_close(*jax.jit(lambda x: (jax.hessian(sparse)(x), jax.hessian(dense)(x)))(a.values))

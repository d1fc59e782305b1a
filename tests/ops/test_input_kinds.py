"""Every public op on results of `vmap`, narrow integers, other sparse types and concrete patterns.

Each op's own tests compare it with dense NumPy on ordinary tensors. Here it must give the same on
the other kinds of input, or an error that names the cause. Compiling is the cost, so the checks
that need it take a seeded sample of the ops; `JSPARSE_TEST_ALL_OPS=1` gives them all.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jsparse
from jsparse import SparseTensor
from jsparse._core.tensor import is_sparse

from helpers import assert_close, dense_of
from ops.test_transforms import CASES as TENSOR_CASES
from ops.test_transforms import bags, call, matrix, reals

pytestmark = pytest.mark.promotes


def definite(rng):
    halves = rng.integers(0, 2, (4, 4))
    dense = np.float32(halves + halves.T + 9 * np.eye(4))
    return SparseTensor(np.argwhere(dense >= 0), dense.ravel(), dense.shape)


CASES = TENSOR_CASES | {
    **{name: (call(name), matrix) for name in ["diagonal", "tril", "triu"]},
    **{name: (call(name), definite) for name in ["amd_ordering", "cholesky", "logdet"]},
    **{name: (call(name), definite, reals(4)) for name in ["solve", "triangular_solve"]},
    "eigsh": (call("eigsh", 2), definite),
    "factorized": (lambda a, b: jsparse.factorized(a)(b), definite, reals(4)),
    "lstsq": (call("lstsq"), definite, reals(4)),
    "analyze_cholesky": (lambda a: jsparse.analyze_cholesky(a).permutation, definite),
    "block_array": (lambda a, b: jsparse.block_array([[a, None], [b, a]]), matrix, matrix),
    "block_diag": (lambda *inputs: jsparse.block_diag(inputs), matrix, matrix),
    "kron": (call("kron"), matrix, matrix),
    "diags": (call("diags"), reals(5)),
    "normalize_adjacency": (call("normalize_adjacency", add_self_loops=True), definite),
    "plan_matmul": (lambda a: jsparse.plan_matmul(a, a)(a, a), definite),
    "sparse_sparse_matmul": (call("sparse_sparse_matmul", False, True), matrix, matrix),
    # These hand the op the tensor itself, where the other table's functions first work on it.
    **{name: (call(name), matrix) for name in ["coalesce", "prepare", "squeeze", "with_capacity"]},
    "map_fn": (functools.partial(jsparse.map_fn, jsparse.reduce_sum), matrix),
    "merge": (lambda a: jsparse.merge(a, a, 6), bags),
    "reset_shape": (call("reset_shape", (6, 6)), matrix),
    "reshape": (call("reshape", (2, -1)), matrix),
    "sampled_addmm": (
        lambda x, y, z: jsparse.sampled_addmm([[0, 1], [3, 4]], x, (4, 5), y, z)[1],
        *(reals(2), reals(4, 2), reals(2, 5)),
    ),
}
del CASES["operators"]
TAKE_TENSORS = {name for name, case in CASES.items() if {matrix, bags, definite} & {*case[1:]}}
READ_THE_PATTERN = {"amd_ordering", "analyze_cholesky", "cholesky", "logdet", "plan_matmul"}
# The values, or the ids among them, decide where the entries are.
PATTERN_FOLLOWS_VALUES = {"bincount", "cross_hashed", "drop_zeros", "merge", "retain"} | {
    name for name in CASES if name.startswith("sets.")
}


def sample(names, size, seed):
    names = sorted(names)
    if os.environ.get("JSPARSE_TEST_ALL_OPS"):
        return names
    return sorted(np.random.default_rng(seed).choice(names, size, replace=False).tolist())


def inputs_of(name, rng):
    """The op's inputs, with ids that are in range."""
    inputs = [make(rng) for make in CASES[name][1:]]
    if name.startswith("scatter_nd"):
        inputs[1] = np.minimum(inputs[1], 1)
    return [
        x.with_values(np.minimum(x.values, 3)) if is_sparse(x) and x.dtype == np.int32 else x
        for x in inputs
    ]


def on_tensors(change, inputs):
    return [change(x) if is_sparse(x) else x for x in inputs]


def test_the_table_has_every_op_of_linear_algebra():
    assert {x for x in jsparse.ops.linalg.__all__ if x.islower()} <= CASES.keys()


@pytest.mark.parametrize("name", sorted(TAKE_TENSORS - {"to_dense"}))
def test_a_batch_from_vmap_is_refused_with_the_way_to_join_it(rng, name):
    inputs = inputs_of(name, rng)
    for k in (k for k, x in enumerate(inputs) if is_sparse(x)):
        batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), inputs[k])
        with pytest.raises(ValueError, match=r"from vmap.*jsparse\.stack"):
            CASES[name][0](*inputs[:k], batch, *inputs[k + 1 :])


@pytest.mark.parametrize("name", sample(TAKE_TENSORS, 8, seed=0))
def test_a_joined_batch_and_other_sparse_types_serve_as_a_tensor(rng, name):
    def with_four_in_each_row(x):
        """Every kind of input can then have the same slots, in the same order."""
        if not is_sparse(x):
            return np.resize(x, 16) if x.shape == (15,) else x  # It has a number for each slot.
        columns = [np.sort(rng.permutation(x.shape[1])[:4]) for _ in range(4)]
        indices = np.stack([np.arange(16) // 4, np.ravel(columns)], axis=1)
        return SparseTensor(indices, np.resize(np.nan_to_num(x.values, nan=1), 16), x.shape)

    def joined(x):
        row = functools.partial(SparseTensor, dense_shape=x.shape[1:])
        parts = np.reshape(x.indices[:, 1], (4, 4, 1)), np.reshape(x.values, (4, 4))
        return jsparse.stack(jax.vmap(row)(*parts))

    converters = [
        joined,
        lambda x: scipy.sparse.csr_matrix(x.to_scipy()),
        lambda x: BCOO((x.values, x.indices), shape=x.shape),
        lambda x: BCSR((x.values, x.indices[:, 1], jnp.arange(0, 17, 4)), shape=x.shape),
    ]
    function, inputs = CASES[name][0], list(map(with_four_in_each_row, inputs_of(name, rng)))
    expected = function(*inputs)
    for convert in converters:
        assert_close(function(*on_tensors(convert, inputs)), expected)


@pytest.mark.parametrize("name", sample(CASES, 10, seed=1))
def test_narrow_integers_give_what_wide_ones_do(rng, name):
    """Only an element-wise result of narrow integers wraps around, as in JAX."""
    dtype = np.dtype(rng.choice(["int8", "uint8", "int16", "uint16"]))
    limits = np.iinfo(dtype)

    def narrow(x):
        if is_sparse(x):
            return x.astype(dtype) if definite in CASES[name] else x.with_values(narrow(x.values))
        if x.dtype != np.float32:  # Only signed ids can hold padding.
            return x.astype(dtype) if x.dtype == np.int32 and limits.min else x
        # Sums and products of a few of these overflow the dtype, but not int32.
        most = 120 if "prod" in name or "mul" in name else limits.max
        signs = rng.choice([1, 1, 1, -1], x.shape) if limits.min else 1
        return np.asarray(rng.integers(most // 2, most, x.shape) * signs, dtype)

    def wide(x):
        return x.astype(np.int32) if x.dtype == dtype else x

    function, inputs = CASES[name][0], list(map(narrow, inputs_of(name, rng)))
    try:
        result = function(*inputs)
    except (TypeError, ValueError) as error:
        assert dtype.name in str(error)
        return
    expected = function(*map(wide, inputs))
    if name in ("add", "dense_cwise_add", "kron"):
        result, expected = (dense_of(x).astype(dtype) for x in (result, expected))
    # Leaf by leaf, or the comparison would itself sum duplicates in the narrow dtype.
    assert_close(*jax.tree.map(wide, (result, expected)))


@pytest.mark.parametrize("name", sample(TAKE_TENSORS - PATTERN_FOLLOWS_VALUES, 4, seed=2))
def test_concrete_patterns_stay_concrete_under_jit(rng, name):
    function, inputs = CASES[name][0], inputs_of(name, rng)

    def traced(values):
        result = function(
            *(x if v is None else x.with_values(v) for x, v in zip(inputs, values, strict=True))
        )
        for tensor in filter(is_sparse, jax.tree.leaves(result, is_leaf=is_sparse)):
            assert not isinstance(tensor.indices, jax.core.Tracer)
        return result

    result = jax.jit(traced)([x.values if is_sparse(x) else None for x in inputs])
    assert_close(result, function(*inputs))
    if name not in READ_THE_PATTERN | {"sparse_sparse_matmul"}:  # Carries rely on equal sizes.
        ours, theirs = map(jax.tree.leaves, (result, jax.eval_shape(function, *inputs)))
        assert [x.shape for x in ours] == [x.shape for x in theirs]

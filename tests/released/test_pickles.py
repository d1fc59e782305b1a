"""Pickles name their classes' modules, so moving a class must leave its old name behind."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse.train.interop import Picklable

from helpers import assert_close
from released import stored_objects as stored
from released import stored_objects_0_2 as stored_0_2
from released import stored_training

pytestmark = pytest.mark.promotes


def load(name, release=stored):
    return pickle.loads((release.FOLDER / f"{name}.pickle").read_bytes())


def contents(x):
    """Plain data that are equal just if the objects hold the same."""
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x.dtype, contents(jax.random.key_data(x))
    if isinstance(x, jax.Array | np.ndarray):
        return x.dtype, x.tolist()
    if isinstance(x, Picklable):
        return contents([x._call.func, x._call.args, x._call.keywords])
    if isinstance(x, tuple | list):
        return type(x), [*map(contents, x)]
    if isinstance(x, dict):
        return {key: contents(value) for key, value in x.items()}
    lacks_equality = type(x).__eq__ is object.__eq__ or isinstance(x, jsparse.SparseTensor)
    if type(x).__module__.startswith("jsparse") and lacks_equality:
        return type(x), contents(vars(x))
    leaves, tree = jax.tree.flatten(x)
    return x if jax.tree_util.all_leaves([x]) else (tree, contents(leaves))


@pytest.mark.parametrize(
    ("name", "release"),
    [(name, x) for x in (stored, stored_0_2) for name in x.MAKERS if name != "public_names"],
    ids=lambda x: x if isinstance(x, str) else x.FOLDER.name,
)
def test_it_opens_whole(name, release):
    assert contents(load(name, release)) == contents(release.MAKERS[name]())


def test_functions_and_classes_are_found():
    released, present = load("public_names"), stored.MAKERS["public_names"]()
    assert len(released) > 150
    assert [name for name, x in released.items() if x is not present[name]] == []


@pytest.mark.parametrize("module", stored_0_2.MODULES)
def test_functions_and_classes_of_0_2_are_found(module):
    if module in stored_0_2.FRAMEWORKS:
        pytest.importorskip(stored_0_2.FRAMEWORKS[module], exc_type=ImportError)
    released, present = load(f"names_in_{module}", stored_0_2), stored_0_2.names_in(module)
    assert released
    assert [name for name, x in released.items() if x is not present[name]] == []


def test_a_pickled_run_of_0_2_goes_on():
    run, expected = load("training", stored_0_2), stored_training.after_two_steps()
    stored_training.assert_same_run(*(stored_training.step(x, 2) for x in (run, expected)))


def test_solvers_of_0_2_can_be_used():
    for solve in load("solvers", stored_0_2):
        assert_close(solve(jnp.array([5.0, 3.0])), np.ones(2))


def test_what_opens_can_be_used():
    for name in ("tensor", "prepared_tensor"):
        assert jax.jit(lambda a: a @ jnp.array([1.0, 10.0]))(load(name)).tolist() == [14, 21]
    assert jsparse.to_dense(load("slices") + stored.MAKERS["slices"]()).tolist() == [0, 0, 2]
    table, state = stored.adam().apply(load("pooled_gradient"), load("state"), jnp.ones((4, 2)))
    assert_close(table[:, 0], np.array([0.5, 1, 0.5, 1]))
    assert state.count == 2 and state.slots["last_step"].tolist() == [2, 0, 2, 0]
    rows = load("collection").lookup(load("tables"), {"item": jnp.array([2])})
    assert rows["item"].tolist() == [[4, 5]]
    a = stored.matrix()
    assert jsparse.to_dense(load("matmul_plan")(a, a)).tolist() == [[17, 6], [6, 5]]
    x = jsparse.solve(a, jnp.array([5.0, 3.0]), analysis=load("cholesky_analysis"))
    assert_close(x, np.ones(2))


def test_it_opens_in_a_process_that_has_not_imported_jsparse():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    data = (stored.FOLDER / "slices.pickle").read_bytes()
    output = subprocess.check_output([sys.executable, "-c", program], input=data)
    assert b"IndexedSlices(float32[3], capacity=2, indices=[ 2, -1])" in output

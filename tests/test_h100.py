"""What XLA makes of training steps and of every op for an H100. `make h100` runs these."""

import functools
import importlib.util
import shutil

import jax
import numpy as np
import pytest

import jsparse

from h100 import Program
from matrices import positive_definite, scrambled
from ops import test_transforms as ops
from ops.linalg import test_linalg_transforms as linalg
from tables import key_cases
from train import test_steps as steps
from train.optimizers import ALL_OPTIONS, NAMES, make

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("jax_cuda13_plugin") and shutil.which("nvcc")),
    reason="needs JAX's CUDA plugin and nvcc; `make h100` brings the plugin",
)

HEIGHT, WIDTH, BAG_LENGTH = 10_000_000, 64, 32


@pytest.fixture(autouse=True, params=["xla", "native"])
def kernels(request):
    """The rest of the suite turns off the optimisations, which are the subject here."""
    jax.config.update("jax_disable_most_optimizations", False)
    with jsparse.use_implementation(request.param), jax.default_matmul_precision("default"):
        yield request.param
    jax.config.update("jax_disable_most_optimizations", True)


def compile_step(route, optimizer, bags, dtype):
    params = {
        "table": jax.ShapeDtypeStruct((HEIGHT, WIDTH), dtype),
        "w": jax.ShapeDtypeStruct((WIDTH,), np.float32),
    }
    batches = jax.ShapeDtypeStruct((2, bags, BAG_LENGTH), np.int32)
    state = jax.eval_shape(optimizer.init, params)
    return Program(functools.partial(route, optimizer), params, state, batches, donate=(0, 1))


def assert_works_in_place(program, most_temporary_bytes):
    assert not [x for x, _ in program.instructions("copy") if f"[{HEIGHT}" in x]
    assert program.memory.output_size_in_bytes - program.memory.alias_size_in_bytes < 1000
    assert program.memory.temp_size_in_bytes < most_temporary_bytes
    assert not program.callbacks() and not program.loops_of_unknown_length()


@pytest.mark.parametrize(
    ("name", "options", "bags", "dtype"),
    [
        *((name, {}, 4096, "float32") for name in NAMES),
        ("adagrad", {}, 65536, "float32"),
        ("adam", {}, 65536, "bfloat16"),
        ("rowwise_adagrad", ALL_OPTIONS, 4096, "bfloat16"),
        ("ftrl", ALL_OPTIONS, 65536, "float32"),
    ],
)
def test_step(name, options, bags, dtype, kernels):
    program = compile_step(steps.fused, make(name, **options), bags, dtype)
    slots = bags * BAG_LENGTH
    # The native kernels never write a row for each id. XLA writes a few, for a piece of the ids.
    rows = 0 if kernels == "native" else 6 * min(slots * WIDTH, 2**24)
    assert_works_in_place(program, 2**20 + 100 * slots + 4 * rows)
    # `jsparse_compress` sorts nothing for bags that are in order, as `test_cuda.py` shows.
    sorts = program.sort_operands(), program.custom_calls().count("jsparse_group")
    assert sorts == (([], 1) if kernels == "native" else ([2], 0))
    assert ("jsparse_row_update" in program.custom_calls()) == (kernels == "native")
    # Only the lookup adds atomically, to its bags. Nothing does to a hot id's gradient.
    assert all(x.startswith(f"f32[{bags}") for x in program.atomic_scatters())


@pytest.mark.parametrize(
    ("route", "optimizer"),
    [
        (steps.clipped_in_a_chain, make("ftrl", **ALL_OPTIONS)),
        (steps.with_optax_apply_updates, make("adam")),
        pytest.param(*steps.USUAL_STEPS["lazy, a metric"], marks=pytest.mark.promotes),
        steps.USUAL_STEPS["ema, last"],
    ],
)
def test_other_steps(route, optimizer):
    program = compile_step(route, optimizer, 4096, "float32")
    assert_works_in_place(program, 10 * 4096 * BAG_LENGTH * WIDTH * 4)


def test_keyed_step(rng):
    """Its loops follow the chains of the hash table."""
    collection = key_cases.make_collection(HEIGHT, admit_after=2, evict="lfu")
    training = jax.eval_shape(functools.partial(key_cases.start, collection))
    batch = key_cases.make_batch(rng, 9)[0]
    program = Program(key_cases.make_step(collection), training, batch, donate=(0,))
    assert program.memory.output_size_in_bytes - program.memory.alias_size_in_bytes < 1000
    assert program.memory.temp_size_in_bytes < 2**20
    assert not program.callbacks() and max(program.sort_operands(), default=0) <= 2


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_lookup(bits, kernels):
    table = jax.ShapeDtypeStruct((HEIGHT, WIDTH), np.float32)
    small = jax.eval_shape(functools.partial(jsparse.tables.quantize, bits=bits), table)
    ids = jax.ShapeDtypeStruct((4096, BAG_LENGTH), np.int32)
    program = Program(jsparse.embedding_lookup_sparse, small, ids)
    assert program.memory.temp_size_in_bytes < 3 * ids.size * WIDTH * 4
    assert not program.callbacks() and not program.loops_of_unknown_length()


def test_the_checks_see_what_they_look_for():
    def wasteful(table, ids):
        ids = jax.lax.while_loop(lambda x: x[0] > 0, lambda x: x - 1, ids)
        ids, *_ = jax.lax.sort([ids, ids * 2, ids * 3], num_keys=3)
        return table.at[ids].add(1.0)

    table = jax.ShapeDtypeStruct((HEIGHT, WIDTH), np.float32)
    program = Program(wasteful, table, jax.ShapeDtypeStruct((100,), np.int32))
    assert any(f"[{HEIGHT}" in result for result, _ in program.instructions("copy"))
    assert program.loops_of_unknown_length() and program.atomic_scatters()
    assert max(program.sort_operands()) > 2


def check_op(function, arguments, loops_follow_data):
    """Compiles the op together with the gradient of its float results."""
    leaves, tree = jax.tree.flatten(arguments)
    is_real = [jax.numpy.issubdtype(x.dtype, np.floating) for x in leaves]

    def with_gradient(*leaves):
        def total(reals):
            merged = [x if real is None else real for real, x in zip(reals, leaves, strict=True)]
            result = function(*tree.unflatten(merged))
            floats = [x for x in jax.tree.leaves(result) if x.dtype == np.float32]
            return sum((x * x).sum() for x in floats) + np.float32(0), result

        reals = [x if real else None for x, real in zip(leaves, is_real, strict=True)]
        return jax.grad(total, has_aux=True)(reals)

    program = Program(with_gradient, *leaves)
    assert not program.callbacks()
    assert max(program.sort_operands(), default=0) <= 2
    assert bool(program.loops_of_unknown_length()) == loops_follow_data
    assert program.memory.temp_size_in_bytes < 2**23


@pytest.mark.parametrize("name", ops.CASES)
def test_op(rng, name):
    function, *makers = ops.CASES[name]
    check_op(function, [make(rng) for make in makers], name in ops.DRAW_UNTIL_DISTINCT)


@pytest.mark.parametrize("name", [name for name in linalg.CASES if name not in linalg.DIRECT])
def test_linear_algebra(rng, name):
    """The direct solvers call back to the host, which needs a real device to compile for."""
    with jsparse.use_implementation("xla"):
        fixed = scrambled(rng, positive_definite(rng, 4, 1, np.float32))
        function, make = linalg.table(fixed)[name]
    check_op(function, make(rng), name in linalg.LOOP_UNTIL_DONE)

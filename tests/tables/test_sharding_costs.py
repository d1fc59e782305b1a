"""The manual's formulas against the compiled step. Run as a program, this measures it."""

import json
import math
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jsparse

WIDTH, BAGS, SLOTS = 64, 1024, 1024 * 20
CASES = [(2, 2**20), (2, 2**31), (4, 2**24), (8, 2**24), (16, 2**24), (32, 2**24), (64, 2**31)]
OPT = jsparse.train.adam(0.1)


def step(table, state, bags, targets):
    def loss_fn(table):
        return ((jsparse.embedding_lookup_sparse(table, bags, None, "sum") - targets) ** 2).sum()

    loss, grads = jsparse.value_and_grad(loss_fn)(table)
    return *OPT.apply(grads, state, table), loss


def collective_bytes(hlo):
    """The size of all collectives' results. Each element here has 4 bytes."""
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", hlo)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return sum(4 * math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


def measure(devices, height):
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.make_mesh((devices,), ("x",), explicit, devices=jax.devices()[:devices])

    def split(shape, dtype=np.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P("x")))

    bags = jsparse.SparseTensor.from_padded(np.zeros((BAGS, SLOTS // BAGS), np.int32))
    bags, table = jax.tree.map(lambda x: split(x.shape, x.dtype), bags), split((height, WIDTH))
    with jax.set_mesh(mesh):
        arguments = (table, jax.eval_shape(OPT.init, table), bags, split((BAGS, WIDTH)))
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    sizes = [memory.alias_size_in_bytes, memory.temp_size_in_bytes, collective_bytes(text)]
    return [*sizes, "jsparse_row_update" in text]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the formulas are for CPU devices")
@pytest.mark.slow
def test_formulas(implementation):
    variables = {"JAX_NUM_CPU_DEVICES": "64", "JSPARSE_IMPLEMENTATION": implementation}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    output = subprocess.check_output([sys.executable, __file__], env={**os.environ, **variables})
    measured = json.loads(output)
    for (devices, height), (held, temporary, sent, is_native) in zip(CASES, measured, strict=True):
        assert held == 4 * height * WIDTH * 3 // devices + 4  # The last is the step count.
        assert sent == 8 * SLOTS + 8 * BAGS * WIDTH + 4
        assert is_native == (implementation == "native")
        assert temporary <= (48 * SLOTS + 12 * BAGS * WIDTH) * (1 if is_native else 2)
    assert measured[0][1] == measured[1][1]


if __name__ == "__main__":
    print(json.dumps([measure(*case) for case in CASES]))

import gc
import inspect
import re
import warnings

import jax
import jax.experimental.custom_partitioning
import jax.experimental.pallas.tpu
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

import jsparse
from jsparse._core import jaxprs
from jsparse.kernels.row_update.program import translate

from helpers import assert_close


def takes_a_jaxpr(primitive):
    """Judged by the names of the parameters of JAX's rules for it, or by how it is bound."""
    if type(primitive).get_bind_params is not Primitive.get_bind_params:
        return True  # That method turns a jaxpr back into a function.
    tables = (ad.primitive_jvps, ad.primitive_transposes, batching.fancy_primitive_batchers)
    rules = [primitive.impl, primitive.abstract_eval, *(x.get(primitive) for x in tables)]
    rules += [x.cell_contents for rule in rules for x in getattr(rule, "__closure__", None) or ()]
    own = [x for x in rules if inspect.isfunction(x) and x.__module__.startswith("jax._src")]
    names = [name for rule in own for name in inspect.signature(rule).parameters]
    return any(re.fullmatch(r"\w*jaxprs?|branches|call", name) for name in names)


def test_every_primitive_of_this_jax_that_holds_a_jaxpr_is_known():
    """When this fails, add the new primitive to the set in `jaxprs.py` that says what it does."""
    primitives = [x for x in gc.get_objects() if issubclass(type(x), Primitive)]
    holders = {x.name for x in primitives if takes_a_jaxpr(x)}
    assert holders >= {"jit", "scan", "cond", "while", "remat2", "shard_map", "custom_jvp_call"}
    assert holders - jaxprs.KNOWN_HOLDERS == set()


@jax.custom_vjp
def with_vjp(x):
    return 2 * x


with_vjp.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))
with_jvp = jax.custom_jvp(lambda x: 2 * x)
with_jvp.defjvp(lambda primals, tangents: (2 * primals[0], 2 * tangents[0]))
DOUBLERS = {
    "jit": jax.jit(lambda x: 2 * x),
    "checkpoint": jax.checkpoint(lambda x: 2 * x),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
}


@pytest.mark.parametrize("name", DOUBLERS)
def test_the_rule_compiler_looks_into_calls(name):
    double = DOUBLERS[name]
    row = jax.ShapeDtypeStruct((3,), np.float32)
    assert translate(*jaxprs.trace(lambda g, w: [w - double(g)], row, row)) is not None


def test_a_custom_derivative_in_the_backward_pass_is_kept():
    @jax.custom_vjp
    def read(table):
        return table

    opposite = jax.custom_jvp(lambda x: x)
    opposite.defjvp(lambda primals, tangents: (primals[0], -tangents[0]))
    read.defvjp(lambda table: (table, None), lambda _, cotangent: (opposite(cotangent),))

    def total_gradient(grad, scale):
        grads = grad(lambda table: scale * read(table)[np.array([1])].sum())(jnp.ones(3))
        return (jnp.zeros(3) + grads).sum()

    assert jax.grad(total_gradient, 1)(jsparse.grad, 1.0) == -1


def test_an_unknown_call_is_reported_once_and_computed(monkeypatch):
    monkeypatch.setattr(jaxprs, "_CALLS", jaxprs._CALLS - {"remat2"})
    monkeypatch.setattr(jaxprs, "KNOWN_HOLDERS", jaxprs.KNOWN_HOLDERS - {"remat2"})
    jaxprs._warn_of_unknown.cache_clear()
    loss = jax.checkpoint(lambda table: lax.sin(table[np.array([1])]).sum())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grads = [jsparse.grad(loss)(jnp.zeros(3)) for _ in range(2)]
    (warning,) = caught
    assert "does not know the primitive `remat2`" in str(warning.message)
    assert_close(grads[1], np.array([0.0, 1.0, 0.0]))

"""Raises an error from a compiled function.

An exception is a side effect, which JAX allows in `io_callback` and not in `pure_callback`. But JAX
cannot put `io_callback` through `checkpoint`, or `vmap` of `cond`. So this is a primitive, which
turns into the callback only once all transformations are done.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from jsparse._core.aliases import PyTree, Shaped
from jsparse._core.mesh import whole
from jsparse._core.primitive import TreePrimitive, Version

Message = Callable[..., str]


def raise_if(failed: Array, message: Message, details: list[Array]) -> Array:
    """Raises `ValueError(message(*details))` if the scalar `failed` is true, and returns it."""
    return _primitive(failed, details, message=message)


def raise_unless_exported(failed: Array, message: Message, details: list[Array]) -> Array:
    """Like `raise_if`, but only returns `failed` under `jax.export`, which refuses callbacks."""
    return _exportable(failed, details, message=message)


def _result_type(
    failed: Shaped, details: list[Shaped], *, message: Message
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), bool)


def _through_host(platform: str, failed: Array, details: list[Array], *, message: Message) -> Array:
    def fail(*details: Array) -> np.ndarray:
        raise ValueError(message(*map(np.asarray, details)))

    def report() -> Array:
        # The result waits for the callback, and is true whatever that leaves behind.
        return failed | io_callback(fail, jax.ShapeDtypeStruct((), bool), *details)

    return lax.cond(failed, report, lambda: failed)


def _batch(
    primitive: TreePrimitive, size: int, operands: PyTree, batched: PyTree, *, message: Message
) -> Array:
    """Reports the first example that failed."""
    failed = jnp.broadcast_to(operands[0], (size,))
    if size == 0:
        return failed
    first = lax.argmax(failed, 0, np.int32)
    details = jax.tree.map(
        lambda x, mapped: whole(x)[first] if mapped else x, operands[1], batched[1]
    )
    return failed & primitive(failed.any(), details, message=message)


def _define(name: str, exported: Version | None = None) -> TreePrimitive:
    primitive = TreePrimitive(
        name, result_types=_result_type, xla=_through_host, calls_host=True, exported=exported
    )
    primitive.define_batching(functools.partial(_batch, primitive))
    return primitive


_primitive = _define("raise")
_exportable = _define("raise_unless_exported", lambda platform, failed, *_, **__: failed)

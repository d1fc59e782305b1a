"""Kernels that are too sequential for XLA, so that their portable version runs on the host."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jsparse._core.aliases import PyTree
from jsparse._core.primitive import TreePrimitive, Version
from jsparse.kernels.shared import backends
from jsparse.kernels.shared.kernel import Kernel, types_of


def host_kernel(
    name: str,
    result_types: Callable[..., PyTree],
    numpy: Callable[..., PyTree],
    native: Version | None = None,
) -> Kernel:
    """A kernel that `numpy(*operands, **params)` defines, with a `native` version for the CPU.

    An accelerator calls back to the host, which runs the native version if it has it.
    """

    def with_numpy(*operands: PyTree, **params: object) -> PyTree:
        with np.errstate(all="ignore"):  # The ops report failures themselves.
            return numpy(*operands, **params)

    def natively(*operands: PyTree, **params: object) -> PyTree:
        with jax.default_device("cpu"), jax.enable_x64():
            return kernel(*operands, **params)

    def through_host(platform: str, *operands: PyTree, **params: object) -> PyTree:
        is_native = native and platform != "cpu" and backends.host_library()
        run = functools.partial(natively if is_native else with_numpy, **params)
        return call_host(platform, run, result_types(*operands, **params), operands)

    kernel = Kernel(
        name,
        result_types=result_types,
        xla=through_host,
        native=native or through_host,
        platforms=("cpu",),
        calls_host=True,
    )
    return kernel


def call_host(platform: str, run: Callable[..., PyTree], types: PyTree, operands: PyTree) -> PyTree:
    """Calls `run` on NumPy arrays, from a compiled function. Its results have these `types`."""
    return (_call_on_buffers if platform == "cpu" else _call_from_accelerator)(run, types, operands)


def _call_on_buffers(run: Callable[..., PyTree], types: PyTree, operands: PyTree) -> PyTree:
    """Calls `run` on NumPy views of the CPU's buffers.

    `pure_callback` would have a thread of XLA copy large ones, and hangs if none is free.
    """
    from jax.experimental.buffer_callback import buffer_callback

    def fill(context: object, outputs: PyTree, *buffers: PyTree) -> None:
        results = run(*jax.tree.map(np.asarray, buffers))
        jax.tree.map(lambda out, result: np.copyto(np.asarray(out), result), outputs, results)

    return buffer_callback(fill, types)(*operands)


def _call_from_accelerator(run: Callable[..., PyTree], types: PyTree, operands: PyTree) -> PyTree:
    """Calls `run` on NumPy arrays.

    Wide ones travel as 32-bit words. A callback may run on a thread that a `jax.enable_x64` context
    does not reach, where JAX would round wider numbers.
    """
    operand_types = types_of(operands)

    def to_words(arrays: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.ravel().view(np.uint32) if x.itemsize > 4 else x, arrays)

    def from_words(words: PyTree, types: PyTree) -> PyTree:
        return jax.tree.map(lambda x, like: x.view(like.dtype).reshape(like.shape), words, types)

    def run_on_words(words: PyTree) -> PyTree:
        results = run(*from_words(jax.tree.map(np.asarray, words), operand_types))
        return to_words(jax.tree.map(np.asarray, results))

    words = jax.pure_callback(run_on_words, jax.eval_shape(to_words, types), to_words(operands))
    return from_words(words, types)


def batch_as_more_systems(kernel: TreePrimitive) -> None:
    """For a solver whose first operand is `[n, systems]`: `vmap` over it alone widens it.

    Its result is the solution, or a tuple of that and of facts about the matrix.
    """

    def rule(size: int, operands: PyTree, batched: PyTree, **params: object) -> PyTree:
        b, *matrix = operands
        if size == 0 or any(jax.tree.leaves(batched[1:])):
            return kernel._batch_in_a_loop(size, operands, batched, **params)
        wide = jax.lax.collapse(b.swapaxes(0, 1), 1)
        x, *facts = jax.tree.leaves(kernel(wide, *matrix, **params))
        x = x.reshape(len(x), size, -1).swapaxes(0, 1)
        return [x, *(jax.lax.broadcast(fact, [size]) for fact in facts)]

    kernel.define_batching(rule)

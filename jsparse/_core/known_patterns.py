"""Keeps concrete patterns concrete under `jit`, where a factorisation or a product can read them.

JAX traces every result of a jitted function, even one that only constants decide.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from jsparse._core.aliases import PyTree
from jsparse._core.host import is_eager
from jsparse._core.indexing import is_concrete, is_in_shard_map, untraced
from jsparse._core.tensor import SparseTensor, is_sparse

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_under_jit() -> bool:
    """Whether even work on constants is being traced. Eager `grad` and `vmap` do it at once."""
    return not (is_eager() or is_concrete(_nothing()))


_nothing = jax.jit(lambda: False)


def keeps_patterns(jitted: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a jitted function in which the values of tensors decide nothing but values of tensors.

    If all else that it gets is concrete, so is all else that it returns: it also runs while JAX
    traces, on values of zero.
    """

    @functools.wraps(jitted)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result = jitted(*args, **kwargs)
        if is_concrete(_patterns(result)) or not is_concrete(_patterns((args, kwargs))):
            return result
        is_constant = is_concrete(args, kwargs)
        if not is_constant:
            args, kwargs = jax.tree.map(_with_zeros, (args, kwargs), is_leaf=is_sparse)
        with untraced():
            known = jitted(*args, **kwargs)
        if is_in_shard_map():  # It cannot close over an array of the mesh outside it.
            known = jax.device_get(known)
        return known if is_constant else jax.tree.map(_revalued, known, result, is_leaf=is_sparse)

    return run


def keeps_constants(jitted: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a jitted function whose patterns depend on values, which must then be concrete too."""

    @functools.wraps(jitted)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (keeps_patterns(jitted) if is_concrete(args, kwargs) else jitted)(*args, **kwargs)

    return run


def _patterns(tree: PyTree) -> list[PyTree]:
    leaves = jax.tree.leaves(tree, is_leaf=is_sparse)
    return [(x.indices, x._compressed) if is_sparse(x) else x for x in leaves]


def _with_zeros(x: PyTree) -> PyTree:
    if not is_sparse(x):
        return x
    return SparseTensor._unchecked(x.indices, np.zeros(x.capacity, x.dtype), x.shape, x._compressed)


def _revalued(known: PyTree, traced: PyTree) -> PyTree:
    if not is_sparse(known):
        return known
    return SparseTensor._unchecked(known.indices, traced.values, known.shape, known._compressed)

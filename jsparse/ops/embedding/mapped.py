"""Tables in mapped files, which lookups must read without copying them."""

import mmap
from typing import NoReturn, TypeGuard

import jax
import numpy as np
from jax import Array

from jsparse._core.dtypes import summable_as
from jsparse._core.host import ALIGNMENT
from jsparse._core.known_patterns import is_under_jit
from jsparse.kernels.host_rows.kernel import HostRows
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.pattern import Pattern


@jax.tree_util.register_static
class MappedTable(HostRows):
    """An array in a mapped file that XLA would copy whole. The host reads the rows instead."""

    def sum_rows(
        self, ids: Array, bags: Array, weights: Array | None, num_bags: int, dtype: np.dtype
    ) -> Array:
        pattern = Pattern(bags, ids).on_gathered_rows(self.shape[0])
        return spmm(weights, summable_as(self.read_rows(ids), dtype), pattern, num_bags, dtype)

    def update_rows(self, *_: object) -> NoReturn:
        raise TypeError("A table in a mapped file cannot be trained. Copy it with jnp.array.")


def is_mapped(x: object) -> TypeGuard[np.ndarray]:
    """Whether this is an array in a mapped file. Integers that JAX would narrow must be checked."""
    if not isinstance(x, np.ndarray) or not (x.ndim and x.size):
        return False
    owner: object = x
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    is_narrowed = x.dtype.kind in "iu" and x.dtype != jax.dtypes.canonicalize_dtype(x.dtype)
    return isinstance(owner, mmap.mmap) and not is_narrowed


def without_a_copy(array: np.ndarray) -> Array | MappedTable:
    """Under `jit`, an array that is no argument would be copied into the program."""
    is_shared = (
        jax.default_backend() == "cpu"
        and array.flags.c_contiguous
        and array.ctypes.data % ALIGNMENT == 0
        and array.dtype == jax.dtypes.canonicalize_dtype(array.dtype)
        and not is_under_jit()
    )
    return (jax.device_put if is_shared else MappedTable)(np.asarray(array))

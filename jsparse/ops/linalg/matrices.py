"""Checks of matrices, and a batch of them as the blocks of one block-diagonal matrix."""

import math
import numbers
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shape
from jsparse._core.checks import as_size, as_sparse
from jsparse._core.indexing import PADDING, flatten_coordinates
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.products.kernel import sum_by_row
from jsparse.kernels.products.pattern import Pattern
from jsparse.ops.tensor.ordering import pattern_of


def as_matrix(a: SparseTensor, name: str = "a") -> SparseTensor:
    if (a := as_sparse(a, name)).ndim < 2:
        raise ValueError(f"`{name}` has shape {a.shape}, but must be a matrix or a batch of them.")
    return a


def as_square(a: SparseTensor, name: str = "a") -> SparseTensor:
    if (a := as_matrix(a, name)).shape[-1] != a.shape[-2]:
        raise ValueError(f"`{name}` has shape {a.shape}, but must be square in its last two axes.")
    return a


def as_tolerance(tol: float | None) -> float | None:
    if tol is None:
        return None
    if not (isinstance(tol, numbers.Real) and tol > 0):
        raise ValueError(f"`tol` is {tol!r}, but must be a positive number known outside jit.")
    return float(tol)


def as_maxiter(maxiter: int | None, default: int) -> int:
    """The loops count their iterations in int32."""
    return min(default if maxiter is None else as_size(maxiter, "maxiter"), 2**31 - 1)


def block_diagonal_shape(shape: Shape) -> tuple[int, int]:
    """The shape of the block-diagonal matrix."""
    batch = math.prod(shape[:-2])
    if batch * max(shape[-2:]) >= 2**31 - 1:
        raise ValueError(
            f"A matrix of shape {shape} is too large: all its rows, and all its columns, must "
            "number fewer than 2**31 - 1."
        )
    return batch * shape[-2], batch * shape[-1]


def block_diagonal_pattern(a: SparseTensor) -> Pattern:
    """The slots of the block-diagonal matrix, with int32 ids that are both -1 for padding."""
    block_diagonal_shape(a.shape)
    batch, is_entry = list(range(a.ndim - 2)), a.entry_mask()
    rows, cols = (
        jnp.where(is_entry, flatten_axes(a, [*batch, axis]), PADDING).astype(np.int32)
        for axis in (a.ndim - 2, a.ndim - 1)
    )
    compressed = pattern_of(a)[2:] if a.ndim == 2 and a.indices.dtype == np.int32 else ()
    return Pattern(rows, cols, *compressed)


def pick_axes(a: SparseTensor, axes: Sequence[int]) -> Array:
    """`[capacity, len(axes)]`: the coordinates on these axes."""
    return jnp.concatenate([a.indices[:, :0], *(a.indices[:, i : i + 1] for i in axes)], axis=1)


def flatten_axes(a: SparseTensor, axes: Sequence[int]) -> Array:
    """Each slot's row-major position within these axes."""
    return flatten_coordinates(pick_axes(a, axes), tuple(a.shape[axis] for axis in axes))


def diagonal_of(pattern: Pattern, values: Array, order: int) -> Array:
    rows, cols = pattern.spelled_out()
    return sum_by_row(values, jnp.where(rows == cols, rows, PADDING), order)

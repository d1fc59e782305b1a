"""Diagonals and triangles of matrices."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, Shape
from jsparse._core.capacity import compact, fit
from jsparse._core.checks import as_dense, as_integer
from jsparse._core.dimensions import as_shape
from jsparse._core.failures import OnError
from jsparse._core.host import on_host, xp
from jsparse._core.indexing import PADDING, flatten_coordinates
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.products.kernel import sum_by_row
from jsparse.ops.linalg.matrices import as_matrix
from jsparse.ops.tensor.ordering import require_sums_fit


def diagonal(a: SparseTensor, offset: int = 0) -> Array:
    """A diagonal of a matrix, or of each in a batch, as a dense `[..., length]` array.

    Args:
        a: `[..., m, n]`.
        offset: How far above the main diagonal it lies; below, if negative.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 1]], [1.0, 2.0], (2, 2))
        >>> print(jsparse.diagonal(a), jsparse.diagonal(a, 1))
        [1. 0.] [2.]
    """
    return _diagonal(require_sums_fit(as_matrix(a), "a"), as_integer(offset, "offset"))


@at_round_sizes("dense")
@jax.jit(static_argnums=1)
def _diagonal(a: SparseTensor, offset: int) -> Array:
    if a.dtype == bool:
        return _diagonal(a.with_values(a.values.astype(np.int32)), offset) > 0
    shape = (*a.shape[:-2], _diagonal_length(a.shape, offset))
    along = a.indices[:, -2:].min(axis=1, keepdims=True)
    places = flatten_coordinates(jnp.concatenate([a.indices[:, :-2], along], axis=1), shape)
    places = jnp.where(a.entry_mask() & _compare(operator.eq, a, offset), places, PADDING)
    return sum_by_row(a.values, places, math.prod(shape)).reshape(shape)


def diags(
    diagonals: ArrayLike | Sequence[ArrayLike],
    offsets: int | Sequence[int] = 0,
    shape: Sequence[int] | None = None,
) -> SparseTensor:
    """A matrix with these diagonals, as `scipy.sparse.diags`.

    The slots are the diagonals, one after another. The pattern is concrete under `jit` too, so the
    matrix can be factored there.

    Args:
        diagonals: A vector for a single offset; otherwise a sequence with one for each. A scalar
            fills its whole diagonal.
        offsets: How far above the main diagonal each lies; below, if negative.
        shape: By default, the square that the first vector fits.

    Examples:
        >>> print(jsparse.to_dense(jsparse.diags([-1, 2, -1], [-1, 0, 1], (3, 3))))
        [[ 2 -1  0]
         [-1  2 -1]
         [ 0 -1  2]]
    """
    is_single = np.ndim(offsets) == 0
    listed = cast(Sequence[ArrayLike], [diagonals] if is_single else diagonals)
    steps = [
        as_integer(x, "offsets") for x in cast(Sequence[int], [offsets] if is_single else offsets)
    ]
    vectors = [as_dense(vector, "diagonals") for vector in listed]
    if len(vectors) != len(steps) or not steps:
        raise ValueError(
            f"There are {len(vectors)} `diagonals` and {len(steps)} `offsets`, but there must be "
            "as many of each, and at least one."
        )
    orders = [len(x) + abs(step) for x, step in zip(vectors, steps, strict=True) if x.ndim]
    size = as_shape(orders[:1] * 2 if shape is None else shape, "shape")
    if len(size) != 2:
        raise ValueError(f"`shape` is {shape}, but must be two lengths. Scalars alone need it.")
    indices = []
    for vector, step in zip(vectors, steps, strict=True):
        length = _diagonal_length(size, step)
        if vector.shape not in ((), (length,)):
            raise ValueError(
                f"`diagonals` has shape {vector.shape} at offset {step}, but in a {size} matrix "
                f"that diagonal has shape ({length},)."
            )
        indices.append(np.arange(length)[:, None] + [max(-step, 0), max(step, 0)])
    values = _end_to_end(vectors, list(map(len, indices)), jnp.result_type(*vectors))
    return SparseTensor(np.concatenate(indices), values, size)


@on_host
def _end_to_end(vectors: list[Array], lengths: list[int], dtype: np.dtype) -> Array:
    parts = zip(vectors, lengths, strict=True)
    return xp.concatenate([xp.broadcast_to(x.astype(dtype), (length,)) for x, length in parts])


def tril(
    a: SparseTensor, k: int = 0, *, capacity: int | None = None, on_error: OnError = "raise"
) -> SparseTensor:
    """The entries on and below a diagonal, in their order.

    Args:
        a: `[..., m, n]`.
        k: How far above the main diagonal that one lies; below, if negative.
        capacity: The result's number of slots. By default it is exact, and under `jit` that of `a`.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> jsparse.tril(jsparse.from_dense(jnp.array([[1, 2], [3, 4]])), -1)
        SparseTensor(int32[2, 2], capacity=1, {(1, 0): 3})
    """
    kept, count = _triangle(as_matrix(a), operator.le, as_integer(k, "k"))
    return fit(kept, count, capacity, on_error)


def triu(
    a: SparseTensor, k: int = 0, *, capacity: int | None = None, on_error: OnError = "raise"
) -> SparseTensor:
    """The entries on and above a diagonal, in their order. The arguments are those of `tril`.

    Examples:
        >>> jsparse.triu(jsparse.from_dense(jnp.array([[1, 2], [3, 4]])), 1)
        SparseTensor(int32[2, 2], capacity=1, {(0, 1): 2})
    """
    kept, count = _triangle(as_matrix(a), operator.ge, as_integer(k, "k"))
    return fit(kept, count, capacity, on_error)


@on_host
@keeps_patterns
@jax.jit(static_argnums=(1, 2))
def _triangle(
    a: SparseTensor, relation: Callable[[Array, int], Array], offset: int
) -> tuple[SparseTensor, Array]:
    return compact(a, _compare(relation, a, offset))


def _compare(relation: Callable[[Array, int], Array], a: SparseTensor, offset: int) -> Array:
    """How each slot's own offset relates to this one."""
    limits = np.iinfo(a.indices.dtype)
    return relation(a.indices[:, -1] - a.indices[:, -2], min(max(offset, limits.min), limits.max))


def _diagonal_length(shape: Shape, offset: int) -> int:
    return max(0, min(shape[-2] + min(offset, 0), shape[-1] - max(offset, 0)))

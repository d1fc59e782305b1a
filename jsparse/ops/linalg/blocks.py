"""Matrices that are built of others: Kronecker products and block matrices."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, DTypeLike, Shape
from jsparse._core.capacity import require_countable
from jsparse._core.checks import as_dense, as_sparse, is_any_sparse
from jsparse._core.host import on_host, xp
from jsparse._core.indexing import PADDING, computed_at_once, is_concrete
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.tensor import SparseTensor
from jsparse.ops.tensor.creation import eye
from jsparse.ops.tensor.dense import from_dense
from jsparse.ops.tensor.elementwise import astype
from jsparse.ops.tensor.resizing import trim
from jsparse.ops.tensor.shapes import expand_dims, placed
from jsparse.ops.tensor.slots import all_coordinates, index_dtype, relocate

Block = SparseTensor | ArrayLike


def kron(a: Block, b: Block) -> SparseTensor:
    """The Kronecker product, as `scipy.sparse.kron`: a copy of `b` for each entry of `a`.

    It has a slot for each pair of entries, and under `jit` for each pair of slots.

    Args:
        a: A tensor or a dense array, of any rank. The lower rank gains leading axes of length one.
            The zeros of a dense array get no slots, unless it is traced.
        b: The same kinds as `a`.

    Examples:
        >>> print(jsparse.kron(jsparse.eye(2), jnp.array([[1.0, 2.0]])).toarray())
        [[1. 2. 0. 0.]
         [0. 0. 1. 2.]]
    """
    a, b = trim(_as_tensor(a, "a")), trim(_as_tensor(b, "b"))
    require_countable(a.capacity * b.capacity)
    rank = max(a.ndim, b.ndim, 1)
    return _kron(_with_rank(a, rank), _with_rank(b, rank))


@on_host
@keeps_patterns
@jax.jit
def _kron(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    def for_pairs(left: Array, right: Array, combine: Callable[..., Array]) -> Array:
        return combine(left[:, None], right[None, :]).ravel()

    shape = tuple(map(operator.mul, a.shape, b.shape))
    integers, dtype = index_dtype(shape, a.indices, b.indices), jnp.result_type(a.values, b.values)
    a, b = (relocate(x, x.indices.astype(integers), x.shape) for x in (a, b))
    is_entry = for_pairs(a.entry_mask(), b.entry_mask(), operator.and_)
    columns = [
        xp.where(
            is_entry,
            for_pairs(a.indices[:, axis] * length, b.indices[:, axis], operator.add),
            PADDING,
        )
        for axis, length in enumerate(b.shape)
    ]
    values = for_pairs(a.values.astype(dtype), b.values.astype(dtype), operator.mul)
    return SparseTensor._unchecked(xp.stack(columns, axis=1), values, shape)


def block_diag(mats: Iterable[Block], *, dtype: DTypeLike | None = None) -> SparseTensor:
    """The matrix with these blocks along its diagonal, as `scipy.sparse.block_diag`.

    The slots of the blocks are put end to end.

    Args:
        mats: Sparse or dense matrices. A vector is one row, and a scalar one element. The zeros of
            a dense block get no slots, unless it is traced.
        dtype: The result's dtype. By default, that to which the blocks promote.

    Examples:
        >>> print(jsparse.block_diag([jsparse.eye(2), [[3.0, 4.0]]]).toarray())
        [[1. 0. 0. 0.]
         [0. 1. 0. 0.]
         [0. 0. 3. 4.]]
    """
    if is_any_sparse(mats) or not (mats := list(mats)):
        raise TypeError(f"`mats` must be a list of one or more blocks, but is {mats!r}.")
    blocks = [_as_block(x, f"mats[{number}]") for number, x in enumerate(mats)]
    tops, lefts = (_starts([x.shape[axis] for x in blocks]) for axis in (0, 1))
    *corners, shape = zip(tops, lefts, strict=True)
    return _joined(blocks, corners, shape, dtype)


def block_array(
    blocks: Sequence[Sequence[Block | None]], *, dtype: DTypeLike | None = None
) -> SparseTensor:
    """The matrix that a grid of blocks makes up, as `scipy.sparse.block_array`.

    Args:
        blocks: Rows of blocks, each as in `block_diag`. None is a block of zeros, which takes its
            height and its width from the others in its row and its column.
        dtype: The result's dtype. By default, that to which the blocks promote.

    Examples:
        >>> b = jsparse.from_dense(jnp.array([[2.0, 3.0]]))
        >>> print(jsparse.block_array([[jsparse.eye(2), b.T], [b, None]]).toarray())
        [[1. 0. 2.]
         [0. 1. 3.]
         [2. 3. 0.]]
    """
    height, width = _shape_of_grid(blocks)
    given = {
        (i, j): _as_block(blocks[i][j], f"blocks[{i}][{j}]")
        for i, j in itertools.product(range(height), range(width))
        if blocks[i][j] is not None
    }
    tops, lefts = _starts(_lengths(given, 0, height)), _starts(_lengths(given, 1, width))
    if not given:
        return eye(0, dtype=dtype or np.float32)
    corners = [(tops[i], lefts[j]) for i, j in given]
    return _joined([*given.values()], corners, (tops[-1], lefts[-1]), dtype)


def _shape_of_grid(blocks: Sequence[Sequence[object]]) -> tuple[int, int]:
    def is_list(x: object) -> bool:
        return isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.dtype == object)

    if not (is_list(blocks) and all(map(is_list, blocks))):
        raise TypeError(
            f"`blocks` must be a list of rows, each a list of blocks, but is {blocks!r}. For one "
            "row, pass [[a, b]]."
        )
    if len(set(widths := list(map(len, blocks)))) > 1:
        raise ValueError(
            f"The rows of `blocks` have the lengths {widths}, but must be equally long. Write None "
            "for a block of zeros."
        )
    return len(widths), max(widths, default=0)


def _lengths(blocks: dict[tuple[int, int], SparseTensor], axis: int, count: int) -> list[int]:
    """The height of each row of the grid, or the width of each column."""
    firsts: dict[int, tuple[int, int]] = {}
    for place, block in blocks.items():
        first = firsts.setdefault(place[axis], place)
        if block.shape[axis] != blocks[first].shape[axis]:
            raise ValueError(
                f"`blocks` has shape {blocks[first].shape} at {first} and {block.shape} at "
                f"{place}, but the blocks of a {('row', 'column')[axis]} must be equally "
                f"{('high', 'wide')[axis]}."
            )
    return [blocks[firsts[k]].shape[axis] if k in firsts else 0 for k in range(count)]


def _starts(lengths: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))


def _joined(
    blocks: list[SparseTensor], corners: Sequence[Shape], shape: Shape, dtype: DTypeLike | None
) -> SparseTensor:
    return placed([x if dtype is None else astype(x, dtype) for x in blocks], tuple(corners), shape)


def _as_block(value: Block | None, name: str) -> SparseTensor:
    if value is None:
        raise TypeError(f"`{name}` is None, but must be a matrix. Only block_array takes None.")
    if (tensor := _as_tensor(value, name)).ndim > 2:
        raise ValueError(f"`{name}` has shape {tensor.shape}, but a block must be a matrix.")
    return _with_rank(tensor, 2)


def _as_tensor(value: Block, name: str) -> SparseTensor:
    """The pattern of a dense array is concrete. A traced zero keeps a slot, for its gradient."""
    if is_any_sparse(value):
        return as_sparse(value, name)
    if is_concrete(value):
        with computed_at_once():
            return from_dense(as_dense(value, name))
    dense = as_dense(value, name)
    with computed_at_once():
        indices = all_coordinates(dense.shape)
    return SparseTensor._unchecked(indices, dense.ravel(), dense.shape)


def _with_rank(tensor: SparseTensor, rank: int) -> SparseTensor:
    return tensor if tensor.ndim == rank else _with_rank(expand_dims(tensor, 0), rank)

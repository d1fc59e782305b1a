"""Pads tensors to a few round sizes where nothing is traced, so that they share compilations.

Every op ignores padding, so a jitted function needs no change for this. The host adds the padding
and takes it off again, which compiles nothing; see `host.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

import jax
import numpy as np

from jsparse._core.aliases import PyTree, Shape
from jsparse._core.dimensions import ceil_div, power_of_two
from jsparse._core.host import (
    committed_device,
    is_eager,
    on_host,
    resized_on_host,
    resized_rows,
    suits_host,
)
from jsparse._core.indexing import PADDING, all_in_range
from jsparse._core.slices import RowTerms
from jsparse._core.tensor import SparseTensor, is_sparse

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The smallest round sizes, at which an op costs next to nothing.
FEW_SLOTS = 2**12
FEW_ROWS = 2**8
# Where the result's size is static, a larger tensor is worth a compilation of its own: it is
# likely to be used again, and copying it would take as long as the op.
_MOST_COPIED = 2**18
# Up to this size, the round sizes are the powers of two.
_MOST_DOUBLED = 2**20
_LARGEST_ROUNDED = 2**30


def round_size(size: int, least: int = FEW_SLOTS) -> int:
    """The next round size: a power of two, or for a large size one of four steps up to that."""
    if size > _LARGEST_ROUNDED:
        return size
    power = power_of_two(max(size, least))
    step = power if power <= _MOST_DOUBLED else power // 8
    return max(1, ceil_div(size, step)) * step


def at_round_sizes(
    result: Literal["entries", "slots", "dense"], *, any_shape: bool = False
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """For a jitted function: pads the tensors among its positional arguments.

    Args:
        result: What it returns. "entries" come before their padding, which `capacity.fit` then
            removes. "slots" follow those of the first tensor, and are cut back to its capacity.
            "dense" arrays do not depend on the capacity.
        any_shape: Says that all tensors, given and returned, have one shape, which only tells
            entries from padding. That is then rounded too.
    """

    def decorate(jitted: Callable[..., Result]) -> Callable[Arguments, Result]:
        @functools.wraps(jitted)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            tensors = list(filter(is_sparse, args))
            if not _can_pad(tensors) or (result != "entries" and any(map(_is_kept, tensors))):
                return jitted(*args, **kwargs)
            found = jitted(*(_padded(x, any_shape) if is_sparse(x) else x for x in args), **kwargs)
            if any_shape:
                found = _with_shape(found, tensors[0].shape)
            return _first_slots(found, tensors[0].capacity) if result == "slots" else found

        return run

    return decorate


def padded(*tensors: SparseTensor) -> Sequence[SparseTensor]:
    """The tensors at round sizes, for several jitted functions that must see the same slots."""
    return [_padded(x, False) for x in tensors] if _can_pad(tensors) else tensors


def padded_terms(terms: RowTerms) -> RowTerms:
    """Like `padded`, for the terms of `IndexedSlices`."""
    if not (terms.ids.ndim == 1 and is_eager() and suits_host(terms)):
        return terms
    parts = (
        x if x is None else resized_on_host(x, round_size(len(x), FEW_ROWS), fill)
        for x, fill in zip(terms, (PADDING, 0, 0, 0), strict=True)
    )
    return jax.device_put(RowTerms._make(parts), committed_device(terms))


def with_room(compute: Callable[[int], Result], size: int, least: int = FEW_SLOTS) -> Result:
    """`compute(size)`, whose results have `size` slots, by way of a round size."""
    return _first_slots(compute(round_size(size, least)), size) if is_eager() else compute(size)


def _can_pad(tensors: Sequence[SparseTensor]) -> bool:
    if not (tensors and is_eager()):
        return False
    # At rank 0 no slot can be padding.
    are_plain = all(type(x) is SparseTensor and x.ndim for x in tensors)
    return are_plain and suits_host(jax.tree.leaves(tensors))


def _is_kept(tensor: SparseTensor) -> bool:
    """Whether it is likely to serve many calls."""
    return tensor.is_prepared or tensor.capacity > _MOST_COPIED


def _padded(tensor: SparseTensor, any_shape: bool) -> SparseTensor:
    device = committed_device([tensor.indices, tensor.values])
    if any_shape:
        indices = np.asarray(tensor.indices)
        if not (is_entry := all_in_range(indices, tensor.shape)).all():
            indices = np.where(is_entry[:, None], indices, PADDING)
        # Coordinates of up to 24 bits in all are sorted in about the same time.
        shape = tuple(round_size(length, 2 ** (24 // tensor.ndim)) for length in tensor.shape)
        tensor = SparseTensor._unchecked(indices, tensor.values, shape)
    tensor = _resized(tensor, round_size(tensor.capacity), resized_on_host)
    return jax.device_put(tensor, device)  # `jax.transfer_guard` may forbid `jit` to do this.


def _resized(tensor: SparseTensor, slots: int, resize: Callable[..., Any]) -> SparseTensor:
    """With slots added or removed at the end. A prepared matrix stays prepared."""

    def resized(x: PyTree, fill: int = PADDING) -> PyTree:
        return None if x is None else resize(x, slots, fill)

    compressed = tensor._compressed and tuple(
        x._replace(sources=resized(x.sources), slots=resized(x.slots)) for x in tensor._compressed
    )
    return SparseTensor._unchecked(
        resized(tensor.indices), resized(tensor.values, 0), tensor.shape, compressed
    )


@on_host
def _first_slots(tree: Result, slots: int) -> Result:
    def cut(x: PyTree) -> PyTree:
        if is_sparse(x):
            return _resized(x, slots, resized_rows)
        return resized_rows(x, slots) if x.ndim else x

    return jax.tree.map(cut, tree, is_leaf=is_sparse)


def _with_shape(tree: Result, shape: Shape) -> Result:
    def reshaped(x: PyTree) -> PyTree:
        return SparseTensor._unchecked(x.indices, x.values, shape) if is_sparse(x) else x

    return jax.tree.map(reshaped, tree, is_leaf=is_sparse)

"""Lengths and shapes. A length may be symbolic, as that of a batch is under `jax.export`.

Python's `len`, `min` and `<` raise for such a length. It is at least one, and equals no integer.
"""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, cast

from jax.export import is_symbolic_dim

from jsparse._core.aliases import Shape


def is_symbolic(*lengths: Any) -> bool:
    return any(map(is_symbolic_dim, lengths))


def as_length(length: SupportsIndex) -> int:
    """`operator.index`, which lets a symbolic length pass."""
    return cast(int, length) if is_symbolic(length) else operator.index(length)


def exceeds(length: int, limit: int) -> bool:
    """`length > limit`, where that is known."""
    return not is_symbolic(length, limit) and length > limit


def ceil_div(length: int, divisor: int) -> int:
    return (length + divisor - 1) // divisor


def as_lengths(shape: Iterable[SupportsIndex], name: str) -> tuple[int, ...]:
    """A static tuple of integers."""
    try:
        return tuple(map(as_length, shape))
    except TypeError:
        raise TypeError(
            f"`{name}` must be a sequence of integers that are known outside jit, but is "
            f"{shape!r}. Pass a tuple of Python integers."
        ) from None


def as_shape(shape: Iterable[SupportsIndex], name: str = "dense_shape") -> Shape:
    """A static tuple of lengths."""
    lengths = as_lengths(shape, name)
    if any(exceeds(0, length) for length in lengths):
        raise ValueError(f"`{name}` is {lengths}, but no length may be negative.")
    return lengths


def power_of_two(count: int) -> int:
    """The smallest one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()

"""Lengths that may be symbolic, as those of a batch are under `jax.export`.

Python's `len`, `min` and `<` raise for such a length. It is at least one, and equals no integer.
"""

import operator
from typing import Any, SupportsIndex, cast

from jax.export import is_symbolic_dim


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

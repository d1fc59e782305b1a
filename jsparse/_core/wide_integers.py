"""Products of twice the width of their factors, for platforms and modes without 64-bit types."""

from jax import Array

from jsparse._core.aliases import SameArray
from jsparse._core.host import xp


def multiply_high(x: SameArray, factor: int) -> SameArray:
    """The upper half of `x * factor`, where both fit in the unsigned dtype of `x`."""
    half, number = 4 * x.dtype.itemsize, x.dtype.type
    mask = (1 << half) - 1
    x_high, x_low = x >> half, x & number(mask)
    high, low = number(factor >> half), number(factor & mask)
    middle = x_high * low + ((x_low * low) >> half)
    other_middle = x_low * high + (middle & number(mask))
    return x_high * high + (middle >> half) + (other_middle >> half)


def multiply_add_divmod(x: Array, factor: int, addend: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod(x * factor + addend, divisor)` for unsigned arrays, however large the product.

    The divisor is at most half the dtype's range. The quotient wraps if it does not fit.
    """
    bits, number = 8 * x.dtype.itemsize, x.dtype.type
    whole, part = divmod(factor, divisor)
    # This estimate of `x * part // divisor` is at most one too small.
    quotient = multiply_high(x, (part << bits) // divisor)
    modulus = number(divisor)
    carry, remainder = xp.divmod(x * number(part) - quotient * modulus, modulus)
    added, addend = xp.divmod(addend, modulus)
    last_carry, remainder = xp.divmod(remainder + addend, modulus)
    return x * number(whole % 2**bits) + quotient + carry + added + last_carry, remainder

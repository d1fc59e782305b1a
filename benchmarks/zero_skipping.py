"""`sparse_matmul` against `jnp.matmul`, as the share of zeros in one dense factor grows."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.results import Row, print_table
from benchmarks.timing import race, require_equal

SIZE = 2048


def factors(zeros: float, dtype: DTypeLike = np.float32) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    sparse, dense = rng.standard_normal((2, SIZE, SIZE), np.float32)
    sparse[rng.random(sparse.shape) < zeros] = 0
    return jnp.asarray(sparse, dtype), jnp.asarray(dense, dtype)


def compare(
    work: str, ours: Callable[..., Any], theirs: Callable[..., Any], *operands: jax.Array
) -> Row:
    contenders = {
        "jsparse": functools.partial(jax.jit(ours), *operands),
        "jnp.matmul": functools.partial(jax.jit(theirs), *operands),
    }
    require_equal({name: run() for name, run in contenders.items()})
    return Row(work, race(contenders, rounds=5))


def forward(
    work: str,
    zeros: float,
    dtype: DTypeLike = np.float32,
    transpose_a: bool = False,
    transpose_b: bool = False,
    side: str = "a",
) -> Row:
    def ours(a: jax.Array, b: jax.Array) -> jax.Array:
        return jsparse.sparse_matmul(a, b, transpose_a, transpose_b, side == "a", side == "b")

    def theirs(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.T if transpose_a else a, b.T if transpose_b else b
        return jnp.matmul(a, b, preferred_element_type=np.float32)

    return compare(work, ours, theirs, *factors(zeros, dtype)[:: 1 if side == "a" else -1])


def backward(work: str, zeros: float) -> Row:
    """Zeros get their true gradient, so only one of the two backward products can skip any."""

    def gradients(product: Callable[..., jax.Array]) -> Callable[..., Any]:
        return lambda a, b, cotangent: jax.vjp(product, a, b)[1](cotangent)

    ours = functools.partial(jsparse.sparse_matmul, a_is_sparse=True)
    return compare(work, gradients(ours), gradients(jnp.matmul), *factors(zeros), factors(0)[0])


def rows() -> Iterator[tuple[str, Callable[[str], Row]]]:
    """Each row's name, and how to measure it."""
    for percent in (0, 30, 40, 50, 80, 95, 99):
        yield f"{percent}% zeros", functools.partial(forward, zeros=percent / 100)
    variants = {
        "a transposed": {"transpose_a": True},
        "b transposed": {"transpose_b": True},
        "in b": {"side": "b"},
        "bfloat16": {"dtype": jnp.bfloat16},
    }
    for name, options in variants.items():
        for percent in (0, 95):
            measure = functools.partial(forward, zeros=percent / 100, **options)
            yield f"{percent}% zeros, {name}", measure
    for percent in (0, 95):
        yield f"{percent}% zeros, both gradients", functools.partial(backward, zeros=percent / 100)


def main() -> None:
    only = parse_arguments(__doc__).only
    measured = (measure(name) for name, measure in rows() if only in name)
    print_table(f"Zeros: sparse_matmul, {SIZE} x {SIZE} x {SIZE}", measured)


if __name__ == "__main__":
    main()

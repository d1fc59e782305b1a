"""`sparse_matmul` against `jnp.matmul`, as the share of zeros in one dense factor grows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.timing import Row, print_table, race, require_equal

SIZE = 2048


def factors(zeros, dtype=np.float32):
    rng = np.random.default_rng(0)
    sparse, dense = rng.standard_normal((2, SIZE, SIZE), np.float32)
    sparse[rng.random(sparse.shape) < zeros] = 0
    return jnp.asarray(sparse, dtype), jnp.asarray(dense, dtype)


def compare(work, ours, theirs, *operands):
    contenders = {
        "jsparse": functools.partial(jax.jit(ours), *operands),
        "jnp.matmul": functools.partial(jax.jit(theirs), *operands),
    }
    require_equal({name: run() for name, run in contenders.items()})
    return Row(work, race(contenders, rounds=5))


def forward(work, zeros, dtype=np.float32, transpose_a=False, transpose_b=False, side="a"):
    def ours(a, b):
        return jsparse.sparse_matmul(a, b, transpose_a, transpose_b, side == "a", side == "b")

    def theirs(a, b):
        a, b = a.T if transpose_a else a, b.T if transpose_b else b
        return jnp.matmul(a, b, preferred_element_type=np.float32)

    return compare(work, ours, theirs, *factors(zeros, dtype)[:: 1 if side == "a" else -1])


def backward(work, zeros):
    """Zeros get their true gradient, so only one of the two backward products can skip any."""

    def gradients(product):
        return lambda a, b, cotangent: jax.vjp(product, a, b)[1](cotangent)

    ours = functools.partial(jsparse.sparse_matmul, a_is_sparse=True)
    return compare(work, gradients(ours), gradients(jnp.matmul), *factors(zeros), factors(0)[0])


def rows():
    """Each row's name, and how to measure it."""
    for percent in (0, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99):
        yield f"{percent}% zeros", functools.partial(forward, zeros=percent / 100)
    variants = {
        "a transposed": {"transpose_a": True},
        "b transposed": {"transpose_b": True},
        "in b": {"side": "b"},
        "bfloat16": {"dtype": jnp.bfloat16},
    }
    for name, options in variants.items():
        for percent in (0, 50, 95):
            measure = functools.partial(forward, zeros=percent / 100, **options)
            yield f"{percent}% zeros, {name}", measure
    for percent in (0, 95):
        yield f"{percent}% zeros, both gradients", functools.partial(backward, zeros=percent / 100)


def main():
    only = parse_arguments(__doc__).only
    measured = (measure(name) for name, measure in rows() if only in name)
    print_table(f"sparse_matmul, {SIZE} x {SIZE} x {SIZE}", measured)


if __name__ == "__main__":
    main()

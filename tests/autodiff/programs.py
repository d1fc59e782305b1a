"""Random losses that cast, scale, reshape, slice and scan over a table, in mixed dtypes.

All numbers are small integers times powers of two. So nothing is rounded unless it leaves a dtype's
range, and a gradient must equal JAX's whatever the order of its sums.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jsparse

DTYPES = ("float32", "bfloat16", "float16")
HEIGHT, WIDTH = 96, 4


def scanned(f, ids):
    return lax.scan(lambda total, i: (total + f(i), None), np.float32(0), ids)[0]


def cut(t, context, start):
    return lax.dynamic_slice_in_dim(t, context.ids.ravel()[0].astype(np.int32), len(t) - start)


def pooled(t, i, weights=None, combiner="sum"):
    bags = jsparse.SparseTensor.from_padded(i.reshape(-1, i.shape[-1]))
    weights = None if weights is None else jnp.resize(jnp.array(weights, t.dtype), i.size)
    return jsparse.embedding_lookup_sparse(t, bags, weights, combiner)


class Context(NamedTuple):
    """What a change may depend on: the ids, and a scalar that is differentiated too."""

    ids: jax.Array
    learned: jax.Array


# Each takes the table, a context, and what was drawn for it.
CHANGES = {
    "cast": lambda t, c, x: t.astype(x.dtype),
    "multiply": lambda t, c, x: t * x.scale,
    "learned factor": lambda t, c, x: (x.scale * c.learned).astype(t.dtype) * t,
    "learned divisor": lambda t, c, x: t / c.learned.astype(t.dtype),
    "divide": lambda t, c, x: t / x.scale,
    "scale and cast": lambda t, c, x: (t * x.scale).astype(x.dtype),
    "cast and scale": lambda t, c, x: t.astype(x.dtype) * x.scale,
    "negate": lambda t, c, x: -t,
    "double": lambda t, c, x: t + t,
    "reshape rows": lambda t, c, x: t.reshape(len(t), *((2, -1) if t.ndim == 2 else (-1,))),
    "add an axis": lambda t, c, x: t[:, None],
    "slice": lambda t, c, x: t[x.start : -1],
    "stride": lambda t, c, x: t[x.start :: 2] if len(t) > HEIGHT // 2 else t[1:],
    "dynamic slice": lambda t, c, x: cut(t, c, x.start),
    "cast in jit": lambda t, c, x: jax.jit(lambda t: t.astype(x.dtype)[x.start :])(t),
}
# After these, a gradient may be dense. It must still be right.
DENSE_CHANGES = {
    "reduce precision": lambda t, c, x: lax.reduce_precision(t, 5, 2),
    "add a frozen copy": lambda t, c, x: t + lax.stop_gradient(t * x.scale),
    "through integers": lambda t, c, x: t.astype(np.int32).astype(t.dtype) - t,
    "reverse": lambda t, c, x: t[::-1],
    "merge rows": lambda t, c, x: t.reshape(-1, 2),
    "cut columns": lambda t, c, x: t.reshape(len(t), -1)[:, :2],
    "scale in a scan": lambda t, c, x: lax.scan(lambda t, _: (-2 * t, None), t, length=2)[0],
    "scan over rows": lambda t, c, x: lax.map(lambda row: row.astype(x.dtype), t),
    "scale in a cond": lambda t, c, x: lax.cond(c.learned > 1, lambda: t * x.scale, lambda: t),
}
READS = {
    "index": lambda t, i: t[i],
    "one row": lambda t, i: t[i.ravel()[0]],
    "take": lambda t, i: jnp.take(t, i, axis=0, fill_value=3),
    "clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "vmap": lambda t, i: jax.vmap(lambda j: t[j])(i.ravel()),
    "window": lambda t, i: lax.dynamic_slice_in_dim(t, i.ravel()[-1], 2),
    "first rows": lambda t, i: t[:3],
    "lookup": lambda t, i: jsparse.embedding_lookup(t, jnp.minimum(i, 5)),
    "sum": lambda t, i: pooled(t, jnp.minimum(i, 5)),
    "mean": lambda t, i: pooled(t, jnp.clip(i, 0, 5), combiner="mean"),
    "weighted": lambda t, i: pooled(t, jnp.minimum(i, 5), [0.25, -2, 4]),
    "large weights": lambda t, i: pooled(t, jnp.minimum(i, 5), [2.0**10, 2.0**11]),
    "small weights": lambda t, i: pooled(t, jnp.minimum(i, 5), [2.0**-12, 2.0**-13]),
}
CALLS = {
    "direct": lambda f, i: f(i),
    "jit": lambda f, i: jax.jit(f)(i),
    "remat": lambda f, i: jax.checkpoint(f)(i),
    "cond": lambda f, i: lax.cond(i[0, 0] > 0, f, lambda i: 2 * f(i[0]), i),
    "vmap": lambda f, i: jax.vmap(f)(i).sum(),
    "scan": scanned,
    "scan of remat": lambda f, i: scanned(jax.checkpoint(f), i),
    "fori_loop": lambda f, i: lax.fori_loop(0, 2, lambda n, x: x + f(i[n]), np.float32(0)),
}


class Change(NamedTuple):
    name: str
    dtype: str
    scale: float
    start: int

    def __call__(self, table, context):
        return (CHANGES | DENSE_CHANGES)[self.name](table, context, self)


class Use(NamedTuple):
    """Changes outside a call, more inside it, a lookup, and the size of the rows' cotangents."""

    outer: list[Change]
    call: str
    inner: list[Change]
    read: str
    scale: float

    def __call__(self, table, context):
        table = changed(table, context, self.outer)

        def score(ids):
            own = changed(table, context._replace(ids=ids), self.inner)
            rows = READS[self.read](own, ids).astype(np.float32).ravel()
            return (rows * np.resize(np.float32([1, 2, -1, 1, 0]), rows.size) * self.scale).sum()

        return CALLS[self.call](score, context.ids)


class Program(NamedTuple):
    dtype: str
    id_dtype: str
    shared: list[Change]
    uses: list[Use]

    def loss(self, params, ids):
        context = Context(ids, params["scale"])
        table = changed(params["table"], context, self.shared)
        return sum(use(table, context) for use in self.uses)

    def arguments(self, rng):
        table = rng.integers(-4, 5, (HEIGHT, WIDTH))
        ids = rng.choice([0, 1, 1, 1, 2, 5, -1, 127], (2, 4)).astype(self.id_dtype)
        return {"table": jnp.asarray(table, self.dtype), "scale": jnp.float32(2)}, jnp.asarray(ids)

    @property
    def is_sparse(self):
        changes = [*self.shared, *(x for use in self.uses for x in (*use.outer, *use.inner))]
        return all(x.name in CHANGES for x in changes)


def changed(table, context, changes):
    return functools.reduce(lambda t, change: change(t, context), changes, table)


def random_program(rng):
    def pick(choices):
        return list(choices)[rng.integers(len(choices))]

    def scale():  # Two of them can leave float16's range.
        return 2.0 ** pick([-14, -12, -1, 0, 1, 2, 10])

    def changes():
        kinds = [CHANGES if rng.random() < 0.95 else DENSE_CHANGES for _ in range(rng.integers(3))]
        return [Change(pick(x), pick(DTYPES), scale(), pick(range(4))) for x in kinds]

    count = pick([1, 1, 2])
    uses = [Use(changes(), pick(CALLS), changes(), pick(READS), scale()) for _ in range(count)]
    return Program(
        pick(DTYPES), pick(["int32", "int32", "int8", "uint8", "uint32"]), changes(), uses
    )

"""Tables whose rows are split over devices."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding

from jsparse._core.aliases import ArrayLike, DTypeLike
from jsparse._core.checks import as_size
from jsparse._core.dimensions import as_shape
from jsparse._core.indexing import as_indices, in_range, is_concrete
from jsparse._core.mesh import spec_of

# Users' stored tables depend on this.
_MOST_STRIPE_BITS = 12


def init_table(
    initializer: Callable[..., Array],
    key: Array,
    shape: Sequence[int],
    sharding: NamedSharding | jax.P,
    dtype: DTypeLike = np.float32,
) -> Array:
    """`initializer(key, shape, dtype)`, of which each device computes only its own shard.

    The values do not depend on the sharding. Under `jit` or `eval_shape`, pass a `NamedSharding`.

    Args:
        initializer: Such as `jax.nn.initializers.normal(0.01)`.
        key: A random key.
        shape: The table's shape.
        sharding: A `NamedSharding`, or a `jax.P` on the mesh that `jax.set_mesh` set.
        dtype: The table's dtype.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Explicit,))
        >>> with jax.set_mesh(mesh):
        ...     normal, key = jax.nn.initializers.normal(), jax.random.key(0)
        ...     table = jsparse.train.init_table(normal, key, (1024, 8), jax.P("x", None))
        >>> print(jax.typeof(table))
        float32[1024@x,8]
    """
    shape = as_shape(shape, "shape")
    if isinstance(sharding, jax.P):
        sharding = NamedSharding(jax.sharding.get_mesh(), sharding)
    mesh = sharding.mesh
    bits, impl = jax.random.key_data(key), jax.random.key_impl(key)
    explicit = [[x for x in jax.tree.leaves(y) if x in mesh.explicit_axes] for y in sharding.spec]

    def make(bits: Array) -> Array:
        # With automatic axes the compiler carries the result's sharding back into the initializer.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.sharding.auto_axes(
                lambda bits: initializer(jax.random.wrap_key_data(bits, impl=impl), shape, dtype),
                out_sharding=spec_of(*map(tuple, explicit)),
            )(bits)

    # Only from the host can a key reach the devices of all processes, wherever it was made.
    bits = jax.device_put(
        np.asarray(bits) if is_concrete(bits) else bits, sharding.update(spec=jax.P())
    )
    return jax.jit(make, out_shardings=sharding)(bits)


def interleave(ids: ArrayLike, num_rows: int) -> Array:
    """The row that holds each id, in a layout that deals consecutive ids out to all shards.

    A shard is a block of consecutive rows, so ids that are sorted by frequency would load the first
    one most. Look up `interleave(ids, num_rows)` instead. It is a permutation of `range(num_rows)`
    that does not depend on the mesh, so a checkpoint serves any number of devices. Ids out of range
    stay as they are.

    Examples:
        >>> print(jsparse.train.interleave([0, 1, 2, 3, 4, -1], 16))
        [ 0  8  4 12  1 -1]
    """
    ids, num_rows = as_indices(ids, "ids"), as_size(num_rows, "num_rows")
    if num_rows - 1 > np.iinfo(ids.dtype).max:
        raise ValueError(
            f"`num_rows` is {num_rows}, but `ids` has dtype {ids.dtype}. Use int64 ids, with "
            "jax.config.update('jax_enable_x64', True)."
        )
    # Ids take turns among 2**bits stripes. In bit-reversed order, consecutive turns lie far apart.
    bits = min(_MOST_STRIPE_BITS, num_rows.bit_length() // 2)
    stripe = sum(((ids >> bit) & 1) << (bits - 1 - bit) for bit in range(bits))
    stripe_length = num_rows >> bits
    rows = stripe * stripe_length + (ids >> bits)
    return jnp.where(in_range(ids, stripe_length << bits), rows, ids)

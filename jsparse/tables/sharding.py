"""What training on several devices needs beyond JAX's own meshes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, lax

from jsparse._core.checks import as_size, require_choice
from jsparse._core.indexing import as_indices, in_range, is_concrete
from jsparse._core.mesh import spec_of
from jsparse._core.primitive import vary_alike, varying_axes
from jsparse._core.slices import IndexedSlices, is_slices
from jsparse._core.tensor import as_shape
from jsparse.autodiff.rewrite import gather_terms

Reduction = Literal["sum", "mean"]

# Users' stored tables depend on this.
_MOST_STRIPE_BITS = 12


def init_table(
    initializer: Callable[..., Array],
    key: Array,
    shape: Sequence[int],
    sharding: NamedSharding | jax.P,
    dtype: Any = np.float32,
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
    mesh: Any = sharding.mesh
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


def interleave(ids: Any, num_rows: int) -> Array:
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


def all_reduce_gradients(grads: Any, axis_name: Any, reduction: Reduction = "mean") -> Any:
    """Inside `jax.shard_map`, combines the gradients of each device's own loss.

    This is TensorFlow's `CrossShardOptimizer`: pass the result to `opt.apply`. `IndexedSlices` stay
    sparse, and their capacity grows with the number of devices. Where `shard_map` tracks that a
    parameter is the same on all devices, `grad` has summed already, and no second sum is taken.

    Args:
        grads: A pytree of arrays and `IndexedSlices`.
        axis_name: The mesh axis that the batch is split over, or a tuple of them.
        reduction: "sum" or "mean".

    Examples:
        >>> mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Explicit,))
        >>> @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        ... def gradient(table, ids):
        ...     grads = jsparse.grad(lambda table: table[ids].sum())(table)
        ...     return jsparse.train.all_reduce_gradients(grads, "data")
        >>> ids = jax.device_put(jnp.array([2, 0]), jax.NamedSharding(mesh, jax.P("data")))
        >>> gradient(jnp.ones(3), ids)
        IndexedSlices(float32[3], capacity=2, indices=[2, 0])
    """
    require_choice(reduction, get_args(Reduction), "reduction")
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    is_tracked = bool(varying_axes(lax.axis_index(names)))

    def combined(grad: Any) -> Any:
        leaves, tree = jax.tree.flatten(grad._terms if is_slices(grad) else grad)
        leaves = vary_alike(leaves)
        axes = tuple(name for name in names if not is_tracked or name in varying_axes(leaves[0]))
        if axes and is_slices(grad):
            to = "invarying" if is_tracked else "varying"
            terms = gather_terms(jax.tree.unflatten(tree, leaves), axes, to)
            grad = IndexedSlices._from_terms(terms, grad.shape)
        elif axes:
            grad = lax.psum(grad, axes)
        return grad / lax.axis_size(names) if reduction == "mean" else grad

    return jax.tree.map(combined, grads, is_leaf=is_slices)

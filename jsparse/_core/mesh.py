"""Arrays on an explicit mesh: reading their shardings, and running a kernel on each device."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P, lax
from jax.sharding import AbstractMesh, Mesh

from jsparse._core.aliases import DTypeLike, PyTree, SameTree, Shape, Shaped
from jsparse._core.indexing import PADDING

# The mesh axes over which one dimension of an array is split.
MeshAxes = tuple[str, ...]


def _sharding_of(x: Shaped) -> NamedSharding:
    return (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)).sharding


def explicit_mesh(*operands: PyTree) -> AbstractMesh | Mesh | None:
    """The mesh of these pytrees of arrays or types, if it has explicit axes; otherwise None."""
    meshes = (_sharding_of(x).mesh for x in jax.tree.leaves(operands))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def axes_of(x: Shaped) -> list[MeshAxes]:
    """How each dimension of an array or a type is split."""
    spec = _sharding_of(x).spec
    return [() if names is None else tuple(jax.tree.leaves(names)) for names in spec]


def axes_of_batch(operands: PyTree, batched: PyTree) -> MeshAxes:
    """How the first axis is split of those arrays for which `batched` is true."""
    pairs = zip(jax.tree.leaves(operands), jax.tree.leaves(batched), strict=True)
    return max((axes_of(x)[0] for x, is_batched in pairs if is_batched), key=len)


def spec_of(*dimensions: MeshAxes) -> P:
    return P(*(names or None for names in dimensions))


def count_shards(mesh: AbstractMesh | Mesh | None, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in axes) if mesh else 1


def result_type(
    shape: Shape,
    dtype: DTypeLike,
    mesh: AbstractMesh | Mesh | None,
    *dimensions: MeshAxes,
) -> jax.ShapeDtypeStruct:
    sharding = mesh and NamedSharding(mesh, spec_of(*dimensions))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def split_as(x: Array, *dimensions: MeshAxes) -> Array:
    """Splits the first dimensions of `x` like this, and no other. Off a mesh, does nothing."""
    mesh = explicit_mesh(x)
    if mesh is None or axes_of(x) == [*dimensions, *[()] * (x.ndim - len(dimensions))]:
        return x
    return jax.reshard(x, NamedSharding(mesh, spec_of(*dimensions)))


def split_like(x: Array, model: Array) -> Array:
    """Splits the rows of `x` as those of `model`, if their number allows it."""
    mesh, axes = explicit_mesh(x), axes_of(model)[0]
    return split_as(x, () if not mesh or x.shape[0] % count_shards(mesh, axes) else axes)


def gathered_for(table: PyTree, slots: Array) -> Array:
    """`slots`, no longer split over the axes that split the table."""
    taken = {name for x in jax.tree.leaves(table) for axes in axes_of(x) for name in axes}
    return split_as(slots, tuple(name for name in axes_of(slots)[0] if name not in taken))


def whole(tree: SameTree) -> SameTree:
    """The same arrays, whole on every device."""
    return jax.tree.map(split_as, tree)


def on_each_device(
    function: Callable[..., SameTree], specs: PyTree, result_specs: PyTree, *operands: PyTree
) -> SameTree:
    """Calls `function` on each device's share of the operands. `specs` is a prefix of those."""
    mesh = cast(AbstractMesh, explicit_mesh(operands))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            function,
            in_specs=specs,
            out_specs=result_specs,
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(*jax.reshard(operands, jax.tree.broadcast(shardings, operands)))


def own_rows(ids: Array, axes: MeshAxes, length: int) -> Array:
    """Ids as rows of this device's shard of `length` rows. Those of other shards become padding."""
    if not axes:
        return ids
    shard = lax.axis_index(axes).astype(ids.dtype)
    if not 0 < length <= np.iinfo(ids.dtype).max:
        return jnp.where(shard == 0, ids, PADDING)
    return jnp.where(ids // length == shard, ids % length, PADDING)


def varying_axes(x: Array) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which `x` differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def placed_as(x: Array, model: jax.core.ShapedArray) -> Array:
    """`x`, split as this type is, and in `shard_map` varying as it does."""
    missing = tuple(sorted(model.manual_axis_type.varying - varying_axes(x)))
    x = lax.pcast(x, missing, to="varying") if missing else x
    if explicit_mesh(model) and not explicit_mesh(x):
        return jax.reshard(x, model.sharding)
    return split_as(x, *axes_of(model))


def vary_alike(arrays: Sequence[Array]) -> list[Array]:
    """In `shard_map` operands must vary alike. The cast transposes to the sum that is needed."""
    axes = frozenset().union(*map(varying_axes, arrays))
    missing = [tuple(sorted(axes - varying_axes(x))) for x in arrays]
    return [
        lax.pcast(x, names, to="varying") if names else x
        for x, names in zip(arrays, missing, strict=True)
    ]

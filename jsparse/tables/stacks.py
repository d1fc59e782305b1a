"""Tables that share one array, and the way between that and one array a table.

On a mesh of `n` shards, id `i` of every table lies on shard `i % n`, and each shard holds its part
of every table. So all tables, and the most frequent ids of each, spread over all devices.
"""

import abc
import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P, lax
from jax.sharding import Mesh, make_single_device_sharding

from jsparse._core.aliases import ArrayLike, DTypeLike, PyTree, SameArray, SameTree, Shape, Shaped
from jsparse._core.indexing import PADDING, is_concrete
from jsparse._core.mesh import MeshAxes, axes_of, count_shards, spec_of
from jsparse._core.slices import is_slices
from jsparse.autodiff.selections import select_rows


@dataclasses.dataclass(frozen=True)
class Stack:
    """Where the rows of some tables lie in one array."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    mesh: Mesh | None
    axes: MeshAxes  # Those that split the rows. If there are none, every device has all rows.

    @functools.cached_property
    def key(self) -> str:
        """Differs between layouts, so that a raw array never loads into another in silence."""
        layout = repr((self.names, self.sizes, self.num_shards)).encode()
        return f"stack_{zlib.crc32(layout):08x}"

    @property
    def num_shards(self) -> int:
        return count_shards(self.mesh, self.axes)

    @functools.cached_property
    def _starts(self) -> list[int]:
        """Where each table begins within a shard, then the shard's length."""
        return np.cumsum([0, *(-(-size // self.num_shards) for size in self.sizes)]).tolist()

    @property
    def height(self) -> int:
        return self.num_shards * self._starts[-1]

    @property
    def sharding(self) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, spec_of(self.axes))

    def size(self, name: str) -> int:
        return self.sizes[self.names.index(name)]

    def span(self, name: str) -> tuple[int, int]:
        """The table's first row within a shard, and its number of rows there."""
        start, end = self._starts[self.names.index(name) :][:2]
        return start, end - start

    def unstacked_height(self, name: str) -> int:
        """Padded until each shard can send an equal part to every other."""
        return self.size(name) + -self.size(name) % self.num_shards**2

    def places_of(self, name: str, ids: SameArray) -> SameArray:
        """The rows of ids that are in range for one table."""
        shards = self.num_shards
        return ids % shards * self._starts[-1] + ids // shards + self.span(name)[0]

    def rows_of(self, ids: Array, tables: int | np.ndarray) -> Array:
        """The rows of ids of the tables that are numbered `tables`, which broadcasts against them.

        A negative id gives -1, and one beyond its own table gives the row beyond the stack.
        """
        dtype = np.dtype(np.int32 if self.height <= np.iinfo(np.int32).max else np.int64)
        ids = ids.astype(np.promote_types(ids.dtype, dtype))
        sizes, starts = (np.array(x, ids.dtype)[tables] for x in (self.sizes, self._starts))
        rows = ids + starts
        if self.num_shards > 1:
            rows = ids % self.num_shards * self._starts[-1] + ids // self.num_shards + starts
        return jnp.where(ids < 0, PADDING, jnp.where(ids < sizes, rows, self.height)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class _Member:
    """One table of a stack, as a `Selection`."""

    stack: Stack
    name: str

    @property
    def height(self) -> int:
        return self.stack.unstacked_height(self.name)

    def read(self, array: Array) -> Array:
        return _read(self.stack, self.name, array)

    def rows_of(self, ids: Array) -> Array:
        is_own = ids // self.stack.num_shards < self.stack.span(self.name)[1]
        return jnp.where(is_own, self.stack.places_of(self.name, ids), PADDING)


class Stacked(abc.ABC):
    """A pytree whose arrays depend on the mesh, and which can be a dict by table name instead."""

    @property
    @abc.abstractmethod
    def _names(self) -> set[str]: ...

    @abc.abstractmethod
    def _unstacked(self) -> dict[str, PyTree]: ...

    @abc.abstractmethod
    def _restacked(self, by_name: Mapping[str, PyTree]) -> "Stacked":
        """Another with this one's layout. Reads only this one's shapes and dtypes."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Tables(Stacked):
    """The tables of a `TableCollection`, or their gradients or state, as a pytree.

    It has a leaf for each stack of tables. How those are laid out depends on the mesh and may
    change, so read, write and save rows through `unstack_tables` and `stack_tables`.
    """

    stacks: dict[str, PyTree]
    layout: tuple[Stack, ...] = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Tables({' | '.join(', '.join(x.names) for x in self.layout)})"

    @property
    def _names(self) -> set[str]:
        return {name for stack in self.layout for name in stack.names}

    def _unstacked(self) -> dict[str, PyTree]:
        return {
            name: jax.tree.map(
                functools.partial(table_of, stack, name), self.stacks[stack.key], is_leaf=is_slices
            )
            for stack in self.layout
            for name in stack.names
        }

    def _restacked(self, by_name: Mapping[str, PyTree]) -> "Tables":
        stacks = {
            stack.key: jax.tree.map(
                functools.partial(stack_of, stack),
                self.stacks[stack.key],
                *(by_name[name] for name in stack.names),
            )
            for stack in self.layout
        }
        return Tables(stacks, self.layout)


def unstack_tables(tree: PyTree) -> PyTree:
    """Replaces each `Tables` in a pytree with a dict from names to copies of the tables.

    This is the form to save: its paths depend neither on the mesh nor on the stacking, and row `i`
    belongs to id `i`. A sharded table stays sharded, and ends in rows of padding. Leaves of
    `jax.ShapeDtypeStruct` give such leaves, with the shardings that Orbax should restore to.

    A collection's `TableKeys` become such a dict too, with the key of each row.

    Inside `jsparse.grad` and `jit`, a lookup in one of the tables copies nothing, and touches only
    the rows that it reads.

    Examples:
        >>> config = jsparse.train.TableConfig(10, 4, name="items")
        >>> collection = jsparse.train.TableCollection({"id": jsparse.train.FeatureConfig(config)})
        >>> jsparse.train.unstack_tables(collection.init(jax.random.key(0)))["items"].shape
        (10, 4)
    """
    tree = with_own_nodes(tree)
    return jax.tree.map(lambda x: x._unstacked() if is_stacked(x) else x, tree, is_leaf=is_stacked)


def stack_tables(tree: PyTree, like: PyTree) -> PyTree:
    """The inverse of `unstack_tables`. It also takes tables without padding, and NumPy arrays.

    Args:
        tree: A pytree with a dict of tables wherever `like` has a `Tables`.
        like: A pytree with the wanted layout. Only its shapes and dtypes are read, so it may come
            from `jax.eval_shape`.

    Examples:
        >>> config = jsparse.train.TableConfig(3, 1, name="items")
        >>> collection = jsparse.train.TableCollection({"id": jsparse.train.FeatureConfig(config)})
        >>> like = jax.eval_shape(collection.init, jax.random.key(0))
        >>> tables = jsparse.train.stack_tables({"items": jnp.array([[1.0], [2.0], [4.0]])}, like)
        >>> print(collection.lookup(tables, {"id": [2]})["id"])
        [[4.]]
    """

    def stack_node(model: PyTree, node: PyTree) -> PyTree:
        if not is_stacked(model):
            return node
        names = sorted(model._names)
        if not isinstance(node, Mapping) or sorted(node) != names:
            found = sorted(node) if isinstance(node, Mapping) else f"a {type(node).__name__}"
            raise ValueError(f"`like` has the tables {names}, but there `tree` has {found}.")
        return model._restacked(node)

    return jax.tree.map(stack_node, with_own_nodes(like), tree, is_leaf=is_stacked)


def with_own_nodes(tree: SameTree) -> SameTree:
    """Flax's optimiser turns the state of `Tables` into a mapping. This makes it `Tables` again.

    The mapping has lost its layout, so `tree` must hold the tables themselves too.
    """
    tables = [x for x in jax.tree.leaves(tree, is_stacked) if isinstance(x, Tables)]
    layouts = {frozenset(x.stacks): x.layout for x in tables}

    def was_tables(node: object) -> bool:
        stacks = node.get("stacks") if isinstance(node, Mapping) and len(node) == 1 else None
        return isinstance(stacks, Mapping) and frozenset(stacks) in layouts

    def restored(node: PyTree) -> PyTree:
        if not was_tables(node):
            return node
        return Tables(dict(node["stacks"]), layouts[frozenset(node["stacks"])])

    return jax.tree.map(restored, tree, is_leaf=lambda x: was_tables(x) or is_stacked(x))


def filled(stack: Stack, row_shape: Shape, dtype: DTypeLike, make: Callable[[str], Array]) -> Array:
    """The array of a stack. Holds just one of the tables that `make` returns at a time."""
    array = zeros_on(stack.sharding)((stack.height, *row_shape), dtype)
    for name in stack.names:
        array = _write(stack, name, array, make(name))
    return array


@functools.cache
def zeros_on(sharding: NamedSharding | None) -> Callable[..., Array]:
    """Works inside `jit` and outside, whether or not a mesh is set."""
    if sharding is None:
        return jax.jit(jnp.zeros, static_argnums=(0, 1))

    def zeros(shape: Shape, dtype: DTypeLike) -> Array:
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            return jnp.zeros(shape, dtype, out_sharding=sharding)

    return jax.jit(zeros, static_argnums=(0, 1), out_shardings=sharding)


def is_stacked(node: object) -> bool:
    return isinstance(node, Stacked)


def _has_rows(stack: Stack, leaf: Shaped) -> bool:
    """False for a scalar, such as a count of steps, which all of a stack's tables share."""
    if is_slices(leaf) or leaf.shape[:1] not in [(), (stack.height,)]:
        raise ValueError(
            f"The stack of {list(stack.names)} holds a {type(leaf).__name__} of shape "
            f"{leaf.shape}, but only scalars and arrays of {stack.height} rows split by table."
        )
    return leaf.ndim > 0


def table_of(
    stack: Stack, name: str, leaf: Array | jax.ShapeDtypeStruct
) -> Array | jax.ShapeDtypeStruct:
    has_rows = _has_rows(stack, leaf)
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return _unstacked(stack, name, leaf) if has_rows else leaf
    sharding: jax.sharding.Sharding = stack.sharding or make_single_device_sharding(
        jax.local_devices()[0]
    )
    if stack.mesh is not None and not has_rows:
        sharding = NamedSharding(stack.mesh, P())
    shape = (stack.unstacked_height(name), *leaf.shape[1:]) if has_rows else ()
    return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)


def _unstacked(stack: Stack, name: str, array: Array) -> Array:
    """In a loss, `jsparse.grad` can then read just the rows that are looked up."""
    is_part = len(stack.names) > 1 or stack.num_shards > 1
    if is_part and isinstance(array, jax.core.Tracer) and axes_of(array)[0] == stack.axes:
        return select_rows(array, _Member(stack, name))
    return _read(stack, name, array)


def stack_of(stack: Stack, model: Shaped, *leaves: ArrayLike) -> Array:
    if _has_rows(stack, model):
        given = dict(zip(stack.names, leaves, strict=True))
        return filled(
            stack, model.shape[1:], model.dtype, lambda x: _placed(stack, x, given[x], model)
        )
    if is_concrete(leaves) and len(values := {np.asarray(x).item() for x in leaves}) > 1:
        raise ValueError(
            f"The tables {list(stack.names)} are stacked, so must share their count of steps, but "
            f"have {sorted(values)}. Give them the same one."
        )
    scalar = jnp.array(leaves[0], model.dtype)
    return scalar if stack.mesh is None else jax.device_put(scalar, NamedSharding(stack.mesh, P()))


def _placed(stack: Stack, name: str, table: ArrayLike, model: Shaped) -> Array:
    """A table as `_write` takes it."""
    size, height = stack.size(name), stack.unstacked_height(name)
    table = table if isinstance(table, Array) else np.asarray(table)
    if table.ndim != model.ndim or table.shape[1:] != model.shape[1:] or len(table) < size:
        raise ValueError(
            f"Table {name!r} has shape {table.shape}, but needs {(size, *model.shape[1:])}. "
            "Further rows are taken as padding. To add rows, use jsparse.tables.grow."
        )
    if len(table) != height:
        on_host = is_concrete(table)
        table = (np.asarray(table) if on_host else table)[:size]
        padding = [(0, height - size)] + [(0, 0)] * (table.ndim - 1)
        table = (np if on_host else jnp).pad(table, padding)
    return jax.device_put(table, stack.sharding)


def _on_each_shard(stack: Stack, function: Callable[..., Array], *arrays: Array) -> Array:
    if not stack.axes:
        return function(*arrays)
    spec = spec_of(stack.axes)
    return jax.shard_map(function, mesh=stack.mesh, in_specs=spec, out_specs=spec)(*arrays)


def _exchange(stack: Stack, parts: Array) -> Array:
    """Sends `parts[i]` to shard i. Flat, or jaxlib 0.11.2 may give the parts unlike layouts."""
    return lax.all_to_all(parts.ravel(), stack.axes, 0, 0, tiled=True).reshape(parts.shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read(stack: Stack, name: str, array: Array) -> Array:
    (start, length), shards = stack.span(name), stack.num_shards

    def read(shard: Array) -> Array:
        rows = shard[start : start + length]
        if shards == 1:
            return rows
        rows = jnp.pad(rows, [(0, -length % shards)] + [(0, 0)] * (rows.ndim - 1))
        received = _exchange(stack, rows.reshape(shards, -1, *rows.shape[1:]))
        return received.swapaxes(0, 1).reshape(rows.shape)

    return _on_each_shard(stack, read, array)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _write(stack: Stack, name: str, array: Array, table: Array) -> Array:
    (start, length), shards = stack.span(name), stack.num_shards

    def write(shard: Array, rows: Array) -> Array:
        if shards > 1:
            sent = rows.reshape(-1, shards, *rows.shape[1:]).swapaxes(0, 1)
            rows = _exchange(stack, sent).reshape(rows.shape)
        return lax.dynamic_update_slice_in_dim(shard, rows[:length].astype(shard.dtype), start, 0)

    return _on_each_shard(stack, write, array, table)

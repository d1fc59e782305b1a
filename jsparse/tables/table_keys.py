"""The keys of a collection's keyed tables, and what happens to a row when its key changes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P

from jsparse._core.aliases import DTypeLike, PyTree, SameTree, Shape
from jsparse._core.indexing import write_rows
from jsparse._core.mesh import axes_of, explicit_mesh, on_each_device, own_rows, spec_of, split_as
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.keys.renew import POOL_ROWS, renew
from jsparse.tables.key_index import Keys, flat_keys, in_places_of
from jsparse.tables.key_shards import Assignment, KeyShards, KeyState
from jsparse.tables.stacks import Stacked
from jsparse.train.interop import Init
from jsparse.train.restart import restart_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyRows:
    """The rows that `assign` or `find` gave for a feature's keys. A keyed lookup takes only these.

    `rows` is an array or a tensor like the keys, with -1 for a key that has no row.
    """

    rows: Array | SparseTensor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TableKeys(Stacked):
    """The keys of a collection's keyed tables, as a pytree. `[name]` is one table's `KeyState`.

    Like `Tables`, it depends on the mesh, so save it through `unstack_tables`. Checkpoints store
    its field names, but treat the fields themselves as private.
    """

    states: dict[str, KeyState]
    pools: dict[str, Array]
    shards: tuple[KeyShards, ...] = dataclasses.field(metadata={"static": True})

    def __getitem__(self, name: str) -> KeyState:
        return self.states[name]

    def __repr__(self) -> str:
        return f"TableKeys({' | '.join(self._by_name)})"

    @property
    def _names(self) -> set[str]:
        return set(self._by_name)

    @property
    def _by_name(self) -> dict[str, KeyShards]:
        return {x.stack.names[0]: x for x in self.shards}

    def _unstacked(self) -> dict[str, PyTree]:
        return {
            name: x.portable(self.states[name]) | {"pool": x.as_whole(self.pools[name])}
            for name, x in self._by_name.items()
        }

    def _restacked(self, by_name: Mapping[str, PyTree]) -> "TableKeys":
        states, pools = {}, {}
        for name, shards in self._by_name.items():
            model, pool = self.pools[name], by_name[name]["pool"]
            if pool.shape != model.shape:
                raise ValueError(
                    f"The keys of {name!r} were saved with rows of width {pool.shape[1]}, but the "
                    f"table now has {model.shape[1]}. Give it the same `dim`."
                )
            states[name] = shards.restored(by_name[name])
            pools[name] = shards.copied(pool, model.dtype)
        return TableKeys(states, pools, self.shards)


class NewRows(NamedTuple):
    """The rows of an array that have just got these keys, with their table's pool."""

    rows: Array
    keys: Array
    pool: Array


def new_pool(
    initializer: Callable[..., Array], key: Array, shape: Shape, dtype: DTypeLike
) -> Array:
    """The rows that new keys' first weights are mixed from.

    They are cut from tables of the whole `shape`, since an initialiser's scale may depend on it.
    """

    def first_rows(key: Array) -> Array:
        draws = -(-POOL_ROWS // shape[0])
        tables = jax.vmap(lambda x: initializer(x, shape, dtype))(jax.random.split(key, draws))
        return tables[:, :POOL_ROWS].reshape(-1, *shape[1:])[:POOL_ROWS].astype(dtype)

    return jax.jit(first_rows)(key)


def empty_keys(pools: Mapping[KeyShards, Array]) -> TableKeys:
    return TableKeys(
        {x.stack.names[0]: x.init() for x in pools},
        {x.stack.names[0]: x.copied(pool, pool.dtype) for x, pool in pools.items()},
        tuple(pools),
    )


def find_together(index: TableKeys, name: str, features: Sequence[Keys]) -> list[KeyRows]:
    """The rows of several features of one table."""
    return _split(index._by_name[name].find(index[name], _joined(features)), features)


def assign_together(
    index: TableKeys, name: str, features: Sequence[Keys], admit_all: bool = False
) -> tuple[list[KeyRows], Assignment, TableKeys]:
    """The features are one batch, so none evicts the keys of another."""
    shards = index._by_name[name]
    shards = dataclasses.replace(shards, admit_after=1) if admit_all else shards
    assigned, state = shards.assign(index[name], _joined(features))
    index = dataclasses.replace(index, states=index.states | {name: state})
    return _split(assigned.rows, features), assigned, index


def _joined(features: Sequence[Keys]) -> Array:
    return jnp.concatenate(list(map(flat_keys, features)))


def _split(rows: Array, features: Sequence[Keys]) -> list[KeyRows]:
    sizes = [(x.values if isinstance(x, SparseTensor) else x).size // 2 for x in features]
    parts = zip(features, jax.lax.split(rows, sizes), strict=True)
    return [KeyRows(in_places_of(keys, own)) for keys, own in parts]


def with_fresh_rows(
    params: SameTree, state: PyTree, init: Init, array: Array, news: Sequence[NewRows]
) -> tuple[SameTree, PyTree]:
    """Gives the new rows of `array`, a leaf of `params`, their first weights and state."""

    def overwrite(arrays: Sequence[Array], sources: Sequence[Array]) -> Sequence[Array]:
        for number, new in enumerate(news):
            pools = [x[number * POOL_ROWS :][:POOL_ROWS] for x in sources]
            arrays = on_own_rows(renew, arrays, pools, new.rows, new.keys)
        return arrays

    rows, pools = jnp.concatenate([x.rows for x in news]), jnp.concatenate([x.pool for x in news])
    return restart_rows(params, state, init, array, rows, pools.astype(array.dtype), overwrite)


@jax.jit(static_argnums=0)
def on_own_rows(
    write: Callable[..., list[Array]],
    arrays: Sequence[Array],
    sources: Sequence[Array],
    rows: Array,
    *others: Array,
) -> list[Array]:
    """Runs `write(arrays, sources, rows, *others)` on each shard, for the rows that it holds."""
    if not explicit_mesh(arrays):
        return write(arrays, sources, rows, *others)
    axes = axes_of(arrays[0])[0]

    def on_shard(arrays: list[Array], sources: list[Array], rows: Array, *others: Array) -> PyTree:
        return write(arrays, sources, own_rows(rows, axes, len(arrays[0])), *others)

    specs = (spec_of(axes), *[P()] * (2 + len(others)))
    written = on_each_device(on_shard, specs, spec_of(axes), [*arrays], [*sources], rows, *others)
    return [split_as(new, *axes_of(old)) for new, old in zip(written, arrays, strict=True)]


def overwritten(arrays: list[Array], sources: list[Array], rows: Array) -> list[Array]:
    """For `on_own_rows`: one array, with a row of one source in each of these distinct rows."""
    return [write_rows(arrays[0], rows, sources[0].astype(arrays[0].dtype))]


def rows_of_keys(ids: object, name: str) -> Array | SparseTensor:
    """What a keyed table looks up. Anything but `KeyRows` would be mistaken for rows."""
    if not isinstance(ids, KeyRows):
        raise TypeError(
            f"`{name}` is a {type(ids).__name__}, but its table is keyed. Pass what `assign` "
            "returns for its keys in training, or `find` in evaluation."
        )
    return ids.rows

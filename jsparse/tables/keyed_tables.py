"""Routes a collection's features to the indexes of its keyed tables."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AnyArray, ArrayLike, PyTree
from jsparse._core.keys import PADDING_WORD, HostKeys
from jsparse._core.tensor import SparseTensor
from jsparse.tables.configs import FeatureConfig, TableConfig, default_initializer, key_of_table
from jsparse.tables.key_index import Keys, as_key_index, checked_keys, distinct_keys
from jsparse.tables.key_shards import Assignment, KeyShards
from jsparse.tables.stacks import Stack, Tables, is_stacked, table_of
from jsparse.tables.table_keys import (
    NewRows,
    TableKeys,
    assign_together,
    empty_keys,
    find_together,
    new_pool,
    on_own_rows,
    overwritten,
)

News: TypeAlias = Mapping[Stack, Sequence[NewRows]]


@dataclasses.dataclass(frozen=True)
class KeyedTables:
    """The keyed part of a `TableCollection`, which the layers for Flax use too."""

    features: Mapping[str, FeatureConfig]
    stack_of: Mapping[str, Stack]  # By the table's name.

    def init(self, key: Array) -> TableKeys:
        pools = {}
        for table, shards in self._shards():
            initializer = table.initializer or default_initializer
            shape = (shards.capacity, table.dim)
            pools[shards] = new_pool(initializer, key_of_table(key, table.name), shape, table.dtype)
        return empty_keys(pools)

    def find(self, index: TableKeys, keys: Mapping[str, Any]) -> dict[str, Any]:
        ids = dict(keys)
        for name, own in self._by_table(index, keys).items():
            ids.update(zip(own, find_together(index, name, [*own.values()]), strict=True))
        return ids

    def assign(
        self, index: TableKeys, keys: Mapping[str, Any]
    ) -> tuple[dict[str, Any], TableKeys, News]:
        ids, news = dict(keys), collections.defaultdict(list)
        for name, own in self._by_table(index, keys).items():
            read = [_within(x, self.features[key].max_sequence_length) for key, x in own.items()]
            rows, assigned, index = assign_together(index, name, read)
            ids.update(zip(own, rows, strict=True))
            news[self.stack_of[name]].append(self._new_rows(index, name, assigned))
        return ids, index, news

    def read(self, index: TableKeys, name: str, tables: Tables) -> tuple[np.ndarray, np.ndarray]:
        shards, stack = self._shards_of(index, name), self.stack_of[name]
        keys, size = shards.portable(index[name])["keys"], int(index[name].size)
        rows = table_of(stack, name, tables.stacks[stack.key])
        return np.array(np.asarray(keys)[:size]).view(HostKeys), np.array(np.asarray(rows)[:size])

    def make_room(
        self, index: TableKeys, name: str, keys: AnyArray, weights: ArrayLike
    ) -> tuple[TableKeys, News, Callable[[Array], Array]]:
        """Admits all the keys. The function writes their weights into the array of their stack."""
        keys, pool = distinct_keys(keys, self._shards_of(index, name).capacity), index.pools[name]
        if (weights := np.asarray(weights, pool.dtype)).shape != (len(keys), pool.shape[1]):
            raise ValueError(
                f"`rows` has shape {weights.shape}, but must have {(len(keys), pool.shape[1])}: a "
                f"row of table {name!r} for each key."
            )
        _, assigned, index = assign_together(index, name, [keys], admit_all=True)
        if left_out := int((assigned.rows < 0).sum()):
            raise ValueError(
                f"Table {name!r} has no room for {left_out} of the {len(keys)} keys. Nothing has "
                "changed. Give it more rows with jsparse.tables.grow."
            )
        rows = self._rows_in_stack(name, assigned.rows)
        news = {self.stack_of[name]: [self._new_rows(index, name, assigned)]}
        return index, news, lambda array: on_own_rows(overwritten, [array], [weights], rows)[0]

    def _shards(self) -> Iterator[tuple[TableConfig, KeyShards]]:
        for name, table in sorted({x.table.name: x.table for x in self.features.values()}.items()):
            if index := as_key_index(table.keyed, table.vocabulary_size):
                stack = self.stack_of[name]
                alone = Stack((name,), (index.capacity,), stack.mesh, stack.axes)
                yield table, KeyShards(alone, index.admit_after, index.evict)

    def _require_own(self, index: object) -> None:
        if not isinstance(index, TableKeys) or index.shards != tuple(x for _, x in self._shards()):
            found = repr(index) if isinstance(index, TableKeys) else f"a {type(index).__name__}"
            raise ValueError(
                f"`index` is {found}, but must be TableKeys of this collection, on its mesh. Make "
                "them with `init_index`, or convert others with jsparse.tables.grow."
            )

    def _shards_of(self, index: TableKeys, name: str) -> KeyShards:
        self._require_own(index)
        if name not in index.states:
            raise ValueError(f"`name` is {name!r}, but the keyed tables are {list(index.states)}.")
        return index._by_name[name]

    def _by_table(self, index: TableKeys, keys: Mapping[str, Any]) -> dict[str, dict[str, Keys]]:
        """The features of each keyed table, in the order in which they were declared."""
        self._require_own(index)
        by_table: dict[str, dict[str, Keys]] = collections.defaultdict(dict)
        for name, feature in self.features.items():
            if feature.table.keyed and name in keys:
                by_table[feature.table.name][name] = checked_keys(keys[name], f"keys[{name!r}]")
        return by_table

    def _rows_in_stack(self, name: str, rows: Array) -> Array:
        stack = self.stack_of[name]
        return stack.rows_of(rows, stack.names.index(name))

    def _new_rows(self, index: TableKeys, name: str, assigned: Assignment) -> NewRows:
        rows = self._rows_in_stack(name, assigned.new_rows)
        return NewRows(rows, assigned.new_keys, index.pools[name])


def tables_among(params: PyTree, layout: tuple[Stack, ...]) -> Tables:
    found = [x for x in jax.tree.leaves(params, is_stacked) if isinstance(x, Tables)]
    if len(own := [x for x in found if x.layout == layout]) != 1:
        raise ValueError(
            f"`tables` must hold this collection's Tables once, but holds {found}. Give the tables "
            "of different collections different names."
        )
    return own[0]


def _within(keys: Keys, sequence_length: int) -> Keys:
    """The keys beyond the end of a sequence are never read, so they become padding."""
    if not sequence_length or keys.ndim < 2:
        return keys
    if isinstance(keys, SparseTensor):
        is_read = keys.indices[:, -1:] < sequence_length
        return keys.with_values(jnp.where(is_read, keys.values, PADDING_WORD))
    positions = jax.lax.broadcasted_iota(np.int32, keys.shape, keys.ndim - 2)
    return jnp.where(positions < sequence_length, keys, PADDING_WORD)

"""Many tables and features, with one call to look them up and one to update them."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from jsparse._core.aliases import AnyArray, ArrayLike, AxisName, PyTree, SameTree
from jsparse._core.checks import as_ids
from jsparse._core.mesh import MeshAxes, count_shards
from jsparse._core.tensor import SparseTensor
from jsparse.ops.embedding.lookups import checked_bags, weights_like
from jsparse.ops.embedding.table import as_table
from jsparse.tables.configs import (
    FeatureConfig,
    TableConfig,
    default_initializer,
    key_of_table,
    require_optimizer,
)
from jsparse.tables.features import Feature, look_up
from jsparse.tables.keyed_tables import KeyedTables, News, tables_among
from jsparse.tables.sharding import init_table
from jsparse.tables.stacks import Stack, Tables, filled
from jsparse.tables.table_keys import KeyRows, TableKeys, rows_of_keys, with_fresh_rows
from jsparse.train.interop import Transformation
from jsparse.train.optimizer import Optimizer
from jsparse.train.touched_rows.refusals import sees_part_of_the_tables

_LARGEST_WHOLE_BYTES = 2**20
_MOST_STACKED_ROWS = np.iinfo(np.int32).max


class TableCollection:
    """Embedding tables, and the features that read them. It holds no arrays itself.

    Tables of equal width, dtype and optimiser are stacked into one array, so that they cost one
    kernel call to look up and one to update.

    Args:
        features: The name of each feature, with its `FeatureConfig`.
        optimizer: The rule for the tables that have none of their own.
        mesh: A mesh with explicit axes, on which to place the tables.
        axis_name: The mesh's axis, or a tuple of them, that splits the rows. By default all.

    Examples:
        >>> from jsparse.train import FeatureConfig, TableCollection, TableConfig
        >>> items = TableConfig(1000, 4, jax.nn.initializers.ones, name="items")
        >>> collection = TableCollection({"seen": FeatureConfig(items)}, jsparse.train.sgd(1.0))
        >>> tables = collection.init(jax.random.key(0))
        >>> batch = {"seen": jnp.array([[3, 7]])}
        >>> grads = jsparse.grad(lambda t: collection.lookup(t, batch)["seen"].sum())(tables)
        >>> tables, state = collection.apply(grads, collection.init_state(tables), tables)
        >>> print(collection.lookup(tables, batch)["seen"])
        [[0.5 0.5 0.5 0.5]]
    """

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        optimizer: Optimizer | Transformation | None = None,
        *,
        mesh: Mesh | None = None,
        axis_name: AxisName | None = None,
    ) -> None:
        require_optimizer(optimizer)
        self._tables = _tables_of(features)
        self._features, self._default_optimizer = dict(features), optimizer
        self._layout = tuple(self._stacks(mesh, _row_axes(mesh, axis_name)))
        self._stack_of = {name: stack for stack in self._layout for name in stack.names}

    def init(self, key: Array) -> Tables:
        """New tables. A sharded one is never whole on one device, and has the same values."""

        def make(name: str) -> Array:
            table, stack = self._tables[name], self._stack_of[name]
            initializer = table.initializer or default_initializer
            own_key = key_of_table(key, name)
            shape = (stack.unstacked_height(name), table.dim)
            if stack.sharding is None:
                return initializer(own_key, shape, table.dtype)
            return init_table(initializer, own_key, shape, stack.sharding, table.dtype)

        stacks = {}
        for stack in self._layout:
            first = self._tables[stack.names[0]]
            stacks[stack.key] = filled(stack, (first.dim,), first.dtype, make)
        return Tables(stacks, self._layout)

    def lookup(
        self,
        tables: Tables,
        ids: Mapping[str, SparseTensor | ArrayLike | KeyRows],
        weights: Mapping[str, SparseTensor | ArrayLike] | None = None,
    ) -> dict[str, Array]:
        """Each feature's `[batch, dim]` rows, or for a sequence `[batch, length, dim]`.

        The results come in the order in which the features were declared. Under `jsparse.grad`
        the gradient of `tables` is sparse.

        Args:
            tables: What `init` or `apply` returned, or `quantize` or `load` made of that.
            ids: For some or all features, `[batch]` ids, `[batch, length]` ids padded with -1, or
                a `SparseTensor` of that shape. More leading axes are allowed, and kept. An id that
                is too large for its table raises; if it is traced, it reads as zero. For a keyed
                table, what `assign` or `find` returned.
            weights: For some features, a weight for each id: an array of the same shape, or as in
                `jsparse.embedding_lookup_sparse`.
        """
        stack_of = self._stacks_in(tables)
        weights = {} if weights is None else weights
        _require_known(ids, "ids", self._features)
        _require_known(weights, "weights", ids)
        features = {
            x: self._feature(x, ids[x], weights.get(x), stack_of)
            for x in self._features
            if x in ids
        }
        results: dict[str, Array] = {}
        for stack, combiner, names in self._calls(features, stack_of):
            table = as_table(tables.stacks[stack.key], "tables")
            rows = look_up(stack, table, [features[x] for x in names], combiner)
            results.update(zip(names, rows, strict=True))
        return {name: results[name] for name in features}

    def init_state(self, tables: Tables) -> Tables:
        """The state of each table's optimiser."""
        self._require_own(tables, "tables")
        states = {x.key: self._optimizer(x).init(tables.stacks[x.key]) for x in self._layout}
        return Tables(states, self._layout)

    def apply(self, grads: Tables, state: Tables, tables: Tables) -> tuple[Tables, Tables]:
        """One step of each table's optimiser. Returns the new tables and state.

        The update is in place only inside a `jit` that donates the tables and the state.
        """
        arguments = {"grads": grads, "state": state, "tables": tables}
        for name, value in arguments.items():
            self._require_own(value, name)
        arrays, states = {}, {}
        for stack in self._layout:
            own = (x.stacks[stack.key] for x in arguments.values())
            optimizer = self._optimizer(stack)
            is_shared = sum(self._optimizer(x) is optimizer for x in self._layout) > 1
            with sees_part_of_the_tables(is_shared and isinstance(optimizer, Transformation)):
                arrays[stack.key], states[stack.key] = optimizer.apply(*own)
        return Tables(arrays, self._layout), Tables(states, self._layout)

    def init_index(self, key: Array) -> TableKeys:
        """The state of the keyed tables, with no keys yet. `key` seeds the weights of new keys.

        Drawing random numbers for each new key would cost more than the rest of the step. So this
        draws a pool of 256 rows from the table's initialiser, and each quarter of a new row is
        copied from a row of the pool that the key's hash chooses. Every column keeps its
        distribution, but what an initialiser promises of a whole row, such as a norm of one, holds
        only roughly.
        """
        return self._keyed.init(key)

    def assign(
        self,
        index: TableKeys,
        keys: Mapping[str, Any],
        tables: SameTree,
        state: PyTree,
        *,
        optimizer: optax.GradientTransformation | Optimizer | None = None,
    ) -> tuple[dict[str, Any], TableKeys, SameTree, PyTree]:
        """Gives a training batch's keys their rows. Returns `(ids, index, tables, state)`.

        Call it first in the step, and give `ids` to `lookup`. A row that gets a new key has fresh
        weights and fresh state in the results. A key without a row counts as padding. The update
        is in place only inside a `jit` that donates the index, the tables and the state.

        On a mesh each shard holds the keys of its own rows, and the counts for `admit_after` are
        whole on every device. New keys are dealt out to the shards in turn, so until the first
        eviction the results are those of one device. Each shard evicts among its own rows, so a
        batch that nearly fills the table may have a key refused while another shard could make
        room.

        Args:
            index: What `init_index` or `assign` returned.
            keys: The features, as for `lookup`. Those of keyed tables hold keys from
                `jsparse.io.as_keys`, and the others are passed on as they are.
            tables: The `Tables`. With `optimizer`, all the parameters that hold them.
            state: What `init_state` or `apply` returned. With `optimizer`, that one's state.
            optimizer: The optimiser that updates the tables, if it is not `apply`.

        Examples:
            >>> from jsparse.tables import FeatureConfig, TableCollection, TableConfig
            >>> users = TableConfig(1000, 2, jax.nn.initializers.ones, name="users", keyed=True)
            >>> collection = TableCollection({"user": FeatureConfig(users)}, jsparse.train.sgd(1.0))
            >>> tables = collection.init(jax.random.key(0))
            >>> state = collection.init_state(tables)
            >>> index = collection.init_index(jax.random.key(1))
            >>> keys = {"user": jsparse.io.as_keys(["ada"])}
            >>> ids, index, tables, state = collection.assign(index, keys, tables, state)
            >>> ids = collection.find(index, {"user": jsparse.io.as_keys(["ada", "bo"])})
            >>> collection.lookup(tables, ids)["user"].tolist()
            [[1.0, 1.0], [0.0, 0.0]]
        """
        _require_known(keys, "keys", self._features)
        ids, index, news = self._keyed.assign(index, keys)
        return ids, index, *self._restarted(news, tables, state, optimizer)

    def find(self, index: TableKeys, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The `ids` for `lookup` in evaluation. It is like `assign`, but admits no key."""
        _require_known(keys, "keys", self._features)
        return self._keyed.find(index, keys)

    def read_keyed(self, index: TableKeys, name: str, tables: Tables) -> tuple[np.ndarray, ...]:
        """`(keys, rows)` of one keyed table, on the host: `[count, 2]` keys and their weights."""
        self._require_own(tables, "tables")
        return self._keyed.read(index, name, tables)

    def write_keyed(
        self,
        index: TableKeys,
        name: str,
        keys: AnyArray,
        rows: ArrayLike,
        tables: SameTree,
        state: PyTree = None,
        *,
        optimizer: optax.GradientTransformation | Optimizer | None = None,
    ) -> tuple[TableKeys, SameTree, PyTree]:
        """Sets the weights of distinct keys in one table. Returns `(index, tables, state)`.

        Keys that have no row get one at once, whatever `admit_after` is, and with fresh state. They
        evict others if they must, and it raises if they do not all get a row. Call it outside
        `jit`. The other arguments are as in `assign`, and `state` may be None before there is one.

        Examples:
            >>> from jsparse.tables import FeatureConfig, TableCollection, TableConfig
            >>> words = TableConfig(1000, 2, name="words", keyed=True)
            >>> collection = TableCollection({"word": FeatureConfig(words)})
            >>> tables = collection.init(jax.random.key(0))
            >>> index, keys = collection.init_index(jax.random.key(1)), jsparse.io.as_keys([2**40])
            >>> index, tables, _ = collection.write_keyed(index, "words", keys, [[1, 2]], tables)
            >>> keys, rows = collection.read_keyed(index, "words", tables)
            >>> keys.view("int64").tolist(), rows.tolist()
            ([[1099511627776]], [[1.0, 2.0]])
        """
        index, news, write = self._keyed.make_room(index, name, keys, rows)
        if state is not None:
            tables, state = self._restarted(news, tables, state, optimizer)
        array = tables_among(tables, self._layout).stacks[self._stack_of[name].key]
        return index, jax.tree.map(lambda x: write(x) if x is array else x, tables), state

    @property
    def _keyed(self) -> KeyedTables:
        return KeyedTables(self._features, self._stack_of)

    def _restarted(
        self, news: News, params: SameTree, state: PyTree, optimizer: PyTree
    ) -> tuple[SameTree, PyTree]:
        """Gives the new rows their first weights and state."""
        if optimizer is not None:
            for stack, new in news.items():
                array = tables_among(params, self._layout).stacks[stack.key]
                params, state = with_fresh_rows(params, state, optimizer.init, array, new)
            return params, state
        if not (isinstance(params, Tables) and isinstance(state, Tables)):
            raise TypeError(
                "Without `optimizer`, `tables` and `state` must be what this collection's `init` "
                "and `init_state` return. If another optimiser updates the tables, pass it as "
                "`optimizer`, with its state and all the parameters that it updates."
            )
        self._require_own(params, "tables")
        self._require_own(state, "state")
        arrays, states = dict(params.stacks), dict(state.stacks)
        for stack, new in news.items():
            array, init = arrays[stack.key], self._optimizer(stack).init
            both = with_fresh_rows(array, states[stack.key], init, array, new)
            arrays[stack.key], states[stack.key] = both
        return cast(SameTree, Tables(arrays, self._layout)), Tables(states, self._layout)

    def _stacks(self, mesh: Mesh | None, axes: MeshAxes) -> Iterator[Stack]:
        alike: dict[tuple[MeshAxes, object], list[TableConfig]] = collections.defaultdict(list)
        for _, table in sorted(self._tables.items()):
            num_bytes = table.vocabulary_size * table.dim * np.dtype(table.dtype).itemsize
            sharded = num_bytes > _LARGEST_WHOLE_BYTES if table.sharded is None else table.sharded
            rule = table.optimizer or self._default_optimizer
            alike[axes if sharded else (), (table.dim, table.dtype, rule)].append(table)
        for (own_axes, _), tables in alike.items():
            for run in _runs(tables, count_shards(mesh, own_axes)):
                sizes = tuple(x.vocabulary_size for x in run)
                yield Stack(tuple(x.name for x in run), sizes, mesh, own_axes)

    def _optimizer(self, stack: Stack) -> Optimizer | Transformation:
        optimizer = self._tables[stack.names[0]].optimizer or self._default_optimizer
        if optimizer is None:
            raise ValueError(
                f"The tables {list(stack.names)} have no optimiser. Pass `optimizer` to their "
                "TableConfig or to the TableCollection."
            )
        return optimizer

    def _require_own(self, value: object, name: str) -> None:
        if not isinstance(value, Tables) or value.layout != self._layout:
            found = repr(value) if isinstance(value, Tables) else f"a {type(value).__name__}"
            raise ValueError(
                f"`{name}` is {found}, but must be Tables of this collection, on its mesh. Convert "
                "others with jsparse.tables.unstack_tables and stack_tables."
            )

    def _stacks_in(self, tables: Tables) -> Mapping[str, Stack]:
        """Each table's stack. For reading, tables without a mesh may be stacked in any way."""
        layout = tables.layout if isinstance(tables, Tables) else ()
        if layout != self._layout:
            stack_of = {name: x for x in layout if x.mesh is None for name in x.names}
            found = {k: (x.size(k), *tables.stacks[x.key].shape[1:]) for k, x in stack_of.items()}
            if found == {name: (x.vocabulary_size, x.dim) for name, x in self._tables.items()}:
                return stack_of
        self._require_own(tables, "tables")
        return self._stack_of

    def _feature(
        self,
        name: str,
        ids: Any,
        weights: SparseTensor | ArrayLike | None,
        stack_of: Mapping[str, Stack],
    ) -> Feature:
        config = self._features[name]
        table, ids_name, weights_name = config.table, f"ids[{name!r}]", f"weights[{name!r}]"
        ids = rows_of_keys(ids, ids_name) if table.keyed else ids
        if isinstance(ids, SparseTensor):
            rows = jax.ShapeDtypeStruct((table.vocabulary_size, table.dim), table.dtype)
            ids, weights = checked_bags(rows, ids, ids_name, weights, weights_name)
        else:
            ids = as_ids(ids, table.vocabulary_size, ids_name, f"the size of table {table.name!r}")
            if weights is not None:
                weights = weights_like(ids.shape, weights, weights_name)
            if ids.ndim == 1 and not config.max_sequence_length:
                ids, weights = jax.tree.map(lambda x: x[:, None], (ids, weights))
        if ids.ndim < 2:
            raise ValueError(f"`{ids_name}` has shape {ids.shape}, but must be [batch, length].")
        number = stack_of[table.name].names.index(table.name)
        return Feature(ids, weights, number, config.max_sequence_length)

    def _calls(
        self, features: dict[str, Feature], stack_of: Mapping[str, Stack]
    ) -> Iterator[tuple[Stack, str, list[str]]]:
        """The features that can share a kernel call: those of one stack, batch and combiner."""
        alike: dict[tuple[Stack, int], dict[str, str | None]] = collections.defaultdict(dict)
        for name, feature in features.items():
            table = self._features[name].table
            combiner = "sum" if feature.sequence_length else table.combiner
            needs = alike[stack_of[table.name], feature.shape[0]]
            needs[name] = None if feature.is_plain else combiner
        for (stack, _), needs in alike.items():
            combiners = list(dict.fromkeys(filter(None, needs.values()))) or ["sum"]
            for chosen in combiners:
                yield stack, chosen, [x for x in needs if (needs[x] or combiners[0]) == chosen]


def _require_known(given: object, name: str, known: Mapping[str, object]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"`{name}` must be a dict of features, but is a {type(given).__name__}.")
    if unknown := [x for x in given if x not in known]:
        raise ValueError(f"`{name}` has the keys {unknown}, but may only have {list(known)}.")


def _tables_of(features: object) -> dict[str, TableConfig]:
    if not isinstance(features, Mapping) or not all(
        isinstance(x, FeatureConfig) for x in features.values()
    ):
        raise TypeError("`features` must be a dict from names to FeatureConfig(table) objects.")
    tables: dict[str, TableConfig] = {}
    for table in (feature.table for feature in features.values()):
        if tables.setdefault(table.name, table) != table:
            raise ValueError(
                f"Two different tables are named {table.name!r}. Rename one, or give the features "
                "that share a table the same TableConfig."
            )
    return tables


def _row_axes(mesh: Mesh | None, axis_name: AxisName) -> MeshAxes:
    if mesh is not None and not (isinstance(mesh, Mesh) and mesh.are_all_axes_explicit):
        raise ValueError(
            f"`mesh` is {mesh!r}, but must be a Mesh whose axes are all explicit. Make it with "
            "jax.make_mesh(shape, names, (jax.sharding.AxisType.Explicit,) * len(names))."
        )
    known = () if mesh is None else tuple(mesh.axis_names)
    axes = known if axis_name is None else tuple(jax.tree.leaves(axis_name))
    if not set(axes) <= set(known):
        raise ValueError(f"`axis_name` is {axis_name!r}, but `mesh` has the axes {known}.")
    return axes


def _runs(tables: list[TableConfig], num_shards: int) -> Iterator[list[TableConfig]]:
    """Splits tables into stacks whose rows int32 can number."""
    run: list[TableConfig] = []
    height = 0
    for table in tables:
        padded = table.vocabulary_size + -table.vocabulary_size % num_shards
        if padded > _MOST_STACKED_ROWS and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
            raise ValueError(
                f"Table {table.name!r} has {table.vocabulary_size} rows, which int32 cannot "
                "number. Call jax.config.update('jax_enable_x64', True) first."
            )
        if run and height + padded > _MOST_STACKED_ROWS:
            yield run
            run, height = [], 0
        run.append(table)
        height += padded
    yield run

"""The tables and key indexes of a pytree by name, and their rows on the host.

Files and deltas go by these names, which depend neither on the mesh nor on the stacking.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from jsparse._core.aliases import AnyArray, PyTree, Shape
from jsparse._core.dependencies import is_widened_in_loops
from jsparse._core.indexing import PADDING, is_concrete
from jsparse._core.mesh import whole
from jsparse._core.round_sizes import FEW_ROWS, round_size
from jsparse.kernels.products.kernel import gather_rows
from jsparse.kernels.quantized.layout import Layout
from jsparse.tables.key_shards import KeyState
from jsparse.tables.quantization import NUMBERS_IN_A_PIECE, quantized
from jsparse.tables.quantized import QuantizedTable
from jsparse.tables.stacks import Stack, Stacked, Tables
from jsparse.tables.table_keys import TableKeys, on_own_rows, overwritten

Path: TypeAlias = Sequence[str | int]


def is_unit(node: object) -> bool:
    """For `is_leaf`: what a file holds as one thing, besides an array."""
    return isinstance(node, QuantizedTable | Stacked | KeyState)


def plain_path(path: KeyPath) -> Path:
    """Positions in lists as integers, and all other steps as text."""
    steps = ((x, jax.tree_util.keystr((x,), simple=True)) for x in path)
    return [int(text) if isinstance(x, jax.tree_util.SequenceKey) else text for x, text in steps]


def name_of(path: Path) -> str:
    return ".".join(map(str, path)) or "table"


def units_of(tree: PyTree) -> list[tuple[Path, PyTree]]:
    return [(plain_path(path), x) for path, x in jax.tree.leaves_with_path(tree, is_unit)]


class Form(NamedTuple):
    """How a table stores its numbers."""

    dtype: np.dtype
    bits: int | None  # None: as they are.


@dataclasses.dataclass(frozen=True)
class Member:
    """One table: a whole array, or the table `own_name` of a stack."""

    name: str
    table: AnyArray | QuantizedTable
    stack: Stack | None = None
    own_name: str = ""

    @property
    def data(self) -> AnyArray:
        return self.table.data if isinstance(self.table, QuantizedTable) else self.table

    @property
    def form(self) -> Form:
        return Form(np.dtype(self.table.dtype), getattr(self.table, "bits", None))

    @property
    def shape(self) -> Shape:
        shape = self.table.shape
        return shape if self.stack is None else (self.stack.size(self.own_name), *shape[1:])

    @property
    def all_ids(self) -> range:
        """A scalar is one row."""
        return range(math.prod(self.shape[:1]))

    def places(self, ids: np.ndarray) -> np.ndarray:
        """The rows of `data` that hold these ids."""
        return ids if self.stack is None else self.stack.places_of(self.own_name, ids)

    def stored_as(self, form: Form) -> tuple[np.dtype, Shape]:
        """The dtype and the shape of one row of `pieces`."""
        if form.bits is None:
            return form.dtype, self.shape[1:]
        return np.dtype(np.uint8), (Layout(form.bits, self.shape[1:]).row_bytes,)

    def pieces(self, ids: np.ndarray | range, form: Form) -> Iterator[np.ndarray]:
        """These rows in `form`, which for a quantised table must be its own."""
        for piece, count in _padded_pieces(ids, math.prod(self.shape[1:])):
            rows = _read(self.data, self.places(piece))
            if form != self.form:
                rows = np.asarray(rows).astype(form.dtype, copy=False)  # JAX may lack float64.
                if form.bits:
                    rows = quantized(rows, form.bits, f"Table {self.name!r}", piece).data
            yield np.asarray(rows)[:count]

    def read(self, ids: np.ndarray, form: Form | None = None) -> np.ndarray:
        dtype, shape = self.stored_as(form or self.form)
        return np.concatenate([np.zeros((0, *shape), dtype), *self.pieces(ids, form or self.form)])


class Index(NamedTuple):
    """One key index. `entries` has a row for each row of its table."""

    name: str
    state: KeyState
    entries: Member

    def keys(self, rows: np.ndarray) -> np.ndarray:
        return self.entries.read(rows)[:, :2]


def members_of(path: Path, unit: PyTree) -> list[Member]:
    """The tables of a unit, stack by stack. An index has none."""
    if isinstance(unit, TableKeys | KeyState):
        return []
    if not isinstance(unit, Tables):
        return [Member(name_of(path), _checked(unit, name_of(path)))]
    return [
        Member(name_of([*path, x]), _checked(unit.stacks[stack.key], name_of([*path, x])), stack, x)
        for stack in unit.layout
        for x in stack.names
    ]


def indexes_of(path: Path, unit: PyTree) -> list[Index]:
    if isinstance(unit, KeyState):
        return [Index(name_of(path), unit, Member(name_of(path), unit.chains.entries))]
    found = []
    for own, shards in unit._by_name.items() if isinstance(unit, TableKeys) else []:
        name, state = name_of([*path, own]), unit[own]
        found.append(Index(name, state, Member(name, state.chains.entries, shards.stack, own)))
    return found


def contents_of(tree: PyTree) -> tuple[dict[str, Member], dict[str, Index]]:
    """All tables and all indexes, in the order of their names."""
    units = units_of(tree)
    members = [x for unit in units for x in members_of(*unit)]
    indexes = [x for unit in units for x in indexes_of(*unit)]
    names = sorted([x.name for x in members] + [x.name for x in indexes])
    if twice := [x for x, following in itertools.pairwise(names) if x == following]:
        raise ValueError(f"Two parts of `tree` would both be named {twice[0]!r}. Rename one.")
    return (
        dict(sorted((x.name, x) for x in members)),
        dict(sorted((x.name, x) for x in indexes)),
    )


def require_readable(tree: PyTree) -> None:
    if not is_concrete(tree):
        raise ValueError(
            "`tree` is traced, or lies partly on other hosts, but must be readable here. Call this "
            "outside jit, and on several hosts gather the tables first."
        )


def _checked(table: PyTree, name: str) -> AnyArray | QuantizedTable:
    table = np.asarray(table) if isinstance(table, int | float | np.generic) else table
    dtype = getattr(table, "dtype", object)
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == bool) or not hasattr(table, "shape"):
        raise TypeError(
            f"{name!r} is a {getattr(table, 'dtype', type(table).__name__)}, but must be an array "
            "of numbers or a table. Leave out what serving does not need, such as random keys."
        )
    return table


def _padded_pieces(ids: np.ndarray | range, width: int) -> Iterator[tuple[np.ndarray, int]]:
    """Pieces of one length, each with the number of its ids. The last id fills the rest."""
    length = min(round_size(len(ids), FEW_ROWS), max(1, NUMBERS_IN_A_PIECE // max(width, 1)))
    for start in range(0, len(ids), length):
        own = ids[start : start + length]
        piece = np.arange(own.start, own.stop) if isinstance(own, range) else own.astype(np.int64)
        yield np.pad(piece, (0, length - len(piece)), "edge"), len(piece)


def _read(array: AnyArray, rows: np.ndarray) -> AnyArray:
    if array.ndim == 0 or isinstance(array, np.ndarray):
        return np.atleast_1d(array)[rows]
    return _read_on_device(array, rows)


@jax.jit
def _read_on_device(array: Array, rows: Array) -> Array:
    return whole(gather_rows(array, rows))


def written(array: AnyArray, rows: np.ndarray, values: np.ndarray) -> AnyArray:
    """`array` with these distinct rows changed in place. A JAX array is donated."""
    if np.ndim(array) == 0:
        return values.reshape(()).copy() if len(rows) else array
    if isinstance(array, np.ndarray):
        array[rows] = values
        return array
    is_on_one_cpu = [x.platform for x in array.devices()] == ["cpu"]
    for slots, count in _padded_pieces(range(len(rows)), math.prod(array.shape[1:])):
        if is_on_one_cpu and is_widened_in_loops(array.dtype):
            array = _write_one_by_one(array, rows[slots], values[slots])
        else:
            own = np.where(np.arange(len(slots)) < count, rows[slots], PADDING)
            array = _write_on_device(array, own, values[slots])
    return array


@functools.partial(jax.jit, donate_argnums=0)
def _write_on_device(array: Array, rows: Array, values: Array) -> Array:
    return on_own_rows(overwritten, [array], [values], rows)[0]


@functools.partial(jax.jit, donate_argnums=0)
def _write_one_by_one(array: Array, rows: Array, values: Array) -> Array:
    """For a dtype whose whole array XLA's scatter would widen."""

    def write(k: Array, array: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(array, values[k], rows[k], 0)

    return jax.lax.fori_loop(0, len(rows), write, array)

"""Tables and key indexes in a safetensors file, which is mapped rather than read.

The file's *manifest* says which tensors make up each unit of the pytree. `docs/files.md` has the
format.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._core.aliases import PyTree
from jsparse._core.keys import integers_of_keys
from jsparse.io.files import FilePath, naming, require_format
from jsparse.io.mapped import MappedFile, Tensor, map_tensors, write_tensors
from jsparse.kernels.keys.host import chains_on_host
from jsparse.kernels.quantized.layout import Layout
from jsparse.tables.key_index import shards_of
from jsparse.tables.key_shards import KeyShards, KeyState
from jsparse.tables.members import (
    Index,
    Member,
    Path,
    contents_of,
    indexes_of,
    is_unit,
    members_of,
    name_of,
    plain_path,
    require_readable,
    units_of,
)
from jsparse.tables.quantized import BITS, QuantizedTable
from jsparse.tables.stacks import Stack, Tables
from jsparse.tables.table_keys import TableKeys

TABLES, DELTA, VERSION = "jsparse.tables", "jsparse.delta", 1
_MOST_VERIFIED_BYTES = 2**30

Record: TypeAlias = dict[str, Any]
_Runs: TypeAlias = list[list[Tensor]]


def save(path: FilePath, tree: PyTree) -> None:
    """Writes tables to a safetensors file, all or nothing. Every later release can `load` it.

    Each table is one tensor, in which row `i` belongs to id `i` whatever the mesh. It is named by
    its path in `tree`, with dots between the steps. The tables are read in pieces, never copied.

    Args:
        path: The file. A process that has loaded an earlier one goes on reading that.
        tree: An array, a `QuantizedTable`, `Tables`, `TableKeys` or a `KeyState`, or a pytree of
            these. Of an index, the keys are kept but not when or how often they were seen, so
            training should go on from a checkpoint.

    Examples:
        >>> small = jsparse.tables.quantize(jnp.ones((1000, 16)))
        >>> jsparse.tables.save("model.safetensors", {"items": small, "bias": jnp.zeros(1000)})
        >>> jsparse.tables.load("model.safetensors")["items"]
        QuantizedTable(float32[1000, 16], bits=8)
    """
    write_tables(path, tree, None)


def load(path: FilePath, *, like: PyTree = None, verify: bool | None = None) -> PyTree:
    """Maps what `save` wrote into memory. Rows are read from the disk only as they are looked up.

    The arrays are NumPy's. Pass them to a lookup or to a jitted function, and on a CPU nothing is
    copied. `Tables` and `TableKeys` come back without a mesh. A safetensors file of another tool's
    gives a dict of its tensors. A file that is cut short or has a damaged header raises.

    Args:
        path: The file. While it is in use it may be replaced or deleted, but not overwritten.
        like: A pytree whose structure the result is to have. By default dicts and lists stand for
            all containers.
        verify: Whether to read the whole file once, and raise if its rows are damaged. By default
            that is done for a file of up to 1 GiB.

    Examples:
        >>> jsparse.tables.save("table.safetensors", jnp.array([1.0, 2.0, 4.0]))
        >>> print(jsparse.embedding_lookup(jsparse.tables.load("table.safetensors"), [2, 0]))
        [4. 1.]
    """
    return read_tables(path, like, verify)[0]


def write_tables(path: FilePath, tree: PyTree, revision: Record | None) -> None:
    require_readable(tree)
    contents_of(tree)  # It checks the names.
    runs: _Runs = []
    units = [{"path": x} | _described(x, unit, runs) for x, unit in units_of(tree)]
    manifest = {"format": TABLES, "version": VERSION, "units": units, "revision": revision}
    write_tensors(path, manifest, runs)


def _described(path: Path, unit: PyTree, runs: _Runs) -> Record:
    """What the manifest says of a unit. Its tensors are added to `runs`."""
    indexes = indexes_of(path, unit)
    runs += ([x] for index in indexes for x in _tensors_of(index))
    if isinstance(unit, KeyState):
        return {"kind": "index", **_settings(shards_of(unit))}
    if isinstance(unit, TableKeys):
        for name, pool in unit.pools.items():
            runs.append([Tensor.of(name_of([*path, name, "pool"]), np.asarray(pool))])
        return {"kind": "indexes", "indexes": {k: _settings(x) for k, x in unit._by_name.items()}}
    stacks = [list(x) for _, x in itertools.groupby(members_of(path, unit), lambda x: x.stack)]
    runs += ([_whole(x) for x in stack] for stack in stacks)
    if not isinstance(unit, Tables):
        return {"kind": "table", "quantized": _quantization(stacks[0][0])}
    return {
        "kind": "tables",
        "stacks": [
            {"names": [x.own_name for x in stack], "quantized": _quantization(stack[0])}
            for stack in stacks
        ],
    }


def _whole(member: Member) -> Tensor:
    dtype, row_shape = member.stored_as(member.form)
    pieces = member.pieces(member.all_ids, member.form)
    return Tensor(member.name, dtype, (*member.shape[:1], *row_shape), pieces)


def _quantization(member: Member) -> Record | None:
    dtype, bits = member.form
    return {"bits": bits, "dtype": dtype.name, "row_shape": member.shape[1:]} if bits else None


def _settings(shards: KeyShards) -> Record:
    return {"admit_after": shards.admit_after, "evict": shards.evict}


def _tensors_of(index: Index) -> list[Tensor]:
    """The hash table is stored too, so that opening the file need not build it."""
    keys = index.keys(np.arange(int(index.state.size)))
    entries, heads = chains_on_host(keys, index.entries.shape[0])
    arrays = {"keys": integers_of_keys(keys).view(np.int64), "entries": entries, "heads": heads}
    return [Tensor.of(f"{index.name}.{part}", x) for part, x in arrays.items()]


@contextlib.contextmanager
def opened(path: FilePath, verify: bool | None) -> Iterator[MappedFile]:
    """A failure inside the block is reported with the file's name."""
    most = _MOST_VERIFIED_BYTES if verify is None else math.inf if verify else -1
    with open(path, "rb") as file, naming(lambda: f"Cannot use {path}", KeyError, TypeError):
        yield map_tensors(file, most)


def read_tables(path: FilePath, like: PyTree, verify: bool | None) -> tuple[PyTree, Record | None]:
    """The pytree, and its revision if it is a base for deltas."""
    with opened(path, verify) as file:
        if file.manifest is None:
            return _arranged([([x], file.array(x)) for x in file.places], like), None
        if isinstance(file.manifest, dict) and file.manifest.get("format") == DELTA:
            raise ValueError("it is a delta. Open its base with Replica, and `apply` it to that.")
        require_format(file.manifest, TABLES, VERSION)
        units = [(x["path"], _unit(file, x)) for x in file.manifest["units"]]
        return _arranged(units, like), file.manifest["revision"]


def _unit(file: MappedFile, record: Record) -> PyTree:
    path, kind = record["path"], record["kind"]
    if kind == "table":
        return _table(file.array(name_of(path)), record["quantized"])
    if kind == "index":
        return _index(file, name_of(path), "keys", record)[1]
    if kind == "indexes":
        own = {k: _index(file, name_of([*path, k]), k, x) for k, x in record["indexes"].items()}
        pools: PyTree = {name: file.array(name_of([*path, name, "pool"])) for name in own}
        return TableKeys(
            {k: x[1] for k, x in own.items()}, pools, tuple(x[0] for x in own.values())
        )
    stacks = {}
    for part in record["stacks"]:
        run = [name_of([*path, name]) for name in part["names"]]
        stack = Stack(tuple(part["names"]), tuple(len(file.array(x)) for x in run), None, ())
        stacks[stack] = _table(file.array(*run), part["quantized"])
    return Tables({stack.key: x for stack, x in stacks.items()}, tuple(stacks))


def _table(data: np.ndarray, quantized: Record | None) -> np.ndarray | QuantizedTable:
    if quantized is None:
        return data
    layout = Layout(quantized["bits"], tuple(quantized["row_shape"]))
    if layout.bits not in BITS or (data.dtype, data.shape[1:]) != (np.uint8, (layout.row_bytes,)):
        raise ValueError(f"{data.dtype}{list(data.shape)} does not hold rows of {quantized}.")
    return QuantizedTable(data, layout.bits, jnp.dtype(quantized["dtype"]), layout.row_shape)


def _index(file: MappedFile, name: str, own: str, record: Record) -> tuple[KeyShards, KeyState]:
    keys, entries, heads = (file.array(f"{name}.{x}") for x in ("keys", "entries", "heads"))
    types = [(x.dtype, x.shape[1:], x.size > 0) for x in (entries, heads)]
    if types != [(np.uint32, (4,), True), (np.uint32, (), True)]:
        raise ValueError(f"the arrays of the index {name!r} are not those of a hash table.")
    stack = Stack((own,), (len(entries),), None, ())
    shards = KeyShards(stack, record["admit_after"], record["evict"])
    return shards, shards.on_host(len(keys), entries, heads)


def _arranged(units: Sequence[tuple[Path, PyTree]], like: PyTree) -> PyTree:
    if like is None:
        return _nested(units)
    by_name = {name_of(path): x for path, x in units}
    if differing := by_name.keys() ^ {name_of(path) for path, _ in units_of(like)}:
        raise ValueError(f"only one of it and `like` has {min(differing)!r}.")
    return jax.tree.map_with_path(
        lambda path, _: by_name[name_of(plain_path(path))], like, is_leaf=is_unit
    )


def _nested(units: Sequence[tuple[Path, PyTree]]) -> PyTree:
    children = collections.defaultdict(list)
    for path, unit in units:
        if not path:
            return unit
        children[path[0]].append((path[1:], unit))
    nodes = {step: _nested(own) for step, own in children.items()}
    return list(nodes.values()) if nodes and list(nodes) == list(range(len(nodes))) else nodes

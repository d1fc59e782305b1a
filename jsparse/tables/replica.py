"""A server's copy of the tables, which deltas keep up to date."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jsparse._core.aliases import AnyArray, PyTree
from jsparse._core.keys import keys_of_integers
from jsparse.io.files import FilePath, require_format
from jsparse.io.mapped import MappedFile
from jsparse.kernels.keys.chains import NEXT, buckets_of
from jsparse.kernels.keys.host import link_on_host
from jsparse.tables.files import DELTA, VERSION, Record, opened, read_tables, write_tables
from jsparse.tables.members import Index, Member, contents_of, written


class Replica:
    """Opens a file of `Changes.save_base`, as `load` does, and applies its deltas in turn.

    Attributes:
        tables: The pytree to serve from. It may be replaced with one that has the same tables
            quantised, cast or put on a device.

    Examples:
        >>> table = jnp.ones((1000, 2))
        >>> changes = jsparse.tables.Changes.init(table).save_base("base.safetensors", table)
        >>> replica = jsparse.tables.Replica("base.safetensors")
        >>> replica.tables.shape, replica.num_deltas
        ((1000, 2), 0)
    """

    def __init__(self, path: FilePath, *, like: PyTree = None, verify: bool | None = None) -> None:
        self.tables, revision = read_tables(path, like, verify)
        if revision is None:
            raise ValueError(
                f"No delta can follow {path}. Write a base with Changes.save_base, or open this "
                "file with jsparse.tables.load."
            )
        self._revision = revision

    @property
    def num_deltas(self) -> int:
        """How many deltas the tables have had since the base."""
        return int(self._revision["number"])

    def apply(self, path: FilePath) -> None:
        """Writes the rows of the next delta into `tables`, in place. The files do not change.

        Any other delta, or a damaged one, raises a `ValueError` and changes nothing. Call it while
        no lookup is running, and read `tables` anew afterwards, since JAX arrays are donated.
        """
        members, indexes = contents_of(self.tables)
        with opened(path, verify=True) as delta:
            require_format(delta.manifest, DELTA, VERSION)
            self._require_next(delta.manifest["after"])
            writes = list(_writes(delta, members, indexes))
        by_array = collections.defaultdict(list)
        for write in writes:
            is_read_only = isinstance(write.array, np.ndarray) and not write.array.flags.writeable
            if is_read_only and len(write.rows):
                raise ValueError("`tables` holds a NumPy array that is read-only. Copy it first.")
            by_array[id(write.array)].append(write)
        new = {}
        for key, own in by_array.items():
            new[key] = own[0].array
            for write in own:
                new[key] = written(new[key], write.rows, write.values)
        self.tables = jax.tree.map(lambda x: new.get(id(x), x), self.tables)
        self._revision = delta.manifest["revision"]

    def save(self, path: FilePath) -> None:
        """Writes the tables as they are now, as a base that the remaining deltas can follow."""
        write_tables(path, self.tables, self._revision)

    def _require_next(self, after: Record) -> None:
        number, expected = after["number"] + 1, self.num_deltas + 1
        if after["base"] != self._revision["base"]:
            raise ValueError("it follows another base, or is from another run. Open its own base.")
        if number != expected:
            remedy = "Apply those before it first." if number > expected else "Skip it."
            raise ValueError(f"it is delta {number}, but the next must be {expected}. {remedy}")
        if after["id"] != self._revision["id"]:
            raise ValueError(
                f"it follows another delta {number - 1} than the one that was applied, as when "
                "training went back to a checkpoint. Open the base again, or write a new one."
            )


class _Write(NamedTuple):
    array: AnyArray
    rows: np.ndarray
    values: np.ndarray


def _writes(
    delta: MappedFile, members: Mapping[str, Member], indexes: Mapping[str, Index]
) -> Iterator[_Write]:
    tables, sizes = delta.manifest["tables"], delta.manifest["indexes"]
    if differing := (tables.keys() ^ members.keys()) | (sizes.keys() ^ indexes.keys()):
        raise ValueError(f"only one of it and `tables` has {min(differing)!r}.")
    for name, member in members.items():
        ids = _ids(delta, member)
        values = _in_form_of(member, delta.array(f"{name}.values"), tables[name])
        dtype, shape = member.stored_as(member.form)
        if (values.dtype, values.shape) != (dtype, (len(ids), *shape)):
            raise ValueError(f"its rows of {name!r} are {values.dtype}{list(values.shape)}.")
        yield _Write(member.data, member.places(ids), values)
    for name, index in indexes.items():
        keys = np.asarray(keys_of_integers(delta.array(f"{name}.keys")))
        yield from _rekeyed(index, _ids(delta, index.entries), keys)
        for count in (index.state.size, index.state.admissions):
            yield _Write(count, np.zeros(1, int), np.array([sizes[name]["size"]], count.dtype))


def _ids(delta: MappedFile, member: Member) -> np.ndarray:
    ids = delta.array(f"{member.name}.rows").astype(np.int64, casting="safe")
    if (np.diff(ids, prepend=-1, append=len(member.all_ids)) <= 0).any():
        raise ValueError(f"its rows of {member.name!r} do not fit a table of {member.shape}.")
    return ids


def _in_form_of(member: Member, values: np.ndarray, record: Record) -> np.ndarray:
    if tuple(record["shape"]) != member.shape or record["bits"] not in (None, member.form.bits):
        raise ValueError(
            f"it has {member.name!r} with {record}, but `tables` has the shape "
            f"{list(member.shape)} and the bits {member.form.bits}."
        )
    given = Member(member.name, values)
    is_ready = record["bits"] or given.form == member.form
    return values if is_ready else given.read(np.arange(len(values)), member.form)


def _rekeyed(index: Index, rows: np.ndarray, keys: np.ndarray) -> Iterator[_Write]:
    """Links anew each chain that loses or gains a key, as a base would have it."""
    entries, heads = index.entries, Member(index.name, index.state.chains.heads)
    if entries.stack and entries.stack.num_shards > 1:
        raise ValueError(f"the index {index.name!r} is split over devices, but must be whole.")
    old_keys, had_key = index.keys(rows), rows < int(index.state.size)
    is_new = ~had_key | (old_keys != keys).any(axis=1)
    moving = np.concatenate([old_keys[is_new & had_key], keys[is_new]])
    buckets = np.unique(buckets_of(moving, heads.shape[0]))
    staying = np.setdiff1d(_chained_rows(entries, heads.read(buckets)), rows[is_new])
    rows = np.concatenate([staying, rows[is_new]])
    order = np.argsort(rows)
    keys = np.concatenate([index.keys(staying), keys[is_new]])[order]
    links = link_on_host(rows[order], keys, heads.shape[0])
    firsts = np.zeros(len(buckets), np.uint32)
    firsts[np.searchsorted(buckets, links.buckets)] = links.heads
    yield _Write(entries.data, rows[order], links.entries)
    yield _Write(heads.data, buckets, firsts)


def _chained_rows(entries: Member, links: np.ndarray) -> np.ndarray:
    found = np.zeros(0, np.int64)
    while len(rows := links[links > 0].astype(np.int64) - 1):
        found = np.concatenate([found, rows])
        if max(len(found), rows.max() + 1) > entries.shape[0]:
            raise ValueError(f"the index {entries.name!r} that it is applied to is damaged.")
        links = entries.read(rows)[:, NEXT]
    return found

"""Notes which rows training changes, and writes just those."""

import itertools
import operator
import secrets
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P

from jsparse._core.aliases import PyTree
from jsparse._core.indexing import is_concrete
from jsparse._core.keys import integers_of_keys
from jsparse._core.mesh import whole
from jsparse._core.slices import is_slices
from jsparse.io.files import FilePath
from jsparse.io.mapped import Tensor, write_tensors
from jsparse.kernels.keys.chains import LAST_SEEN
from jsparse.kernels.mark.kernel import mark
from jsparse.tables.files import DELTA, VERSION, Record, write_tables
from jsparse.tables.key_shards import KeyState
from jsparse.tables.members import (
    Form,
    Index,
    Member,
    contents_of,
    is_unit,
    members_of,
    name_of,
    plain_path,
    require_readable,
    units_of,
)
from jsparse.tables.stacks import Tables, zeros_on
from jsparse.tables.table_keys import TableKeys, on_own_rows
from jsparse.train.leaves import is_trained

# Checkpoints store a form's dtype as its number here. 0 stands for the trained table's own.
_FLOATS = dict(enumerate(map(np.dtype, (np.float32, jnp.bfloat16, np.float16, np.float64)), 1))
_NUMBERS_OF_FLOATS = {dtype: number for number, dtype in _FLOATS.items()}
_SAMPLES = 256


class Changes(NamedTuple):
    """Which rows have changed since the last file was written, as a pytree for the training step.

    A *base* is a file of whole tables, and a *delta* holds the rows that have changed since the
    file before it. A `Replica` opens the base and applies the deltas in turn. Every method returns
    the `Changes` to go on with. Keep them in checkpoints, which store these field names, and treat
    the fields themselves as private.

    Examples:
        >>> table, opt = jnp.zeros((1000, 2)), jsparse.train.sgd(1.0)
        >>> changes = jsparse.tables.Changes.init(table).save_base("base.safetensors", table)
        >>> grads = jsparse.grad(lambda x: x[jnp.array([7])].sum())(table)
        >>> table, _ = opt.apply(grads, opt.init(table), table)
        >>> changes = changes.record(grads).save_delta("delta.safetensors", table)
        >>> replica = jsparse.tables.Replica("base.safetensors")
        >>> replica.apply("delta.safetensors")
        >>> print(replica.tables[7])
        [-1. -1.]
    """

    marks: dict[str, PyTree]  # By unit, a boolean for each row.
    clocks: dict[str, Array]  # Each index's clock when the last file was written.
    forms: Array  # [tables, 2]: each table's dtype and bits in the base.
    samples: Array  # [tables, samples]: checksums of some rows as they were last written.
    revision: Array  # [5]: two words for the base, two for the last file, and its number.

    @classmethod
    def init(cls, tree: PyTree) -> "Changes":
        """No changes yet, for a pytree that `save` takes. It needs a byte for each row."""
        members, indexes = contents_of(tree)
        units = [x for x in units_of(tree) if not isinstance(x[1], TableKeys | KeyState)]
        # On the tables' mesh from the start, or the step would compile a second time.
        placed = (getattr(x, "sharding", None) for x in jax.tree.leaves(tree) if is_concrete(x))
        mesh = next((x.mesh for x in placed if isinstance(x, NamedSharding)), None)
        zeros = zeros_on(NamedSharding(mesh, P()) if mesh and mesh.explicit_axes else None)
        return cls(
            {name_of(path): _unmarked(unit, zeros) for path, unit in units},
            {name: zeros((), np.uint32) for name in indexes},
            zeros((len(members), 2), np.uint8),
            zeros((len(members), _SAMPLES), np.uint32),
            zeros((5,), np.uint32),
        )

    def record(self, grads: PyTree) -> "Changes":
        """Marks the rows that a step changes. Call it in the step, and donate the `Changes`.

        Args:
            grads: The step's gradients, at the same paths as their tables. If the optimiser moves
                other rows than those, as `multi_steps` and dense ones do, pass its updates. A table
                with a dense gradient, or that is left out, counts as wholly changed. One with None
                does not change. A key index needs no recording.
        """
        pairs = jax.tree.leaves_with_path(grads, lambda x: x is None or is_slices(x) or is_unit(x))
        given = {name_of(plain_path(path)): x for path, x in pairs}
        frozen = tuple(f"{name}." for name, x in given.items() if x is None)
        if unknown := [k for k, x in given.items() if x is not None and k not in self.marks]:
            raise ValueError(
                f"`grads` has {unknown[0]!r}, but the tables are {list(self.marks)}. Give it the "
                "structure of the pytree that `Changes.init` got."
            )
        marks = dict(self.marks)
        for name in (x for x in marks if not f"{x}.".startswith(frozen)):
            if name in given:
                marks[name] = jax.tree.map(_marked, marks[name], given[name])
            else:
                marks[name] = jax.tree.map(jnp.ones_like, marks[name])
        return self._replace(marks=marks)

    def save_base(self, path: FilePath, tree: PyTree) -> "Changes":
        """Writes the whole tables, like `save`, as the start of a new series of deltas.

        `tree` may hold any table quantised, or cast to other floats. Deltas then store its rows so.
        """
        members, indexes = self._contents_of(tree)
        revision = [*_random_words(), *_random_words(), 0]
        write_tables(path, tree, _described(revision))
        forms = [
            (_NUMBERS_OF_FLOATS.get(x.form.dtype, 0), x.form.bits or 0) for x in members.values()
        ]
        samples = [_checksums(x, x.form) for x in members.values()]
        return self._restarted(indexes, samples, revision)._replace(forms=_like(self.forms, forms))

    def save_delta(self, path: FilePath, tree: PyTree) -> "Changes":
        """Writes the rows and keys that have changed since the last file, all or nothing.

        `tree` holds the tables as they are trained. A sample of their other rows is checked, and a
        change that was not recorded raises an error.
        """
        members, indexes = self._contents_of(tree)
        if not any(last := np.asarray(self.revision).tolist()):
            raise ValueError(
                "A delta needs a base. Call save_base first, and go on with what it returns."
            )
        seen = {name: _seen_rows(x, np.asarray(self.clocks[name])) for name, x in indexes.items()}
        marks, tensors, tables, samples = self._marks_by_table(tree), [], {}, []
        for name, index in indexes.items():
            for table in _tables_of(index, members):
                marks[table][seen[name]] = True  # A row starts afresh when it gets a new key.
        states = zip(
            members.values(), np.asarray(self.forms), np.asarray(self.samples), strict=True
        )
        for member, (dtype, bits), expected in states:
            form = Form(_FLOATS.get(dtype, member.form.dtype), int(bits) or None)
            is_changed = marks[member.name]
            samples.append(_checked_samples(member, form, is_changed, expected))
            tensors += _changed_rows(member, form, np.flatnonzero(is_changed))
            tables[member.name] = {"shape": member.shape, "bits": form.bits}
        for name, index in indexes.items():
            keys = integers_of_keys(index.keys(seen[name])).view(np.int64)
            tensors += [_rows(index.entries, seen[name]), Tensor.of(f"{name}.keys", keys)]
        revision = [*last[:2], *_random_words(), last[4] + 1]
        manifest = {
            "format": DELTA,
            "version": VERSION,
            "after": _described(last),
            "revision": _described(revision),
            "tables": tables,
            "indexes": {name: {"size": int(x.state.size)} for name, x in indexes.items()},
        }
        write_tensors(path, manifest, ([x] for x in tensors))
        return self._restarted(indexes, samples, revision)

    def _contents_of(self, tree: PyTree) -> tuple[dict[str, Member], dict[str, Index]]:
        require_readable((tree, self))
        members, indexes = contents_of(tree)
        own = {x.name: x.shape for x in self._marks_as_members(tree)} | dict.fromkeys(self.clocks)
        found = {name: x.shape[:1] for name, x in members.items()} | dict.fromkeys(indexes)
        if differing := own.items() ^ found.items():
            raise ValueError(
                f"`tree` differs from the pytree that `Changes.init` got, at "
                f"{min(name for name, _ in differing)!r}. After a change of shapes, start again "
                "with `init` and `save_base`."
            )
        return members, indexes

    def _marks_as_members(self, tree: PyTree) -> list[Member]:
        paths = {name_of(path): path for path, _ in units_of(tree)}
        return [x for k, own in self.marks.items() for x in members_of(paths.get(k, [k]), own)]

    def _marks_by_table(self, tree: PyTree) -> dict[str, np.ndarray]:
        return {
            x.name: np.array(np.asarray(x.data), ndmin=1)
            if x.stack is None
            else np.asarray(x.data)[x.places(np.arange(x.shape[0]))]
            for x in self._marks_as_members(tree)
        }

    def _restarted(
        self, indexes: Mapping[str, Index], samples: list[np.ndarray], revision: list[int]
    ) -> "Changes":
        return self._replace(
            marks=jax.tree.map(jnp.zeros_like, self.marks),
            clocks={k: _like(self.clocks[k], x.state.clock) for k, x in indexes.items()},
            samples=_like(self.samples, samples),
            revision=_like(self.revision, revision),
        )


def _unmarked(unit: PyTree, zeros: Callable[..., Array]) -> Array | Tables:
    if not isinstance(unit, Tables):
        return zeros(np.shape(unit)[:1], bool)
    return Tables(
        {x.key: zeros_on(x.sharding)((x.height,), bool) for x in unit.layout}, unit.layout
    )


def _marked(marks: Array, grad: PyTree) -> Array:
    if grad is None or not is_trained(grad):
        return marks
    if np.shape(grad)[:1] != marks.shape:
        raise ValueError(
            f"`grads` has shape {grad.shape} for a table of {marks.size} rows. After a change of "
            "shapes, start again with `Changes.init` and `save_base`."
        )
    if not is_slices(grad):
        return jnp.ones_like(marks)
    return on_own_rows(_set, [marks], [], whole(grad.indices).ravel())[0]


def _set(marks: list[Array], _: list[Array], rows: Array) -> list[Array]:
    return [mark(marks[0], rows)]


def _like(model: Array, values: PyTree) -> Array:
    """Placed as `model` is, so that the step does not compile again."""
    return jnp.zeros_like(model) + np.array(values, model.dtype).reshape(model.shape)


def _random_words() -> list[int]:
    return [secrets.randbits(32) | 1 for _ in range(2)]


def _described(revision: list[int]) -> Record:
    """A file's `id` is random, so two runs from one checkpoint cannot be taken for each other."""
    base, own = (f"{low:08x}{high:08x}" for low, high in (revision[:2], revision[2:4]))
    return {"base": base, "id": own, "number": revision[4]}


def _seen_rows(index: Index, since: np.ndarray) -> np.ndarray:
    """The rows whose keys were seen after the clock `since`. They include all with a new key."""
    entries, clock = index.entries, np.asarray(index.state.clock)
    pieces = entries.pieces(range(int(index.state.size)), entries.form)
    ages = np.concatenate([np.zeros(0, np.uint32), *(clock - x[:, LAST_SEEN] for x in pieces)])
    return np.flatnonzero(ages < (int(clock) - int(since)) % 2**32)


def _tables_of(index: Index, members: Mapping[str, Member]) -> list[str]:
    """The tables whose rows an index may be giving out, which nothing records.

    They have its height and its name, and among such tables their paths are the nearest to its own.
    """
    steps, own = index.name.split("."), index.entries
    nearness = {
        name: sum(itertools.takewhile(bool, map(operator.eq, steps, name.split("."))))
        for name, x in members.items()
        if x.shape[:1] == own.shape[:1] and (not own.own_name or f".{own.own_name}." in f".{name}.")
    }
    return [name for name, x in nearness.items() if x == max(nearness.values())]


def _sampled_rows(member: Member) -> np.ndarray:
    height = len(member.all_ids)
    return np.arange(_SAMPLES if height else 0) * height // _SAMPLES


def _checksums(member: Member, form: Form) -> np.ndarray:
    rows = member.read(_sampled_rows(member), form)
    return np.resize(np.array([zlib.crc32(x.tobytes()) for x in rows], np.uint32), _SAMPLES)


def _checked_samples(
    member: Member, form: Form, is_changed: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    if member.form.bits and form != member.form:
        raise ValueError(
            f"Table {member.name!r} is quantised, but not as in the base. Pass the trained table."
        )
    found, rows = _checksums(member, form), _sampled_rows(member)
    if len(missed := rows[(found != expected)[: len(rows)] & ~is_changed[rows]]):
        raise ValueError(
            f"Row {missed[0]} of {member.name!r} has changed, but was not recorded, so a delta "
            "would miss it. In every step, `record` the optimiser's updates rather than the "
            "gradients, and keep the result. To publish the tables as they are now, use save_base."
        )
    return found


def _rows(member: Member, ids: np.ndarray) -> Tensor:
    dtype = np.int32 if len(member.all_ids) <= 2**31 else np.int64
    return Tensor.of(f"{member.name}.rows", ids.astype(dtype))


def _changed_rows(member: Member, form: Form, ids: np.ndarray) -> list[Tensor]:
    dtype, shape = member.stored_as(form)
    values = Tensor(f"{member.name}.values", dtype, (len(ids), *shape), member.pieces(ids, form))
    return [_rows(member, ids), values]

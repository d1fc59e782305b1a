"""Cuts data that are in memory into batches, and a batch into examples."""

import abc
import copy
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar, overload

import numpy as np

from jsparse._core.aliases import PyTree
from jsparse._core.checks import as_size
from jsparse._core.tensor import SparseTensor
from jsparse.io.host import host_tensor
from jsparse.io.padding import (
    Batch,
    Capacity,
    Entries,
    Field,
    capacities_of,
    choose_slots,
    count_examples,
    host_fields,
    pad_fields,
)

Made = TypeVar("Made")


def batches(
    data: PyTree,
    batch_size: int,
    *,
    seed: int | None = None,
    epochs: int = 1,
    capacity: Capacity = "power_of_two",
    drop_remainder: bool = False,
    truncate: bool = False,
) -> Sequence[Batch]:
    """Slices data into batches that all have the same shapes.

    The result is a lazy sequence, so it has a length, can be resumed at any step, and can be the
    source of a Grain dataset.

    Args:
        data: A tensor or array, or dicts and tuples of them, whose first axes run over the
            examples. SciPy's sparse arrays count as tensors, and so do columns of lists, which are
            read by `from_arrow`.
        batch_size: The number of rows in a batch. An epoch's last batch is padded to it.
        seed: Shuffles the examples, anew for each epoch. By default they keep their order.
        epochs: The number of passes over the data.
        capacity: Each tensor's number of slots: an integer; "auto", the entries of its fullest
            batch; or "power_of_two", that number rounded up. A dict gives each tensor's by its key.
        drop_remainder: Leaves out an epoch's last batch if it is not full.
        truncate: If a batch's entries do not fit, cut its longest rows and count what is lost.
            Otherwise this call raises.

    Examples:
        >>> data = {"ids": jsparse.io.from_arrow([[7, 2], [], [5]]), "y": [1.0, 0.0, 1.0]}
        >>> for batch in jsparse.io.batches(data, 2):
        ...     print(batch.data["ids"], batch.data["y"], batch.mask)
        SparseTensor(int32[2, 2], capacity=2, {(0, 0): 7, (0, 1): 2}) [1. 0.] [ True  True]
        SparseTensor(int32[2, 2], capacity=2, {(0, 0): 5}) [1. 0.] [ True False]
    """
    return _Batches(data, batch_size, seed, epochs, capacity, drop_remainder, truncate)


def unbatch(batch: Batch | PyTree) -> Iterator[PyTree]:
    """The examples of a `Batch`, without its padding rows, or of any data that `batches` takes.

    Examples:
        >>> batch = jsparse.io.collate([{"ids": [7], "y": 1.0}], 4)
        >>> list(jsparse.io.unbatch(batch))
        [{'ids': SparseTensor(int32[1], capacity=1, {(0,): 7}), 'y': np.float32(1.0)}]
    """
    fields, structure = host_fields(batch.data if isinstance(batch, Batch) else batch)
    count = count_examples(fields)
    sources = [SlicedRows(f.data) if isinstance(f.data, Entries) else f.data for f in fields]
    for row in np.flatnonzero(batch.mask) if isinstance(batch, Batch) else range(count):
        yield structure.unflatten([source[row] for source in sources])


def as_batch_size(batch_size: int) -> int:
    if as_size(batch_size, "batch_size") == 0:
        raise ValueError("`batch_size` is 0, but must be 1 or more.")
    return int(batch_size)


class SlicedRows:
    """A tensor's entries, grouped by their first coordinate."""

    def __init__(self, entries: Entries) -> None:
        self._indices, self._values, self._shape = entries.indices, entries.values, entries.shape
        rows = entries.indices[:, 0]
        if (rows[1:] < rows[:-1]).any():
            order = np.argsort(rows, kind="stable")
            self._indices, self._values = self._indices[order], self._values[order]
        self.lengths = np.bincount(rows, minlength=entries.shape[0])
        self._starts = self.lengths.cumsum() - self.lengths

    def __getitem__(self, row: int | np.integer) -> SparseTensor:
        slots = slice(self._starts[row], self._starts[row] + self.lengths[row])
        return host_tensor(self._indices[slots, 1:], self._values[slots], self._shape[1:], "batch")

    def take(self, rows: np.ndarray) -> Entries:
        lengths = self.lengths[rows]
        slots = np.repeat(self._starts[rows] - (lengths.cumsum() - lengths), lengths)
        slots += np.arange(len(slots))
        indices = self._indices.take(slots, axis=0)
        indices[:, 0] = np.repeat(np.arange(len(rows), dtype=indices.dtype), lengths)
        return Entries(indices, self._values.take(slots, axis=0), (len(rows), *self._shape[1:]))


class Epochs(Sequence[Made]):
    """A lazy sequence of batches, which knows the examples of each. Subclasses make the batches."""

    def __init__(
        self, count: int, batch_size: int, seed: int | None, epochs: int, drop_remainder: bool
    ) -> None:
        self._count, self._batch_size = count, as_batch_size(batch_size)
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise TypeError(f"`seed` is {seed!r}, but must be None or an integer, 0 or more.")
        self._seed, self._epochs = seed, as_size(epochs, "epochs")
        full, remainder = divmod(self._count, self._batch_size)
        self._per_epoch = full + bool(remainder and not drop_remainder)
        self._steps = range(self._epochs * self._per_epoch)
        self._latest_order: tuple[int, np.ndarray] = (-1, np.arange(0))

    @abc.abstractmethod
    def _make(self, rows: np.ndarray) -> Made:
        """The batch of these examples."""

    def _order(self, epoch: int) -> np.ndarray:
        """The examples of an epoch's batches."""
        latest, order = self._latest_order
        if latest != epoch:
            order = np.arange(self._count)
            if self._seed is not None:
                np.random.default_rng([self._seed, epoch]).shuffle(order)
            order = order[: self._per_epoch * self._batch_size]
            self._latest_order = (epoch, order)
        return order

    def _rows(self, step: int) -> np.ndarray:
        """The examples of a batch."""
        epoch, within = divmod(step, self._per_epoch)
        return self._order(epoch)[within * self._batch_size :][: self._batch_size]

    def _totals(self, lengths: np.ndarray, epoch: int) -> np.ndarray:
        """For each of an epoch's batches, the sum of its examples' `lengths`."""
        starts = np.arange(self._per_epoch) * self._batch_size
        return np.add.reduceat(lengths[self._order(epoch)], starts)

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, index: int) -> Made: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Made | Self:
        if isinstance(index, slice):
            part = copy.copy(self)
            part._steps = self._steps[index]
            return part
        return self._make(self._rows(self._steps[index]))

    def __repr__(self) -> str:
        return f"<{len(self)} batches of {self._batch_size} rows, seed={self._seed}>"


class _Batches(Epochs[Batch]):
    def __init__(
        self,
        data: PyTree,
        batch_size: int,
        seed: int | None,
        epochs: int,
        capacity: Capacity,
        drop_remainder: bool,
        truncate: bool,
    ) -> None:
        fields, self._structure = host_fields(data)
        super().__init__(count_examples(fields), batch_size, seed, epochs, drop_remainder)
        self._truncate = truncate
        self._capacities = capacities_of(fields, capacity)
        self._fields = [
            Field(f.path, SlicedRows(f.data)) if isinstance(f.data, Entries) else f for f in fields
        ]
        for i, count in self._fullest().items():
            self._capacities[i] = choose_slots(fields[i], count, self._capacities[i], truncate)

    def _fullest(self) -> dict[int, int]:
        """For each tensor's field, the most entries that it has in any batch."""
        fullest = {
            i: 0 for i, field in enumerate(self._fields) if isinstance(field.data, SlicedRows)
        }
        for epoch in range(self._epochs):
            for i in fullest:
                counts = self._totals(self._fields[i].data.lengths, epoch)
                fullest[i] = max(fullest[i], int(counts.max(initial=0)))
        return fullest

    def _make(self, rows: np.ndarray) -> Batch:
        def taken(data: SlicedRows | np.ndarray) -> Entries | np.ndarray:
            return data.take(rows) if isinstance(data, SlicedRows) else data.take(rows, axis=0)

        fields = [Field(f.path, taken(f.data)) for f in self._fields]
        return pad_fields(
            fields, self._structure, self._batch_size, self._capacities, self._truncate
        )

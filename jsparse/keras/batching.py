"""Turns what `fit`, `evaluate` and `predict` are given into batches of a steady capacity."""

import math
from collections.abc import Generator, Iterator

import jax
import keras
import numpy as np

from jsparse._core.aliases import PyTree
from jsparse._core.tensor import SparseTensor
from jsparse.io.padding import Entries, Field, as_entries, pad_fields
from jsparse.io.slicing import SlicedRows, as_batch_size
from jsparse.keras.tensors import Packed, as_tensor, holds_sparse_input, is_sparse_input

_DEFAULT_BATCH_SIZE = 32  # Keras's.


class Examples:
    """`(x, y, sample_weight)` on the host, from which any rows can be taken."""

    def __init__(self, x: PyTree, y: PyTree = None, sample_weight: PyTree = None) -> None:
        self._structure = (x, y, sample_weight)
        leaves = [_on_host(leaf) for leaf in keras.tree.flatten(self._structure)]
        shapes = [leaf.shape for leaf in leaves if leaf is not None]
        if len({shape[:1] for shape in shapes}) > 1:
            raise ValueError(
                "`x`, `y` and `sample_weight` must each have one row for every example, but their "
                f"shapes are {shapes}."
            )
        self.count: int = shapes[0][0]
        self._columns = [SlicedRows(leaf) if isinstance(leaf, Entries) else leaf for leaf in leaves]

    def fullest(self, order: np.ndarray, batch_size: int) -> dict[int, int]:
        """For each sparse column, the most entries that it has in a batch."""
        starts = np.arange(0, len(order), batch_size)
        return {
            i: int(np.add.reduceat(column.lengths[order], starts).max())
            for i, column in enumerate(self._columns)
            if isinstance(column, SlicedRows)
        }

    def take(self, rows: np.ndarray, least_slots: dict[int, int]) -> tuple[PyTree, ...]:
        """These rows as a batch, in which each sparse column has at least so many slots."""
        leaves = list(self._columns)
        for i, column in enumerate(self._columns):
            if isinstance(column, SlicedRows):
                leaves[i] = _packed(column.take(rows), least_slots[i])
            elif column is not None:
                leaves[i] = column[rows]
        x, y, sample_weight = keras.tree.pack_sequence_as(self._structure, leaves)
        return _as_tuple(x, _dense_targets(y), sample_weight)


class Batches(keras.utils.PyDataset):
    """Some rows of `Examples`, in batches. As in Keras, the last batch may be smaller."""

    def __init__(
        self,
        examples: Examples,
        rows: range,
        batch_size: int | None,
        steps: int | None,
        shuffle: bool | str = False,
    ) -> None:
        super().__init__()
        if not rows:
            raise ValueError("`x` has no rows, but must hold at least one example.")
        if batch_size is None:
            batch_size = math.ceil(len(rows) / steps) if steps else _DEFAULT_BATCH_SIZE
        self._examples, self._rows = examples, np.arange(rows.start, rows.stop)
        self._batch_size = as_batch_size(batch_size)
        # "batch" shuffles only inside each batch, which changes no step.
        self._shuffle = bool(shuffle) and shuffle != "batch"
        self._epoch = 0
        self._latest_index = len(self)
        self._order = self._rows
        self._least_slots: dict[int, int] = {}

    def __len__(self) -> int:
        return math.ceil(len(self._rows) / self._batch_size)

    def __getitem__(self, index: int) -> tuple[PyTree, ...]:
        # With `steps_per_epoch`, a pass over the data does not start where an epoch does.
        if index <= self._latest_index:
            self._start_pass()
        self._latest_index = index
        rows = self._order[index * self._batch_size :][: self._batch_size]
        return self._examples.take(rows, self._least_slots)

    def _start_pass(self) -> None:
        if self._shuffle:
            self._order = np.random.default_rng(self._epoch).permutation(self._rows)
        # Capacities only grow, so that the step is seldom compiled again.
        for i, count in self._examples.fullest(self._order, self._batch_size).items():
            self._least_slots[i] = max(count, self._least_slots.get(i, 0))

    def on_epoch_end(self) -> None:
        self._epoch += 1


class _PackedDataset(keras.utils.PyDataset):
    """A user's `PyDataset`, whose sparse tensors are padded and packed."""

    def __init__(self, source: keras.utils.PyDataset) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self._source = source

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, index: int) -> PyTree:
        return _packed_item(self._source[index])

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()


def batched(
    x: PyTree,
    y: PyTree,
    sample_weight: PyTree,
    batch_size: int | None,
    steps: int | None,
    shuffle: bool | str = False,
) -> tuple[PyTree, PyTree, PyTree]:
    """The `x`, `y` and `sample_weight` to hand to Keras. Dense arrays stay as they are."""
    if isinstance(x, Batches | _PackedDataset):
        return x, y, sample_weight
    if isinstance(x, keras.utils.PyDataset):
        return _PackedDataset(x), y, sample_weight
    if isinstance(x, Generator):
        return _packed_stream(x), y, sample_weight
    if not holds_sparse_input((x, y)):
        return x, y, sample_weight
    examples = Examples(x, y, sample_weight)
    return Batches(examples, range(examples.count), batch_size, steps, shuffle), None, None


def split_rows(count: int, validation_split: float) -> tuple[range, range]:
    """The rows to train on, and the last ones, which validate."""
    first = math.floor(count * (1 - validation_split))
    if not 0 < first < count:
        raise ValueError(
            f"validation_split={validation_split} leaves {first} of {count} examples to train on, "
            "but both parts need at least one. Pass another fraction, or more data."
        )
    return range(first), range(first, count)


def packed_batch(x: PyTree, y: PyTree = None) -> tuple[PyTree, PyTree]:
    """One batch, whose sparse tensors are padded to a power of two, so that few sizes compile."""

    def pack(leaf: PyTree) -> PyTree:
        if not is_sparse_input(leaf):
            return leaf
        return _packed(_on_host(leaf), leaf.capacity if isinstance(leaf, SparseTensor) else 0)

    if holds_sparse_input(x):
        x = keras.tree.map_structure(pack, x)
    if holds_sparse_input(y):
        y = _dense_targets(keras.tree.map_structure(pack, y))
    return x, y


def _packed_stream(batches: Iterator[PyTree]) -> Iterator[PyTree]:
    # Not `yield from`, which would close the user's generator together with this one.
    return (_packed_item(batch) for batch in batches)


def _packed_item(batch: PyTree) -> PyTree:
    if not holds_sparse_input(batch):
        return batch
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    return _as_tuple(*packed_batch(x, y), sample_weight)


def _as_tuple(x: PyTree, y: PyTree, sample_weight: PyTree) -> tuple[PyTree, ...]:
    return (x,) if y is None else (x, y) if sample_weight is None else (x, y, sample_weight)


def _on_host(leaf: PyTree) -> PyTree:
    if leaf is None:
        return None
    if is_sparse_input(leaf):
        return as_entries(leaf if hasattr(leaf, "tocoo") else as_tensor(leaf), "x")
    array = np.asarray(leaf)
    # Without x64, JAX warns of a float64 batch. Keras too narrows the arrays that it batches.
    if array.dtype == np.float64:
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    return array


def _packed(entries: Entries, least_slots: int) -> Packed:
    capacity = 1 << max(len(entries.values) - 1, least_slots - 1, 0).bit_length()
    batch = pad_fields([Field((), entries)], jax.tree.structure(0), None, [capacity], False)
    return Packed.of(batch.data)


def _dense_targets(y: PyTree) -> PyTree:
    """Keras's losses and metrics take dense targets, which are no larger than the predictions."""

    def convert(x: PyTree) -> np.ndarray | None:
        if not isinstance(x, Packed):
            return None
        dense, kept = np.zeros(x.outline.shape[:-1], x.values.dtype), x.indices[:, 0] >= 0
        np.add.at(dense, tuple(x.indices[kept].T), x.values[kept])
        return dense

    return keras.tree.traverse(convert, y)

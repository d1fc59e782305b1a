"""Cuts a list of graphs into batches, and finds a few sizes that hold all of them."""

from collections.abc import Iterable, Sequence

import numpy as np

from jsparse.graph.batching import Graph, GraphBatch, Sizes, as_graph, as_sizes, join, refuse_sizes
from jsparse.io.slicing import Epochs

_MOST_SIZES = 4
# A further size costs a compilation, so it must save more than this share of all the rows.
_LEAST_SAVING = 0.25


def batches(
    graphs: Iterable[Graph],
    batch_size: int,
    *,
    seed: int | None = None,
    epochs: int = 1,
    sizes: Sizes | None = None,
    drop_remainder: bool = False,
) -> Sequence[GraphBatch]:
    """Cuts graphs into padded batches of at most four sizes, so that a step compiles that often.

    Like that of `jsparse.io.batches`, the result is a lazy sequence: it has a length, can be
    resumed at any step, and can be the source of a Grain dataset.

    Args:
        graphs: The graphs; see `batch`.
        batch_size: The number of graphs in a batch. An epoch's last batch is padded to it.
        seed: Shuffles the graphs, anew for each epoch. By default they keep their order.
        epochs: The number of passes over the graphs.
        sizes: The `(nodes, edges)` to pad to, or a list of such pairs. If some batch fits none,
            this call raises. By default they are chosen to suit the batches of all epochs.
        drop_remainder: Leaves out an epoch's last batch if it is not full.

    Examples:
        >>> stars = [jsparse.graph.from_edge_index([range(n), [0] * n]) for n in (2, 3, 4)]
        >>> for batch in jsparse.graph.batches(map(jsparse.graph.Graph, stars), 2):
        ...     print(batch.node_graph, batch.mask)
        [0 0 1 1 1] [ True  True]
        [ 0  0  0  0 -1] [ True False]
    """
    return _GraphBatches(graphs, batch_size, seed, epochs, sizes, drop_remainder)


class _GraphBatches(Epochs[GraphBatch]):
    def __init__(
        self,
        graphs: Iterable[Graph],
        batch_size: int,
        seed: int | None,
        epochs: int,
        sizes: Sizes | None,
        drop_remainder: bool,
    ) -> None:
        self._graphs = [as_graph(graph, number) for number, graph in enumerate(graphs)]
        super().__init__(len(self._graphs), batch_size, seed, epochs, drop_remainder)
        matrices = (graph.adjacency for graph in self._graphs)
        counts = np.array([(a.shape[0], a.count_entries()) for a in matrices], np.int64)
        totals = [self._totals(counts, epoch) for epoch in range(self._epochs)]
        needs = np.reshape(totals, (-1, 2))
        self._sizes = _few_sizes(needs) if sizes is None else as_sizes(sizes)
        fits = np.any(np.all(needs[:, None] <= np.reshape(self._sizes, (-1, 2)), axis=2), axis=1)
        if not fits.all():
            step = int(fits.argmin())
            refuse_sizes(self._sizes, tuple(needs[step].tolist()), self._rows(step).tolist())

    def _make(self, rows: np.ndarray) -> GraphBatch:
        numbers = rows.tolist()
        return join([self._graphs[i] for i in numbers], numbers, self._batch_size, self._sizes)


def _few_sizes(needs: np.ndarray) -> list[tuple[int, int]]:
    """Sizes that hold each of these `(nodes, edges)`, smallest first.

    They are round numbers, so that other data of the same kind is likely to get the same ones.
    """
    steps = 2 ** np.maximum(np.frexp(needs)[1].astype(np.int64) - 3, 0)  # Four to each doubling.
    sizes, counts = np.unique(-(-needs // steps) * steps, axis=0, return_counts=True)
    order = np.argsort(sizes.sum(axis=1))
    sizes, counts = sizes[order], counts[order]
    while len(sizes) > 1:  # Merges the two neighbours for which that adds the least padding.
        merged, rows = np.maximum(sizes[:-1], sizes[1:]), counts * sizes.sum(axis=1)
        added = (counts[:-1] + counts[1:]) * merged.sum(axis=1) - rows[:-1] - rows[1:]
        if len(sizes) <= _MOST_SIZES and added.min() > _LEAST_SAVING * rows.sum():
            break
        i = added.argmin()
        sizes[i + 1], counts[i + 1] = merged[i], counts[i] + counts[i + 1]
        sizes, counts = np.delete(sizes, i, axis=0), np.delete(counts, i)
    return sorted(((nodes, edges) for nodes, edges in sizes.tolist()), key=sum)

"""How a Cholesky factor is stored: as dense panels of consecutive columns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jsparse._core.aliases import AnyArray
from jsparse._core.indexing import PADDING, read_rows, take_rows
from jsparse.kernels.products.compressed import owners
from jsparse.kernels.products.pattern import Pattern


class Panels(NamedTuple):
    """A panel is a square diagonal block on top of some rows below it, stored by columns.

    The panels lie end to end in one vector. Above the diagonal they hold zeros. `starts` and
    `offsets` have one more element than there are panels.
    """

    starts: AnyArray  # Panel p has the columns from starts[p] up to starts[p + 1].
    offsets: AnyArray  # It has the rows from rows[offsets[p]] up to rows[offsets[p + 1]].
    rows: AnyArray  # Ascending within a panel.


def coordinates(panels: Panels, size: int) -> Pattern:
    """The row and the column of each of the `size` stored numbers; padding above the diagonal."""
    starts, offsets, below = map(jnp.asarray, panels)
    widths = jnp.diff(starts)
    heights = widths + jnp.diff(offsets)
    ends = jnp.cumsum(widths * heights, dtype=np.int32)
    panel = owners(ends, size)
    start, offset, width, height, end = (
        read_rows(x, panel) for x in (starts, offsets, widths, heights, ends)
    )
    across, down = jnp.divmod(jnp.arange(size, dtype=np.int32) - end + width * height, height)
    rows = jnp.where(down < width, start + down, take_rows(below, offset + down - width))
    return Pattern(jnp.where(down < across, PADDING, rows), start + across)


class HostPanels:
    """Finds places in panels whose arrays are NumPy's."""

    def __init__(self, panels: Panels) -> None:
        self._starts, self._offsets, self._rows = (x.astype(np.int64) for x in panels)
        self._widths, below = np.diff(self._starts), np.diff(self._offsets)
        self._heights = self._widths + below
        self._bases = np.append(0, np.cumsum(self._widths * self._heights))
        numbers = np.arange(len(below))
        self._owners = np.repeat(numbers, self._widths)
        self._keys = np.repeat(numbers, below) << 32 | self._rows
        self.size = int(self._bases[-1])

    def locate(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """The places of entries of the factor."""
        panel = self._owners[cols]
        start, width = self._starts[panel], self._widths[panel]
        below = np.searchsorted(self._keys, panel << 32 | rows) - self._offsets[panel]
        down = np.where(rows < start + width, rows - start, width + below)
        return self._bases[panel] + (cols - start) * self._heights[panel] + down

    def blocks(self, *vectors: np.ndarray, reverse: bool = False) -> Iterator[tuple[Any, ...]]:
        """For each panel: its columns, the rows below them, and a view of it in each vector."""
        for p in range(len(self._widths))[:: -1 if reverse else 1]:
            stored = slice(self._bases[p], self._bases[p + 1])
            yield (
                slice(self._starts[p], self._starts[p + 1]),
                self._rows[self._offsets[p] : self._offsets[p + 1]],
                *(vector[stored].reshape(self._widths[p], -1).T for vector in vectors),
            )

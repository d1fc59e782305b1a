"""A table whose numbers take 8 or 4 bits each."""

import dataclasses
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, Shape
from jsparse._core.checks import as_size, require_choice
from jsparse._core.dtypes import summable_as
from jsparse.kernels.pool.kernel import Bags, fits_one_pass
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.quantized.kernel import pool_quantized
from jsparse.kernels.quantized.layout import GRID_BYTES, Layout
from jsparse.ops.embedding.mapped import MappedTable
from jsparse.ops.embedding.table import EncodedTable, as_table

BITS = (8, 4)
_STATIC = {"static": True}
_NEVER_WHOLE = (
    "A QuantizedTable is never decoded whole in silence. Read its rows with table[ids] or one of "
    "jsparse's lookups, or call table.dequantize(). For Flax NNX's Embed, use jsparse.nnx.quantize."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class QuantizedTable(EncodedTable):
    """What `quantize` returns: a pytree that every lookup takes in place of the array.

    `table[ids]` works too. Only the rows that are read are decoded, in float32, and results have
    the dtype of the original table. It cannot be trained.

    Attributes:
        data: `uint8[rows, bytes]`. A row holds its codes, then its scale and its offset as
            float32, and stands for `codes * scale + offset`. At 4 bits the first of two codes is
            in the low half of their byte.
        bits: 8 or 4.
        dtype: That of the rows that it gives.

    Examples:
        >>> table = jsparse.tables.quantize(jnp.array([[0.0, 15.0], [2.0, 2.0]]), bits=4)
        >>> table
        QuantizedTable(float32[2, 2], bits=4)
        >>> print(table[1])
        [2. 2.]
    """

    data: Any
    bits: int = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    _row_shape: Shape = dataclasses.field(metadata=_STATIC)

    @property
    def shape(self) -> Shape:
        """That of the original table."""
        return (*self.data.shape[:-1], *self._row_shape)

    @property
    def ndim(self) -> int:
        """The rank of the original table."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self.data.size

    def dequantize(self) -> Array:
        """The whole table as an array of `dtype`."""
        return _decoded(self)

    def to_packed(self) -> np.ndarray:
        """The rows as PyTorch's `embedding_bag_byte_prepack`, or its 4-bit twin, lays them out.

        At 4 bits that layout has an even width, so an odd one gains a column that means nothing.
        It also has its scales and offsets in float16. Those of ordinary rows are such numbers
        already, but those of a constant row, or of one with a range below 0.001, are rounded.

        Examples:
            >>> table = jsparse.tables.quantize(jnp.array([[0.0, 15.0, 1.0, 2.0]]), bits=4)
            >>> packed = table.to_packed()
            >>> print(jsparse.tables.QuantizedTable.from_packed(packed, bits=4).dequantize())
            [[ 0. 15.  1.  2.]]
        """
        data = np.asarray(self.data)
        if self.bits == 8:
            return data.copy()
        with np.errstate(over="ignore"):
            grids = data[:, -GRID_BYTES:].view("<f4").astype("<f2")
        if len(lost := np.flatnonzero(~np.isfinite(grids).all(axis=1))):
            raise ValueError(
                f"Row {lost[0]} has numbers beyond 65,504, which PyTorch's 4-bit layout cannot "
                "hold. Quantise to 8 bits, or scale the table down."
            )
        return np.concatenate([data[:, :-GRID_BYTES], grids.view(np.uint8)], axis=1)

    @classmethod
    def from_packed(cls, packed: ArrayLike, bits: int = 8, *, width: int | None = None) -> Self:
        """The float32 table that these rows of PyTorch's stand for, exactly; see `to_packed`.

        Args:
            packed: `uint8[rows, bytes]`, such as a tensor of PyTorch's on the CPU.
            bits: 8 or 4.
            width: The width of a row, if it is odd and `bits` is 4.
        """
        require_choice(bits, BITS, "bits")
        rows, grid = np.asarray(packed), np.dtype("<f4" if bits == 8 else "<f2")
        code_bytes = rows.shape[1] - 2 * grid.itemsize if rows.ndim == 2 else 0
        layout = Layout(
            bits, (code_bytes * 8 // bits if width is None else as_size(width, "width"),)
        )
        if rows.dtype != np.uint8 or not 0 < code_bytes == layout.code_bytes:
            raise ValueError(
                f"`packed` is {rows.dtype}{list(rows.shape)}, but must be a uint8 matrix whose "
                f"rows hold {width or 'some'} codes of {bits} bits, then two {grid.name} numbers."
            )
        grids = np.ascontiguousarray(rows[:, code_bytes:]).view(grid).astype("<f4")
        if len(bad := np.flatnonzero(~np.isfinite(grids).all(axis=1))):
            raise ValueError(
                f"Row {bad[0]} of `packed` has the scale and offset {grids[bad[0]].tolist()}, "
                f"which must be finite. Check that it was packed with {bits} bits."
            )
        data = np.concatenate([rows[:, :code_bytes], grids.view(np.uint8)], axis=1)
        return cls(jnp.asarray(data), bits, np.dtype(np.float32), layout.row_shape)

    def __getitem__(self, key: Any) -> Any:
        """Picks rows as an array does, and then anything within them. `table[...]` is the table."""
        if key is Ellipsis:
            return self
        rows, *within = key if isinstance(key, tuple) else (key,)
        if rows is Ellipsis or rows is None or not all(isinstance(x, int | slice) for x in within):
            raise TypeError(
                f"A QuantizedTable is indexed by rows, then by integers or slices, but got {key}. "
                "Pick the rows first, and index the result."
            )
        is_traced = isinstance(rows, jax.core.Tracer)
        picked = (jnp.asarray(self.data) if is_traced else self.data)[rows]
        decoded = _decoded(dataclasses.replace(self, data=picked))
        return decoded[(*[slice(None)] * (picked.ndim - 1), *within)]

    def __len__(self) -> int:
        return self.shape[0]

    __iter__ = None

    def __repr__(self) -> str:
        shape = list(self.shape) if hasattr(self.data, "shape") else f"({self.data!r})"
        return f"QuantizedTable({self.dtype}{shape}, bits={self.bits})"

    if not TYPE_CHECKING:  # Type checkers would take it for an `ArrayLike`.

        def __array__(self, *args: object, **kwargs: object) -> NoReturn:
            raise TypeError(_NEVER_WHOLE)

        __jax_array__ = __array__

    # What follows is the `Table` protocol.

    def read_rows(self, ids: Array, *, fusible: bool = True) -> Array:
        return self._read_as_float32(ids).astype(self.dtype)

    def sum_rows(
        self, ids: Array, bags: Array, weights: Array | None, num_bags: int, dtype: np.dtype
    ) -> Array:
        in_bags, shape = Bags(ids, bags[:, None], weights), (num_bags, 1)
        if self._fits_one_pass(in_bags, shape):
            return pool_quantized(self.data, self._layout, in_bags, shape, "sum").astype(dtype)
        pattern = Pattern(bags, ids).on_gathered_rows(self.shape[0])
        return spmm(
            weights, summable_as(self._read_as_float32(ids), dtype), pattern, num_bags, dtype
        )

    def _pool(self, bags: Bags, shape: Shape, combiner: str) -> Array | None:
        if not self._fits_one_pass(bags, shape):
            return None
        return pool_quantized(self.data, self._layout, bags, shape, combiner).astype(self.dtype)

    @property
    def _layout(self) -> Layout:
        return Layout(self.bits, self._row_shape)

    def _fits_one_pass(self, bags: Bags, shape: Shape) -> bool:
        return not isinstance(self.data, MappedTable) and fits_one_pass(self.data, bags, shape)

    def _read_as_float32(self, ids: Array) -> Array:
        return self._layout.decode(as_table(self.data, "table.data").read_rows(ids))


@jax.jit
def _decoded(table: QuantizedTable) -> Array:
    return table._layout.decode(table.data).astype(table.dtype)

"""`SparseTensor`'s conversions to and from other libraries. `operators.py` attaches them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, ScipyMatrix, Shape, TorchTensor
from jsparse._core.checks import require_sparse
from jsparse._core.dimensions import as_shape
from jsparse._core.extras import require
from jsparse._core.host import on_host, xp
from jsparse._core.indexing import (
    all_in_range,
    as_indices,
    computed_at_once,
    is_concrete,
    is_torch_sparse,
)
from jsparse._core.tensor import SparseTensor
from jsparse._core.values import as_values
from jsparse.ops.tensor.jax_sparse import (
    buffers_of_bcoo,
    coordinates_of_compressed,
    entries_of_jax_sparse,
)
from jsparse.ops.tensor.ordering import reorder
from jsparse.ops.tensor.resizing import with_capacity

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR, JAXSparse


class Conversions(SparseTensor):
    """Methods of `SparseTensor`, to and from the sparse arrays of SciPy, JAX and PyTorch."""

    @classmethod
    def from_scipy(cls, matrix: ScipyMatrix, *, on_host: bool = False) -> Self:
        """Converts a SciPy sparse array or matrix of any format.

        With `on_host`, the tensor holds NumPy arrays and no device is started.

        Examples:
            >>> import scipy.sparse
            >>> jsparse.SparseTensor.from_scipy(scipy.sparse.eye(3)).to_scipy().nnz
            3
        """
        if not hasattr(matrix, "tocoo"):
            raise TypeError(
                f"`matrix` must be a SciPy sparse array, but is a {type(matrix).__name__}. "
                "For JAX's sparse arrays use from_bcoo, and for a dense array jsparse.from_dense."
            )
        coo = matrix.tocoo()
        return cls(np.stack(coo.coords, axis=1), coo.data, coo.shape, on_host=on_host)

    def to_scipy(self) -> ScipyMatrix:
        """The entries as a `scipy.sparse.coo_array`. Not under `jit`."""
        import scipy.sparse

        _require_concrete(self, "to_scipy")
        indices, values = np.asarray(self.indices), np.asarray(self.values)
        if values.dtype in (jnp.bfloat16, np.float16):  # SciPy has neither.
            values = values.astype(np.float32)
        kept = all_in_range(indices, self.dense_shape)
        return scipy.sparse.coo_array((values[kept], tuple(indices[kept].T)), self.dense_shape)

    @classmethod
    def from_csr(
        cls, data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: Sequence[int]
    ) -> Self:
        """Makes a matrix of the three arrays of the CSR format. It works under `jit`.

        Args:
            data: `[capacity]` values. The slots keep their order.
            indices: `[capacity]`: the column of each value.
            indptr: `[rows + 1]`: row `i` has the slots from `indptr[i]` up to `indptr[i + 1]`.
                Those from `indptr[-1]` on are padding.
            shape: The numbers of rows and of columns.

        Examples:
            >>> jsparse.SparseTensor.from_csr([5.0, 7.0], [2, 0], [0, 1, 2], (2, 3))
            SparseTensor(float32[2, 3], capacity=2, {(0, 2): 5.0, (1, 0): 7.0})
        """
        return cls(*_decompressed(data, indices, indptr, shape, axis=0))

    @classmethod
    def from_csc(
        cls, data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: Sequence[int]
    ) -> Self:
        """Like `from_csr`, but `indptr` marks off the columns, and `indices` holds rows.

        Examples:
            >>> jsparse.SparseTensor.from_csc([7.0, 5.0], [1, 0], [0, 1, 1, 2], (2, 3))
            SparseTensor(float32[2, 3], capacity=2, {(1, 0): 7.0, (0, 2): 5.0})
        """
        return cls(*_decompressed(data, indices, indptr, shape, axis=1))

    @classmethod
    def from_bcoo(cls, matrix: "JAXSparse") -> Self:
        """Converts a `BCOO` array, or any other of `jax.experimental.sparse`, such as a `BCSR`.

        Its batch and dense dimensions become sparse ones.

        Examples:
            >>> from jax.experimental.sparse import BCOO
            >>> a = jsparse.SparseTensor.from_bcoo(BCOO.fromdense(jnp.array([0.0, 2.0])))
            >>> print(a.to_bcoo().todense())
            [0. 2.]
        """
        return cls(*entries_of_jax_sparse(matrix), matrix.shape)

    def to_bcoo(self) -> "BCOO":
        """The same slots as a `jax.experimental.sparse.BCOO` array."""
        from jax.experimental.sparse import BCOO

        require_sparse(self, "to_bcoo")
        return BCOO(buffers_of_bcoo(self.indices, self.values, self.shape), shape=self.shape)

    @classmethod
    def from_bcsr(cls, matrix: "JAXSparse") -> Self:
        """Converts a `jax.experimental.sparse.BCSR` array. `to_bcsr` has an example."""
        return cls.from_bcoo(matrix)

    def to_bcsr(self) -> "BCSR":
        """A matrix as a `jax.experimental.sparse.BCSR` array, sorted and with the same capacity.

        Examples:
            >>> csr = jsparse.SparseTensor([[1, 0], [0, 2]], [7.0, 5.0], (2, 3)).to_bcsr()
            >>> print(csr.data, csr.indices, csr.indptr)
            [5. 7.] [2 0] [0 1 2]
            >>> jsparse.SparseTensor.from_bcsr(csr)
            SparseTensor(float32[2, 3], capacity=2, {(0, 2): 5.0, (1, 0): 7.0})
        """
        from jax.experimental.sparse import BCSR

        if require_sparse(self, "to_bcsr").ndim != 2:
            raise ValueError(
                f"`to_bcsr` got a tensor of shape {self.shape}, but needs a matrix. Use to_bcoo."
            )
        ordered = reorder(self)
        return BCSR(_compressed(ordered.indices, ordered.values, self.shape), shape=self.shape)

    @classmethod
    def from_torch(cls, tensor: TorchTensor) -> Self:
        """Copies a sparse tensor of PyTorch's, in any layout. No gradient flows back to PyTorch.

        Its batch and dense dimensions become sparse ones.
        """
        if not is_torch_sparse(tensor):
            raise TypeError(
                f"`tensor` must be a sparse tensor of PyTorch's, but is a {type(tensor).__name__} "
                "in no sparse layout. For a dense one use jsparse.from_dense(tensor.numpy())."
            )
        coo = tensor.detach().to_sparse_coo()
        outer, values = coo._indices().numpy(force=True).T, coo._values()
        slots, *inner = np.indices(values.shape).reshape(values.ndim, values.numel())
        if values.dtype == require("torch").bfloat16:  # PyTorch gives NumPy no such arrays.
            host = values.float().numpy(force=True).astype(jnp.bfloat16)
        else:
            host = values.numpy(force=True)
        return cls(np.column_stack([outer[slots], *inner]), host.flatten(), tuple(coo.shape))

    def to_torch(self) -> TorchTensor:
        """A copy of the entries as an uncoalesced COO tensor of PyTorch's. Not under `jit`."""
        torch = require("torch")
        _require_concrete(self, "to_torch")
        entries = with_capacity(self)
        indices, values = (torch.from_dlpack(x).clone() for x in (entries.indices, entries.values))
        return torch.sparse_coo_tensor(indices.T, values, self.shape, check_invariants=False)


def _require_concrete(tensor: SparseTensor, name: str) -> None:
    if not is_concrete(require_sparse(tensor, name).indices, tensor.values):
        raise TypeError(f"`{name}` got a traced tensor. Call it outside jit, grad and vmap.")


def _decompressed(
    data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: Sequence[int], axis: int
) -> tuple[ArrayLike, ArrayLike, Shape]:
    """The constructor's arguments, for a matrix in which `indptr` marks off this axis."""
    if len(lengths := as_shape(shape, "shape")) != 2:
        raise ValueError(f"`shape` is {lengths}, but must be the two lengths of a matrix.")
    with computed_at_once(indices, indptr):
        others, offsets = as_indices(indices, "indices"), as_indices(indptr, "indptr")
    values = as_values(data, on_host=False)
    if others.ndim != 1 or values.shape != others.shape or offsets.shape != (lengths[axis] + 1,):
        raise ValueError(
            f"`data`, `indices` and `indptr` have the shapes {values.shape}, {others.shape} and "
            f"{offsets.shape}, but for shape {lengths} must be [capacity], [capacity] and "
            f"[{lengths[axis] + 1}]. Pass them in this order, and mind which of from_csr and "
            "from_csc they suit."
        )
    if is_concrete(offsets):
        _check_offsets(np.asarray(offsets), len(others))
    with computed_at_once(others, offsets):
        coordinates = coordinates_of_compressed(offsets, others, axis)
    # The constructor refuses a coordinate that is too large only if it comes from the host.
    is_host_data = not isinstance(indices, Array) and is_concrete(coordinates)
    return np.asarray(coordinates) if is_host_data else coordinates, values, lengths


def _check_offsets(offsets: np.ndarray, capacity: int) -> None:
    if offsets[0] != 0 or offsets[-1] > capacity or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(
            f"`indptr` is {np.array2string(offsets, threshold=12)}, but must start at 0, never "
            f"fall, and end at {capacity}, the number of values, or below."
        )


@on_host
def _compressed(indices: Array, values: Array, shape: Shape) -> tuple[Array, Array, Array]:
    """BCSR's buffers, for sorted slots."""
    data, coordinates = buffers_of_bcoo(indices, values, shape)
    offsets = xp.searchsorted(coordinates[:, 0], xp.arange(shape[0] + 1, dtype=indices.dtype))
    return data, coordinates[:, 1], offsets.astype(indices.dtype)

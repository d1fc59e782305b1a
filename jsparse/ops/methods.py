"""The methods that `SparseTensor` shares with SciPy's arrays. `operators.py` attaches them."""

import math
from collections.abc import Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AxisOrAxes, DTypeLike
from jsparse._core.checks import as_axes, as_integer, require_choice, require_sparse
from jsparse._core.dtypes import float_dtype, working_dtype
from jsparse._core.host import on_host
from jsparse._core.indexing import is_concrete
from jsparse._core.tensor import SparseTensor
from jsparse.ops.linalg.bands import diagonal, tril, triu
from jsparse.ops.tensor.dense import to_dense
from jsparse.ops.tensor.extremes import extreme
from jsparse.ops.tensor.ordering import transpose
from jsparse.ops.tensor.reductions import reduce_sum
from jsparse.ops.tensor.shapes import reshape


class Methods(SparseTensor):
    """Each means what it does for a `scipy.sparse.coo_array`, with JAX arrays as dense results.

    `out` is there for NumPy's functions, as in `np.sum(tensor)`, and must be None.
    """

    @property
    def nnz(self) -> int | Array:
        """The number of entries, with duplicates and explicit zeros but without padding.

        It is a Python integer unless it is traced.

        Examples:
            >>> jsparse.with_capacity(jsparse.eye(3), 8).nnz
            3
        """
        count = (self if self._holds_keys else require_sparse(self, "the tensor")).count_entries()
        return int(count) if is_concrete(count) else count

    def sum(
        self, axis: AxisOrAxes | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> Array:
        """The dense sum over some axes, by default all. The values are first cast to `dtype`.

        Examples:
            >>> print(jsparse.eye(2, 3).sum(), jsparse.eye(2, 3).sum(axis=0))
            2.0 [1. 1. 0.]
        """
        _refuse_out(out)
        total = reduce_sum(self if dtype is None else self.astype(dtype), axis)
        return total if dtype is None else total.astype(dtype)

    def mean(
        self, axis: AxisOrAxes | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> Array:
        """The dense mean over some axes, by default all. Implicit zeros count.

        Examples:
            >>> print(jsparse.eye(2, 4).mean(), jsparse.eye(2, 4).mean(axis=0))
            0.25 [0.5 0.5 0.  0. ]
        """
        count = math.prod(self.shape[k] for k in _filled_axes(self, axis, "mean"))
        total = self.sum(axis, working_dtype(self.dtype), out)
        return (total / float(count)).astype(dtype or float_dtype(self.dtype))

    def max(
        self, axis: AxisOrAxes | None = None, out: None = None, *, explicit: bool = False
    ) -> Any:
        """The largest element over some axes, by default all.

        As in SciPy, implicit zeros count, unless `explicit` is true. In `jsparse.reduce_max`, which
        follows TensorFlow, they do not. The result is a scalar if no axis is left, and otherwise a
        `SparseTensor` whose entries are not zero.

        Examples:
            >>> a = jsparse.from_dense(jnp.array([[-3, 0], [-2, -1]]))
            >>> print(a.max(), a.max(axis=1).toarray(), jsparse.reduce_max(a, axis=1))
            0 [ 0 -1] [-3 -1]
        """
        _refuse_out(out)
        return extreme(self, "max", _filled_axes(self, axis, "maximum"), bool(explicit))

    def min(
        self, axis: AxisOrAxes | None = None, out: None = None, *, explicit: bool = False
    ) -> Any:
        """The smallest element. Implicit zeros count, unlike in `jsparse.reduce_min`; see `max`.

        Examples:
            >>> print(jsparse.eye(2).min(), jsparse.eye(2).min(explicit=True))
            0.0 1.0
        """
        _refuse_out(out)
        return extreme(self, "min", _filled_axes(self, axis, "minimum"), bool(explicit))

    def toarray(self) -> Array:
        """The dense array, as `jsparse.to_dense` gives it. `todense` is the same.

        Examples:
            >>> print(jsparse.eye(1, 2).toarray())
            [[1. 0.]]
        """
        return to_dense(self)

    todense = toarray

    def diagonal(self, k: int = 0) -> Array:
        """The diagonal that lies `k` above the main one, as a dense array.

        Examples:
            >>> print(jsparse.diags([4, 5], 1).diagonal(1))
            [4 5]
        """
        return diagonal(self, k)

    def trace(self, offset: int = 0) -> Array:
        """The sum of the diagonal that lies `offset` above the main one.

        Examples:
            >>> print(jsparse.diags([4, 5], 1).trace(1))
            9
        """
        offset = as_integer(offset, "offset")
        return reduce_sum(triu(tril(self, offset), offset), (-2, -1))

    def conj(self) -> SparseTensor:
        """The complex conjugate, in the same slots.

        Examples:
            >>> z = jsparse.SparseTensor([[1]], [2 + 3j], (2,))
            >>> print(z.conj().values, z.real.values, z.imag.values)
            [2.-3.j] [2.] [3.]
        """
        is_complex = jnp.issubdtype(self.dtype, jnp.complexfloating)
        return self.with_values(on_host(lambda x: x.conj())(self.values)) if is_complex else self

    @property
    def real(self) -> SparseTensor:
        """The real part, in the same slots. `conj` has an example."""
        return self.with_values(on_host(lambda x: x.real)(self.values))

    @property
    def imag(self) -> SparseTensor:
        """The imaginary part, in the same slots. `conj` has an example."""
        return self.with_values(on_host(lambda x: x.imag)(self.values))

    def reshape(self, *shape: int | Sequence[int], order: str = "C") -> SparseTensor:
        """The same elements in another shape, which is a tuple or several lengths. One may be -1.

        With `order="F"` the first axis varies fastest, and not the last.

        Examples:
            >>> print(jsparse.eye(2).reshape(1, -1).toarray())
            [[1. 0. 0. 1.]]
        """
        require_choice(order, ("C", "F"), "order")
        lengths = cast(Sequence[int], shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape)
        return reshape(self, lengths) if order == "C" else reshape(self.T, lengths[::-1]).T

    def transpose(self, axes: Sequence[int] | None = None) -> SparseTensor:
        """Permutes the axes; by default, reverses them.

        Examples:
            >>> jsparse.eye(2, 3).transpose().shape
            (3, 2)
        """
        return transpose(self, axes)


def _filled_axes(tensor: SparseTensor, axis: AxisOrAxes | None, result: str) -> tuple[int, ...]:
    """The axes to reduce, none of which may be empty."""
    axes = tuple(range(tensor.ndim)) if axis is None else as_axes(axis, tensor.ndim)
    if any(tensor.shape[k] == 0 for k in axes):
        raise ValueError(
            f"The tensor has shape {tensor.shape}, so over the axes {list(axes)} it has no "
            f"elements and no {result}. Reduce only axes that are not empty."
        )
    return axes


def _refuse_out(out: object) -> None:
    if out is not None:
        raise TypeError("`out` must be None, since JAX's arrays are immutable. Use the result.")

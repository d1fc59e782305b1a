"""Attaches the operators and methods that need ops to `SparseTensor` and `IndexedSlices`."""

import operator
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse._core.aliases import ArrayLike
from jsparse._core.checks import is_any_sparse
from jsparse._core.host import on_host
from jsparse._core.mesh import vary_alike
from jsparse._core.slices import IndexedSlices
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.row_update.visit import add_rows
from jsparse.ops.conversions import Conversions
from jsparse.ops.linalg import sparse_sparse_matmul
from jsparse.ops.linalg.matmul import sparse_dense_matmul
from jsparse.ops.methods import Methods
from jsparse.ops.tensor.comparisons import comparison, refuse_comparison, truth
from jsparse.ops.tensor.elementwise import (
    add,
    astype,
    divide,
    map_values,
    multiply,
    negative,
    subtract,
)
from jsparse.ops.tensor.ordering import transpose
from jsparse.ops.tensor.powers import power
from jsparse.ops.tensor.slicing import get_item


def _matmul(a: SparseTensor | ArrayLike, b: SparseTensor | ArrayLike) -> SparseTensor | Array:
    if is_any_sparse(a) and is_any_sparse(b):
        return sparse_sparse_matmul(a, b)
    return sparse_dense_matmul(a, b)


def _add_from_right(tensor: SparseTensor, other: SparseTensor | ArrayLike) -> SparseTensor | Array:
    is_start_of_sum = isinstance(other, int) and other == 0
    return tensor if is_start_of_sum else add(other, tensor)


def _refuse_dense(symbol: str) -> Callable[[SparseTensor, object], NoReturn]:
    def refuse(tensor: SparseTensor, other: object) -> NoReturn:
        raise TypeError(
            f"`x {symbol} tensor` would be dense, since implicit zeros do not stay zero. Write "
            f"x {symbol} tensor.toarray(), or for only the entries "
            f"jsparse.map_values(lambda values: x {symbol} values, tensor)."
        )

    return refuse


@jax.jit
def _add_slices(slices: IndexedSlices, array: Array) -> Array:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        values = slices.values.astype(array.dtype)
        return array.at[slices.indices].add(values, mode="drop", wrap_negative_indices=False)
    # The zeros that stand for a frozen table's update wait for no read of it, so XLA would copy
    # the table to write nothing into it. It removes this branch, since their ids are constants.
    leaves, tree = jax.tree.flatten((array, slices._terms))
    array, terms = jax.tree.unflatten(tree, vary_alike(leaves))
    return lax.cond((terms.ids >= 0).any(), add_rows, lambda x, _: x, array, terms)


_OPERATORS = {
    "T": property(transpose, doc="The transpose: the axes in reverse order."),
    "astype": astype,
    "__getitem__": get_item,
    "__neg__": negative,
    "__abs__": lambda self: map_values(on_host(operator.abs), self),
    "__add__": add,
    "__radd__": _add_from_right,
    "__sub__": subtract,
    "__rsub__": lambda self, other: subtract(other, self),
    "__mul__": multiply,
    "__rmul__": multiply,
    "__truediv__": divide,
    "__rtruediv__": _refuse_dense("/"),
    "__pow__": power,
    "__rpow__": _refuse_dense("**"),
    "__matmul__": _matmul,
    "__rmatmul__": lambda self, other: _matmul(other, self),
    **{
        f"__{name}__": comparison(getattr(operator, name))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    "__bool__": truth,
}

_METHODS = {k: x for cls in (Methods, Conversions) for k, x in vars(cls).items() if k[0] != "_"}

for _name, _method in (_OPERATORS | _METHODS).items():
    setattr(SparseTensor, _name, _method)
IndexedSlices._added_to = _add_slices  # type: ignore[method-assign]
for _name in ("__eq__", "__ne__"):
    setattr(IndexedSlices, _name, refuse_comparison)

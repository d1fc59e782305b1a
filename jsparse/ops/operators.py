"""Attaches Python's operators to `SparseTensor`."""

from typing import Any

from jsparse.ops.matmul import sparse_dense_matmul
from jsparse.tensor import SparseTensor


def _matmul(a: Any, b: Any) -> Any:
    return sparse_dense_matmul(a, b)


_OPERATORS = {
    "__matmul__": _matmul,
    "__rmatmul__": lambda self, other: _matmul(other, self),
}

for _name, _method in _OPERATORS.items():
    setattr(SparseTensor, _name, _method)

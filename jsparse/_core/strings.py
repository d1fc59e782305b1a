"""Tensors of strings, which go through the ops as integer codes."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeGuard, TypeVar

import jax
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree
from jsparse._core.indexing import is_concrete
from jsparse._core.tensor import SparseTensor, holds_strings, is_sparse, refuse_strings

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_text(x: object) -> TypeGuard[SparseTensor]:
    """Whether this is a tensor of strings."""
    return is_sparse(x) and holds_strings(x.values)


def as_strings(data: object) -> np.ndarray | None:
    """Dense strings as an array of objects. None for anything else."""
    if isinstance(data, np.ndarray):
        return data.astype(object) if data.dtype.kind in "OSUT" else None
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return np.array(data, object) if isinstance(first, str | bytes) else None


def blank_like(strings: np.ndarray) -> str | bytes:
    """The empty string of the same kind."""
    return strings.flat[0][:0] if strings.size else ""


def as_bytes(string: str | bytes) -> bytes:
    return string.encode() if isinstance(string, str) else string


def number_in_order(strings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct strings in the order of their bytes, and each string's code among them."""
    keys = np.array(list(map(as_bytes, strings)), object)
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return strings[firsts], numbers + 1


def decode(strings: np.ndarray, codes: Array) -> np.ndarray:
    """String k has the code k + 1, so that the zeros of padding stand for the empty string."""
    if not is_concrete(codes):
        refuse_strings()
    pool = np.concatenate([np.array([blank_like(strings)], object), strings])
    return pool[np.asarray(codes)]


def moves_strings(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets an op take tensors of strings, if it only moves, copies and drops slots."""

    @functools.wraps(op)
    def on_any_values(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        tensors = [x for argument in (*args, *kwargs.values()) for x in _tensors_in(argument)]
        if not any(map(is_text, tensors)):
            return op(*args, **kwargs)
        require_all_text(tensors)
        strings: list[object] = []

        def encoded(x: PyTree) -> PyTree:
            if not is_sparse(x):
                return [*map(encoded, x)] if _tensors_in(x) else x
            strings.extend(x.values)
            return x.with_values(np.arange(len(strings) - x.capacity, len(strings)) + 1)

        def decoded(x: object) -> object:
            if not is_sparse(x):
                return x
            values = decode(np.array(strings, object), x.values)
            if x.ndim == 0:  # Its spare slots cannot be marked as padding.
                values = values[np.asarray(x.values) > 0]
            return SparseTensor._unchecked(x.indices[: len(values)], values, x.shape)

        run: Callable[..., Result] = op
        result = run(*map(encoded, args), **{name: encoded(x) for name, x in kwargs.items()})
        return jax.tree.map(decoded, result, is_leaf=is_sparse)

    return on_any_values


def require_all_text(tensors: list[SparseTensor]) -> None:
    if not all(is_text(tensor) or tensor.capacity == 0 for tensor in tensors):
        raise TypeError(
            f"The inputs have the dtypes {[str(tensor.dtype) for tensor in tensors]}, but must "
            "hold only strings or only numbers. Hash the strings with jsparse.io.hash_bucket."
        )


def _tensors_in(argument: object) -> list[SparseTensor]:
    items = argument if isinstance(argument, list | tuple) else [argument]
    return [item for item in items if is_sparse(item)]

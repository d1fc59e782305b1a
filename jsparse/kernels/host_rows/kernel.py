"""Reads rows of a NumPy array from a compiled function, without giving XLA the whole array."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, Shape, Shaped
from jsparse._core.indexing import in_range, take_rows
from jsparse._core.primitive import TreePrimitive
from jsparse.kernels.shared.callbacks import call_host


@dataclasses.dataclass(frozen=True)
class HostRows:
    """An array as a static value. Views of the same memory are equal, so they compile once."""

    array: np.ndarray = dataclasses.field(compare=False, repr=False)
    place: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        vars(self)["place"] = repr(self.array.__array_interface__)

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(self.array.dtype)

    def read_rows(self, ids: Array, *, fusible: bool = True) -> Array:
        """`array[ids]`, with zeros for ids out of range."""
        return _primitive(ids, source=self)


def _result_type(ids: Shaped, *, source: HostRows) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*ids.shape, *source.shape[1:]), source.dtype)


def _on_host(platform: str, ids: Array, *, source: HostRows) -> Array:
    def read(ids: np.ndarray) -> np.ndarray:
        is_row = in_range(ids, source.shape[0])
        rows = np.array(source.array[np.where(is_row, ids, 0)], source.dtype)
        rows[~is_row] = 0
        return rows

    return call_host(platform, read, _result_type(ids, source=source), (ids,))


def _from_a_constant(platform: str, ids: Array, *, source: HostRows) -> Array:
    return take_rows(jnp.asarray(source.array), ids)


def _batch(size: int, operands: PyTree, batched: PyTree, *, source: HostRows) -> Array:
    return source.read_rows(*operands)


_primitive = TreePrimitive(
    "host_rows", result_types=_result_type, xla=_on_host, calls_host=True, exported=_from_a_constant
)
_primitive.define_batching(_batch)

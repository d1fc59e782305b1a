"""The names of types that signatures share."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
import numpy.typing
from jax import Array
from jax.core import ShapedArray

# JAX's own alias leaves out lists, which jsparse's functions take.
ArrayLike: TypeAlias = Array | numpy.typing.ArrayLike
DTypeLike: TypeAlias = jax.typing.DTypeLike
# An array on a device or on the host, and a result that lies where an argument does.
AnyArray: TypeAlias = Array | np.ndarray
SameArray = TypeVar("SameArray", Array, np.ndarray)
# A number, which may be traced.
Scalar: TypeAlias = jax.typing.ArrayLike
# An array or its type: only the shape, the dtype and the sharding may be read.
Shaped: TypeAlias = Array | jax.ShapeDtypeStruct | ShapedArray

Shape: TypeAlias = tuple[int, ...]
AxisOrAxes: TypeAlias = int | Sequence[int] | np.ndarray
# One axis of a mesh, or a tuple of them.
AxisName: TypeAlias = Hashable

# Nested containers of arrays, which Python's types cannot describe.
PyTree: TypeAlias = Any
SameTree = TypeVar("SameTree")

# The libraries of these declare no types.
TreeDef: TypeAlias = Any
ArrowArray: TypeAlias = Any
ScipyMatrix: TypeAlias = Any
TorchTensor: TypeAlias = Any

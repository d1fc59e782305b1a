"""A primitive with several versions, of which one is chosen for each platform when lowering."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence

import jax
from jax.core import ShapedArray

from jsparse._core.aliases import PyTree
from jsparse._core.primitive import TreePrimitive, Version
from jsparse.kernels.shared import backends


class Kernel(TreePrimitive):
    """An operation with an XLA version, which defines it, and native versions for `platforms`."""

    def __init__(
        self,
        name: str,
        *,
        result_types: Callable[..., PyTree],
        xla: Version,
        native: Version,
        pallas: Version | None = None,
        platforms: Sequence[str] = tuple(backends.NATIVE_PLATFORMS),
        calls_host: bool = False,
    ) -> None:
        super().__init__(name, result_types=result_types, xla=xla, calls_host=calls_host)
        self._native, self._pallas, self._platforms = native, pallas, platforms

    def _choose(
        self, platform: str, implementation: str | None, avals: Sequence[ShapedArray]
    ) -> Version:
        if implementation == "pallas":
            return self._pallas or self._xla
        is_native = backends.uses_native(platform, implementation) and platform in self._platforms
        if implementation != "xla" and any(map(_is_partitioned_automatically, avals)):
            _warn_of_automatic_axes()
            is_native &= implementation == "native"
        return self._native if is_native else self._xla


def _is_partitioned_automatically(aval: ShapedArray) -> bool:
    mesh = aval.sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes) > 1


@functools.cache
def _warn_of_automatic_axes() -> None:
    warnings.warn(
        "This mesh has automatic axes, so jsparse cannot see how its arrays are sharded. Results "
        "are right, but XLA cannot split the native kernels, and may gather a table onto every "
        "device. Make the mesh with axis_types=jax.sharding.AxisType.Explicit for each axis.",
        RuntimeWarning,
        stacklevel=1,
    )


def types_of(tree: PyTree) -> PyTree:
    """The shape and the dtype of each array, for results that are like some operands."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def type_of_first(first: PyTree, *_: object, **params: object) -> PyTree:
    """For a kernel whose one result is like its first operand."""
    return types_of(first)

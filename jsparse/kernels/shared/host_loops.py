"""Calls the CPU library from Python, for work on the host that does not go through XLA."""

import ctypes
import functools

import numpy as np

from jsparse._core.aliases import DTypeLike
from jsparse.kernels.shared.backends import host_library

Argument = int | str | np.ndarray | None


class HostLoop:
    """The C++ function `bool jsparse_<name>(...)`, with the kind of each of its parameters.

    `int` is an `int64_t`. A dtype is a pointer to a contiguous array of it, or null for None. `str`
    is the function of Python's C interface that the argument names. A loop that takes one keeps the
    interpreter's lock, and raises the exception that such a function sets.
    """

    def __init__(self, name: str, *kinds: DTypeLike) -> None:
        self._name, self._kinds = f"jsparse_{name}", kinds
        prototype = ctypes.PYFUNCTYPE if str in kinds else ctypes.CFUNCTYPE
        parameters = [ctypes.c_int64 if kind is int else ctypes.c_void_p for kind in kinds]
        signature = prototype(ctypes.c_bool, *parameters)
        self._function_in = functools.cache(lambda library: signature((self._name, library)))

    def __call__(self, *arguments: Argument) -> bool:
        """Whether it did the work. It may decline, and the native kernels may be off."""
        library = host_library()
        if library is None:
            return False
        pairs = zip(arguments, self._kinds, strict=True)
        converted = [x if kind is int else self._convert(x, kind) for x, kind in pairs]
        return self._function_in(library)(*converted)

    def _convert(self, argument: Argument, kind: DTypeLike) -> object:
        if isinstance(argument, str):
            return getattr(ctypes.pythonapi, argument)
        if not isinstance(argument, np.ndarray):
            return argument
        if argument.dtype != kind or not argument.flags.c_contiguous:
            raise TypeError(f"{self._name} needs a contiguous array of {np.dtype(kind)}.")
        return argument.ctypes.data

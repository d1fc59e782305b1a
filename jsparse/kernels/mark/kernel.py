"""`marks[rows] = True`, in place. XLA's scatter on a CPU takes several times as long."""

import jax
from jax import Array

from jsparse._core.aliases import Shaped
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.callbacks import same_type
from jsparse.kernels.shared.kernel import Kernel


def mark(marks: Array, rows: Array) -> Array:
    """Both are vectors. Rows may repeat, and those out of range are skipped."""
    return _kernel(marks, rows) if marks.size and rows.size else marks


def _result_type(marks: Shaped, rows: Shaped) -> jax.ShapeDtypeStruct:
    return same_type(marks)


def _with_xla(platform: str, marks: Array, rows: Array) -> Array:
    return marks.at[rows].set(True, mode="drop", wrap_negative_indices=False)


def _natively(platform: str, marks: Array, rows: Array) -> Array:
    return call_native(platform, "mark", [same_type(marks)], marks, rows, aliases={0: 0})[0]


_kernel = Kernel(
    "mark", result_types=_result_type, xla=_with_xla, native=_natively, platforms=("cpu",)
)

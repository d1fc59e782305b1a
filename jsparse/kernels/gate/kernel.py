"""The gate of `after`, as a call that XLA cannot see into.

The XLA version sums every array, which takes a pass over each and a kernel to compile for each. On
a CPU this call does neither.
"""

from collections.abc import Sequence

import jax
from jax import Array, lax

from jsparse._core.aliases import Shaped
from jsparse._core.dependencies import gate_of
from jsparse._core.mesh import explicit_mesh, varying_axes
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel


def quick_gate(reads: list[Array]) -> Array:
    """False, once all of `reads` have been computed."""
    if not reads or explicit_mesh(reads) or any(map(varying_axes, reads)):
        return gate_of(reads)
    return _kernel(lax.stop_gradient(reads))


def _result_type(reads: Sequence[Shaped]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), bool)


def _natively(platform: str, reads: list[Array]) -> Array:
    return call_native(platform, "gate", [_result_type(reads)], *reads)[0]


_kernel = Kernel(
    "gate",
    result_types=_result_type,
    xla=lambda platform, reads: gate_of(reads),
    native=_natively,
    platforms=("cpu",),
)
_kernel.define_batching_as(gate_of)

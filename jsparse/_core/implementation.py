"""The user's choice of kernels."""

import contextlib
import os
from typing import Literal, get_args

import jax

Implementation = Literal["xla", "native", "pallas"]

VARIABLE = "JSPARSE_IMPLEMENTATION"
# Part of the key of every `jit` cache, so that a change of choice traces again.
_forced = jax.make_user_context(None)


def use_implementation(
    implementation: Implementation | None,
) -> contextlib.AbstractContextManager[None]:
    """A context in which ops use the "xla", the "native" or the "pallas" kernels.

    It overrides the `JSPARSE_IMPLEMENTATION` variable, and an op's own `implementation=`
    overrides it. None changes nothing. Where "native" cannot run, the op raises and says why.
    "pallas" is "xla" but for the optimisers' row update, which is a kernel for TPUs that no TPU has
    run yet. Other devices interpret it, slowly. Under `jax.export` the default is "xla".

    Examples:
        >>> with jsparse.use_implementation("xla"):
        ...     print(jsparse.segment_sum([1.0, 2.0], [0, 0]))
        [3.]
    """
    if implementation is None:
        return contextlib.nullcontext()
    return _forced(_validate(implementation, "`implementation`"))


def requested_implementation() -> str | None:
    """The choice that the user forced, if any."""
    return _forced.value or _validate(os.environ.get(VARIABLE) or None, VARIABLE)


def _validate(implementation: str | None, name: str) -> str | None:
    if implementation not in (None, *get_args(Implementation)):
        raise ValueError(f"{name} is {implementation!r}, but must be 'xla', 'native' or 'pallas'.")
    return implementation

"""Carries the outcome of a method's checks out of `jit`, so that an eager call raises plainly."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Scalar, Shape
from jsparse._core.checks import require_choice
from jsparse._core.failures import Result, guard

OnFailure = Literal["raise", "nan"]


class Check(NamedTuple):
    """If it `failed`, then `message(index, number)` says how."""

    failed: Array
    message: Callable[[int, float], str]
    where: Scalar = 0
    number: Scalar = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FirstFailure:
    """The first of some checks that failed."""

    failed: Array
    which_and_where: Array
    number: Array
    messages: tuple[Callable[[int, float], str], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, *checks: Check) -> "FirstFailure":
        failures, messages, places, numbers = zip(*checks, strict=True)
        failed, where, number = jnp.asarray(False), jnp.zeros(2, np.int32), jnp.float32(0)
        for which in reversed(range(len(checks))):
            found = jnp.stack([np.int32(which), jnp.asarray(places[which]).astype(np.int32)])
            failed = failed | failures[which]
            where = jnp.where(failures[which], found, where)
            number = jnp.where(failures[which], jnp.float32(numbers[which]), number)
        return cls(failed, where, lax.stop_gradient(number), messages)

    def guard(self, result: Result, on_error: OnFailure) -> Result:
        messages = self.messages  # The callback must hold no tracer.

        def message(which_and_where: np.ndarray, number: np.ndarray) -> str:
            which, where = which_and_where.tolist()
            return messages[which](where, float(number))

        return guard(result, self.failed, on_error, message, self.which_and_where, self.number)


def require_on_failure(on_error: object) -> None:
    require_choice(on_error, get_args(OnFailure), "on_error")


def name_position(kind: str, position: int, shape: Shape) -> str:
    """Names a row or a column of the block-diagonal matrix in the terms of the batch."""
    *batch, own = map(int, np.unravel_index(position, shape[:-1]))
    return f"{kind} {own}" + (f" of matrix {batch}" if batch else "")

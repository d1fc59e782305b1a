"""Turns a rule for one row into an optimiser over pytrees of sparse and dense gradients."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse.indexing import accumulator_dtype
from jsparse.kernels.backends import Implementation, use_implementation
from jsparse.kernels.row_update import Clock, update_all_rows, update_rows
from jsparse.slices import is_slices


class State(NamedTuple):
    """An optimiser's state. Checkpoints store its field names and the names of the slots."""

    count: Array  # type: ignore[assignment]
    """The number of steps taken."""
    slots: dict[str, Any]
    """For each of the rule's slots, a pytree like the parameters."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """State that a rule keeps for each weight, or with `per_row` for each row."""

    initial: Any = 0.0
    per_row: bool = False


class Step(NamedTuple):
    """The scalars that a rule may use."""

    learning_rate: Array
    count: Array  # type: ignore[assignment]
    """The number of this step, from 1, as a float."""


Slots = dict[str, Array]
# From one row's weights, summed gradient and slots, to its new weights and slots.
Rule = Callable[[Array, Array, Slots, Step], tuple[Array, Slots]]


class Optimizer:
    """A row rule with its state. The functions of `jsparse.train` make these."""

    def __init__(
        self,
        rule: Rule,
        slots: Mapping[str, Slot],
        learning_rate: optax.ScalarOrSchedule,
        implementation: Implementation | None = None,
    ) -> None:
        self._rule, self._slots, self._learning_rate = rule, dict(slots), learning_rate
        self._implementation = implementation
        self._compiled_apply = jax.jit(self._apply)

    def init(self, params: Any) -> State:
        """The state for a pytree of arrays. It is float32 for narrower floats."""

        def filled(slot: Slot, param: Array) -> Array:
            shape = jnp.shape(param)[:1] if slot.per_row else None
            return jnp.full_like(param, slot.initial, accumulator_dtype(param.dtype), shape)

        params = jax.tree.map(jnp.asarray, params)
        slots = {
            name: jax.tree.map(lambda param, slot=slot: filled(slot, param), params)
            for name, slot in self._slots.items()
        }
        return State(jnp.zeros((), np.int32), slots)

    def apply(self, grads: Any, state: State, params: Any) -> tuple[Any, State]:
        """One step. Returns the new parameters and state.

        For an `IndexedSlices`, duplicate ids are summed and each touched row is updated once. The
        other rows and their state stay as they are. The update is in place only inside a `jit`
        that donates the parameters and the state.
        """
        with use_implementation(self._implementation):
            return self._compiled_apply(grads, state, params)

    def _apply(self, grads: Any, state: State, params: Any) -> tuple[Any, State]:
        rate = self._learning_rate
        rate = rate(state.count) if callable(rate) else rate
        clock = Clock(optax.safe_increment(state.count), None)
        tree: Any
        paths_and_params, tree = jax.tree.flatten_with_path(params)
        slots = [tree.flatten_up_to(state.slots[name]) for name in self._slots]
        updated = [
            self._update(jax.tree_util.keystr(path), grad, [param, *own], rate, clock)
            for (path, param), grad, *own in zip(
                paths_and_params, tree.flatten_up_to(grads), *slots, strict=True
            )
        ]
        params, *new_slots = (
            tree.unflatten([arrays[i] for arrays in updated]) for i in range(1 + len(slots))
        )
        return params, State(clock.step, dict(zip(self._slots, new_slots, strict=True)))

    def _update(
        self, name: str, grad: Any, arrays: list[Array], rate: Any, clock: Clock
    ) -> list[Array]:
        param = arrays[0]
        if grad.shape != param.shape:
            raise ValueError(
                f"`grads{name}` has shape {grad.shape}, but `params{name}` has {param.shape}."
            )
        dtype = accumulator_dtype(param.dtype)
        step = Step(jnp.asarray(rate, dtype), clock.step.astype(dtype))

        def on_row(gradient: Array, weights: Array, *slots: Array) -> list[Array]:
            named = dict(zip(self._slots, slots, strict=True))
            weights, named = self._rule(weights, gradient, named, step)
            return [weights, *(named[name] for name in self._slots)]

        if is_slices(grad):
            return update_rows(on_row, arrays, grad._terms, clock)
        if param.ndim == 0:
            return [
                x[0] for x in update_all_rows(on_row, [x[None] for x in arrays], grad[None], clock)
            ]
        return update_all_rows(on_row, arrays, grad, clock)

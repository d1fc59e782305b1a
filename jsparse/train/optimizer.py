"""Turns a rule for one row into an optimiser over pytrees of sparse and dense gradients."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, ParamSpec, SupportsIndex, TypeAlias, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse._core.aliases import PyTree, SameTree, Scalar, TreeDef
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.indexing import is_concrete
from jsparse._core.slices import is_slices
from jsparse._core.trees import spread_over
from jsparse.kernels.row_update.rounding import seed_for
from jsparse.kernels.row_update.rule import Clock, Role, RowFunction, RowUpdate
from jsparse.ops.embedding.table import Table, is_table
from jsparse.train import leaves
from jsparse.train.interop import as_update, jit_of_arrays, refuse_earlier_average
from jsparse.train.row_rule import (
    Bounds,
    Rule,
    Slot,
    Step,
    as_row_function,
    with_bounds,
    with_decay,
)
from jsparse.train.settings import widened_settings

LAST_STEP = "last_step"
# Booleans in a prefix of the parameters, or a function from those to such a pytree.
Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree]


class State(NamedTuple):
    """An optimiser's state. Checkpoints store its field names and the names of the slots."""

    count: Array  # type: ignore[assignment]
    """The number of steps taken."""
    slots: dict[str, PyTree]
    """For each of the rule's slots, a pytree like the parameters."""


class Options(TypedDict, total=False):
    """The keyword arguments of `Optimizer`, which every rule passes on."""

    weight_decay: optax.ScalarOrSchedule | None
    mask: Mask
    catch_up_decay: bool
    gradient_bounds: Bounds | None
    weight_bounds: Bounds | None
    stochastic_rounding: bool
    lazy: bool
    implementation: Implementation | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Optimizer:
    """A rule for one row, as an optimiser. `adagrad` and the others make these; so can you.

    Duplicate ids are summed, padding is skipped, and the rule runs once on each touched row. A
    dense gradient touches all rows. Integer leaves are not trained, and a float gradient for one
    is an error. Tables of bfloat16 and float16 have float32 state, and the rule sees them as
    float32.

    Optimisers with the same rule and settings are equal and hash alike. Functions, such as
    schedules, and arrays are compared by identity. Like optax's, one unpacks as `init, update`.
    It can be pickled if its settings can.

    Args:
        rule: `rule(weights, gradient, slots, step) -> (weights, slots)` in plain JAX, for one row.
            `slots` is a dict of that row's state, and `step` is a `Step`.
        slots: The name of each piece of state, with its `Slot`.
        learning_rate: A scalar, or an optax schedule, which gets the number of earlier steps.
        weight_decay: Decoupled decay, as in AdamW: a touched row first loses the fraction
            `learning_rate * weight_decay` of its weights. A scalar or a schedule.
        mask: Which leaves decay, as in `optax.adamw`: a pytree of booleans that is a prefix of the
            parameters, or a function from the parameters to one. By default all do.
        catch_up_decay: Whether a touched row also decays for each step that it sat out, at the
            present learning rate. This adds the slot "last_step", an int32 for each row.
        gradient_bounds: `(low, high)` for each element of a row's summed gradient. Either may be
            None.
        weight_bounds: `(low, high)` for the new weights of touched rows. Either may be None.
        stochastic_rounding: Whether bfloat16 and float16 weights round up or down at random, so
            that small updates survive on average. The noise is a function of the step and the
            weight's place, so runs repeat exactly.
        lazy: False makes sparse gradients dense, so that untouched rows get a gradient of zero,
            as in optax. A step's time and memory then follow the table's size.
        implementation: Forces a kind of kernel; see `jsparse.use_implementation`. "native" raises
            if that kernel cannot run the rule.

    Examples:
        >>> def signum(w, g, slots, step):
        ...     trace = 0.9 * slots["trace"] + g
        ...     return w - step.learning_rate * jnp.sign(trace), {"trace": trace}
        >>> opt = jsparse.train.Optimizer(signum, {"trace": jsparse.train.Slot()}, 0.25)
        >>> table, grads = jnp.ones(3), jsparse.IndexedSlices([-1.0, 3.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [1.   0.75 1.  ]
    """

    rule: Rule
    slots: Mapping[str, Slot]
    learning_rate: optax.ScalarOrSchedule
    _: dataclasses.KW_ONLY
    weight_decay: optax.ScalarOrSchedule | None = None
    mask: Mask = None
    catch_up_decay: bool = False
    gradient_bounds: Bounds | None = None
    weight_bounds: Bounds | None = None
    stochastic_rounding: bool = False
    lazy: bool = True
    implementation: Implementation | None = None

    def __post_init__(self) -> None:
        if LAST_STEP in self.slots or not all(isinstance(x, Slot) for x in self.slots.values()):
            raise ValueError(
                f"`slots` is {self.slots}, but must map names other than {LAST_STEP!r} to "
                "jsparse.train.Slot objects."
            )
        if self.weight_decay is None and (self.catch_up_decay or self.mask is not None):
            name = "catch_up_decay" if self.catch_up_decay else "mask"
            raise ValueError(f"`{name}` is set, but there is no `weight_decay`. Give one.")
        _check_bounds(self.gradient_bounds, "gradient_bounds")
        _check_bounds(self.weight_bounds, "weight_bounds")

    def init(self, params: PyTree) -> State:
        """The state for a pytree of arrays, sharded as they are. It can be donated at once."""
        return self._compiled_init(params)

    def apply(self, grads: PyTree, state: State, params: SameTree) -> tuple[SameTree, State]:
        """One fused step. Returns the new parameters and state.

        Rows that an `IndexedSlices` does not touch stay as they are, with their state, and so does
        a leaf whose gradient is None. The update is in place only inside a `jit` that donates the
        parameters and the state.
        """
        self._refuse_earlier_average(grads)
        with use_implementation(self.implementation):
            return self._compiled_apply(grads, state, params)

    def update(
        self, updates: PyTree, state: State, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, State]:
        """optax's form of a step: from gradients to the changes, for `apply_updates`.

        A sparse gradient gives an `IndexedSlices` with distinct ids. If the same `jit` only adds
        it to `params`, the two fuse into what `apply` does. `params` may be left out if the change
        does not depend on the weights. `extra_args` are ignored.
        """
        self._refuse_earlier_average(updates)
        maker, arguments = self._call
        is_injected = any(isinstance(x, Array) for x in arguments.values())
        if is_injected and maker is not type(self) and is_concrete(arguments, state):
            return _update_with_settings(maker, dict(arguments), updates, state, params)
        with use_implementation(self.implementation):
            return self._compiled_update(updates, state, params)

    def _refuse_earlier_average(self, grads: PyTree) -> None:
        if not self.lazy:
            refuse_earlier_average(grads, "an optimiser with lazy=False")

    def __iter__(self) -> Iterator[Callable[..., PyTree]]:
        return iter((self.init, self.update))

    @functools.cached_property
    def _compiled_init(self) -> Callable[..., State]:
        return jax.jit(self._init)

    @functools.cached_property
    def _compiled_apply(self) -> Callable[..., tuple[PyTree, State]]:
        return jax.jit(self._apply)

    @functools.cached_property
    def _compiled_update(self) -> Callable[..., tuple[PyTree, State]]:
        return as_update(self._init, self._update)

    def _init(self, params: PyTree) -> State:
        tables, tree = jax.tree.flatten(params, is_table)
        own = [self._fresh_state(x) for x in tables]
        slots = {name: jax.tree.unflatten(tree, [x.get(name) for x in own]) for name in self._roles}
        return State(jnp.zeros((), np.int32), slots)

    @property
    def _roles(self) -> dict[str, Role]:
        """What each array of the state means."""
        roles = {name: slot._role for name, slot in self.slots.items()}
        return roles | {LAST_STEP: Role.LAST_STEP} if self.catch_up_decay else roles

    def _fresh_state(self, param: Table | Array) -> dict[str, Array]:
        if not leaves.is_trained(param):
            return {}
        weights, real = leaves.weights_of(param), accumulator_dtype(param.dtype)
        state = {
            name: leaves.filled(weights, x.initial, real if x.dtype is None else x.dtype, x.per_row)
            for name, x in self.slots.items()
        }
        if self.catch_up_decay:
            state[LAST_STEP] = leaves.filled(weights, 0, np.int32, per_row=True)
        return state

    def _apply(self, grads: PyTree, state: State, params: SameTree) -> tuple[SameTree, State]:
        (params,), state = self._step(leaves.apply, lambda x: [x], 1, grads, state, params)
        return params, state

    def _update(self, grads: PyTree, state: State, params: PyTree) -> tuple[PyTree, PyTree, State]:
        on_leaf = leaves.change_without_weights if params is None else leaves.change
        if params is None:
            params = jax.tree.map(leaves.zeros_for, grads, is_leaf=is_slices)
        with use_implementation(self.implementation):
            (changes, params), state = self._step(
                on_leaf, lambda x: [leaves.no_change(x), x], 2, grads, state, params
            )
        return changes, params, state

    def _step(
        self,
        on_leaf: Callable[..., tuple[PyTree, ...]],
        on_idle_leaf: Callable[[Table | Array], list[PyTree]],
        num_trees: int,
        grads: PyTree,
        state: State,
        params: PyTree,
    ) -> tuple[list[PyTree], State]:
        """Runs `on_leaf(update, param, its state, its gradient)` on each leaf that is trained.

        It gives a leaf for each of `num_trees` results, and then the parameter's new state.
        """
        names = list(self._roles)
        if not isinstance(state, State) or state.slots.keys() != set(names):
            found = f"has slots {list(state.slots)}" if isinstance(state, State) else "is no State"
            raise ValueError(
                f"`state` {found}, but this optimiser needs a State with slots {names}. Make it "
                "with this optimiser's `init`, and pass (grads, state, params) in that order."
            )
        rate, decay = self.learning_rate, self.weight_decay
        rate = rate(state.count) if callable(rate) else rate
        decay = decay(state.count) if callable(decay) else decay
        count = jnp.asarray(optax.safe_increment(state.count), np.int32)
        tree: TreeDef
        paths_and_params, tree = jax.tree.flatten_with_path(params, is_table)
        trees = (grads, *map(state.slots.get, names))
        decaying = spread_over(True if self.mask is None else self.mask, params, is_table)
        others = (decaying, *map(tree.flatten_up_to, trees))
        results: list[list[PyTree]] = []
        for (path, param), decays, grad, *own in zip(paths_and_params, *others, strict=True):
            name = jax.tree_util.keystr(path)
            leaves.refuse_untrainable(param, grad, f"grads{name}", f"params{name}")
            if grad is None or not leaves.is_trained(param):
                results.append([*on_idle_leaf(param), *own])
                continue
            grad = leaves.weights_of(grad)
            self._check_leaf(name, param, grad, own)
            own_decay = decay if decays else 0 if self.catch_up_decay else None
            function = self._row_function(rate, own_decay, count, accumulator_dtype(param.dtype))
            is_random = self.stochastic_rounding and param.dtype.itemsize < 4
            clock = Clock(count, seed_for(count, len(results)) if is_random else None)
            update = RowUpdate(function, (Role.REAL, *self._roles.values()), clock)
            *new, own = on_leaf(update, param, own, grad if self.lazy else leaves.densified(grad))
            results.append([*new, *own])
        new = [tree.unflatten([x[i] for x in results]) for i in range(num_trees + len(names))]
        return new[:num_trees], State(count, dict(zip(names, new[num_trees:], strict=True)))

    def _check_leaf(self, path: str, param: Table | Array, grad: object, own: list[Array]) -> None:
        leaves.check_gradient(grad, param, f"grads{path}", f"params{path}")
        expected = jax.eval_shape(self._fresh_state, param)
        for name, array in zip(self._roles, own, strict=True):
            if (found := _describe(array)) != (wanted := _describe(expected[name])):
                raise ValueError(
                    f"`state.slots[{name!r}]{path}` is {found}, but `params{path}` needs "
                    f"{wanted}. Make the state with `init`, from these parameters as floats."
                )

    def _row_function(
        self, rate: Scalar, decay: Scalar | None, count: Array, dtype: np.dtype
    ) -> RowFunction:
        step = Step(jnp.asarray(rate, dtype), count.astype(dtype))
        if step.learning_rate.ndim:
            raise ValueError(f"`learning_rate` has shape {jnp.shape(rate)}, but must be a scalar.")
        function = as_row_function(self.rule, self.slots, step)
        if decay is not None:
            lost = step.learning_rate * jnp.asarray(decay, dtype)
            function = with_decay(function, self.slots, lost, self.catch_up_decay)
        return with_bounds(function, self.gradient_bounds, self.weight_bounds)

    @functools.cached_property
    def _call(self) -> tuple[Callable[..., "Optimizer"], Mapping[str, object]]:
        """What made this optimiser, and from which arguments. `rule_factory` overwrites it."""
        return type(self), {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimizer) and _by_value(self._call) == _by_value(other._call)

    def __hash__(self) -> int:
        return hash(_by_value(self._call))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        maker, arguments = self._call
        if maker is type(self):
            return super().__reduce_ex__(protocol)
        return functools.partial(maker, **arguments), ()  # Its rule is a local function.

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if not name.startswith("_compiled_")}

    def __repr__(self) -> str:
        maker, arguments = self._call
        parameters = inspect.signature(maker).parameters
        given = [f"{k}={x!r}" for k, x in arguments.items() if x is not parameters[k].default]
        return f"{maker.__name__}({', '.join(given)})"


@jit_of_arrays
def _update_with_settings(
    maker: Callable[..., Optimizer], settings: dict[str, object], *args: PyTree
) -> tuple[PyTree, State]:
    """`optax.inject_hyperparams` makes an optimiser for each step, which would compile anew."""
    return maker(**settings).update(*args)


Arguments = ParamSpec("Arguments")


def rule_factory(make: Callable[Arguments, Optimizer]) -> Callable[Arguments, Optimizer]:
    """Spells out `**options` in a signature, and lets the optimisers compare by their arguments."""
    own = inspect.signature(make)
    parameters = {k: x for k, x in own.parameters.items() if x.kind != x.VAR_KEYWORD}
    for name in Options.__annotations__:
        parameters.setdefault(name, inspect.signature(Optimizer).parameters[name])
    signature = own.replace(parameters=list(parameters.values()))

    @functools.wraps(make)
    def factory(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Optimizer:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        optimizer = make(**widened_settings(signature.bind(*args, **kwargs).arguments))  # type: ignore[call-arg]
        vars(optimizer)["_call"] = (factory, bound.arguments)
        return optimizer

    factory.__signature__ = signature  # type: ignore[attr-defined]
    return factory


def _by_value(setting: object) -> Hashable:
    if isinstance(setting, Slot):
        setting = vars(setting)
    if isinstance(setting, Mapping):
        return frozenset((key, _by_value(x)) for key, x in setting.items())
    if isinstance(setting, tuple | list):
        return tuple(map(_by_value, setting))
    is_value = isinstance(setting, Hashable) and not isinstance(setting, Array)
    return setting if is_value else ("object", id(setting))


def _describe(array: object) -> str:
    if isinstance(array, Array | jax.ShapeDtypeStruct):
        return f"{array.dtype}{list(array.shape)}"
    return repr(array)


def _check_bounds(bounds: Bounds | None, name: str) -> None:
    if bounds is None:
        return
    is_valid = isinstance(bounds, tuple | list) and len(bounds) == 2
    if is_valid and bounds[0] is not None and bounds[1] is not None and is_concrete(bounds):
        is_valid = bounds[0] <= bounds[1]
    if not is_valid:
        raise ValueError(
            f"`{name}` is {bounds!r}, but must be a pair (low, high) with low <= high. "
            "None leaves a side open."
        )

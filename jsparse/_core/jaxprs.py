"""All that jsparse knows of jaxprs: making, walking and evaluating them, and which hold others.

JAX's releases rename primitives and their parameters, so sub-jaxprs are found by their type. A
primitive that holds one and is in none of the sets below is reported.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, take_current_trace
from jax.interpreters import partial_eval

from jsparse._core.aliases import PyTree, SameTree, Shaped

# These are two classes only in older JAX.
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
Equation: TypeAlias = JaxprEqn
Variable: TypeAlias = Var | Literal
# What stands for a variable in an evaluation: an array, or whatever the caller's `run` makes.
Value: TypeAlias = Any
# From an equation and its operands to its results.
Run: TypeAlias = Callable[[Equation, list[Value]], Sequence[Value]]

# These run their one jaxpr once, on their own operands.
_CALLS = {"call", "closed_call", "eval_jaxpr", "jit", "remat2"}
# So do these, but to put the jaxpr in their place would lose a derivative.
_CALLS_WITH_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
# Each result of these comes from the result of their jaxprs at the same position.
_CONTROL_FLOW = {"cond", "scan", "shard_map"}
# These are taken as single operations, on purpose.
_OPAQUE = {
    *("composite", "compute_on", "cudnn_fusion", "fused_call", "xla_metadata_call"),
    *("custom_linear_solve", "custom_partitioning", "custom_vmap_call", "remat_opt"),
    *("reduce", "reduce_window", "run_state", "while"),
    *("jsparse_row_changes", "jsparse_row_update", "jsparse_row_visit"),
    *("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"),
    *("core_map", "custom_fusion", "emit_pipeline", "jaxpr_call", "mpmd_map", "pallas_call"),
    *("pipeline_body", "program_order", "run_scoped"),
}
KNOWN_HOLDERS = _CALLS | _CALLS_WITH_DERIVATIVES | _CONTROL_FLOW | _OPAQUE


def trace(function: Callable[..., PyTree], *types: Shaped) -> tuple[Jaxpr, list[Array]]:
    """A function's jaxpr, and the arrays that it closes over."""
    return opened(jax.make_jaxpr(function)(*types))


def opened(jaxpr: AnyJaxpr) -> tuple[Jaxpr, list[Array]]:
    """A jaxpr without its constants, and those."""
    return cast(Jaxpr, getattr(jaxpr, "jaxpr", jaxpr)), list(getattr(jaxpr, "consts", ()))


def type_of(variable: Variable) -> ShapedArray:
    return cast(ShapedArray, variable.aval)


def is_literal_zero(variable: Variable) -> bool:
    return isinstance(variable, Literal) and not np.any(variable.val)


def is_literal(variable: Variable) -> bool:
    return isinstance(variable, Literal)


def describe(equation: Equation) -> str:
    """Its primitive, and the line of the user's code that it comes from."""
    return f"`{equation.primitive.name}`, from {source_info_util.summarize(equation.source_info)}"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def frames_of(equation: Equation) -> list[Frame]:
    """The Python calls that made it, innermost first, as far as the function of its jaxpr."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return [Frame(x.file_name, x.line_num, x.function_name) for x in frames]


def scopes_of(equation: Equation) -> str:
    """The transforms and named scopes around it in its jaxpr, such as "transpose(jvp(loss))"."""
    return str(equation.source_info.name_stack)


def sub_jaxprs(equation: Equation) -> list[AnyJaxpr]:
    """The jaxprs among an equation's parameters. Warns if its primitive is a stranger."""
    groups = (x if isinstance(x, tuple | list) else [x] for x in equation.params.values())
    found = [x for group in groups for x in group if isinstance(x, Jaxpr | ClosedJaxpr)]
    if found and equation.primitive.name not in KNOWN_HOLDERS:
        _warn_of_unknown(equation.primitive.name)
    return found


@functools.cache
def _warn_of_unknown(name: str) -> None:
    warnings.warn(
        f"jsparse does not know the primitive `{name}`, so cannot look into the program that it "
        "holds. Results are right, but a gradient that passes through it is dense, and a rule that "
        "uses it runs on the XLA kernels. If it is JAX's own, upgrade jsparse.",
        RuntimeWarning,
        stacklevel=1,
    )


def rewritable_jaxprs(equation: Equation) -> list[AnyJaxpr]:
    """The sub-jaxprs that give an equation's results, if others may be put in their place."""
    found = sub_jaxprs(equation)
    is_chosen_by_platform = equation.params.get("branches_platforms") is not None
    is_rewritable = equation.primitive.name in _CALLS | _CONTROL_FLOW
    return found if is_rewritable and not is_chosen_by_platform else []


def bodies_of(equation: Equation) -> list[tuple[Jaxpr, int]]:
    """The jaxprs that give a call's, loop's or branch's results, and the first operand of each."""
    name, found = equation.primitive.name, sub_jaxprs(equation)
    if name == "while":
        found = [equation.params["body_jaxpr"]]
    elif name not in _CALLS | _CALLS_WITH_DERIVATIVES | _CONTROL_FLOW:
        found = []
    bodies = [opened(x)[0] for x in found]
    return [(x, len(equation.invars) - len(x.invars)) for x in bodies]


def donated_operands(equation: Equation) -> dict[int, Variable]:
    """Those of a call of `jax.jit`, by position."""
    flags = equation.params.get("donated_invars", ())
    return {i: x for i, x in enumerate(equation.invars[: len(flags)]) if flags[i]}


def compile_call(
    call: Equation, shardings: Mapping[Var, jax.sharding.Sharding]
) -> tuple[str, list[int]]:
    """Compiles a call of `jax.jit` as if made outside any other, without running it.

    Returns the module's text, and the positions of the operands that are its parameters.
    """
    params, (jaxpr, constants) = call.params, opened(*sub_jaxprs(call))
    jaxpr, is_used = partial_eval.dce_jaxpr(
        jaxpr, [True] * len(jaxpr.outvars), instantiate=params["keep_unused"]
    )
    positions = [i for i, used in enumerate(is_used) if used]

    def stated(sharding: object) -> object:
        return sharding if isinstance(sharding, jax.sharding.Sharding) else None

    def type_at(position: int) -> object:
        x, own = call.invars[position], type_of(call.invars[position])
        if isinstance(x, Literal) or x not in shardings:
            return own
        return jax.ShapeDtypeStruct(own.shape, own.dtype, sharding=shardings[x])

    jitted = jax.jit(
        as_function(jaxpr, constants),
        in_shardings=tuple(stated(params["in_shardings"][i]) for i in positions),
        out_shardings=[stated(x) for x in params["out_shardings"]],
        donate_argnums=[n for n, i in enumerate(positions) if params["donated_invars"][i]],
        keep_unused=True,
        compiler_options=dict(params["compiler_options_kvs"]),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return jitted.lower(*map(type_at, positions)).compile().as_text() or "", positions


def inlinable_jaxprs(equation: Equation) -> list[AnyJaxpr]:
    """The jaxpr of a call, or the branches of a `cond` that may all be run. Otherwise none."""
    if equation.primitive.name == "cond":
        return [] if equation.effects else rewritable_jaxprs(equation)
    found = sub_jaxprs(equation)
    return found if equation.primitive.name in _CALLS | _CALLS_WITH_DERIVATIVES else []


def at_source_of(equation: Equation) -> AbstractContextManager[None]:
    """Within it, new operations have the equation's line of the source, and its scopes."""
    source = equation.source_info
    scopes = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=scopes)


def bind(equation: Equation, operands: Sequence[Value], **changed: object) -> list[Array]:
    """Runs an equation, with some of its parameters changed. It keeps its line of the source."""
    primitive = equation.primitive
    with at_source_of(equation):
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changed))
    return list(results) if primitive.multiple_results else [results]


def bind_unsharded(equation: Equation, operands: Sequence[Value]) -> list[Array]:
    """Runs an equation without the shardings that it was traced with."""
    shardings = [name for name in equation.params if name.endswith("sharding")]
    return bind(equation, operands, **dict.fromkeys(shardings))


def is_call(equation: Equation) -> bool:
    """Whether it runs its one jaxpr once, on its own operands."""
    return equation.primitive.name in _CALLS


def is_control_flow(equation: Equation) -> bool:
    return equation.primitive.name in _CONTROL_FLOW | {"while"}


def work_of(equation: Equation) -> Hashable:
    """Equal for two equations that do the same to their operands."""
    return equation.primitive, tuple(equation.params.items())


def is_inlined(equation: Equation) -> bool:
    """Whether it is a plain call. A checkpoint has a barrier that prevents reuse."""
    return equation.primitive.name in _CALLS - {"remat2"}


def whole_operands(equation: Equation) -> list[int | None]:
    """For each input of its rewritable jaxprs, the operand that it always equals, if any."""
    name, positions = equation.primitive.name, range(len(equation.invars))
    if name == "scan":
        constants, _ = count_scan_operands(equation)
        return [i if i < constants else None for i in positions]
    if name == "shard_map":
        return [None if any(equation.params["in_specs"][i]) else i for i in positions]
    return list(positions[name == "cond" :])


def forwarded_operands(equation: Equation) -> dict[int, int]:
    """For each result of a `cond` that the branches take from one operand or leave unset, which.

    This is how jax 0.10 hands a table from a branch to its backward pass, and it costs a copy.
    """
    if equation.primitive.name != "cond":
        return {}
    sources: list[set[int | None]] = [set() for _ in equation.outvars]
    for jaxpr, _ in map(opened, sub_jaxprs(equation)):
        positions, unset = {x: i + 1 for i, x in enumerate(jaxpr.invars)}, set[Var]()
        for own in jaxpr.eqns:
            name, read = own.primitive.name, [x for x in own.invars if isinstance(x, Var)]
            if name == "empty2" or (name == "broadcast_in_dim" and unset.intersection(read)):
                unset.update(own.outvars)
        for found, x in zip(sources, jaxpr.outvars, strict=True):
            if isinstance(x, Literal) or x not in unset:
                found.add(None if isinstance(x, Literal) else positions.get(x))
    only = {i: found.pop() for i, found in enumerate(sources) if len(found) == 1}
    return {i: operand for i, operand in only.items() if operand is not None}


def run_instead(
    equation: Equation,
    bodies: Sequence[Callable[..., tuple[list[Array], SameTree]]],
    operands: Sequence[Array],
    shared: PyTree,
) -> tuple[list[Array], SameTree]:
    """Runs an equation with `bodies` in place of its rewritable jaxprs.

    Each is `body(shared, *inputs) -> (results, extras)`. A loop stacks the extras of its steps.
    Those of all branches must have one type, and those of all devices one value.
    """
    name, params, body = equation.primitive.name, equation.params, bodies[0]
    if is_inlined(equation):
        return body(shared, *operands)
    if name == "cond":
        return lax.switch(operands[0], bodies, shared, *operands[1:])
    if name == "scan":
        return _scan_instead(equation, functools.partial(body, shared), list(operands))
    if name == "shard_map":
        return jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=(jax.P(), *params["in_specs"]),
            out_specs=(list(params["out_specs"]), jax.P()),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(shared, *operands)
    # Under `jit`, the function's constants stay inside it.
    closed, shape = jax.make_jaxpr(jax.jit(body), return_shape=True)(shared, *operands)
    added, barriers = jax.tree.leaves(shared), params["prevent_cse"]
    if isinstance(barriers, tuple):
        barriers = (any(barriers),) * len(added) + barriers
    results = bind(equation, [*added, *operands], jaxpr=opened(closed)[0], prevent_cse=barriers)
    return jax.tree.unflatten(jax.tree.structure(shape), results)


def _scan_instead(
    equation: Equation, body: Callable[..., tuple[list[Array], SameTree]], operands: list[Array]
) -> tuple[list[Array], SameTree]:
    num_constants, num_carries = count_scan_operands(equation)
    constants, rest = operands[:num_constants], operands[num_constants:]

    def step(carry: list[Array], inputs: list[Array]) -> tuple[list[Array], PyTree]:
        results, extras = body(*constants, *carry, *inputs)
        return results[:num_carries], (results[num_carries:], extras)

    options = {key: equation.params[key] for key in ("length", "reverse", "unroll")}
    carry, (outputs, extras) = lax.scan(step, rest[:num_carries], rest[num_carries:], **options)
    return carry + outputs, extras


def evaluate(
    jaxpr: Jaxpr, constants: Sequence[Value], inputs: Sequence[Value], run: Run
) -> list[Value]:
    """A jaxpr's results, where `run` gives those of each equation."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variables: Sequence[Variable]) -> list[Value]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, run(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def evaluate_inlined(
    jaxpr: Jaxpr, constants: Sequence[Value], inputs: Sequence[Value], run: Run
) -> list[Value]:
    """Like `evaluate`, but `run` sees what is inside calls. Custom derivatives are lost."""

    def run_or_enter(equation: Equation, operands: list[Value]) -> Sequence[Value]:
        found = sub_jaxprs(equation)
        if equation.primitive.name in _CALLS | _CALLS_WITH_DERIVATIVES:
            return evaluate(*opened(*found), operands, run_or_enter)
        return run(equation, operands)

    return evaluate(jaxpr, constants, inputs, run_or_enter)


def evaluate_unsharded(jaxpr: Jaxpr, constants: Sequence[Array], *inputs: Array) -> list[Array]:
    """Evaluates inside `shard_map` a jaxpr that was traced outside it, which JAX's own refuses."""
    return evaluate_inlined(jaxpr, constants, inputs, bind_unsharded)


def as_function(jaxpr: Jaxpr, constants: Sequence[Array]) -> Callable[..., list[Array]]:
    return functools.partial(jax.core.eval_jaxpr, jaxpr, constants)


def live_part(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr with the same inputs and results, less the equations that those do not need."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, so that Python sees no values."""
    probe = lax.full((), 0, np.int32) + np.int32(0)
    return isinstance(probe, jax.core.Tracer) and probe.to_concrete_value() is None


def trace_live_code(
    function: Callable[[], SameTree],
) -> tuple[Jaxpr, list[Array], Callable[[Sequence[Array]], SameTree]]:
    """The jaxpr of a function's traced results, its constants, and how to rebuild all results.

    Other leaves, such as strings and concrete arrays, stay as they are.
    """
    kept: list[PyTree] = []

    def traced_leaves() -> list[Array]:
        leaves, tree = jax.tree.flatten(function())
        kept.extend([tree, *(None if isinstance(x, jax.core.Tracer) else x for x in leaves)])
        return [x for x in leaves if isinstance(x, jax.core.Tracer)]

    def rebuild(results: Sequence[Array]) -> SameTree:
        (tree, *leaves), new = kept, iter(results)
        return tree.unflatten([next(new) if x is None else x for x in leaves])

    return *without_dead_equations(*trace(traced_leaves)), rebuild


def without_dead_code(function: Callable[[], SameTree]) -> SameTree:
    """Calls a function, but computes nothing that its results do not need, outside `jit` too."""
    jaxpr, constants, rebuild = trace_live_code(function)
    return rebuild(as_function(jaxpr, constants)())


def without_dead_equations(
    jaxpr: Jaxpr, constants: Sequence[Array], dropped_results: int = 0
) -> tuple[Jaxpr, list[Array]]:
    """The same inputs, all but the first few results, and the constants that are still used."""
    keeps = [False] * len(constants) + [True] * len(jaxpr.invars)
    wanted = [i >= dropped_results for i in range(len(jaxpr.outvars))]
    jaxpr, is_used, _ = partial_eval.dce_jaxpr_consts(jaxpr, wanted, keeps)
    return jaxpr, [x for x, used in zip(constants, is_used, strict=True) if used]


def is_input_used(jaxpr: Jaxpr, position: int, results: Sequence[int]) -> bool:
    """Whether an equation reads an input, or it is itself one of these results."""
    reads = [x for equation in jaxpr.eqns for x in equation.invars]
    return any(x is jaxpr.invars[position] for x in [*reads, *(jaxpr.outvars[i] for i in results)])


def current_trace() -> object:
    """What JAX is tracing now. Only its identity means anything."""
    with take_current_trace() as current:
        return current


def is_closed_over(x: object) -> bool:
    """Whether a function that is being traced, such as a branch of `cond`, got `x` from outside."""
    current = current_trace()
    return getattr(x, "_trace", None) is not current and isinstance(current, _staging_trace())


@functools.cache
def _staging_trace() -> type:
    """The class of the traces that make jaxprs, which has no public name."""
    found = []
    jax.make_jaxpr(lambda x: found.append(type(x._trace)))(0)
    return found[0]


def only_adds_to(position: int, function: Callable[..., PyTree], *types: Shaped) -> bool:
    """Whether the first result is an argument plus something, and nothing else reads either."""
    jaxpr, _ = trace(function, *types)
    old, new = jaxpr.invars[position], jaxpr.outvars[0]
    reads = [x for equation in jaxpr.eqns for x in equation.invars] + jaxpr.outvars
    return sum(x is old or x is new for x in reads) == 2 and any(
        equation.primitive.name in ("add", "sub")
        and equation.invars[0] is old
        and equation.outvars[0] is new
        for equation in jaxpr.eqns
    )


def only_moves(function: Callable[[list[Array]], list[Array]], arrays: list[Array]) -> bool:
    """Whether a function's results are its arguments, passed through calls and loops."""

    def computes(jaxpr: Jaxpr) -> bool:
        return any(
            any(computes(opened(x)[0]) for x in sub_jaxprs(equation))
            if equation.primitive.name in _CALLS | _CONTROL_FLOW
            else equation.primitive.name not in ("transpose", "pvary")
            for equation in jaxpr.eqns
        )

    jaxpr, _ = trace(lambda *xs: function(list(xs)), *arrays)
    jaxpr, _, is_used = partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))
    return all(is_used) and not computes(jaxpr)


def count_scan_operands(equation: Equation) -> tuple[int, int]:
    """The numbers of constants and carries, from ranks, since the parameters differ by version."""
    body, _ = opened(*sub_jaxprs(equation))

    def unstacked(outer: Sequence[Variable], inner: Sequence[Variable]) -> int:
        return sum(type_of(a).ndim == type_of(b).ndim for a, b in zip(outer, inner, strict=True))

    carries = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carries, carries


def takes_whole_rows(equation: Equation) -> bool:
    """For a slice, whether it cuts only along the first axis."""
    before, after = type_of(equation.invars[0]).shape, type_of(equation.outvars[0]).shape
    return bool(before) and before[1:] == after[1:]


def gather_height(equation: Equation) -> int | None:
    """The number of rows that each index reads, or None unless they are whole rows."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    if numbers.operand_batching_dims or 0 not in numbers.start_index_map:
        return None
    return sizes[0] if tuple(sizes[1:]) == type_of(equation.invars[0]).shape[1:] else None


def scatter_height(equation: Equation) -> int | None:
    """The number of rows that each index writes, or None unless they are whole rows."""
    numbers = equation.params["dimension_numbers"]
    shape, updates = type_of(equation.invars[0]).shape, type_of(equation.invars[2]).shape
    if numbers.operand_batching_dims or 0 not in numbers.scatter_dims_to_operand_dims:
        return None
    sizes = (updates[axis] for axis in numbers.update_window_dims)
    window = [
        1 if axis in numbers.inserted_window_dims else next(sizes) for axis in range(len(shape))
    ]
    return window[0] if tuple(window[1:]) == shape[1:] else None

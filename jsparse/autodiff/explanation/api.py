"""`explain`, and the report that it returns."""

import dataclasses
import textwrap
import traceback
from collections.abc import Callable, Iterable

from jsparse._core import jaxprs
from jsparse._core.aliases import PyTree
from jsparse.autodiff.explanation.causes import MAPPED_SLICES, judge
from jsparse.autodiff.explanation.compiled import Fate, fates_in
from jsparse.autodiff.explanation.flow import follow
from jsparse.autodiff.explanation.trace import Step, Value, place_in, trace_step


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` found. It is true if no table has a problem, and `str` gives the report.

    Each field has the tables' names as keys, such as `"params['table']"`.

    Attributes:
        sparse: Whether the step gets by without a dense gradient for the table.
        in_place: Whether the compiled step writes only the touched rows of the table and of its
            optimiser's state, in their own memory.
        problems: Each cause of table-sized work, as `"file:line: cause and remedy"`.
    """

    sparse: dict[str, bool]
    in_place: dict[str, bool]
    problems: dict[str, tuple[str, ...]]

    def __bool__(self) -> bool:
        return not any(self.problems.values())

    def __str__(self) -> str:
        lines = []
        for name, problems in self.problems.items():
            gradient = "sparse" if self.sparse[name] else "dense"
            update = "updated in place" if self.in_place[name] else "written out whole"
            lines.append(f"{name}: {gradient} gradient, {update}")
            for place, _, text in (x.partition(": ") for x in problems):
                lines += [f"  {place}", *(f"    {x}" for x in textwrap.wrap(text, 84))]
        return "\n".join(lines)


def explain(step: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> Explanation:
    """Prints, for each table of a step, whether its gradient is sparse and its update in place.

    For all work that follows a table's size, it names the line and the remedy. The step is traced
    and compiled but not run, so the arguments are neither changed nor consumed. A table is an array
    of floats among the arguments that the step looks up, and returns or changes.

    An array that is only read, or that the step closes over, is not reported, and the tables of a
    collection are reported by stack. Arrays are partly told apart by their lengths, so use tables
    that are longer than the batch. Sharded shapes from `jax.eval_shape` name no devices, so for
    those call this inside `jax.set_mesh`.

    Args:
        step: A function, plain or under `jax.jit`, `nnx.jit` or `eqx.filter_jit`.
        *args: Its arguments. Any array may be a `jax.ShapeDtypeStruct`.
        **kwargs: Its keyword arguments.

    Returns:
        An `Explanation`, which is true if there is nothing to remedy.

    Raises:
        ValueError: If the step has no table.

    Examples:
        >>> def step(table, ids):
        ...     return table - 0.1 * jsparse.grad(lambda t: (t[ids] ** 2).sum())(table)
        >>> table = jax.ShapeDtypeStruct((10**8, 16), jnp.float32)
        >>> assert jsparse.explain(jax.jit(step, donate_argnums=0), table, jnp.array([3, 7]))
        table: sparse gradient, updated in place
    """
    try:
        traced = trace_step(step, args, kwargs)
    except (TypeError, ValueError) as error:
        if "IndexedSlices ids" in str(error):
            error.add_note(f"{_place_of_error(error)}: {MAPPED_SLICES}")
        raise
    flow = follow(traced)
    if not flow.tables:
        raise ValueError(
            "`step` has no table: it does not both look up and return any array of floats among "
            "its arguments. Pass the whole training step, with the parameters as an argument."
        )
    fates = _fates(traced, (x for table, state in flow.tables.items() for x in (table, *state)))
    verdicts = {traced.names[x]: judge(traced, flow, x, fates) for x in flow.tables}
    explanation = Explanation(
        sparse={name: x.is_sparse for name, x in verdicts.items()},
        in_place={name: x.is_in_place for name, x in verdicts.items()},
        problems={name: x.problems for name, x in verdicts.items()},
    )
    print(explanation)
    return explanation


def _place_of_error(error: BaseException) -> str:
    stack = reversed(traceback.extract_tb(error.__traceback__))
    return place_in(jaxprs.Frame(x.filename, x.lineno or 0, x.name) for x in stack) or "the step"


def _fates(step: Step, arrays: Iterable[Value]) -> dict[Value, Fate]:
    """What the compiler does with those of the arrays that are donated."""
    compiled: dict[int, dict[int, Fate]] = {}
    fates = {}
    for array in (x for x in arrays if x in step.donations):
        call, position = step.donations[array]
        if id(call) not in compiled:
            text, positions = jaxprs.compile_call(call, step.shardings)
            # The compiler's own parameters, such as tokens, come first.
            compiled[id(call)] = dict(zip(positions[::-1], fates_in(text)[::-1], strict=False))
        fates[array] = compiled[id(call)].get(position, Fate())
    return fates

"""Puts into words, for `explain`, why a table's gradient is dense or its update not in place."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jsparse._core.jaxprs import Frame, scatter_height
from jsparse.autodiff.api import BACKWARD_SCOPE
from jsparse.autodiff.explanation.compiled import Fate
from jsparse.autodiff.explanation.flow import Flow, ancestors, is_as_large, is_backward, places_rows
from jsparse.autodiff.explanation.trace import PASS, Operation, Step, Value, library_of, place_in

_PLAIN_GRAD = (
    "This gradient is taken by jax.grad, or by a framework's grad, which is always dense. Use "
    "jsparse.grad or jsparse.value_and_grad, or those of jsparse.nnx for a Flax module."
)
_PENALTY = (
    "The loss has a term over the whole table, such as an L2 penalty. Put it on the rows that were "
    "looked up, or use the optimiser's weight_decay."
)
_TIED = (
    "The whole table is in a matrix product, as with tied weights. Score only some rows, with "
    "jsparse.sampled_softmax_loss or in-batch negatives, or give the output its own weights."
)
_CHANGED = (
    "The whole table goes through `{name}` before its lookup. Look the rows up first, and then "
    "change those."
)
_PART_OF_ROW = "This lookup reads parts of rows. Look up whole rows, as in table[ids][:, :2]."
_DENSE = "The gradient turns dense in `{name}`. Let the loss read the table only by whole rows."
_TO_DENSE = (
    "jsparse.to_dense makes an array of the table's size. Keep the IndexedSlices: jsparse.train "
    "has norms, clipping and optimisers for them."
)
_NOT_LAZY = "The optimiser has lazy=False, so it updates every row. Leave that argument out."
_TREE_MAP = (
    "A jax.tree.map runs `{name}` on the whole table. Leave the tables out of it: jsparse.train "
    "has weight decay, clipping and averages that cost only the touched rows."
)
_OPTAX = (
    "optax runs `{name}` on the whole table. Wrap the whole transformation in jsparse.train.lazy, "
    "and keep the tables out of optax's functions on trees."
)
_APPLY_UPDATES = (
    "optax.apply_updates runs `{name}` on the whole table. Make the updates with "
    "jsparse.train.lazy around the whole transformation, or call the optimiser's `apply`."
)
_WHOLE = (
    "`{name}` works on the whole table. Apply it to the rows that were looked up, or move it out "
    "of the step and run it less often."
)
_NEW_ARRAY = (
    "`{name}` makes an array of shape {shape}, which is as long as the table. Work on the batch's "
    "ids instead, or keep the array as a donated argument."
)
_NOT_DONATED = (
    "The step does not donate {names}, so it makes a copy. Compile it with donate_argnums in "
    "jax.jit or nnx.jit, or with donate='all' in eqx.filter_jit."
)
_OUTSIDE_JIT = (
    "This updates the table outside the call that donates it, so it makes a copy. Compile the "
    "whole step as one function."
)
_OLD_READ = (
    "This reads the old table outside the loss, so XLA copies it before the update. Read the rows "
    "inside the loss and return them with has_aux=True, or read the new table."
)
_IGNORED_READ = (
    "The update does not depend on this lookup, as when optax.set_to_zero freezes a table, so XLA "
    "copies the table. Wrap the whole transformation in jsparse.train.lazy, or do not "
    "differentiate the table."
)
_OLD_RETURNED = "The step returns {names} both old and new, which needs a copy. Return only one."
_RETYPED = (
    "The step returns {names} with another dtype, so it cannot reuse the memory. Cast the update "
    "to the table's dtype."
)
_CROSSED = (
    "JAX gives the memory of {names} to another result of the same shape, so XLA copies it. Return "
    "the parameters and the state in the order in which the step takes them."
)
_COMPILER = (
    "XLA writes out the whole of {names}, though the step names only some rows. It may do so for a "
    "table of 16 bits, in a loop or a branch, or on a mesh with automatic axes. Look rows up "
    "outside loops, and update them with an optimiser's `apply` on the native kernels."
)
MAPPED_SLICES = (
    "This treats the ids of IndexedSlices as numbers, as a jax.tree.map over the gradients does, "
    "or one of optax's transformations. Map with is_leaf=lambda x: isinstance(x, "
    "jsparse.IndexedSlices), or wrap the transformation in jsparse.train.lazy."
)


class Verdict(NamedTuple):
    is_sparse: bool
    is_in_place: bool
    problems: tuple[str, ...]


class _Problem(NamedTuple):
    frames: Sequence[Frame]  # Empty for a problem of the step as a whole.
    text: str


def judge(step: Step, flow: Flow, table: Value, fates: Mapping[Value, Fate]) -> Verdict:
    """`fates` has the arrays that are donated."""
    arrays = [table, *flow.tables[table]]
    makers = _makers_of(step, flow, arrays)
    gradient = [x for x in makers if is_backward(x) or _is_in(x, "to_dense")]
    strays = _stray_arrays(step, flow, table)
    gradient += [x for x in strays if is_backward(x)]

    problems = list(_causes_of_density(flow, table, gradient))
    costly = _first_causes(step, _costly(flow, arrays, makers, fates, bool(gradient)))
    problems += map(_whole_work, costly)
    places = {place_in(x.frames) for x in costly}
    problems += [
        _new_array(x) for x in strays if not is_backward(x) and place_in(x.frames) not in places
    ]
    is_in_place = all(x in fates and fates[x].is_in_place for x in arrays) and not any(
        x in flow.uses[table].whole + flow.uses[table].row_writes
        for x in makers
        if not x.is_in_donating_call
    )
    rewritten = [
        x for x in arrays if x in fates and (fates[x].rewrites or not fates[x].is_in_place)
    ]
    # Work on the whole table is cause enough for what the compiler did.
    is_explained = any(not _only_reads(x) for own in arrays for x in flow.uses[own].whole)
    if kept := [x for x in arrays if x not in fates]:
        problems.append(_Problem((), _NOT_DONATED.format(names=_listed(step, kept))))
    elif rewritten and not (problems and is_explained):
        problems += _causes_of_copies(step, flow, rewritten, fates)
    elif not is_in_place and not problems:
        problems.append(_Problem(makers[-1].frames, _OUTSIDE_JIT))

    is_sparse = not gradient and not _adds_slices_to_a_gradient(table, makers)
    lines = (f"{place_in(x.frames) or step.place}: {x.text}" for x in problems)
    return Verdict(is_sparse, is_in_place, tuple(dict.fromkeys(lines)))


def _listed(step: Step, arrays: Sequence[Value]) -> str:
    return ", ".join(step.names[x] for x in arrays)


def _is_in(operation: Operation, function: str) -> bool:
    return any(x.function == function and library_of(x) == "jsparse" for x in operation.frames)


def _makers_of(step: Step, flow: Flow, arrays: Sequence[Value]) -> list[Operation]:
    """The operations on arrays of the table's size that lead to its new value, in their order."""
    found = ancestors((x for own in arrays for x in flow.uses[own].results), is_as_large)
    return [x for x in step.operations if x in found and x.name != PASS]


def _adds_slices_to_a_gradient(table: Value, makers: Sequence[Operation]) -> bool:
    """Whether slices are added to an array, as in `g + 0.1 * p`, that then goes into the table."""
    operands = (x for own in makers if table in own.operands for x in own.operands)
    operands = (x for x in operands if x.shape == table.shape)
    return any(_is_in(x, "IndexedSlices.__add__") for x in ancestors(operands, is_as_large))


def _causes_of_density(
    flow: Flow, table: Value, gradient: Sequence[Operation]
) -> Iterator[_Problem]:
    backward = [x for x in gradient if is_backward(x)]
    yield from (_new_array(x) for x in gradient if not is_backward(x) and _is_origin(x))
    if plain := [x for x in backward if BACKWARD_SCOPE not in x.scopes]:
        yield _Problem(_outside_grad(plain[-1].frames) or plain[-1].frames, _PLAIN_GRAD)
    causes = list(_causes_in_the_loss(flow, table, backward))
    if backward and not plain and not causes:
        last = backward[-1]
        causes = [_Problem(last.frames, _DENSE.format(name=last.name))]
    yield from causes


def _outside_grad(frames: Sequence[Frame]) -> Sequence[Frame]:
    inside = [i for i, x in enumerate(frames) if x.function == "vjp" and library_of(x) == "jax"]
    return frames[inside[-1] :] if inside else ()


def _is_origin(operation: Operation) -> bool:
    return not any(is_as_large(operation, x) for x in operation.operands)


def _causes_in_the_loss(
    flow: Flow, table: Value, backward: Sequence[Operation]
) -> Iterator[_Problem]:
    uses = flow.uses[table]
    read = (x for own in uses.lookups for x in own.operands if x not in flow.after_gradient)
    before_lookup = ancestors(read, lambda own, _: own in uses.whole or own.name == PASS)
    changes = [
        x for x in (*uses.whole, *uses.row_writes) if x in before_lookup and not _only_scales(x)
    ]
    if backward and changes:
        yield _Problem(changes[0].frames, _CHANGED.format(name=changes[0].name))
        return
    for own in backward:
        if own.name == "dot_general" and all(x.shape for x in own.operands):
            yield _Problem(own.frames, _TIED)
        elif own.name in ("dot_general", "broadcast_in_dim"):  # What a sum transposes to.
            if _is_origin(own) and not own.operands[0].is_zero:
                yield _Problem(own.frames, _PENALTY)
        elif own.name == "scatter-add" and scatter_height(own.equation) is None:
            yield _Problem(own.frames, _PART_OF_ROW)


def _only_scales(operation: Operation) -> bool:
    is_linear = operation.name in ("convert_element_type", "mul", "div", "neg")
    return is_linear and sum(bool(x.shape) for x in operation.operands) == 1


def _only_reads(operation: Operation) -> bool:
    """Whether its results are smaller than its operands, as those of a sum are."""
    largest = max(math.prod(x.shape) for x in operation.operands)
    return all(math.prod(x.shape) < largest for x in operation.results)


def _costly(
    flow: Flow,
    arrays: Sequence[Value],
    makers: Sequence[Operation],
    fates: Mapping[Value, Fate],
    is_dense: bool,
) -> Iterator[Operation]:
    """The operations on a whole array that the compiled step pays for."""
    for array in arrays:
        for own in flow.uses[array].whole:
            follows_from_gradient = (
                not flow.after_gradient.isdisjoint(own.results)
                or "jvp(" in own.scopes
                or any(library_of(x) in ("optax", "jsparse") for x in own.frames)
            )
            # XLA may compute an elementwise operation only for the rows that are looked up.
            is_stored = own in makers
            if array in fates:
                is_stored = bool(fates[array].rewrites) or not own.is_in_donating_call
            is_paid = is_stored or not _is_elementwise(own)
            if is_paid and not (is_dense and follows_from_gradient):
                yield own


def _first_causes(step: Step, operations: Iterable[Operation]) -> list[Operation]:
    """One for each line, less an optimiser's work on what an earlier one made dense."""
    candidates = set(operations)
    kept: dict[str | None, Operation] = {}
    for own in (x for x in step.operations if x in candidates):
        is_optimiser = not {"optax", "jsparse"}.isdisjoint(_libraries_called(own))
        if not (is_optimiser and any(map(_is_elementwise, kept.values()))):
            kept.setdefault(place_in(own.frames), own)
    return list(kept.values())


def _libraries_called(operation: Operation) -> list[str | None]:
    """Those between the user's line and the operation."""
    return list(itertools.takewhile(bool, map(library_of, operation.frames)))


def _is_elementwise(operation: Operation) -> bool:
    is_global = operation.name.startswith("cum") or operation.name in ("dot_general", "sort")
    keeps_shape = {x.shape for x in operation.results} & {x.shape for x in operation.operands}
    return not is_global and not _only_reads(operation) and bool(keeps_shape)


def _whole_work(operation: Operation) -> _Problem:
    frames = operation.frames
    map_callers = [
        next((y for y in map(library_of, frames[i:]) if y != "jax"), "jax")
        for i, x in enumerate(frames)
        if x.function == "tree_map"
    ]
    if "optax" in _libraries_called(operation):
        text = _APPLY_UPDATES if any(x.function == "apply_updates" for x in frames) else _OPTAX
    else:
        text = _TREE_MAP if None in map_callers else _WHOLE
    return _Problem(frames, text.format(name=operation.name))


def _stray_arrays(step: Step, flow: Flow, table: Value) -> list[Operation]:
    """What makes an array as long as the table from nothing, for no parameter's new value."""
    returned = [x for x, own in flow.uses.items() if own.results]
    claimed = set(_makers_of(step, flow, returned))
    height = table.shape[0]
    # If the batch is as long as the table, lengths tell nothing.
    is_telling = not any(height in x.shape for x in step.inputs if x not in returned)

    def is_stray(own: Operation) -> bool:
        if own in claimed or not own.results:
            return False
        shape = own.results[0].shape
        if is_backward(own):  # A gradient of jax.grad, of which only some rows are then used.
            is_dense = places_rows(own) and BACKWARD_SCOPE not in own.scopes
            return is_dense and shape == table.shape and is_telling
        if _is_in(own, "to_dense"):
            return shape == table.shape and _is_origin(own)
        is_new = own.name in ("broadcast_in_dim", "iota", "random_bits")
        is_ours = "jsparse" in _libraries_called(own)
        is_from_nothing = not any(x.shape for x in own.operands)
        return is_telling and is_new and is_from_nothing and not is_ours and shape[:1] == (height,)

    return [x for x in step.operations if is_stray(x)]


def _new_array(operation: Operation) -> _Problem:
    if _is_in(operation, "to_dense"):
        return _Problem(
            operation.frames, _NOT_LAZY if _is_in(operation, "densified") else _TO_DENSE
        )
    shape = operation.results[0].shape
    return _Problem(operation.frames, _NEW_ARRAY.format(name=operation.name, shape=shape))


def _causes_of_copies(
    step: Step, flow: Flow, arrays: Sequence[Value], fates: Mapping[Value, Fate]
) -> list[_Problem]:
    def of_the_step(text: str, which: Sequence[Value]) -> list[_Problem]:
        return [_Problem((), text.format(names=_listed(step, which)))] if which else []

    uses = flow.uses
    retyped = [x for x in arrays if all(y.dtype != x.dtype for y in uses[x].results)]
    twice = [x for x in arrays if x in uses[x].results and len(set(uses[x].results)) > 1]
    crossed = [x for x in arrays if fates[x].is_given_to_another]
    reads = [own for x in arrays for own in _unordered_reads(flow, x)]
    # An array that is updated in place was written out for the sake of a lookup.
    first = uses[arrays[0]]
    suspects = first.lookups[:1] if fates[arrays[0]].is_in_place else first.row_writes[-1:]
    frames = suspects[0].frames if suspects else ()
    return (
        of_the_step(_RETYPED, retyped)
        or of_the_step(_OLD_RETURNED, twice)
        or of_the_step(_CROSSED, crossed)
        or [_Problem(x.frames, _IGNORED_READ if "jvp(" in x.scopes else _OLD_READ) for x in reads]
        or [_Problem(frames, _COMPILER.format(names=_listed(step, arrays)))]
    )


def _unordered_reads(flow: Flow, array: Value) -> list[Operation]:
    """The reads that come neither before a write nor after it."""
    uses = flow.uses[array]
    needed = ancestors((x for own in uses.row_writes for x in own.operands), lambda *_: True)
    return [
        own
        for own in (*uses.lookups, *uses.whole)
        if uses.row_writes
        and own not in needed
        and ancestors(own.operands, lambda *_: True).isdisjoint(uses.row_writes)
    ]

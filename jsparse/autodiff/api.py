"""`grad` and `value_and_grad`: JAX's forward pass, then a rewritten backward pass."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree
from jsparse._core.dependencies import after
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.jaxprs import describe, is_staging, trace, without_dead_code
from jsparse._core.shadows import stop_shadowing
from jsparse._core.slices import IndexedSlices, RowTerms, concatenate_terms, is_sparse_or_slices
from jsparse._core.tensor import is_sparse
from jsparse._core.trees import spread_over
from jsparse.autodiff.analysis import Analyses, Analysis
from jsparse.autodiff.deferral import with_deferred_changes
from jsparse.autodiff.module_state import call_without_losing_state, without_parameters
from jsparse.autodiff.rewrite import evaluate_with_parts
from jsparse.kernels.gate.kernel import quick_gate
from jsparse.ops.embedding.table import refuse_encoded_tables

# Names the backward pass in profiles, and lets `explain` tell it from that of `jax.grad`.
BACKWARD_SCOPE = "jsparse_backward"


def value_and_grad(
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    require_sparse: bool | PyTree | Callable[[PyTree], PyTree] = False,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """`jax.value_and_grad`, but a table that is only looked up gets an `IndexedSlices`.

    Lookups are jsparse's own, `table[ids]`, `jnp.take`, and so Flax's and Equinox's layers, also
    inside `jit`, `scan`, `vmap`, `remat` and `cond`. The table may first be cast, scaled by a
    scalar or sliced; under `jit` that is then done only to the rows that are read. An array that is
    used in any other way gets JAX's dense gradient, and one that is not used gets slices without
    rows. A `SparseTensor` gets a tensor of the same slots, with the gradient of its values.
    Arithmetic on that tensor's leaves raises, so optax needs `jsparse.train.lazy` for it too.

    The numbers are those of `jax.grad`, up to the rounding of sums. A cast row is rounded before it
    is pooled, and its gradient passes through each cast and scaling in that step's dtype. Where
    that is float16, whose range is short, the terms of a repeated id are summed first. A pooled
    lookup writes out a row for each id after a cast to float16, after a scaling together with a
    cast to 16 bits, and on a GPU after a cast to bfloat16. One with more than twice as many ids as
    the table has rows, or such a product, changes the whole table, which is the smaller job.

    A slice that is used whole, such as `positions[:length]`, gives slices with all of its rows. It
    counts as being as large as a table if it has more than 65,536 rows and more than half of the
    array's, if rows are also looked up in it, or if it is a table of a collection.

    Args:
        fun: A function that returns a scalar, or `(scalar, aux)`.
        argnums: Which positional arguments to differentiate.
        has_aux: Whether `fun` returns a pair.
        holomorphic: Whether `fun` is promised to be holomorphic.
        allow_int: Whether integer leaves are allowed. Their gradients have dtype float0.
        require_sparse: Which gradients must be sparse: a boolean, a pytree of booleans that is a
            prefix of the gradient's, or a function from the differentiated arguments to one. If
            such a gradient is dense, or has every row of a slice that is as large as a table, a
            `ValueError` names the operation that made it so.

    Examples:
        >>> params = {"table": jnp.ones((1000, 2)), "w": jnp.ones(2)}
        >>> def loss_fn(params, ids):
        ...     return (params["table"][ids] @ params["w"]).sum()
        >>> loss, grads = jsparse.value_and_grad(loss_fn)(params, jnp.array([3, 7]))
        >>> grads["table"]
        IndexedSlices(float32[1000, 2], capacity=2, indices=[3, 7])
        >>> print(grads["w"])
        [2. 2.]
    """
    is_single = not isinstance(argnums, Sequence)
    numbers = [operator.index(x) for x in ([argnums] if is_single else argnums)]  # type: ignore

    def differentiate(args: Sequence[PyTree], kwargs: PyTree, is_eager: bool) -> PyTree:
        positions = argument_positions(numbers, len(args))
        chosen = tuple(args[i] for i in positions)
        params = chosen[0] if is_single else chosen
        refuse_encoded_tables(params)
        paths_and_leaves, tree = jax.tree.flatten_with_path(params, is_sparse)
        names = [jax.tree_util.keystr(path) or "the argument" for path, _ in paths_and_leaves]
        leaves = [leaf for _, leaf in paths_and_leaves]

        def with_arrays(arrays: Sequence[PyTree]) -> PyTree:
            pairs = zip(leaves, arrays, strict=True)
            return jax.tree.unflatten(
                tree, [x.with_values(new) if is_sparse(x) else new for x, new in pairs]
            )

        def of_arrays(*arrays: Array) -> PyTree:
            return call_without_losing_state(of_params, with_arrays(arrays))

        def of_params(params: PyTree) -> PyTree:
            new = (params,) if is_single else params
            replaced = dict(zip(positions, new, strict=True))
            result = fun(*(replaced.get(i, x) for i, x in enumerate(args)), **kwargs)
            return result if has_aux else (result, None)

        arrays = [x.values if is_sparse(x) else x for x in leaves]
        for name, array in zip(names, arrays, strict=True):
            _check_input(array, name, holomorphic, allow_int)
        value, pullback, aux = jax.vjp(of_arrays, *arrays, has_aux=True)
        if not is_eager:
            stop_shadowing()
        _check_output(value, holomorphic)

        backward, constants = trace(lambda: pullback(jnp.ones_like(value)))
        analysis = Analyses(is_eager).of(backward)
        forms = zip(analysis.out_forms, leaves, strict=True)
        sparse = [i for i, (form, x) in enumerate(forms) if form == () and not is_sparse(x)]
        for i, is_required in enumerate(spread_over(require_sparse, params, is_sparse)):
            if not is_sparse(leaves[i]) and is_required:
                _require_sparse(analysis, i, names[i])
        others = value, without_parameters(aux, arrays)
        run = functools.partial(_sparse_backward, analysis, constants, sparse, others)
        # Outside `jit`, this is what keeps the dense gradients from being computed.
        gradients = without_dead_code(run) if is_eager else run()
        gradient = jax.tree.map(_as_gradient, with_arrays(gradients), is_leaf=is_sparse_or_slices)
        return (value, aux) if has_aux else value, gradient

    @functools.wraps(fun)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if not is_staging():  # The loss may branch on values, so it must run as it is written.
            return differentiate(args, kwargs, is_eager=True)
        return with_deferred_changes(lambda: differentiate(args, kwargs, is_eager=False))

    return wrapped


def grad(
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    require_sparse: bool | PyTree | Callable[[PyTree], PyTree] = False,
) -> Callable[..., PyTree]:
    """`jax.grad`, but a table that is only looked up gets an `IndexedSlices`.

    See `value_and_grad`. With `has_aux` it returns `(gradient, aux)`.

    Examples:
        >>> g = jsparse.grad(lambda table: table[jnp.array([1, 1])].sum())(jnp.ones(3))
        >>> print(g.indices, g.values)
        [1 1] [1. 1.]
    """
    both = value_and_grad(
        fun, argnums, has_aux, holomorphic, allow_int, require_sparse=require_sparse
    )
    return without_value(both, has_aux)


def without_value(both: Callable[..., PyTree], has_aux: bool) -> Callable[..., PyTree]:
    """What `grad` returns, from what `value_and_grad` does."""

    @functools.wraps(both)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return wrapped


def argument_positions(numbers: list[int], count: int) -> list[int]:
    if not all(-count <= x < count for x in numbers):
        raise TypeError(
            f"`argnums` is {numbers}, but the call has only {count} positional arguments. "
            "Pass what is differentiated by position."
        )
    positions = [x % count for x in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"`argnums` is {numbers}, but may name each argument only once.")
    return positions


def _as_gradient(leaf: PyTree) -> PyTree:
    return leaf._as_gradient() if is_sparse(leaf) else leaf


def _check_input(array: Array, name: str, holomorphic: bool, allow_int: bool) -> None:
    dtype = jax.typeof(array).dtype
    if holomorphic and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"holomorphic=True needs complex inputs, but {name} has dtype {dtype}.")
    if not allow_int and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"Only floats can be differentiated, but {name} has dtype {dtype}. To train it, store "
            "it as floats. To leave it as it is, pass it as another argument, or set "
            "allow_int=True. For a Flax NNX module, use jsparse.nnx.grad."
        )


def _check_output(value: object, holomorphic: bool) -> None:
    kind = jnp.complexfloating if holomorphic else jnp.floating
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | complex):
        found = f"a {type(value).__name__}"
    elif jnp.shape(value) != () or not jnp.issubdtype(jnp.result_type(value), kind):
        found = f"{jnp.result_type(value)}{list(jnp.shape(value))}"
    else:
        return
    raise TypeError(
        f"`fun` must return a {'complex' if holomorphic else 'real floating-point'} scalar, but "
        f"returned {found}. Reduce it, or set has_aux=True if it returns a pair."
    )


def _require_sparse(analysis: Analysis, position: int, name: str) -> None:
    gradient = analysis.jaxpr.outvars[position]
    if analysis.form(gradient) != ():
        cause = "is dense: it is used whole"
        if (equation := analysis.culprit(gradient)) is not None:
            cause = f"is dense: its backward pass has the operation {describe(equation)}"
    elif (equation := analysis.large_slice(gradient)) is not None:
        cause = (
            "has every row of a slice that is as large as a table: its backward pass has the "
            f"operation {describe(equation)}"
        )
    else:
        return
    raise ValueError(
        f"The gradient of {name} is required to be sparse, but {cause}. Only read whole rows of a "
        "table; regularise through the optimiser, or on the looked-up rows."
    )


@jax.named_scope(BACKWARD_SCOPE)
def _sparse_backward(
    analysis: Analysis, constants: Sequence[Array], sparse: list[int], others: PyTree
) -> list[Array | IndexedSlices]:
    gradients, parts = evaluate_with_parts(analysis, constants, sparse, {})
    terms = {i: _merged(own, gradients[i]) for i, own in zip(sparse, parts, strict=True)}
    dense = [x for i, x in enumerate(gradients) if i not in terms]
    # An update in place needs the ids, so it then waits for every read of its table.
    reads = (dense, others, [(part.values, part.weights) for part in terms.values()])
    ids = after(reads, {i: part.ids for i, part in terms.items()}, quick_gate)
    return [
        IndexedSlices._from_terms(terms[i]._replace(ids=ids[i]), x.shape) if i in terms else x
        for i, x in enumerate(gradients)
    ]


def _merged(parts: list[RowTerms], dense: Array) -> RowTerms:
    if not parts:
        return RowTerms(jnp.zeros(0, np.int32), jnp.zeros((0, *dense.shape[1:]), dense.dtype))
    ids, values, sources, weights = concatenate_terms(parts)
    weights = None if weights is None else weights.astype(accumulator_dtype(dense.dtype))
    return RowTerms(ids, values.astype(dense.dtype), sources, weights)

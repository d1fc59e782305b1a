"""A JAX primitive over pytrees. Nothing else registers rules with JAX's interpreters."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval

from jsparse._core.aliases import PyTree, TreeDef
from jsparse._core.implementation import (
    Implementation,
    requested_implementation,
    use_implementation,
)
from jsparse._core.jaxprs import Equation
from jsparse._core.mesh import axes_of, explicit_mesh, on_each_device, split_as, vary_alike

# Takes the platform's name, then the kernel's own operands and parameters.
Version = Callable[..., PyTree]


class TreePrimitive:
    """An operation that a function in plain JAX defines, but that transformations see as one.

    Operands are pytrees of arrays and parameters are hashable. Unless rules are given, it has no
    derivative, `vmap` runs it in a loop, and on a mesh every device runs it on the whole operands.
    """

    def __init__(
        self,
        name: str,
        *,
        result_types: Callable[..., PyTree],
        xla: Version,
        calls_host: bool = False,
        exported: Version | None = None,
    ) -> None:
        """`result_types` maps the operands' types and the parameters to `ShapeDtypeStruct`s.

        `exported` takes the place of all other versions under `jax.export`.
        """
        self.primitive = Primitive(f"jsparse_{name}")
        self.primitive.multiple_results = True
        self._result_types, self._xla, self._exported = result_types, xla, exported
        self._on_mesh: Callable[..., PyTree] = _on_whole_operands
        self.primitive.def_impl(self._run_eagerly)
        self.primitive.def_abstract_eval(self._abstract_eval)
        for platform in (None, "cpu", "cuda", "tpu"):
            lower = functools.partial(self._lower, platform or "other")
            # On a TPU each callback needs a channel of its own, so none may be reused.
            mlir.register_lowering(self.primitive, lower, platform, cacheable=not calls_host)
        self.define_batching(self._batch_in_a_loop)

    def __call__(self, *operands: PyTree, **params: Any) -> PyTree:
        leaves, tree = jax.tree.flatten(operands)
        leaves = vary_alike(leaves)
        implementation = requested_implementation()
        results = self.primitive.bind(*leaves, tree=tree, implementation=implementation, **params)
        types = self._result_types(*jax.tree.unflatten(tree, map(jax.typeof, leaves)), **params)
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def define_batching(self, rule: Callable[..., PyTree]) -> None:
        """`rule(size, operands, batched, **params)` returns results with a leading batch axis.

        `batched` has a boolean for each operand array, true if it has a leading batch axis.
        """

        def batch(
            axis: Any, leaves: Sequence[Array], dims: Sequence[int | None], **params: Any
        ) -> tuple[list[Array], Sequence[int | None]]:
            if all(dim is None for dim in dims):
                results = self.primitive.bind(*leaves, **params)
                return results, [None] * len(results)
            tree = params.pop("tree")
            moved = [
                x if dim is None else jax.numpy.moveaxis(x, dim, 0)
                for x, dim in zip(leaves, dims, strict=True)
            ]
            batched = tree.unflatten([dim is not None for dim in dims])
            with use_implementation(params.pop("implementation")):
                results = jax.tree.leaves(rule(axis.size, tree.unflatten(moved), batched, **params))
            return results, [0] * len(results)

        batching.fancy_primitive_batchers[self.primitive] = batch

    def define_batching_as(self, equivalent: Callable[..., PyTree]) -> None:
        """Maps `equivalent(*operands, **params)`, which is plain JAX, instead."""

        def rule(size: int, operands: PyTree, batched: PyTree, **params: Any) -> PyTree:
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
            return jax.vmap(functools.partial(equivalent, **params), axes)(*operands)

        self.define_batching(rule)

    def define_sharding(self, rule: Callable[..., PyTree]) -> None:
        """`rule(run, *operands, **params)` spreads the work over an explicit mesh.

        Inside `on_each_device` it calls `run` like the kernel. The rule is applied when lowering,
        so that transformations see one operation on whole arrays.
        """
        self._on_mesh = rule

    def define_bilinear(self, transpose: Callable[..., Array]) -> None:
        """Declares the one result linear in each of the first two operands, which are arrays.

        The first may be None. `transpose(which, cotangent, *operands, **params)` returns the
        cotangent of operand `which`, and gets that operand's type in place of its value.
        """

        def jvp(
            primals: Sequence[Array], tangents: Sequence[Array], **params: Any
        ) -> tuple[list[Array], list[Array]]:
            terms = [
                self.primitive.bind(*primals[:i], tangent, *primals[i + 1 :], **params)[0]
                for i, tangent in enumerate(tangents)
                if type(tangent) is not ad.Zero
            ]
            return self.primitive.bind(*primals, **params), [functools.reduce(lax.add, terms)]

        def transposed(
            cotangents: Sequence[Array], *leaves: Any, tree: TreeDef, **params: Any
        ) -> list[Array | None]:
            results: list[Array | None] = [None] * len(leaves)
            if type(cotangents[0]) is ad.Zero:
                return results
            (leaf,) = (i for i, x in enumerate(leaves) if ad.is_undefined_primal(x))
            operands = tree.unflatten([*leaves[:leaf], leaves[leaf].aval, *leaves[leaf + 1 :]])
            which = leaf + (operands[0] is None)
            with use_implementation(params.pop("implementation")):
                result = transpose(which, cotangents[0], *operands, **params)
            results[leaf] = split_as(result, *axes_of(leaves[leaf].aval))
            return results

        ad.primitive_jvps[self.primitive] = jvp
        ad.primitive_transposes[self.primitive] = transposed

    def define_derivative_as(self, equivalent: Callable[..., PyTree]) -> None:
        """Differentiates `equivalent(*operands, **params)`, which is plain JAX, instead."""

        def jvp(
            primals: Sequence[Array], tangents: Sequence[Array], *, tree: TreeDef, **params: Any
        ) -> tuple[list[Array], list[Array]]:
            # A tangent of zeros could be as large as a table.
            moving = {i: x for i, x in enumerate(tangents) if type(x) is not ad.Zero}

            def flat(own: dict[int, Array]) -> list[Array]:
                leaves = [own.get(i, x) for i, x in enumerate(primals)]
                return self._spread(equivalent, tree.unflatten(leaves), params)

            with use_implementation(params.pop("implementation")):
                return jax.jvp(flat, ({i: primals[i] for i in moving},), (moving,))

        ad.primitive_jvps[self.primitive] = jvp

    def define_special_derivative(self, rule: Callable[..., tuple[PyTree, PyTree] | None]) -> None:
        """Adds a quicker rule to the one that has been defined, or a first that always applies.

        `rule(operands, tangents, **params)` gets None for each tangent that is zero. It returns the
        results and their tangents, or None where it does not apply.
        """
        general: Any = ad.primitive_jvps.get(self.primitive)

        def jvp(
            primals: Sequence[Array], tangents: Sequence[Array], **params: Any
        ) -> tuple[list[Array], list[Array]]:
            own = dict(params)
            tree, given = own.pop("tree"), [None if type(x) is ad.Zero else x for x in tangents]
            with use_implementation(own.pop("implementation")):
                both = rule(tree.unflatten(primals), tree.unflatten(given), **own)
            if both is None:
                return general(primals, tangents, **params)
            return jax.tree.leaves(both[0]), jax.tree.leaves(both[1])

        ad.primitive_jvps[self.primitive] = jvp

    def define_transpose(self, transpose: Callable[..., PyTree]) -> None:
        """Declares the results linear in the first operand, which may be a pytree.

        `transpose(cotangents, *operands, **params)` returns that operand's cotangents, and may get
        its types in place of its values.
        """

        def transposed(
            cotangents: Sequence[Array], *leaves: Any, tree: TreeDef, **params: Any
        ) -> list[Array | None]:
            is_linear = [ad.is_undefined_primal(x) for x in leaves]
            types = [
                x.aval if linear else jax.typeof(x)
                for x, linear in zip(leaves, is_linear, strict=True)
            ]
            if any(is_linear[tree.children()[0].num_leaves :]):
                raise NotImplementedError(f"{self.primitive} is linear in its first operand alone.")
            with use_implementation(params.pop("implementation")):
                results = jax.tree.structure(self._result_types(*tree.unflatten(types), **params))
                given = jax.tree.unflatten(results, map(ad.instantiate_zeros, cotangents))
                first, others = tree.unflatten(types)[0], tree.unflatten(leaves)[1:]
                own = jax.tree.leaves(transpose(given, first, *others, **params))
            return [own[i] if linear else None for i, linear in enumerate(is_linear)]

        ad.primitive_transposes[self.primitive] = transposed

    def define_pruning(self) -> None:
        """Lets the parameter `used`, a boolean for each result, follow the removal of dead code.

        It starts all true, and stays so where JAX removes none.
        """

        def prune(used: list[bool], *others: Any) -> tuple[list[bool], Equation | None]:
            equation: Equation = others[-1]  # Newer JAX passes the live inputs before it.
            params = equation.params | {"used": tuple(used)}
            kept = equation.replace(params=params) if any(used) else None
            return [any(used)] * len(equation.invars), kept

        partial_eval.dce_rules[self.primitive] = prune

    def _spread(
        self, run: Callable[..., PyTree], operands: PyTree, params: dict[str, Any]
    ) -> list[Array]:
        if explicit_mesh(operands):
            run = functools.partial(self._on_mesh, run)
        return jax.tree.leaves(run(*operands, **params))

    def _batch_in_a_loop(
        self, size: int, operands: PyTree, batched: PyTree, **params: Any
    ) -> PyTree:
        def one(i: Array) -> PyTree:
            picked = jax.tree.map(lambda x, mapped: x[i] if mapped else x, operands, batched)
            return self(*picked, **params)

        if size == 0:
            one_type = jax.tree.map(
                lambda x, mapped: jax.ShapeDtypeStruct(x.shape[mapped:], x.dtype), operands, batched
            )
            types = jax.eval_shape(functools.partial(self, **params), *one_type)
            return jax.tree.map(lambda x: jax.numpy.zeros((0, *x.shape), x.dtype), types)
        return lax.map(one, jax.numpy.arange(size, dtype="int32"))

    def _run_eagerly(self, *leaves: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return _bind_under_jit(self.primitive, tuple(params.items()), *leaves)

    def _abstract_eval(
        self,
        *avals: ShapedArray,
        tree: TreeDef,
        implementation: Implementation | None,
        **params: Any,
    ) -> list[ShapedArray]:
        types = jax.tree.leaves(self._result_types(*tree.unflatten(avals), **params))
        sharding = max((x.sharding for x in avals), key=lambda x: len(x.mesh.axis_names))
        return [
            avals[0].update(
                shape=x.shape,
                dtype=x.dtype,
                weak_type=x.weak_type,
                sharding=x.sharding or sharding.update(spec=jax.P(*[None] * x.ndim)),
            )
            for x in types
        ]

    def _choose(
        self, platform: str, implementation: str | None, avals: Sequence[ShapedArray]
    ) -> Version:
        return self._xla

    def _lower(
        self,
        platform: str,
        ctx: mlir.LoweringRuleContext,
        *values: ir.Value,
        tree: TreeDef,
        implementation: Implementation | None,
        **params: Any,
    ) -> Sequence[ir.Value]:
        types = cast(Sequence[ShapedArray], ctx.avals_in)
        is_exported = ctx.module_context.lowering_parameters.for_export
        if is_exported:  # The model may run where there is no jsparse.
            implementation = implementation or "xla"
        chosen = self._choose(platform, implementation, types)
        if is_exported and self._exported:
            chosen = self._exported
        version = functools.partial(chosen, platform)

        def flat(*leaves: Array) -> list[Array]:
            with use_implementation(implementation):
                return self._spread(version, tree.unflatten(leaves), params)

        # Inside `shard_map`, each device just runs the version on what it has.
        local = jax.sharding.ManualAxisType()
        avals = [aval.update(manual_axis_type=local) for aval in types]
        return mlir.lower_fun(flat, multiple_results=True)(ctx.replace(avals_in=avals), *values)


def _on_whole_operands(run: Callable[..., PyTree], *operands: PyTree, **params: Any) -> PyTree:
    return on_each_device(functools.partial(run, **params), jax.P(), jax.P(), *operands)


@jax.jit(static_argnums=(0, 1))
def _bind_under_jit(
    primitive: Primitive, params: tuple[tuple[str, Hashable], ...], *leaves: Array
) -> list[Array]:
    return primitive.bind(*leaves, **dict(params))

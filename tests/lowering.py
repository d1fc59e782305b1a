"""What a function must look like once it is lowered for a TPU."""

import re

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

import jsparse
from jsparse._core.implementation import requested_implementation


def _made_by(value):
    return getattr(value.owner, "name", None)


def _pairs_with_a_constant(value, operation, operand):
    """Whether `value` is `operation(operand, constant)`."""
    if _made_by(value) != operation:
        return False
    left, right = value.owner.operands
    return left == operand and _made_by(right) == "stablehlo.constant"


def _has_fixed_length(loop):
    """Whether it compares a counter with a constant, and adds a constant to that counter."""
    condition, body = (region.blocks[0] for region in loop.regions)
    (goes_on,), results = (list(block.operations)[-1].operands for block in (condition, body))
    return any(
        _pairs_with_a_constant(goes_on, "stablehlo.compare", compared)
        and _pairs_with_a_constant(result, "stablehlo.add", counter)
        for compared, counter, result in zip(
            condition.arguments, body.arguments, results, strict=True
        )
    )


def _any_loop_follows_data(text):
    fixed = []

    def visit(operation):
        if operation.name == "stablehlo.while":
            fixed.append(_has_fixed_length(operation))
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        ir.Module.parse(text).operation.walk(visit)
    return not all(fixed)


def lowered_for_tpu(jitted, *arguments, loops_follow_data=False, has_own_products=False):
    """The module's text, once it is seen to suit a TPU.

    It has no native kernel and no host callback, its loops have fixed lengths, and its dense
    products state their precision, unless the function `has_own_products` beside jsparse's.
    """
    # The suite may run with the native kernels forced, which is an error on a TPU.
    choice = "xla" if requested_implementation() == "native" else None
    with jsparse.use_implementation(choice), jax.default_matmul_precision("default"):
        text = jax.export.export(jitted, platforms=["tpu"])(*arguments).mlir_module()
    assert not re.findall(r"custom_call @(?:jsparse|\w*callback)\w*", text)
    assert _any_loop_follows_data(text) == loops_follow_data
    if not has_own_products:
        assert all("[HIGHEST, HIGHEST]" in x for x in re.findall(r"stablehlo\.dot_general.*", text))
    return text

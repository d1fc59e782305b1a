"""What a function must look like once it is lowered for a TPU."""

import re

import jax

import jsparse
from jsparse.kernels.backends import requested_implementation

_LOOP_CONDITION = re.compile(r"stablehlo\.while.*\n\s*cond \{\n((?:.*\n)*?)\s*\} do \{")
# JAX names constants %c, %c_0 and so on, and may define them inside the condition or before it.
_COUNTS_TO_A_CONSTANT = re.compile(
    r"(?:\s*%c\w* = stablehlo\.constant .*\n)?"
    r"\s*(%\w+) = stablehlo\.compare +LT, %iterArg\w*, %c\w*,.*\n"
    r"\s*stablehlo\.return \1 .*\n"
)


def lowered_for_tpu(jitted, *arguments, loops_follow_data=False, has_own_products=False):
    """The module's text, once it is seen to suit a TPU.

    It has no native kernel and no host callback, its loops have fixed lengths, and its dense
    products state their precision, unless the function `has_own_products` beside jsparse's.
    """
    # The suite may run with the native kernels forced, which is an error on a TPU.
    choice = "xla" if requested_implementation() == "native" else None
    with jsparse.use_implementation(choice), jax.default_matmul_precision("default"):
        text = jax.export.export(jitted, platforms=["tpu"])(*arguments).mlir_module()
    text = re.sub(r" loc\(.*\)$", "", text, flags=re.MULTILINE)
    assert not re.findall(r"custom_call @(?:jsparse|\w*callback)\w*", text)
    conditions = _LOOP_CONDITION.findall(text)
    assert len(conditions) == text.count("stablehlo.while")
    assert any(not _COUNTS_TO_A_CONSTANT.fullmatch(x) for x in conditions) == loops_follow_data
    if not has_own_products:
        assert all("[HIGHEST, HIGHEST]" in x for x in re.findall(r"stablehlo\.dot_general.*", text))
    return text

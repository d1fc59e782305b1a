"""Writes the programs of the most common rules into a header, for which the CPU's loops are built.

Run it after a change to one of these rules, or to the way that rules are translated. A rule whose
program is not in the header is interpreted, which gives the same result more slowly.
"""

from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

import jsparse
from jsparse import train
from jsparse.kernels.row_update import native
from jsparse.kernels.row_update.program import Op

HEADER = Path(__file__).parent.parent / "csrc" / "row_update" / "common_rules.h"
# The settings reach the kernel as scalars. They differ, since equal ones share a register.
RATE, DECAY = 0.0123, 0.0456
OWN_RULES = {
    "train.sgd": train.sgd(RATE),
    "train.sgd, with momentum": train.sgd(RATE, 0.9),
    "train.adagrad": train.adagrad(RATE),
    "train.rowwise_adagrad": train.rowwise_adagrad(RATE),
    "train.adam": train.adam(RATE),
    "train.adamw": train.adamw(RATE, weight_decay=DECAY),
    "train.ftrl": train.ftrl(RATE, l1=DECAY, l2=0.0789),
}
OPTAX_RULES = {
    "optax.sgd": train.lazy(optax.sgd(RATE)),
    "optax.adagrad": train.lazy(optax.adagrad(RATE)),
    "optax.adam": train.lazy(optax.adam(RATE)),
    "optax.adamw": train.lazy(optax.adamw(RATE, weight_decay=DECAY)),
}


def _braces(items: Any) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def entry_of(name: str, optimizer: Any) -> str:
    """The `CommonRule` of what a step of this optimiser passes to the kernel."""
    table = jax.ShapeDtypeStruct((100, 24), np.float32)
    gradient = jsparse.IndexedSlices(np.ones((1, 24), np.float32), [0], table.shape)
    step = jax.jit(lambda *arguments: optimizer.apply(*arguments))
    with (
        mock.patch.object(native, "call_native", wraps=native.call_native) as call,
        jsparse.use_implementation("native"),
    ):
        traced = step.trace(gradient, jax.eval_shape(optimizer.init, table), table)
        traced.lower(lowering_platforms=("cpu",))
    (_, _, arrays, _, _, _, _, scalars, *_), attributes = call.call_args
    lines = [
        f"    // {name}",
        f"    {{{len(arrays)}, {len(scalars)}, {len(attributes['program']) // 5},",
        f"     {_braces(str(x.shape != table.shape).lower() for x in arrays)},",
        f"     {_braces(attributes['results'])}, {{",
    ]
    for op, *registers in attributes["program"].reshape(-1, 5):
        known = "Op::k" + Op(op).name.title().replace("_", "")
        lines.append(f"        {_braces([known, *registers])},")
    return "\n".join([*lines, "    }},"])


def main() -> None:
    entries = "\n".join(entry_of(*item) for item in (OWN_RULES | OPTAX_RULES).items())
    HEADER.write_text(
        "// Written by `scripts/specialise_rules.py`, from the rules' definitions in Python.\n"
        '#pragma once\n\n#include "row_update/rule.h"\n\nnamespace jsparse {\n\n'
        f"// clang-format off\nconstexpr CommonRule kCommonRules[] = {{\n{entries}\n}};\n"
        "// clang-format on\n\n}  // namespace jsparse\n",
        "utf-8",
    )


if __name__ == "__main__":
    main()

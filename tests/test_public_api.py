"""The promised surface. Lines of `public_api.txt` may gain optional arguments, but none may go.

After adding a name or an argument, run this file to write the list anew.
"""

import ast
import functools
import importlib
import inspect
import os
import re
from pathlib import Path

import pytest

import jsparse

LISTING = Path(__file__).with_name("public_api.txt")
MODULES = [
    "jsparse",
    "jsparse.graph",
    "jsparse.io",
    "jsparse.sets",
    "jsparse.tables",
    "jsparse.train",
    "jsparse.nnx",
    "jsparse.keras",
    "jsparse.lineax",
]
# The adapters, which need an import of their own, and what each adapts to.
FRAMEWORKS = {"jsparse.keras": "keras", "jsparse.lineax": "lineax", "jsparse.nnx": "flax.nnx"}
OPERATOR = re.compile(r"__(abs|call|getitem|len|neg|pow|r?(add|matmul|mul|sub|truediv))__")
# Only jsparse makes these, or they have their framework's constructor.
WITHOUT_CONSTRUCTOR = {
    "Changes",
    "CholeskyAnalysis",
    "Dense",
    "Explanation",
    "KeyState",
    "Linear",
    "MatmulPlan",
    "Model",
    "PreparedWeights",
    "QuantizedTable",
    "TableKeys",
    "Tables",
    "Unigrams",
}


def public_objects(module_name):
    if module_name in FRAMEWORKS:
        importlib.import_module(module_name)
    module = functools.reduce(getattr, module_name.split(".")[1:], jsparse)
    objects = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    return {name: x for name, x in objects.items() if not inspect.ismodule(x)}


def describe_call(function):
    """The signature without annotations, whose spelling depends on the versions of libraries."""
    parameters = inspect.signature(function).parameters.values()
    own = [x.replace(annotation=x.empty) for x in parameters if x.name not in ("self", "_cls")]
    return str(inspect.Signature(own))


def describe_class(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("jsparse")]
    constructor = cls.__new__ if issubclass(cls, tuple) else cls.__init__
    yield name + ("" if cls.__name__ in WITHOUT_CONSTRUCTOR else describe_call(constructor))
    for member in sorted({member for base in own for member in vars(base)}):
        is_hidden = member.startswith(("_", "tree_")) and not OPERATOR.fullmatch(member)
        is_hidden |= member in ("read_rows", "sum_rows", "update_rows")  # The private `Table`.
        value = inspect.getattr_static(cls, member)
        if not is_hidden and isinstance(value, property):
            yield f"{name}.{member}"
        elif not is_hidden and (inspect.isfunction(value) or isinstance(value, classmethod)):
            is_plain_operator = member.startswith("_") and member != "__call__"
            call = "" if is_plain_operator else describe_call(getattr(cls, member))
            yield f"{name}.{member}{call}"


def describe(module_name):
    for name, x in public_objects(module_name).items():
        yield from describe_class(name, x) if inspect.isclass(x) else [name + describe_call(x)]


@pytest.fixture(params=MODULES)
def module_name(request):
    if request.param in FRAMEWORKS:
        pytest.importorskip(FRAMEWORKS[request.param], exc_type=ImportError)
    return request.param


def test_signatures_are_the_listed_ones(module_name):
    sections = {
        x.split("\n")[0]: x.split("\n")[1:] for x in LISTING.read_text().strip().split("\n\n")
    }
    assert list(describe(module_name)) == sections[f"[{module_name}]"]


def test_every_function_has_an_example(module_name):
    functions = {k: x for k, x in public_objects(module_name).items() if not inspect.isclass(x)}
    assert [name for name, x in functions.items() if ">>>" not in x.__doc__] == []


def test_no_argument_is_typed_as_anything(module_name):
    """An alias such as `PyTree` at least tells the reader what is meant."""
    functions = [x for x in public_objects(module_name).values() if not inspect.isclass(x)]
    signatures = [ast.parse(inspect.getsource(inspect.unwrap(x))).body[0] for x in functions]
    untyped = [
        f"{function.name}({argument.arg})"
        for function in signatures
        for argument in (*function.args.args, *function.args.kwonlyargs)
        if re.search(r"\bAny\b", ast.unparse(argument.annotation))
    ]
    assert untyped == []


def test_every_op_is_exported():
    assert {*jsparse.ops.__all__, *jsparse.ops.linalg.__all__} <= set(jsparse.__all__)


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    LISTING.write_text("\n\n".join("\n".join([f"[{x}]", *describe(x)]) for x in MODULES) + "\n")

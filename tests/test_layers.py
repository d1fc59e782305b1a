"""Imports point down the layers that `docs/architecture.md` draws."""

import ast
from pathlib import Path

import pytest

import jsparse

PACKAGE = Path(jsparse.__file__).parent
LAYERS = [
    "__init__",
    "_released",
    "keras",
    "lineax",
    "nnx",
    "tables",
    "graph",
    "train",
    "io",
    "autodiff",
    "ops",
    "kernels",
    "_core",
]
FRAMEWORKS = {"equinox", "flax", "keras", "lineax", "tensorflow", "torch"}
ADAPTERS = {"keras", "lineax", "nnx"}


def imported_names(source):
    """The full name of everything that it imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # A relative import counts as one of the whole package.
            module = "jsparse.__init__" if node.level else node.module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(layer, name):
    root, part, *_ = (*name.split("."), "")
    if root == "jsparse":
        return LAYERS.index(part if part in LAYERS else "__init__") >= LAYERS.index(layer)
    return (root, part) != ("jax", "_src") and (root not in FRAMEWORKS or layer in ADAPTERS)


def forbidden_imports(layer, source):
    return [name for name in imported_names(source) if not is_allowed(layer, name)]


def test_imports_point_down():
    found = {
        path.relative_to(PACKAGE).as_posix(): names
        for path in PACKAGE.rglob("*.py")
        if (
            names := forbidden_imports(
                Path(path.relative_to(PACKAGE).parts[0]).stem, path.read_text("utf-8")
            )
        )
    }
    # Only type checkers run this one, which tells them of the names that `_released` attaches.
    assert all(x.startswith("jsparse.tables.") for x in found.pop("train/__init__.py"))
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "from jsparse.train.rules import adam",
        "from jsparse import io",
        "from jsparse import SparseTensor",
        "import jsparse",
        "def late():\n    import jsparse.autodiff",
        "from .. import train",
        "from flax import nnx",
        "from jax._src import core",
    ],
)
def test_the_check_sees_each_way_to_point_up(source):
    assert len(forbidden_imports("ops", source)) == 1

"""Imports optional packages when they are first needed."""

import importlib
from types import ModuleType

_DISTRIBUTIONS = {"google": "protobuf", "sklearn": "scikit-learn"}


def require(module: str) -> ModuleType:
    """The module, or an `ImportError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        root = module.partition(".")[0]
        requirement = root if root == "torch" else "'jsparse[io]'"
        raise ImportError(
            f"This needs the package {_DISTRIBUTIONS.get(root, root)}. Install it with "
            f"`pip install {requirement}`."
        ) from error

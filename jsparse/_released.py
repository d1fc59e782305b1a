"""Keeps released names where they were, whichever module defines them now.

A pickle names a class or a function by its module. So when one that is public, or part of a public
object, moves or gets another name, its old place must be listed here for good.
"""

import importlib
import pkgutil
import sys
from types import ModuleType

from jsparse import tables, train

# Modules that are gone, each with the one that took its place.
_MOVED_MODULES = {
    "tensor": "_core.tensor",
    "slices": "_core.slices",
    "kernels.pattern": "kernels.products.pattern",
    "ops.capacity": "ops.tensor.resizing",
    "ops.creation": "ops.tensor.creation",
    "ops.crosses": "ops.tensor.crosses",
    "ops.dense": "ops.tensor.dense",
    "ops.dense_products": "ops.linalg.dense_products",
    "ops.elementwise": "ops.tensor.elementwise",
    "ops.features": "ops.tensor.features",
    "ops.mapping": "ops.tensor.mapping",
    "ops.matmul": "ops.linalg.matmul",
    "ops.ordering": "ops.tensor.ordering",
    "ops.reductions": "ops.tensor.reductions",
    "ops.sampled_losses": "ops.sampling.losses",
    "ops.scatter": "ops.embedding.scatter",
    "ops.segments": "ops.embedding.segments",
    "ops.selection": "ops.tensor.selection",
    "ops.sets": "ops.tensor.sets",
    "ops.shapes": "ops.tensor.shapes",
    "ops.slicing": "ops.tensor.slicing",
    "ops.sparse_segments": "ops.embedding.sparse_segments",
    "ops.unigrams": "ops.sampling.unigrams",
    "train.collection": "tables.collection",
    "train.stacks": "tables.stacks",
}

# Names that went elsewhere than the rest of their module, each with its present place.
_MOVED_NAMES = {
    "kernels.backends.show_config": "kernels.shared.backends.show_config",
    "kernels.backends.use_implementation": "_core.implementation.use_implementation",
    "kernels.compress.Layout": "kernels.compress.kernel.CompressedRows",
    "kernels.linalg.panels.Panels": "kernels.cholesky.panels.Panels",
    "kernels.linalg.spgemm.Patterns": "kernels.spgemm.kernel.Patterns",
    "slices._refuse": "_core.seals._refuse",
    "train.sharding.all_reduce_gradients": "train.all_reduce_gradients",
    "train.sharding.init_table": "tables.init_table",
    "train.sharding.interleave": "tables.interleave",
    **{
        f"ops.embedding.{name}": f"ops.{name}"
        for name in ("embedding_lookup", "embedding_lookup_sparse", "safe_embedding_lookup_sparse")
    },
    **{
        f"ops.sampling.{name}": f"ops.{name}"
        for name in (
            "Candidates",
            "fixed_unigram_candidate_sampler",
            "learned_unigram_candidate_sampler",
            "log_uniform_candidate_sampler",
            "uniform_candidate_sampler",
        )
    },
}


def attach_old_names() -> None:
    for name in set(train.__all__).intersection(tables.__all__):
        setattr(train, name, getattr(tables, name))
    for old, new in _MOVED_MODULES.items():
        _register(f"jsparse.{old}", importlib.import_module(f"jsparse.{new}"))
    for old, new in _MOVED_NAMES.items():
        module, _, name = f"jsparse.{old}".rpartition(".")
        setattr(_module(module), name, pkgutil.resolve_name(f"jsparse.{new}"))


def _module(path: str) -> ModuleType:
    """The module of this name, which starts empty if it has no file."""
    if path not in sys.modules:
        _register(path, ModuleType(path))
    return sys.modules[path]


def _register(path: str, module: ModuleType) -> None:
    parent, _, name = path.rpartition(".")
    sys.modules[path] = module
    setattr(_module(parent), name, module)

"""What the tests and the docstrings' examples share."""

import gc
import os

import jax
import jax.numpy as jnp
import jaxlib
import pytest

import jsparse

pytest_plugins = ["pytester", "skips", "sweeps"]

os.environ["KERAS_BACKEND"] = "jax"

# Tracing makes so many objects that the collector's usual pace would take a twelfth of the time.
gc.set_threshold(50_000, 20)

jax.config.update("jax_num_cpu_devices", 8)
# The tests' time is mostly compilation, of programs that then run once on a few numbers.
jax.config.update("jax_disable_most_optimizations", True)
quick_flags = ["--xla_cpu_parallel_codegen_split_count=1"]
if jaxlib.__version__ == "0.10.2":  # Its older emitters compile sooner; later releases lack them.
    quick_flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(quick_flags))
# The tolerances are for true float32, and the tests' own products would run in less on a GPU.
# jsparse states the precision of its own, which `tests/lowering.py` checks without this setting.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def _names_in_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jsparse=jsparse)


@pytest.fixture(autouse=True)
def _folder_for_examples(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))

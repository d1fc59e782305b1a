"""What the tests and the docstrings' examples share."""

import doctest
import os

import jax
import jax.numpy as jnp
import jaxlib
import pytest

import jsparse

jax.config.update("jax_num_cpu_devices", 8)
# The tests' time is mostly compilation, of programs that then run once on a few numbers.
jax.config.update("jax_disable_most_optimizations", True)
if jaxlib.__version__ == "0.10.2":  # Its older emitters compile sooner; later releases lack them.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# The tolerances are for true float32, and the tests' own products would run in less on a GPU.
# jsparse states the precision of its own, which `tests/lowering.py` checks without this setting.
jax.config.update("jax_default_matmul_precision", "highest")

# What jsparse's extras install. A test that needs one that is missing is skipped.
_OPTIONAL = {
    "farmhash",
    "google",
    "google_crc32c",
    "matplotlib",
    "orbax",
    "pandas",
    "pyarrow",
    "sklearn",
    "tqdm",
}


def _missing_package(error):
    """The optional package for lack of which `error` was raised, if any."""
    if isinstance(error, ModuleNotFoundError) and error.name.partition(".")[0] in _OPTIONAL:
        return error.name
    if failures := getattr(error, "failures", None):  # Of a docstring's examples.
        error = failures[0]
    cause = error.exc_info[1] if isinstance(error, doctest.UnexpectedException) else error.__cause__
    return cause and _missing_package(cause)


def _skip_if_a_package_is_missing(report, call, node):
    if report.failed and call.excinfo and (package := _missing_package(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skip_if_a_package_is_missing(report, getattr(report, "call", None), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skip_if_a_package_is_missing((yield), call, item)


def pytest_ignore_collect(collection_path):
    """Flax may be missing, or lag behind the newest JAX."""
    if collection_path.name in ("nnx.py", "test_nnx.py"):
        try:
            import flax.nnx  # noqa: F401
        except ImportError:
            return True
    return None


@pytest.fixture(autouse=True)
def _names_in_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jsparse=jsparse)


@pytest.fixture(autouse=True)
def _folder_for_examples(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))

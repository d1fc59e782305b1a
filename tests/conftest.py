import math
import zlib

import jax
import numpy as np
import pytest

import jsparse
from jsparse.kernels.shared.backends import uses_native


@pytest.fixture(autouse=True)
def _no_implicit_promotion(request):
    """A test that mixes dtypes on purpose, or runs other libraries, is marked `promotes`."""
    if request.node.get_closest_marker("promotes"):
        yield
        return
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(autouse=True)
def _skip_meshes_too_large(monkeypatch):
    """The CPU is split into eight devices, but a machine's GPUs may be fewer."""
    make_mesh = jax.make_mesh

    def make_or_skip(shape, *args, **kwargs):
        if jax.default_backend() != "cpu" and math.prod(shape) > jax.device_count():
            pytest.skip(f"needs {math.prod(shape)} devices")
        return make_mesh(shape, *args, **kwargs)

    monkeypatch.setattr(jax, "make_mesh", make_or_skip)


@pytest.fixture(params=["xla", "native"])
def implementation(request, monkeypatch):
    """Runs a test on each back end. None is native, but lets a rule fall back on XLA."""
    if request.param is None:
        monkeypatch.delenv("JSPARSE_IMPLEMENTATION", raising=False)
    try:
        uses_native("cuda" if jax.default_backend() == "gpu" else "cpu", request.param)
    except RuntimeError as error:
        pytest.skip(str(error))
    with jsparse.use_implementation(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that each test has its own numbers on every run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import jaxlib
import pytest

import jsparse
from jsparse.kernels.shared import versions

ROOT = Path(__file__).parents[3]
PACKAGE = Path(jsparse.__file__).parent
# Prints a digest of a training step and of products, at sizes that several threads share.
STEP = """
import hashlib, jax, numpy as np, jsparse
rng = np.random.default_rng(0)
bags = jsparse.SparseTensor.from_padded(rng.zipf(1.2, (4000, 32)).clip(0, 5000) - 2)
params = [rng.standard_normal((5000, width), np.float32) for width in (1, 50)]
opt = jsparse.train.adam(0.1)
def loss(params):
    return sum(jax.numpy.sin(jsparse.embedding_lookup_sparse(x, bags)).sum() for x in params)
new = jax.jit(lambda x: opt.apply(jsparse.grad(loss)(x), opt.init(x), x)[1].slots["mu"])(params)
places = np.stack([rng.zipf(1.2, 200_000).clip(0, 5000) - 1, rng.integers(0, 5000, 200_000)], 1)
a = jsparse.SparseTensor(places, rng.standard_normal(200_000, np.float32), (5000, 5000))
@jax.jit
def products(a, prepared, x):
    out, pullback = jax.vjp(lambda values, x: prepared.with_values(values) @ x, prepared.values, x)
    return a @ x, a @ x[:, :8], out, *pullback(out), jsparse.reduce_sum(prepared, 1)
def messages(x, a):
    x = jsparse.sparse_dense_matmul(a, x, reduce="max").reshape(5000, 5, 10)
    scores = jsparse.graph.additive_scores(a, x[:, :, 0], x[:, :, 1])
    return jsparse.graph.attend(a, scores, x)
@jax.jit
def of_messages(x, a):
    out, pullback = jax.vjp(lambda x: messages(x, a), x)
    return out, *pullback(out)
results = [*new, *products(a, jsparse.prepare(a), params[1]), *of_messages(params[1], a)]
print(hashlib.sha256(np.concatenate([np.ravel(x) for x in results])).hexdigest())
"""


def run_python(program, *options, root=PACKAGE.parent, **variables):
    """In a fresh process on the CPU, which imports jsparse from `root`."""
    environment = {**os.environ, "JSPARSE_IMPLEMENTATION": "", "JAX_PLATFORMS": "cpu", **variables}
    command = [sys.executable, *options, "-c", program]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_the_choice_decides_what_is_lowered(implementation):
    lowered = jax.jit(lambda x: jsparse.segment_sum(x, [0, 0], 1)).lower(jnp.ones((2, 8)))
    assert ("@jsparse_" in lowered.as_text()) == (implementation == "native")


def test_an_op_overrides_the_context(implementation):
    def total(x):
        return jsparse.segment_sum(x, [0, 0], 1, implementation="xla")

    assert "@jsparse_" not in jax.jit(total).lower(jnp.ones((2, 8))).as_text()


def test_unknown_choice():
    with pytest.raises(ValueError, match="'cuda', but must be 'xla', 'native' or 'pallas'"):
        jsparse.segment_sum([1.0], [0], implementation="cuda")


def test_native_explains_why_it_cannot_run_on_a_tpu():
    total = jax.jit(lambda x: jsparse.segment_sum(x, [0, 0], 1, implementation="native"))
    with pytest.raises(RuntimeError, match="only for CPUs and NVIDIA GPUs"):
        jax.export.export(total, platforms=["tpu"])(jnp.ones(2))


def test_exported_model_serves_without_native_kernels():
    def serve(table, ids):
        return jsparse.embedding_lookup_sparse(table, jsparse.SparseTensor.from_padded(ids))

    arguments = (jnp.array([1.0, 2.0, 4.0]), jnp.array([[0, 2], [1, -1]]))
    with jsparse.use_implementation("xla"):
        exported = jax.export.export(jax.jit(serve), platforms=["cpu", "cuda", "tpu"])(*arguments)
    assert "custom_call @jsparse" not in exported.mlir_module()
    assert exported.call(*arguments).tolist() == [2.5, 2.0]


def test_import_starts_no_back_end_and_the_variable_chooses():
    program = (
        "import jax, jsparse; jax.config.update('jax_num_cpu_devices', 3); jsparse.show_config()"
    )
    output = run_python(program, JSPARSE_IMPLEMENTATION="xla").stdout
    assert "on 3 x cpu" in output and "cpu kernels: XLA (it was asked for)" in output


def test_config_names_a_plugin_of_another_version(tmp_path, monkeypatch, capsys):
    def report(**versions):
        for name, version in versions.items():
            folder = tmp_path / version / f"{name}-{version}.dist-info"
            folder.mkdir(parents=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            monkeypatch.syspath_prepend(folder.parent)
        jsparse.show_config()
        return capsys.readouterr().out

    old = report(libtpu="0.0.1", jax_cuda12_plugin="0.7.2")
    assert "libtpu is 0.0.1, but" in old and f"'jax[tpu]=={jax.__version__}'" in old
    assert f"jax-cuda12-plugin is 0.7.2, but this JAX needs {jaxlib.__version__}" in old
    needed = re.search(r"libtpu is 0.0.1, but this JAX needs ([\d.]+)\.\*", old)[1]
    assert "needs" not in report(libtpu=needed, jax_cuda12_plugin=jaxlib.__version__)


def test_without_compiled_kernels_it_works_and_says_so_once(tmp_path):
    leave_out = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(PACKAGE, tmp_path / "jsparse", ignore=leave_out)
    program = (
        "import jsparse; print(jsparse.segment_sum([1.0, 2.0], [0, 0]));"
        "jsparse.segment_mean([1.0], [0]); jsparse.segment_sum([1.0], [0], implementation='native')"
    )
    # -S keeps an editable install from finding the kernels elsewhere.
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    result = run_python(program, "-S", "-Walways", root=tmp_path, PYTHONPATH=paths)
    assert result.stdout == "[3.]\n"
    assert result.stderr.count("RuntimeWarning: jsparse is on its slower XLA path") == 1
    assert "cannot run here: the cpu kernels were not built" in result.stderr


NEWER_JAXLIB = """
import jax, jaxlib
from unittest import mock
jaxlib.__version__ = "9.0.0"
with mock.patch("jax.ffi.register_ffi_target", side_effect=RuntimeError("refused")) as register:
    import jsparse
    from jsparse.kernels.shared import backends
    jax.config.update("jax_num_cpu_devices", 1)  # This raises once a back end has started.
    total = jsparse.segment_sum([1.0, 2.0], [0, 0])
    print(backends.uses_native("cuda", None), total, register.called)
    with jsparse.use_implementation("native"):
        print(backends.describe_kernels("cpu"))
backends._why_xla_cannot_call.cache_clear()
print(jsparse.segment_sum([1.0, 2.0], [0, 0], implementation="native"))
"""


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
def test_a_newer_jaxlib_gets_no_handler_unless_it_is_forced(implementation):
    result = run_python(NEWER_JAXLIB, "-Walways")
    by_default, refused, forced = result.stdout.splitlines()
    assert by_default == "False [3.] False" and forced == "[3.]"
    assert refused.startswith("XLA (the cpu kernels do not load (refused)")
    (warning,) = re.findall("RuntimeWarning: .*but this is 9.0.0.*", result.stderr)
    assert "JSPARSE_IMPLEMENTATION=native" in warning


@pytest.mark.parametrize(
    ("built_for", "installed", "advice"),
    [
        ("0.10.2", "0.10.2", None),
        ("0.10.2", "0.12.0.1", None),
        ("0.10.2", "0.13.0.dev20270101", "'jax>=0.10.2,<0.13'`. Or upgrade jsparse"),
        ("0.12.2", "0.12.1", "'jax>=0.12.2,<0.13'`. Or reinstall"),
        ("0.14.1", "0.14.10", None),
        ("0.14.1", "1.0.0", "'jax>=0.14.1,<0.15'`. Or upgrade jsparse"),
    ],
)
def test_the_range_of_jaxlibs_follows_the_build(built_for, installed, advice, monkeypatch):
    monkeypatch.setattr(versions, "NEWEST_JAXLIB", (0, 12))
    monkeypatch.setattr(jaxlib, "__version__", installed)
    reason = versions.why_jaxlib_is_out_of_range(built_for)
    assert advice in reason if advice else reason is None


def test_the_manual_states_the_range():
    (oldest,) = re.findall(r"jaxlib==([\d.]+)", (ROOT / "pyproject.toml").read_text("utf-8"))
    stated = "jaxlib {} to {}.{}.x".format(oldest, *versions.NEWEST_JAXLIB)
    assert stated in (ROOT / "docs" / "install.md").read_text("utf-8")


@pytest.mark.parametrize(("driver", "is_too_old"), [(12080, True), (13000, False), (0, False)])
def test_a_driver_must_be_of_the_toolkits_major_version(driver, is_too_old, monkeypatch):
    libcuda = mock.Mock(cuDriverGetVersion=lambda version: version.__setitem__(0, driver))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: libcuda)
    assert bool(versions.why_driver_is_too_old("CUDA 13.1")) == is_too_old


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_same_bits_for_any_number_of_threads():
    one = run_python("import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})" + STEP)
    many = run_python(STEP, XLA_FLAGS="--xla_force_host_platform_device_count=7")
    assert len(one.stdout) == 65, one.stderr
    assert one.stdout == many.stdout

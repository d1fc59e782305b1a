"""The notebook's install cell, in environments that hold real wheels of JAX's CUDA plugin."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CELLS = json.loads((ROOT / "examples" / "colab.ipynb").read_text("utf-8"))["cells"]
(INSTALL,) = ("".join(x["source"]) for x in CELLS if "install" in x["metadata"].get("tags", []))
PACKAGES = ["jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda12-pjrt"]
TOO_OLD, NEW_ENOUGH = "0.7.2", "0.10.2"

pytestmark = [
    pytest.mark.downloads,
    pytest.mark.skipif(sys.platform != "linux", reason="the CUDA plugin is for Linux"),
]


class Runtime:
    """A virtual environment in the place of Colab's."""

    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self.folder = folder
        self.pip("install", "packaging")
        self.pip("wheel", "--no-deps", "-Cwheel.cmake=false", "--wheel-dir", folder, ROOT)
        (self.wheel,) = folder.glob("jsparse-*.whl")

    def python(self, *arguments):
        path = os.pathsep.join([str(self.folder / "bin"), os.environ["PATH"]])
        variables = {"PATH": path, "PYTHONPATH": "", "JAX_PLATFORMS": "", "PIP_NO_COMPILE": "0"}
        command = [self.folder / "bin" / "python", *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=os.environ | variables, capture_output=True, text=True
        )

    def pip(self, *arguments):
        result = self.python("-m", "pip", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def start_with(self, version):
        self.pip("uninstall", "--yes", "jsparse", "optax")
        self.pip("install", *(f"{name}=={version}" for name in PACKAGES))

    def run_cell(self):
        return self.python("-c", f"SOURCE = {str(self.wheel)!r}\n{INSTALL}")

    def versions(self):
        listed = json.loads(self.pip("list", "--format=json"))
        return [x["version"] for x in listed if x["name"].replace("_", "-") in PACKAGES]

    def config(self):
        return self.python("-c", "import jsparse; jsparse.show_config()").stdout


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return Runtime(tmp_path_factory.mktemp("runtime"))


def test_an_old_jax_is_upgraded_with_its_plugin(runtime):
    runtime.start_with(TOO_OLD)
    result = runtime.run_cell()
    assert result.returncode == 0, result.stderr
    versions = runtime.versions()
    assert versions == [versions[0]] * 4 and versions[0] != TOO_OLD
    assert runtime.config().startswith(f"jax {versions[0]} on")


def test_a_sufficient_jax_is_left_alone(runtime):
    runtime.start_with(NEW_ENOUGH)
    result = runtime.run_cell()
    assert result.returncode == 0, result.stderr
    assert runtime.versions() == [NEW_ENOUGH] * 4
    assert runtime.config().startswith(f"jax {NEW_ENOUGH} on")


def test_it_stops_and_says_why_when_jax_does_not_use_the_gpu(runtime):
    runtime.start_with(NEW_ENOUGH)
    runtime.pip("install", f"jax-cuda12-plugin=={TOO_OLD}")
    lists_a_gpu = runtime.folder / "bin" / "nvidia-smi"
    lists_a_gpu.write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'\n")
    lists_a_gpu.chmod(0o755)
    message = runtime.run_cell().stderr
    lists_a_gpu.unlink()
    assert "This machine has a GPU, but JAX does not use it" in message
    assert f"jax-cuda12-plugin is {TOO_OLD}, but this JAX needs {NEW_ENOUGH}" in message


def test_the_cell_asks_for_the_jax_that_jsparse_needs():
    assert f'OLDEST_JAX = Version("{NEW_ENOUGH}")' in INSTALL
    assert f'"jax>={NEW_ENOUGH}"' in (ROOT / "pyproject.toml").read_text("utf-8")

import os
import subprocess
import sys
from pathlib import Path

import pytest

FILES = {
    "flax.py": "from os import too_new",
    "test_broken.py": "import flax",
    "test_marked.py": "import pytest\n@pytest.mark.skip(reason='needs a GPU')\ndef test(): pass",
    "test_missing.py": "def test(): raise ModuleNotFoundError(name='pyarrow')",
}


def run_pytest(folder, *options):
    for name, text in FILES.items():
        (folder / name).write_text(text)
    variables = {"PYTHONPATH": f"{Path(__file__).parent}{os.pathsep}{folder}", "PYTEST_ADDOPTS": ""}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-p", "skips", "-rs", *options]
    command.append("--continue-on-collection-errors")
    return subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )


def test_a_package_that_is_missing_or_broken_is_a_skip_with_its_reason(tmp_path):
    result = run_pytest(tmp_path)
    assert result.returncode == 0 and "3 skipped" in result.stdout
    assert "needs pyarrow" in result.stdout
    assert "needs flax, which fails to import: cannot import name 'too_new'" in result.stdout


@pytest.mark.parametrize(
    ("expected", "unexpected"),
    [("flax|pyarrow", "a GPU"), ("GPU|pyarrow", "flax"), ("GPU|flax", "pyarrow")],
)
def test_an_unexpected_skip_fails(tmp_path, expected, unexpected):
    result = run_pytest(tmp_path, f"--expected-skips={expected}")
    assert result.returncode == 1 and "2 skipped" in result.stdout
    assert f"needs {unexpected}" in result.stdout.split("An unexpected skip")[1].split("\n")[0]

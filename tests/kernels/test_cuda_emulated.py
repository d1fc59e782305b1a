"""Runs `test_cuda.py` without a GPU: the CUDA sources, compiled for the CPU with sanitizers.

`emulator/` stands in for CUDA's threads, barriers, shuffles and shared memory.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

HERE = Path(__file__).parent
EMULATOR = HERE / "emulator"
FLAGS = "-std=c++17 -g1 -shared -fPIC -fsanitize=address,alignment,bounds -fno-sanitize-recover=all"


def compiler_library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.slow
def test_cuda_kernels_pass_their_tests_on_the_cpu(tmp_path):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++")
    # The sanitizer must find the C++ runtime already loaded, or it stops at the first exception.
    preloaded = [compiler_library(name) for name in ("libasan.so", "libstdc++.so")]
    if not Path(preloaded[0]).is_absolute():
        pytest.skip("needs g++'s AddressSanitizer")
    library = tmp_path / "emulated.so"
    includes = [
        "-I",
        EMULATOR,
        "-I",
        HERE.parent.parent / "csrc",
        "-isystem",
        jax.ffi.include_dir(),
    ]
    command = ["g++", *FLAGS.split(), *includes, EMULATOR / "library.cc", "-o", library]
    subprocess.run(command, check=True)

    variables = {
        "JSPARSE_EMULATED_CUDA": str(library),
        "JAX_PLATFORMS": "cpu",
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=0",
        "PYTHONPATH": os.pathsep.join(map(str, [EMULATOR, HERE.parent.parent, *sys.path])),
    }
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "cuda_on_cpu", "-k", "not large"]
    command.append(HERE / "test_cuda.py")
    tests = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert tests.returncode == 0, tests.stdout + tests.stderr
    assert re.search(r"^\d+ passed", tests.stdout, re.MULTILINE) and "skipped" not in tests.stdout

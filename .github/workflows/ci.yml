name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # This gets the oldest JAX.
      - name: Install nvcc, with which .ci/run compiles the CUDA kernels and runs `make h100`
        run: |
          pip install --upgrade pip
          pip install --target "$RUNNER_TEMP/cuda" --group nvcc
          echo "$RUNNER_TEMP/cuda/nvidia/cu13/bin" >>"$GITHUB_PATH"
      - run: .ci/run

  newest-jax:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: scripts/check_newest_jax.sh python

  clang:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y clang
      - run: make install-test
      - run: scripts/check_build.sh clang

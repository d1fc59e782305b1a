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
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"] # These get the oldest and the newest JAX.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
        env: # Flax can lag behind the newest JAX.
          ALSO_SKIPPED: ${{ matrix.python == '3.13' && 'flax' || '' }}
      - run: scripts/check_installs.sh python

  compilers:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y clang g++-aarch64-linux-gnu
      - run: make lint
      - run: scripts/check_build.sh clang
      - run: scripts/check_build.sh arm

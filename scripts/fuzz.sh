#!/usr/bin/env bash
# Fuzzes the readers of files, with their C++ under AddressSanitizer and UBSan and a cap on memory.
# The arguments are those of tests/io/fuzzing.py, such as `--seconds 60 --seed 1 example archive`.
# Run `make test` first: this uses its environment, or the Python that $PYTHON names.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

c++ -std=c++17 -shared -fPIC -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all \
  -Icsrc csrc/tf_example/example_lists.cc csrc/fingerprint/strings.cc -o "$build/loops.so"
# Python's own leaks are not ours. Its pools would hide the ends of small buffers.
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:max_allocation_size_mb=512:hard_rss_limit_mb=2048 \
  PYTHONMALLOC=malloc OMP_NUM_THREADS=1 \
  "$python" tests/io/fuzzing.py --library "$build/loops.so" "$@"

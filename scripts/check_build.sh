#!/usr/bin/env bash
# Builds the CPU kernels in another way, and runs their tests on that build.
#   sanitized  with AddressSanitizer and UBSan, for each instruction set
#   clang      with clang++
#   arm        for 64-bit Arm, under emulation; needs Debian's g++-aarch64-linux-gnu, qemu-user and
#              mmdebstrap
# Run `make test` first: this uses its environment, or the Python that $PYTHON names.
set -euo pipefail
cd "$(dirname "$0")/.."
kind=${1:?usage: scripts/check_build.sh sanitized|clang|arm}
python=${PYTHON:-$PWD/.venv/bin/python}
build=$PWD/build/$kind

case $kind in
  sanitized) options=(-DJSPARSE_SANITIZE=ON) ;;
  clang) options=(-DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=clang++) ;;
  arm) options=(-DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64) ;;
  *) echo "There is no build '$kind'." >&2; exit 2 ;;
esac
cmake -S . -B "$build" -DJSPARSE_CUDA=OFF -DPython_EXECUTABLE="$python" "${options[@]}"
cmake --build "$build" --parallel "$(nproc)"

# A copy of the package around this build. -S keeps an editable install from taking its place.
rm -rf "$build/copy" && mkdir "$build/copy"
cp -r csrc jsparse scripts tests conftest.py pyproject.toml "$build/copy"
cmake --install "$build" --prefix "$build/copy"
cd "$build/copy"
export JSPARSE_IMPLEMENTATION=native

if [[ $kind == arm ]]; then
  root=$build/debian
  [[ -d $root ]] ||
    mmdebstrap --variant=extract --architectures=arm64 --include=python3,libstdc++6 bookworm "$root"
  [[ -d $build/packages ]] ||
    "$python" -m pip install --quiet --no-compile --target "$build/packages" --only-binary :all: \
      --python-version 3.11 --platform=manylinux{2014,_2_27,_2_28}_aarch64 \
      jax optax pytest google-crc32c protobuf pyarrow
  # The default processor has SVE and signed pointers, which are slow to emulate.
  PYTHONHOME=$root/usr PYTHONPATH=$build/packages exec qemu-aarch64 -cpu neoverse-n1 -L "$root" \
    "$root/usr/bin/python3" -m pytest -q --expected-skips='^$' @tests/native_kernels.args
fi

PYTHONPATH=$("$python" -c 'import site; print(*site.getsitepackages(), sep=":")')
export PYTHONPATH
if [[ $kind == sanitized ]]; then
  # Python's own leaks are not ours. The sanitizer must find C++'s runtime before jaxlib throws.
  LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
  # XLA's compiler allocates all the time, so a stack for each allocation is left to a second look.
  export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:${ASAN_OPTIONS:-}
fi

run_tests() { "$python" -S -m pytest -q --capture=sys -k 'not (xla or pallas or cuda or backends)' "$@"; }
linalg=(tests/ops/linalg/test_{dense_products,messages}.py)
run_tests tests/kernels tests/graph "${linalg[@]}" tests/tables/test_key_index.py \
  tests/io/test_{example,strings}.py &
widest=$!
# Only these kernels have loops that are compiled for each instruction set.
for isa in avx2 baseline; do
  JSPARSE_CPU_ISA=$isa run_tests tests/kernels/{pool,products,quantized,row_update,test_linalg.py} \
    tests/graph/test_{attention,scores}.py "${linalg[@]}"
done
wait $widest

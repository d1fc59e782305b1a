#!/usr/bin/env bash
set -uo pipefail
cd "$(dirname "$0")/.." || exit

usage() {
  cat <<'END'
Builds, tests and measures the CUDA kernels on this machine's GPU.

usage: scripts/gpu_check.sh STAGE[,STAGE...] [COMMAND...]

  build      compile the kernels for this card, into the checkout; the other stages need it
  kernels    the CUDA kernels' own tests, launched directly and then in CUDA graphs
  native     the test suite, on the CUDA kernels
  xla        the test suite, on the XLA kernels
  command    COMMAND, such as a conformance run, on the CUDA and then on the XLA kernels
  sanitizer  tests/kernels under compute-sanitizer
  steps      the table of training steps
  matmul     the table of sparse products
  all        all of these; `command` only if there is one

It installs nothing. $PYTHON (python3) needs JAX for CUDA, optax, pytest, pytest-xdist and, for the
tables, PyTorch for CUDA. cmake, nvcc and compute-sanitizer must be on the PATH. $SHRINK (1) divides
the tables' sizes, for a card with less than 80 GB.
END
}

python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
# Without this, JAX would quietly use the CPU if it could not use the GPU.
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu}
# Several test processes share the card, and their tolerances assume true float32 products.
export XLA_PYTHON_CLIENT_PREALLOCATE=false JAX_DEFAULT_MATMUL_PRECISION=highest

run_tests() {
  "$python" -m pytest -q --tb=short --continue-on-collection-errors \
    --ignore tests/kernels/test_cuda_emulated.py "$@"
}

stage_build() {
  local capability
  capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader --id=0) || return
  cmake -S . -B build/gpu -DCMAKE_BUILD_TYPE=Release -DJSPARSE_NVCC_FLAGS=-lineinfo \
    -DPython_EXECUTABLE="$(command -v "$python")" -DJSPARSE_CUDA_ARCHITECTURES="${capability/./}" &&
    cmake --build build/gpu --parallel &&
    cp build/gpu/jsparse/kernels/{cpu/libjsparse_cpu,cuda/libjsparse_cuda}.so jsparse/kernels/ &&
    JSPARSE_IMPLEMENTATION=native "$python" -c \
      'import jsparse; jsparse.show_config(); assert jsparse.segment_sum([1.0, 2.0], [0, 0]) == 3'
}

stage_kernels() {
  XLA_FLAGS=--xla_gpu_enable_command_buffer= run_tests tests/kernels/test_cuda.py &&
    XLA_FLAGS=--xla_gpu_graph_min_graph_size=1 run_tests tests/kernels/test_cuda.py
}

stage_native() { JSPARSE_IMPLEMENTATION=native run_tests -n auto --maxprocesses 12; }
stage_xla() { JSPARSE_IMPLEMENTATION=xla run_tests -n auto --maxprocesses 12; }

stage_command() {
  (($#)) || { echo "The stage 'command' needs a command after the stages."; return 1; }
  local status=0
  JSPARSE_IMPLEMENTATION=native "$@" || status=1
  JSPARSE_IMPLEMENTATION=xla "$@" || status=1
  return $status
}

stage_sanitizer() {
  # XLA's usual allocator cuts buffers out of one large block, in which an overrun goes unseen.
  local -x XLA_PYTHON_CLIENT_ALLOCATOR=platform XLA_FLAGS=--xla_gpu_enable_command_buffer=
  local tool tests status=0
  for tool in memcheck racecheck synccheck; do
    [[ $tool == memcheck ]] && tests=tests/kernels || tests=tests/kernels/test_cuda.py
    compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
      "$python" -m pytest -q --tb=short -k 'not xla and not emulated' $tests || status=1
  done
  return $status
}

measure() {
  XLA_PYTHON_CLIENT_PREALLOCATE=true XLA_PYTHON_CLIENT_MEM_FRACTION=0.7 \
    "$python" -m benchmarks.gpu --shrink "${SHRINK:-1}" --only "$1"
}

stage_steps() { measure step; }
stage_matmul() { measure matmul; }

case ${1:-} in
  '') usage >&2; exit 2 ;;
  -h | --help) usage; exit ;;
  all) stages=(build kernels native xla ${2:+command} sanitizer steps matmul) ;;
  *) IFS=, read -ra stages <<<"$1" ;;
esac
shift
for stage in "${stages[@]}"; do
  declare -F "stage_$stage" >/dev/null || { echo "There is no stage '$stage'."; usage; exit 2; } >&2
done

failed=()
for stage in "${stages[@]}"; do
  echo "== $stage, at $SECONDS s"
  "stage_$stage" "$@" && continue
  failed+=("$stage")
  [[ $stage == build ]] && break
done
echo "== done after $SECONDS s; failed: ${failed[*]:-none}"
((${#failed[@]} == 0))

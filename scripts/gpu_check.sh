#!/usr/bin/env bash
set -uo pipefail
cd "$(dirname "$0")/.." || exit

usage() {
  cat <<'END'
Builds, tests and measures the CUDA kernels on this machine's GPU.

usage: scripts/gpu_check.sh STAGE[,STAGE...] [COMMAND...]

  quick      build, kernels and steps, in under five minutes
  build      compile the kernels for this card, into the checkout; the other stages need it
  kernels    the CUDA kernels against NumPy and XLA, launched directly and then in CUDA graphs
  steps      the table of training steps
  matmul     the table of sparse products
  native     the test suite, on the CUDA kernels
  xla        the test suite, on the XLA kernels
  command    COMMAND, such as a conformance run, on the CUDA and then on the XLA kernels
  sanitizer  the CUDA kernels' tests under compute-sanitizer
  all        all of these in this order; `command` only if there is one

It installs nothing. $PYTHON (python3) needs JAX for CUDA, optax, cmeel-eigen, pytest, pytest-xdist
and, for the tables, PyTorch for CUDA. Tests that need other packages are skipped without them. g++,
cmake, nvcc and compute-sanitizer must be on the PATH. $SHRINK (1) divides the tables' sizes, for a
card with less than 80 GB.

DEVICE=cpu rehearses every stage without a GPU, with JAX and PyTorch for the CPU and small tables.
The CUDA kernels are then compiled, but run only in their emulation, under AddressSanitizer.
END
}

python=${PYTHON:-python3}
device=${DEVICE:-cuda}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
# Without this, JAX would quietly use the CPU if it could not use the GPU.
[[ $device == cpu ]] && export JAX_PLATFORMS=cpu || export JAX_PLATFORMS=cuda,cpu
# Several test processes share the card.
export XLA_PYTHON_CLIENT_PREALLOCATE=false

# Prints what a stage needs and this machine lacks.
lacks() {
  local tools=() modules=(jax optax)
  case $1 in
    build) tools=(g++ cmake nvcc) modules+=(cmeel) ;;
    steps | matmul) modules+=(torch) ;;
    kernels | native | xla) modules+=(pytest xdist) ;;
    sanitizer) modules+=(pytest) && [[ $device == cuda ]] && tools=(compute-sanitizer) ;;
  esac
  for tool in "${tools[@]}"; do command -v "$tool" >/dev/null || echo "$tool"; done
  "$python" - "${modules[@]}" <<'END' || echo "$python"
import importlib.util, sys
packages = {"cmeel": "cmeel-eigen", "xdist": "pytest-xdist"}
for module in sys.argv[1:]:
    if not importlib.util.find_spec(module):
        print(packages.get(module, module))
END
}

run_tests() { "$python" -m pytest -q --tb=short -n auto --maxprocesses 12 --dist worksteal "$@"; }

stage_build() {
  local capability=9.0
  if [[ $device == cuda ]]; then
    capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader --id=0) || return
  fi
  cmake -S . -B build/gpu -DCMAKE_BUILD_TYPE=Release -DJSPARSE_NVCC_FLAGS=-lineinfo \
    -DPython_EXECUTABLE="$(command -v "$python")" -DJSPARSE_CUDA_ARCHITECTURES="${capability/./}" &&
    cmake --build build/gpu --parallel "$(nproc)" &&
    cmake --install build/gpu --prefix "$PWD" &&
    JSPARSE_IMPLEMENTATION=native "$python" -c \
      'import jsparse; jsparse.show_config(); assert jsparse.segment_sum([1.0, 2.0], [0, 0]) == 3'
}

stage_kernels() {
  [[ $device == cpu ]] && { run_tests tests/kernels/test_cuda_emulated.py; return; }
  XLA_FLAGS=--xla_gpu_enable_command_buffer= run_tests tests/kernels/test_cuda.py &&
    XLA_FLAGS=--xla_gpu_graph_min_graph_size=1 run_tests tests/kernels/test_cuda.py
}

run_suite() {
  if [[ $device == cuda ]]; then # Compiling is most of the time, so the processes share the results.
    local -x JAX_COMPILATION_CACHE_DIR=$PWD/build/gpu/cache XLA_FLAGS=--xla_gpu_autotune_level=0
    local -x JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
  fi
  # These two stand in for a GPU.
  run_tests --ignore tests/kernels/test_cuda_emulated.py --ignore tests/test_h100.py
}
stage_native() { JSPARSE_IMPLEMENTATION=native run_suite; }
stage_xla() { JSPARSE_IMPLEMENTATION=xla run_suite; }

stage_command() {
  (($#)) || { echo "The stage 'command' needs a command after the stages."; return 1; }
  local status=0
  JSPARSE_IMPLEMENTATION=native "$@" || status=1
  JSPARSE_IMPLEMENTATION=xla "$@" || status=1
  return $status
}

stage_sanitizer() {
  [[ $device == cpu ]] && { stage_kernels; return; }
  # XLA's usual allocator cuts buffers out of one large block, in which an overrun goes unseen.
  local -x XLA_PYTHON_CLIENT_ALLOCATOR=platform XLA_FLAGS=--xla_gpu_enable_command_buffer=
  local tool runs=() status=0
  for tool in memcheck racecheck synccheck; do
    compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
      --kernel-name kns=jsparse "$python" -m pytest -q --tb=short -k 'not large' \
      tests/kernels/test_cuda.py 2>&1 | sed "s/^/$tool: /" &
    runs+=($!)
  done
  for run in "${runs[@]}"; do wait "$run" || status=1; done
  return $status
}

measure() {
  local shrink=1
  [[ $device == cpu ]] && shrink=1000
  XLA_PYTHON_CLIENT_PREALLOCATE=true XLA_PYTHON_CLIENT_MEM_FRACTION=0.7 \
    "$python" -m benchmarks.gpu --shrink "${SHRINK:-$shrink}" --only "$1"
}

stage_steps() { measure step; }
stage_matmul() { measure matmul; }

case ${1:-} in
  '') usage >&2; exit 2 ;;
  -h | --help) usage; exit ;;
esac
names=${1/all/quick,matmul,native,xla,${2:+command,}sanitizer}
IFS=, read -ra stages <<<"${names/quick/build,kernels,steps}"
shift
for stage in "${stages[@]}"; do
  declare -F "stage_$stage" >/dev/null || { echo "There is no stage '$stage'."; usage; exit 2; } >&2
  missing=$(lacks "$stage" | xargs)
  [[ -z $missing ]] || { echo "The stage '$stage' needs: $missing" >&2; exit 2; }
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

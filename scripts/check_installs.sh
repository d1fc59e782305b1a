#!/usr/bin/env bash
# Installs the last commit in every supported way, outside the checkout, and runs the demo there.
# usage: scripts/check_installs.sh WHEEL PYTHON...
# The wheel comes from cibuildwheel or from scripts/build_wheel.sh.
set -euo pipefail
: "${2:?usage: scripts/check_installs.sh WHEEL PYTHON...}"
checkout=$(cd "$(dirname "$0")/.." && pwd)
wheel=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
cd "$work"

git clone --quiet "$checkout" source
"$2" -m venv tools
tools/bin/pip install --quiet --no-compile build uv
tools/bin/python -m build --sdist --outdir dist source >build.log

# No extra may need a compiler where the wheels go, so the versions that a user gets must all have
# wheels. pip cannot check that, since it reads every marker as for this machine.
export MACOSX_DEPLOYMENT_TARGET=12.0
resolve() { tools/bin/uv pip compile --quiet --python-platform "$platform" --python-version "$version" "$@" -; }
for platform in x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin; do
  for version in 3.11 3.12 3.13 3.14; do
    tools/bin/python source/scripts/list_requirements.py all | resolve | resolve --only-binary :all: >resolved.txt
  done
  echo "$platform: the extras are all wheels"
done

declare -A sources=(
  [wheel]="file://$wheel"
  [archive]="file://$(echo "$work"/dist/*.tar.gz)"
  [git]="git+file://localhost$work/source"
)

# check SOURCE KERNELS [PIP OPTION...]: the demo must say that it ran on those kernels.
check() {
  environment/bin/pip install --quiet --no-compile --no-cache-dir "${@:3}" "jsparse[examples] @ ${sources[$1]}"
  environment/bin/python source/examples/movielens.py >demo.log 2>errors.log || { cat errors.log; exit 1; }
  grep -q "cpu kernels: $2" demo.log || { cat demo.log errors.log; exit 1; }
  echo "$(environment/bin/python --version), $1, $(grep -oE '^jax [0-9.]+|kernels: \w+|RMSE [0-9.]+' demo.log | xargs)"
  environment/bin/pip uninstall --quiet --yes jsparse
}

for python in "${@:2}"; do
  "$python" -m venv --clear environment
  CC=/no/such/compiler CXX=/no/such/compiler check wheel native --only-binary :all:
  CXX=/no/such/compiler check git XLA
  check archive native --config-settings cmake.define.JSPARSE_CUDA=OFF
done

#!/usr/bin/env bash
# Installs the last commit in every supported way, each into a fresh environment outside the
# checkout, and runs the demo there.
# usage: scripts/check_installs.sh PYTHON...
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
cd "$work"

git clone --quiet "$checkout" source
"${1:?usage: scripts/check_installs.sh PYTHON...}" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source >build.log
declare -A sources=(
  [wheel]="file://$(echo "$work"/dist/*.whl)"
  [archive]="file://$(echo "$work"/dist/*.tar.gz)"
  [git]="git+file://localhost$work/source"
)

# check PYTHON SOURCE KERNELS: the demo must say that it ran on those kernels.
check() {
  "$1" -m venv --clear environment
  environment/bin/pip install --quiet --no-compile --no-cache-dir "jsparse[examples] @ ${sources[$2]}"
  environment/bin/python source/examples/movielens.py >demo.log 2>errors.log || { cat errors.log; exit 1; }
  grep -q "cpu kernels: $3" demo.log || { cat demo.log errors.log; exit 1; }
  echo "$("$1" --version), $2, $(grep -oE '^jax [0-9.]+|kernels: \w+|RMSE [0-9.]+' demo.log | xargs)"
}

for python in "$@"; do
  for source in wheel archive git; do check "$python" $source native; done
  for source in archive git; do CXX=/no/such/compiler check "$python" $source XLA; done
done

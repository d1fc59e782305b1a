#!/usr/bin/env bash
# Runs the whole suite, slow tests included, in a fresh environment with the newest JAX.
# usage: scripts/check_newest_jax.sh PYTHON [PYTEST OPTION...]
# Name a recent Python, because pip gives an old one an old JAX.
set -euo pipefail
cd "$(dirname "$0")/.."
work=build/newest_jax
python=$work/bin/python

"${1:?usage: scripts/check_newest_jax.sh PYTHON [PYTEST OPTION...]}" -m venv --clear $work
$python -m pip install --quiet --no-compile --editable '.[dev]' -C cmake.define.JSPARSE_CUDA=OFF
$python -m pip install --quiet --no-compile --upgrade jax jaxlib # Past any other package's cap.
# Without the kernels the tests would go on, on the XLA ones.
JSPARSE_IMPLEMENTATION=native $python -c 'import jsparse; jsparse.segment_sum([1.0], [0])'

jax_version() { $python -c 'import jax; print(jax.__version__)'; }
run_tests() {
  echo "Testing with JAX $(jax_version) on $($python --version)."
  $python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not downloads' "$@"
}

expected="needs a GPU|needs JAX's CUDA plugin|this XLA widens|tensorflow|farmhash"
run_tests --expected-skips="$expected|flax" --no-fold-skipped "${@:2}" | tee $work/tests.log

# Flax can lag behind JAX. The tests that this stopped run on the newest JAX that Flax imports with.
sed -n 's/^SKIPPED \(.*\) - .*flax.*/\1/p' $work/tests.log >$work/flax_tests
[[ -s $work/flax_tests ]] || exit 0
until $python -c 'import flax.nnx' 2>/dev/null; do
  version=$(jax_version)
  $python -m pip install --quiet --no-compile "jax<$version" "jaxlib<$version"
done
run_tests --expected-skips="$expected" "${@:2}" @$work/flax_tests

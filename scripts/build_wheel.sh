#!/usr/bin/env bash
# Builds the last commit's wheel for Linux on x86-64 into dist/, without the Docker engine that
# cibuildwheel needs. It needs micromamba, which fetches a compiler for the same old glibc.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/wheel
tools=$work/tools

[[ -d $tools ]] || micromamba create --quiet --yes --prefix "$tools" --channel conda-forge \
  python=3.11 pip gxx_linux-64=14 sysroot_linux-64=2.28
"$tools/bin/pip" install --quiet auditwheel build patchelf --group nvcc
export PATH=$tools/bin:$PATH CIBUILDWHEEL=1 # A failed build must not fall back to a pure wheel.
export CXX=x86_64-conda-linux-gnu-g++ NVCC_CCBIN=x86_64-conda-linux-gnu-g++
export CUDACXX=$tools/lib/python3.11/site-packages/nvidia/cu13/bin/nvcc
# This compiler's C++ library is newer than a user's may be.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL" NVCC_APPEND_FLAGS=-Xcompiler=-static-libstdc++

rm -rf "$work"/{source,raw}
git clone --quiet . "$work/source"
python -m build --outdir "$work/raw" "$work/source" # By way of the source archive.
python -m zipfile --list "$work"/raw/*.whl | grep libjsparse_cuda.so # nvcc is allowed to fail.
auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist "$work"/raw/*.whl

#!/usr/bin/env bash
# Puts qemu, and a server for each runtime's aarch64 build, into a folder. It needs micromamba and Debian's
# g++-aarch64-linux-gnu. Debian 12's own qemu is too old for onnxruntime.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && cd "$1"

micromamba create --yes --quiet --prefix "$PWD/qemu" --channel conda-forge qemu-execve-aarch64
micromamba create --yes --quiet --prefix "$PWD/headers" --channel conda-forge --no-deps 'onnxruntime-cpp=*=*cpu*'
grep -E '^(onnxruntime|executorch)==' "$here/../../../envs/requirements.txt" | cut -d' ' -f1 > pins.txt
pip install --quiet --no-compile --no-deps --upgrade --only-binary :all: --platform manylinux_2_28_aarch64 \
  --target wheels -r pins.txt

compile() { aarch64-linux-gnu-g++ -std=c++17 -O1 "$here/serve.cpp" -Wl,--no-as-needed "$@"; }
ln -sf "$PWD"/wheels/onnxruntime/capi/libonnxruntime.so.*.*.* libonnxruntime.so.1
compile -o onnx -DONNX -I"$(dirname "$(find headers -name onnxruntime_cxx_api.h | head -1)")" \
  libonnxruntime.so.1 -Wl,-rpath,"$PWD"
wheel=$PWD/wheels/executorch
compile -o executorch -DC10_USING_CUSTOM_GENERATED_MACROS -isystem "$wheel/include" \
  -I"$wheel/include/executorch/runtime/core/portable_type/c10" \
  "$wheel"/lib/libexecutorch{,_kernels_optimized,_kernels_quantized,_backend_xnnpack}.so -Wl,-rpath,"$wheel/lib"

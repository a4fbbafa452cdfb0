#!/bin/sh
# Usage: build-llama-cpp.sh FOLDER, with the benchmark's environment on PATH. Builds the source in
# FOLDER for this CPU. Ready-made builds leave out AVX2.
set -eu
folder=$1
[ -x "$folder/build/bin/llama-server" ] && exit
cd "$folder"
cmake -S llama.cpp -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF >/dev/null
cmake --build build --parallel "$(nproc)" --target llama-server llama-quantize

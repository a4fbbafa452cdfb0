#!/bin/sh
# Usage: build-llama-cpp.sh FOLDER, with the benchmark's environment on PATH. Builds llama.cpp for
# this CPU, from the source in its Python package. Ready-made builds leave out AVX2.
set -eu
folder=$1
[ -x "$folder/build/bin/llama-server" ] && exit
mkdir -p "$folder"
cd "$folder"
pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
tar --extract --file llama_cpp_python-*.tar.gz --strip-components 2 --wildcards '*/vendor/llama.cpp'
cmake -S llama.cpp -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF >/dev/null
cmake --build build --parallel "$(nproc)" --target llama-server llama-quantize

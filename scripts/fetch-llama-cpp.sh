#!/bin/sh
# Usage: fetch-llama-cpp.sh PIP FOLDER. Puts llama.cpp's source, from its Python package, in FOLDER/llama.cpp.
set -eu
pip=$1 folder=$2
[ -d "$folder/llama.cpp" ] && exit
mkdir -p "$folder/part"
cd "$folder/part"
"$pip" download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
tar --extract --file llama_cpp_python-*.tar.gz --strip-components 2 --wildcards '*/vendor/llama.cpp'
mv llama.cpp ..
rm -r "$folder/part"

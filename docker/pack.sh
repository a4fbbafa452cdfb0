#!/bin/sh
# Usage: pack.sh BINARY LIBTORCH FOLDER. Lays out the binary and the libraries that CPU serving loads.
set -eu
binary=$1 libtorch=$2 folder=$3

mkdir -p "$folder/bin" "$folder/lib/berth"
strip -o "$folder/bin/berth" "$binary"
for library in libtorch.so libtorch_cpu.so libc10.so libgomp.so.1 libcudart.so.13 libcupti.so.13; do
    cp "$libtorch/lib/$library" "$folder/lib/berth/"
done
chmod -R a+rX "$folder"

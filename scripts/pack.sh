#!/bin/sh
# Usage: pack.sh BINARY LIBTORCH ONNXRUNTIME FOLDER
# Lays out the binary and the libraries that CPU serving loads.
set -eu
binary=$1 libtorch=$2 onnxruntime=$3 folder=$4

# `install` replaces a file where `cp` would write into it, under a server that is running.
install -D --strip "$binary" "$folder/bin/berth"
for library in libtorch.so libtorch_cpu.so libc10.so libgomp.so.1 libcudart.so.13 libcupti.so.13; do
    install -D --mode=644 "$libtorch/lib/$library" "$folder/lib/berth/$library"
done
install -D --mode=644 "$onnxruntime/libonnxruntime.so" "$folder/lib/berth/libonnxruntime.so"
for notice in LICENSE ThirdPartyNotices.txt; do
    install -D --mode=644 "$onnxruntime/$notice" "$folder/share/doc/berth/onnxruntime/$notice"
done
install -D --mode=644 "$(dirname "$0")/../LICENSE" "$folder/share/doc/berth/LICENSE"

completions() {
    "$binary" completions "$1" | install -D --mode=644 /dev/stdin "$folder/share/$2"
}
completions bash bash-completion/completions/berth
completions zsh zsh/site-functions/_berth
completions fish fish/vendor_completions.d/berth.fish

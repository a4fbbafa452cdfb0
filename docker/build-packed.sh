#!/bin/sh
# Usage: build-packed.sh BINARY LIBTORCH ONNXRUNTIME IMAGE [docker build options]
set -eu
here=$(dirname "$0") binary=$1 libtorch=$2 onnxruntime=$3 image=$4
shift 4
context=$(mktemp -d)
trap 'rm -rf "$context"' EXIT

docker build "$@" --target runtime --tag "$image-runtime" - <"$here/Dockerfile"
"$here/../scripts/pack.sh" "$binary" "$libtorch" "$onnxruntime" "$context"
docker build --build-arg "RUNTIME=$image-runtime" --file "$here/Dockerfile.packed" --tag "$image" "$context"

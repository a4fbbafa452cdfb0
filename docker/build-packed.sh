#!/bin/sh
# Usage: build-packed.sh BINARY LIBTORCH IMAGE [docker build options]
set -eu
here=$(dirname "$0") binary=$1 libtorch=$2 image=$3
shift 3
context=$(mktemp -d)
trap 'rm -rf "$context"' EXIT

docker build "$@" --target runtime --tag "$image-runtime" - <"$here/Dockerfile"
"$here/../scripts/pack.sh" "$binary" "$libtorch" "$context"
docker build --build-arg "RUNTIME=$image-runtime" --file "$here/Dockerfile.packed" --tag "$image" "$context"

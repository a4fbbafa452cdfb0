#!/bin/sh
# Usage: fetch-minio.sh FOLDER. Installs the S3 server for the tests, if there is a conda client.
set -eu
if [ -x "$1/bin/minio" ] || command -v minio >/dev/null; then exit; fi
for client in micromamba mamba conda; do
    if command -v $client >/dev/null; then
        exec $client create --quiet --yes --prefix "$1" --override-channels --channel conda-forge minio-server
    fi
done
echo "There is no minio or conda client, so the S3 tests use moto, and those that need MinIO are skipped."

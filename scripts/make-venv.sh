#!/bin/sh
# Usage: make-venv.sh PYTHON FOLDER REQUIREMENTS. Does nothing when FOLDER is up to date.
set -eu
python=$1 folder=$2 requirements=$3

cmp -s "$requirements" "$folder/requirements.txt" && exit
PYTHON=$python "$(dirname "$0")/require.sh" python venv
"$python" -m venv "$folder"
# uv links packages from one store, so that a second environment does not hold torch again.
"$folder/bin/pip" install --quiet uv
"$folder/bin/uv" pip install --quiet --python "$folder/bin/python" --compile-bytecode --requirement "$requirements"
cp "$requirements" "$folder/requirements.txt"

#!/bin/sh
# Names each missing prerequisite among its arguments, and fails if there is one.
python=${PYTHON:-python3}
status=0

missing() {
    echo "error: $1" >&2
    status=1
}

has() { command -v "$1" >/dev/null; }

for need in "$@"; do
    case $need in
    linux)
        [ "$(uname -s)" = Linux ] || missing "berth builds on Linux only; elsewhere use Docker: make image" ;;
    cargo)
        has cargo || missing "Rust is missing: install 1.95 or newer with rustup" ;;
    c++)
        echo 'int main() {}' | c++ -std=c++20 -fsyntax-only -x c++ - 2>/dev/null ||
            missing "a C++20 compiler is missing: install g++ 12 or newer" ;;
    python)
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
            missing "Python 3.11 or newer is missing: install python3, or name one in PYTHON" ;;
    pip)
        "$python" -m pip --version >/dev/null 2>&1 || missing "pip is missing: install python3-pip" ;;
    venv)
        "$python" -c 'import ensurepip, venv' 2>/dev/null || missing "Python's venv is missing: install python3-venv" ;;
    *)
        has "$need" || missing "$need is missing: install it" ;;
    esac
done
exit $status

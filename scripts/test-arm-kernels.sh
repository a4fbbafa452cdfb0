#!/bin/sh
# Usage: test-arm-kernels.sh FOLDER. Builds the kernels' tests for Arm, and runs them under qemu.
# The folder gets conda-forge's Rust, which comes with a standard library for Arm.
set -eu
"$(dirname "$0")/require.sh" micromamba qemu-aarch64 aarch64-linux-gnu-gcc
target=aarch64-unknown-linux-gnu
[ -d "$1/lib/rustlib/$target" ] || micromamba create --quiet --yes --no-deps --prefix "$1" \
    --override-channels --channel conda-forge rust=1.94.0 rust-std-$target=1.94.0 \
    rust-std-x86_64-unknown-linux-gnu=1.94.0
export PATH="$1/bin:$PATH" CARGO_TARGET_DIR="$1/target"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu"
cargo test --release --locked --ignore-rust-version --target $target --package berth-kernels -- --include-ignored

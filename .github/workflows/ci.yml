name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

env:
  AWS_EC2_METADATA_DISABLED: "true"
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  make:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        # The long ones run weekly, or on request.
        target: ${{ fromJSON((github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') && '["soak", "fuzz", "test-release"]' || '["lint", "test", "test-cuda-kernels", "test-arm-kernels"]') }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - name: Install the tools
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
          sudo apt-get update -qq
          sudo apt-get install --yes -qq --no-install-recommends nginx openjdk-17-jre-headless \
            ffmpeg espeak-ng
      - name: Install the tools for Arm
        if: matrix.target == 'test-arm-kernels'
        run: |
          sudo apt-get install --yes -qq --no-install-recommends \
            qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
          "$CONDA/bin/conda" create --quiet --yes --prefix "$HOME/mamba" \
            --override-channels --channel conda-forge micromamba
          echo "$HOME/mamba/bin" >>"$GITHUB_PATH"
      - uses: Swatinem/rust-cache@v2
      - name: Build the images
        if: matrix.target == 'test' || matrix.target == 'test-release'
        run: |
          make image-packed IMAGE=berth-test RUNTIME_BASE=ubuntu:24.04
          if [ ${{ matrix.target }} = test-release ]; then
            make image-python image-cuda IMAGE=berth-test PYTHON_BASE=python:3.11-slim-trixie
          fi
          echo BERTH_TEST_IMAGE=berth-test >>"$GITHUB_ENV"
      - run: make ${{ matrix.target }}

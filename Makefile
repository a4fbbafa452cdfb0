TORCH_VERSION := 2.15.0
ONNXRUNTIME_VERSION := 1.32.0
PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/berth
# cuda fetches the whole of libtorch, about 5 GB; cpu keeps 440 MB of it.
FLAVOUR ?= $(if $(wildcard /dev/nvidia[0-9]*),cuda,cpu)
FETCHED := $(CACHE)/libtorch-$(TORCH_VERSION)-$(FLAVOUR)
export LIBTORCH ?= $(FETCHED)/torch
export ONNXRUNTIME ?= $(CACHE)/onnxruntime-$(ONNXRUNTIME_VERSION)

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
BINARY := $(TARGET)/release/berth
# The edit build compiles beside the release build, and puts its binary in a folder of its own.
EDIT := --release --locked --config .cargo/edit.toml --target-dir $(TARGET)/edit
edit unit lint: export CARGO_BUILD_BUILD_DIR := $(TARGET)
unit: export LD_LIBRARY_PATH := $(LIBTORCH)/lib$(if $(NVRTC),:$(NVRTC))
test test-cuda-kernels test-gpu test-release soak bench bench-gpu: export BERTH_BINARY := $(BINARY)
VENV := $(CACHE)/venv
BENCH_VENV := $(CACHE)/venv-bench
export LLAMA_CPP := $(CACHE)/llama-cpp

PREFIX ?= $(HOME)/.local
DIST ?= target
IMAGE ?= berth
BASES := $(foreach base,BUILD_BASE RUNTIME_BASE PYTHON_BASE COMPAT_BASE, \
           $(if $($(base)),--build-arg $(base)=$($(base))))

PYTEST := PATH="$(CACHE)/minio/bin:$$PATH" $(VENV)/bin/pytest

.PHONY: build build-for-gpu edit unit run install dist flags two-voices many-classifiers \
        test test-arm-kernels test-cuda-kernels test-gpu test-release soak fuzz lint bench bench-gpu minio \
        image image-packed image-python image-cuda image-transformers4 local-bases libtorch onnxruntime llama-cpp venv

build: libtorch onnxruntime
	cargo build --release --locked

edit: libtorch onnxruntime
	cargo build $(EDIT)

# With the binary's package among them, each dependency keeps the features that it was built with.
unit: libtorch
	cargo test $(EDIT) $(if $(CRATE),--package berth --package berth-$(CRATE) --lib,--workspace) $(ARGS)

run: build
	$(BINARY) serve $(or $(MODEL),examples/iris --model-name example) $(ARGS)

install: build
	scripts/pack.sh $(BINARY) $(LIBTORCH) $(ONNXRUNTIME) "$(PREFIX)"

dist: build
	set -e; name=$$($(BINARY) --version | tr ' ' -)-linux-$$(uname -m); mkdir -p "$(DIST)"; cd "$(DIST)"; \
	  "$(CURDIR)/scripts/pack.sh" $(BINARY) $(LIBTORCH) $(ONNXRUNTIME) $$name; \
	  tar --create --gzip --owner=0 --group=0 --remove-files --file $$name.tar.gz $$name

flags: build
	$(BINARY) flags >docs/flags.md

two-voices: build venv
	$(VENV)/bin/python examples/two_voices/run.py --berth $(BINARY) $(ARGS)

many-classifiers: build venv
	$(VENV)/bin/python examples/many_classifiers/classify.py --berth $(BINARY) $(ARGS)

test: build venv minio llama-cpp
	$(MAKE) unit ARGS=
	$(PYTEST) --numprocesses=2 --dist=loadgroup $(ARGS)

test-release: build venv
	$(PYTEST) -m release $(ARGS)

soak: build venv minio
	$(PYTEST) tests/soak --capture=no --verbosity=1 $(ARGS)

FUZZ_SECONDS ?= 60
fuzz:
	@cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
	fuzz/run.sh $(FUZZ_SECONDS) $(ARGS)

test-arm-kernels:
	scripts/test-arm-kernels.sh $(CACHE)/rust-arm

# NVRTC comes with the tests' torch, and needs no GPU.
test-cuda-kernels: build venv
	$(MAKE) unit CRATE=engine ARGS="-- --ignored cuda::" \
	  NVRTC=$$(echo $(VENV)/lib/python*/site-packages/nvidia/cu13/lib)
	$(PYTEST) --numprocesses=2 -m emulated $(ARGS)

test-gpu bench-gpu: build-for-gpu

test-gpu:
	$(VENV)/bin/pytest -m gpu --require-gpu $(ARGS)

bench-gpu:
	$(VENV)/bin/python -m benches.gpu $(ARGS)

build-for-gpu:
	@ls /dev/nvidia[0-9]* >/dev/null 2>&1 || { echo "error: there is no NVIDIA GPU here" >&2; exit 1; }
	$(MAKE) build venv FLAVOUR=cuda

lint: libtorch venv
	cargo fmt --all --check
	rustfmt --check --edition 2024 fuzz/src/main.rs
	cargo clippy $(EDIT) --workspace --all-targets -- --deny warnings
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

bench: build llama-cpp
	@scripts/require.sh wrk java espeak-ng
	@scripts/make-venv.sh $(PYTHON) $(BENCH_VENV) benches/requirements.txt
	@$(BENCH_VENV)/bin/uv pip install --quiet --python $(BENCH_VENV)/bin/python --no-deps \
	  --requirement benches/requirements-openvino.txt
	export PATH="$(BENCH_VENV)/bin:$$PATH" ORT_DISABLE_TELEMETRY=1 && \
	  scripts/build-llama-cpp.sh $$LLAMA_CPP && python -W ignore::FutureWarning -m benches $(ARGS)

# SageMaker has refused OCI manifests, which BuildKit writes when it adds attestations.
image image-packed image-python image-transformers4 image-cuda: export BUILDX_NO_DEFAULT_ATTESTATIONS = 1

image:
	@scripts/require.sh docker
	docker build $(BASES) $(ARGS) --file docker/Dockerfile --tag $(IMAGE) .

image-packed: build
	@scripts/require.sh docker
	docker/build-packed.sh $(BINARY) $(LIBTORCH) $(ONNXRUNTIME) $(IMAGE) $(BASES)

# Around the binary in $(IMAGE), which `make image` makes.
image-python image-transformers4 image-cuda: image-%:
	@scripts/require.sh docker
	docker build --build-arg BERTH=$(IMAGE) $(BASES) $(ARGS) --file docker/Dockerfile.python \
	  --target $* --tag $(IMAGE)-$* docker

local-bases:
	@scripts/require.sh docker debootstrap
	docker/make-base.sh runtime berth-base-runtime
	docker/make-base.sh build berth-base-build
	docker/make-base.sh python berth-base-python

libtorch:
	@scripts/require.sh linux cargo c++
ifeq ($(LIBTORCH),$(FETCHED)/torch)
	@test -d $(LIBTORCH) || { PYTHON=$(PYTHON) scripts/require.sh python pip strip && \
	  $(PYTHON) scripts/fetch_libtorch.py $(TORCH_VERSION) $(FLAVOUR) $(FETCHED); }
else
	@test -e $(LIBTORCH)/lib/libtorch_cpu.so || \
	  { echo "error: LIBTORCH is $(LIBTORCH), which has no lib/libtorch_cpu.so" >&2; exit 1; }
endif

onnxruntime:
	@test -e $(ONNXRUNTIME)/libonnxruntime.so || { PYTHON=$(PYTHON) scripts/require.sh python pip && \
	  $(PYTHON) scripts/fetch_onnxruntime.py $(ONNXRUNTIME_VERSION) $(ONNXRUNTIME); }

minio:
	@scripts/fetch-minio.sh $(CACHE)/minio

llama-cpp: venv
	@scripts/fetch-llama-cpp.sh $(VENV)/bin/pip $(LLAMA_CPP)

venv:
	@scripts/make-venv.sh $(PYTHON) $(VENV) tests/requirements.txt
	@$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python --compile-bytecode --no-deps \
	  --target $(VENV)/container --requirement tests/requirements-container.txt

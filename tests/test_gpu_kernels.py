"""The GPU kernels' own source, run on the CPU: the whole static step, against transformers."""

import pytest
from support import decoders, gpu_cases
from support.decoders import COMPILER

pytestmark = pytest.mark.emulated

EMULATED = ["--gpu-kernels=emulated", "--max-batch-size=12"]


@pytest.fixture
def serve(berth):
    return lambda folder, *flags: berth.serve(folder, *EMULATED, *flags, env=COMPILER)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("llama", "fp32"),
        ("llama", "fp16"),
        ("llama", "bf16"),
        ("biased", "fp32"),
        ("phi4 mini", "fp32"),
        ("gemma3", "fp32"),
        ("gpt2", "fp32"),
    ],
)
def test_generation_with_adapters_in_one_batch(serve, tmp_path, kind, dtype):
    gpu_cases.check_generation(serve, tmp_path / "m", kind, dtype)


def test_sampling_gives_what_the_cpu_gives(berth, serve, tmp_path):
    gpu_cases.check_sampling(berth, serve, tmp_path / "m")


def test_sequences_that_outgrow_the_cache_or_their_rope(serve, tmp_path):
    gpu_cases.check_preemption(serve, tmp_path / "m")


def test_sliding_layers_free_their_blocks_beside_full_ones(serve, tmp_path):
    gpu_cases.check_windows(serve, tmp_path / "m")


@pytest.mark.parametrize(("family", "copies"), [("bert", 80), ("modernbert", 1)])
def test_an_encoder_with_an_adapter(serve, tmp_path, family, copies):
    gpu_cases.check_encoder(serve, tmp_path / "m", family, copies=copies)


def test_a_missing_compiler_and_a_missing_gpu_are_named(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    assert "C++ compiler" in berth.check(folder, *EMULATED, env=COMPILER | {"CXX": "false"})
    assert "on a CPU" in berth.fails(folder, "--gpu-kernels=on")


def test_shards(serve, tmp_path):
    flags = ["--devices=cpu,cpu", "--tensor-parallel=2"]
    gpu_cases.check_generation(serve, tmp_path / "m", "eight heads", "fp32", *flags)


@pytest.mark.parametrize(
    ("right", "wrong", "left_out", "in_use"),
    [
        ("+ branch.i.", "- branch[i]", "the norm differs", "libtorch's for the blocks, berth's"),
        ("+ bias;", "- bias;", "sampling differs", "libtorch's for sampling, 10 CUDA graphs"),
        # Each kernel's own check has an amplitude of one, so only the whole step shows this.
        (
            "[*] a.amplitude",
            "/ a.amplitude",
            "the graph for",
            "blocks, berth's for sampling, 0 CUDA",
        ),
    ],
)
def test_what_disagrees_with_libtorch_is_left_out(berth, tmp_path, right, wrong, left_out, in_use):
    compiler = tmp_path / "compiler"
    compiler.write_text(f"#!/bin/sh\nsed -i 's|{right}|{wrong}|' kernel.cpp && exec c++ \"$@\"\n")
    compiler.chmod(0o755)
    env = COMPILER | {"CXX": compiler}
    folder = decoders.save(tmp_path / "m", "yarn")
    assert in_use in berth.check(folder, *EMULATED, env=env)
    server = berth.serve(folder, *EMULATED, env=env)
    assert len(server.warnings(left_out)) == len(server.warnings()) == 1
    decoders.check(server, decoders.model("yarn"), decoders.prompt_ids(20))

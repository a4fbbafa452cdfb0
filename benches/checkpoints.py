"""A mixture of experts, and a GGUF file, each beside llama.cpp."""

import itertools
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benches import llama_cpp, report, servers
from benches.generation import CALLERS, FIRST_REQUEST, PLAIN, ask, fresh_prompts, resident_megabytes

EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE = "HuggingFaceTB/SmolLM2-360M-Instruct"
BARE = Path(__file__).parents[1] / "examples/iris"


def convert(name: str, folder: Path, kinds: list[str]) -> str:
    """Writes a GGUF file of each kind, and returns the checkpoint's own folder."""
    source = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    folder.mkdir()
    script = llama_cpp.tool("llama.cpp/convert_hf_to_gguf.py")
    half = folder / "f16.gguf"
    llama_cpp.quietly(sys.executable, script, source, "--outtype=f16", f"--outfile={half}")
    for kind in kinds:
        quantise = llama_cpp.tool("build/bin/llama-quantize")
        llama_cpp.quietly(quantise, half, folder / f"{kind}.gguf", kind)
    return source


def compare(
    title: str, ours: list[str], file: Path, targets: tuple[float, float], rounds: int
) -> None:
    """`ours` is berth's model and its flags."""
    with servers.berth_from(str(BARE), file.parent, b"[[1, 2, 3, 4]]") as bare:
        without = resident_megabytes(bare)
    with servers.berth_from(ours[0], file.parent, FIRST_REQUEST, *ours[1:], *PLAIN) as berth:
        memory = (resident_megabytes(berth) - without) * 2**20 / file.stat().st_size
        for count, target in zip((1, CALLERS), targets, strict=True):
            with llama_cpp.serve(file, FIRST_REQUEST, count, []) as peer:
                rates: tuple[list[float], list[float]] = ([], [])
                turns = itertools.product(range(rounds), zip(rates, (berth, peer), strict=True))
                for _, (own, server) in turns:
                    own.append(ask(server, fresh_prompts(count))[0])
            report.compare(f"{title}, {count}", *rates, more_is_better=True, target=target)
        report.alone("  memory added, over the file's size", [memory], at_most=1.2)


def run(folder: Path, rounds: int) -> None:
    experts = convert(EXPERTS, folder / "experts", ["q8_0"])
    convert(DENSE, folder / "dense", ["q4_k_m"])
    report.heading("Output tokens a second", "llama.cpp")
    compare("Granite, 16 bits", [experts], folder / "experts/f16.gguf", (1.2, 1.5), rounds)
    rounded = [experts, "--quantize=w8a8"]
    compare("Granite, 8 bits", rounded, folder / "experts/q8_0.gguf", (1.2, 1.5), rounds)
    file = folder / "dense/q4_k_m.gguf"
    compare("SmolLM2-360M, Q4_K_M", [str(file)], file, (1.2, 1.2), rounds)

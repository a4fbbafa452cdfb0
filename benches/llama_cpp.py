"""llama.cpp's server, with files made by its own tools."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from benches import servers


def tool(name: str) -> str:
    return str(Path(os.environ["LLAMA_CPP"], name))


def quietly(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-4000:])


def convert(checkpoint: str, folder: Path, adapters: list[Path]) -> None:
    """Writes a file of each kind into the folder, and one beside each adapter."""
    half = folder / "f16.gguf"
    script = tool("llama.cpp/convert_hf_to_gguf.py")
    quietly(sys.executable, script, checkpoint, "--outtype=f16", f"--outfile={half}")
    for kind in "bf16", "q8_0", "q4_0":
        quietly(tool("build/bin/llama-quantize"), half, folder / f"{kind}.gguf", kind)
    # In one process, since each would take seconds to import its libraries.
    script = tool("llama.cpp/convert_lora_to_gguf.py")
    each = f"""
import runpy, sys
sys.path.insert(0, {tool("llama.cpp")!r})
for adapter in sys.argv[1:]:
    sys.argv = ["", adapter, "--base", {checkpoint!r}, "--outtype=f16"]
    sys.argv.append(f"--outfile={{adapter}}.gguf")
    runpy.run_path({script!r}, run_name="__main__")
"""
    quietly(sys.executable, "-c", each, *adapters)


def serve(
    file: Path, body: bytes, slots: int, adapters: list[Path]
) -> contextlib.AbstractContextManager[servers.Server]:
    port, threads = servers.free_port(), servers.CORES
    options = {
        "-m": file,
        "--port": port,
        "-t": threads,
        "-np": slots,
        "-c": 4096,
        "--cache-ram": 0,
    }
    command = [tool("build/bin/llama-server"), "--host", "127.0.0.1", "--offline", "--log-disable"]
    command += [str(word) for pair in options.items() for word in pair]
    if adapters:
        command += [
            "--lora-init-without-apply",
            "--lora",
            ",".join(f"{each}.gguf" for each in adapters),
        ]
    return servers.running(command, file.parent, port, "/v1/completions", body)

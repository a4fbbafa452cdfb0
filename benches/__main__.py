"""Measure berth beside its peers, and print each figure with its ratio and target."""

import argparse
import tempfile
from pathlib import Path

from benches import (
    backbones,
    checkpoints,
    encoder,
    ensemble,
    generation,
    images,
    large_tensors,
    machine,
    onnx_model,
    servers,
    small_requests,
    speech,
    structured,
    text_to_text,
    transform,
)


def main() -> None:
    workloads = {
        "small": small_requests.run,
        "large": large_tensors.run,
        "text": generation.run,
        "checkpoints": checkpoints.run,
        "structured": structured.run,
        "encoder": encoder.run,
        "backbones": backbones.run,
        "text-to-text": text_to_text.run,
        "speech": speech.run,
        "images": images.run,
        "onnx": onnx_model.run,
        "ensemble": ensemble.run,
        "transform": transform.run,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=workloads)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{servers.CORES} cores; median (least-most) of {options.rounds} rounds")
    for name, run in workloads.items():
        if options.only in (None, name):
            with tempfile.TemporaryDirectory() as folder, machine.pauses() as pauses:
                run(Path(folder), options.rounds)
            longest = machine.longest_ms(pauses)
            print(f"The machine paused {len(pauses)} times meanwhile, for up to {longest:.0f} ms.")


if __name__ == "__main__":
    main()

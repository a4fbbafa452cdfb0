"""Batch transform: rows of 32 floats in a CSV file, through the MLP, from start to exit."""

import io
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from benches import report

BLOCK = 100_000


def timed(command: list[str]) -> tuple[float, float]:
    """Seconds, and the most resident megabytes."""
    started, most = time.monotonic(), 0
    quiet = subprocess.DEVNULL
    with psutil.Popen(command, stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            most = max(most, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.monotonic() - started, most / 2**20


def run(folder: Path, rounds: int) -> None:
    torch.manual_seed(0)
    mlp = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    model, source, block = folder / "model.pt", folder / "rows.csv", io.BytesIO()
    torch.jit.save(torch.jit.trace(mlp.eval(), torch.randn(1, 32)), model)
    np.savetxt(block, torch.randn(BLOCK, 32).numpy(), "%.6f", ",")
    outputs = [folder / "out/rows.csv.out", folder / "peer.csv"]
    commands = [
        [
            os.environ["BERTH_BINARY"],
            "transform",
            f"{model}",
            f"--input={source}",
            f"--output={folder}/out",
        ],
        [
            sys.executable,
            f"{Path(__file__).with_name('pandas_transform.py')}",
            f"{model}",
            f"{source}",
            f"{outputs[1]}",
        ],
    ]

    report.heading("CSV rows of 32 floats through the MLP", "pandas and PyTorch")
    for millions in (1, 10):
        with source.open("wb") as file:
            file.writelines([block.getvalue()] * (millions * 10**6 // BLOCK))
        turns = []
        for _ in range(rounds):
            shutil.rmtree(folder / "out", ignore_errors=True)
            turns.append([timed(command) for command in commands])
        ours, theirs = (np.loadtxt(path, delimiter=",", max_rows=2 * BLOCK) for path in outputs)
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
        rates = ([millions * 1e6 / turn[side][0] for turn in turns] for side in range(2))
        report.compare(f"{millions}M rows: rows a second", *rates, more_is_better=True, target=3)
        report.alone(
            f"{millions}M rows: most memory, MB", [turn[0][1] for turn in turns], at_most=400
        )

"""Batch transform, from start to exit: numbers through the MLP, and texts through MiniLM."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import torch
import transformers

from benches import callers, encoder, report, servers
from benches.torchserve_encoder import MODEL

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


def transform(model: object, source: Path, *flags: str) -> tuple[float, float]:
    shutil.rmtree(output := source.with_name("out"), ignore_errors=True)
    paths = [f"--input={source}", f"--output={output}"]
    return timed([os.environ["BERTH_BINARY"], "transform", str(model), *paths, *flags])


def write_csv(source: Path, block: Any, count: int) -> None:
    np.savetxt(text := io.BytesIO(), block, "%.6f", ",")
    with source.open("wb") as file:
        file.writelines([text.getvalue()] * count)


def read_csv(path: Path) -> Any:
    return np.loadtxt(path, delimiter=",", max_rows=2 * BLOCK)


def write_parquet(source: Path, block: Any, count: int) -> None:
    """With pyarrow's defaults. No value repeats, as a dictionary would hide the reading."""
    numbers = np.random.default_rng(0).standard_normal((block.shape[1], 10 * BLOCK), np.float32)
    table = pyarrow.table({f"x{index}": column for index, column in enumerate(numbers)})
    with pyarrow.parquet.ParquetWriter(source, table.schema) as file:
        for _ in range(count // 10):
            file.write_table(table)


def read_parquet(path: Path) -> Any:
    return np.stack(pyarrow.parquet.read_table(path)[: 2 * BLOCK]["output_0"].to_numpy())


def run_numbers(folder: Path, rounds: int) -> None:
    torch.manual_seed(0)
    mlp = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    torch.jit.save(torch.jit.trace(mlp.eval(), torch.randn(1, 32)), model := folder / "model.pt")
    block = torch.randn(BLOCK, 32).numpy()
    kinds = [("csv", "pandas", write_csv, read_csv)]
    kinds += [("parquet", "pyarrow", write_parquet, read_parquet)]
    for kind, library, write, read in kinds:
        source, theirs = folder / f"rows.{kind}", folder / f"peer.{kind}"
        script = Path(__file__).with_name(f"{library}_transform.py")
        peer = [sys.executable, *map(str, [script, model, source, theirs])]
        report.heading(f"{kind}: rows of 32 floats through the MLP", f"{library} and PyTorch")
        memory = []
        for millions in (1, 10):
            write(source, block, millions * 10**6 // BLOCK)
            os.sync()
            turns = [(transform(model, source), timed(peer)) for _ in range(rounds)]
            ours = read(folder / f"out/rows.{kind}.out")
            np.testing.assert_allclose(ours, read(theirs), atol=1e-5)
            rates = ([millions * 1e6 / turn[side][0] for turn in turns] for side in range(2))
            report.compare(
                f"{millions}M rows: rows a second", *rates, more_is_better=True, target=3
            )
            memory.append([turn[0][1] for turn in turns])
            report.alone(f"{millions}M rows: most memory, MB", memory[-1], at_most=400)
        report.alone("memory, 10M over 1M, %", report.percentages(*memory[::-1]), at_most=115)


def run_quoted(folder: Path, rounds: int) -> None:
    """What it pays that rows with no quote skip the CSV parser."""
    block = torch.randn(BLOCK, 32).numpy()
    rates = []
    for first in ("%.6f", '"%.6f"'):
        np.savetxt(text := io.BytesIO(), block, [first] + ["%.6f"] * 31, ",")
        (source := folder / "rows.csv").write_bytes(text.getvalue() * 10)
        rates.append(
            [10 * BLOCK / transform(folder / "model.pt", source)[0] for _ in range(rounds)]
        )
    report.heading("csv: 1M rows with no quotes", "with one in each row")
    report.compare("rows a second", rates[0], rates[1], more_is_better=True)


def run_texts(folder: Path, rounds: int) -> None:
    model = f"hf://{MODEL}"
    texts = encoder.make_texts(transformers.AutoTokenizer.from_pretrained(MODEL)) * 6
    with (source := folder / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])

    def ask(server: servers.Server, count: int, at_once: int) -> float:
        parts = [texts[start : start + count] for start in range(0, len(texts), count)]
        bodies = [json.dumps({"inputs": part}).encode() for part in parts]
        return len(texts) / callers.timed(server.post, bodies, at_once)[0]

    ours: list[float] = []
    served: dict[str, list[float]] = {}
    with servers.berth_from(model, folder, encoder.FIRST_REQUEST) as server:
        for _ in range(rounds):
            ours.append(len(texts) / transform(model, source, "--id-columns=id")[0])
            for count, at_once in [(1, 32), (32, 4)]:
                name = f"{at_once} callers of {count}"
                served.setdefault(name, []).append(ask(server, count, at_once))
    report.heading("csv: texts through MiniLM", "berth's server")
    report.against_best("texts a second", ours, served, 0.9)


def run(folder: Path, rounds: int) -> None:
    run_numbers(folder, rounds)
    run_quoted(folder, rounds)
    run_texts(folder, rounds)

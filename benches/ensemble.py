"""An ensemble of two MLPs, against calling its members one after the other."""

import contextlib
import http.client
import json
import time
from pathlib import Path
from typing import Any

import torch

from benches import report, servers

CALLS = 5000


def run(folder: Path, rounds: int) -> None:
    row, source = torch.randn(1, 32), folder / "models"
    for name in ("h", "g", "both"):
        (source / name).mkdir(parents=True)
    for name in "hg":
        mlp = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
        torch.jit.save(torch.jit.trace(mlp.eval(), row), source / name / "model.pt")
    (source / "both/berth.toml").write_text('ensemble = ["h", "g"]')
    body = json.dumps(row.tolist()).encode()

    with (
        servers.berth_from(str(source), folder, body) as server,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link,
    ):

        def ask(name: str) -> Any:
            link.request("POST", f"/predictions/{name}", body, servers.JSON)
            return json.load(link.getresponse())

        def microseconds(*names: str) -> float:
            started = time.monotonic()
            for name in names * CALLS:
                ask(name)
            return 1e6 * (time.monotonic() - started) / CALLS

        if ask("both") != {name: ask(name) for name in "hg"}:
            raise RuntimeError("the ensemble and its members disagree")
        turns = [(microseconds("both"), microseconds("h", "g")) for _ in range(rounds)]
    report.heading("Two MLPs, one caller", "one after the other")
    report.compare("both answers, µs", [a for a, _ in turns], [b for _, b in turns], target=1)

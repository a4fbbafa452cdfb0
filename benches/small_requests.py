"""The request path: a 32-64-4 MLP, one JSON row a request."""

import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from benches import report, servers

SECONDS = 10
JVM_WARM_UP_SECONDS = 45

WRK_SCRIPT = """
wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", "%s", "application/json"
function done(all, latency)
  local e = all.errors
  print(string.format("result %%f %%d %%d %%d", all.requests / all.duration * 1e6,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status))
end
"""


class Load(NamedTuple):
    rate: float
    p50: float
    p99: float
    megabytes: float


def load(server: servers.Server, script: Path, connections: int, seconds: int) -> Load:
    url = f"http://127.0.0.1:{server.port}{server.path}"
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", str(script), url]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    [result] = re.findall(r"^result (.*)", output, re.MULTILINE)
    rate, p50, p99, errors = map(float, result.split())
    if errors:
        raise RuntimeError(f"{errors:.0f} requests to {url} failed")
    return Load(rate, p50 / 1e3, p99 / 1e3, server.megabytes())


def run(folder: Path, rounds: int) -> None:
    torch.manual_seed(0)
    mlp = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    row, model, script = torch.randn(1, 32), folder / "model.pt", folder / "post.lua"
    torch.jit.save(torch.jit.trace(mlp.eval(), row), model)
    body = json.dumps(row.tolist()).encode()
    script.write_text(WRK_SCRIPT % body.decode())

    report.heading("MLP, one JSON row a request")
    for connections, batch in ((1, 1), (64, 32)):
        archive = str(servers.archive(model, batch))
        with (
            servers.berth(model, body) as ours,
            servers.torchserve(model, body, batch) as theirs,
            servers.berth_from(archive, folder, body) as hosted,
        ):
            for server, warm_up in ((theirs, JVM_WARM_UP_SECONDS), (ours, 2), (hosted, 2)):
                torch.testing.assert_close(torch.tensor(json.loads(server.post(body))), mlp(row))
                load(server, script, connections, warm_up)
            # In turn, so that a slow spell of the machine falls on all.
            turns = [
                [load(server, script, connections, SECONDS) for server in (ours, theirs, hosted)]
                for _ in range(rounds)
            ]
        rate, p50, p99, megabytes = (
            ([a[field] for a, _, _ in turns], [b[field] for _, b, _ in turns]) for field in range(4)
        )
        report.compare(f"{connections} connections: req/s", *rate, more_is_better=True, target=5)
        name, in_python = (
            f"{connections} connections, the same .mar: req/s",
            [c.rate for *_, c in turns],
        )
        report.compare(name, in_python, rate[1], more_is_better=True, target=2)
        report.compare(f"{connections} connections: p50, ms", *p50)
        report.compare(f"{connections} connections: p99, ms", *p99)
        report.compare(f"{connections} connections: memory (PSS), MB", *megabytes, target=4)

    starts: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds):
        with servers.berth(model, body) as ours:
            starts[0].append(ours.first_answer_seconds)
        with servers.torchserve(model, body, 1) as theirs:
            starts[1].append(theirs.first_answer_seconds)
    report.compare("time to first answer, s", *starts, target=5)

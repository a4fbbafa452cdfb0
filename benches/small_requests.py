"""The request path: a 32-64-4 MLP, one JSON row a request."""

import contextlib
import itertools
import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import matplotlib
import torch
from matplotlib.figure import Figure

from benches import report, servers

SECONDS = 6
CURVE = (4, 16, 64, 256)
PLOT = Path("target/throughput.svg")
# By peer and number of connections.
TARGETS = {"mosec": {1: 4, 64: 5}, "TorchServe": {1: 5, 64: 10}}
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


def compare(loads: dict[str, list[Load]], connections: int) -> None:
    def of(name: str, field: str) -> list[float]:
        return [getattr(each, field) for each in loads[name]]

    for peer, targets in TARGETS.items():
        report.heading(f"MLP, {connections} connections", peer)
        report.compare(
            "req/s",
            of("berth", "rate"),
            of(peer, "rate"),
            more_is_better=True,
            target=targets[connections],
        )
        report.compare("p50, ms", of("berth", "p50"), of(peer, "p50"))
        report.compare("p99, ms", of("berth", "p99"), of(peer, "p99"), target=1)
        report.compare(
            "memory (PSS), MB",
            of("berth", "megabytes"),
            of(peer, "megabytes"),
            target=4 if peer == "TorchServe" else None,
        )
    hosted, theirs = of("berth with the .mar", "rate"), of("TorchServe", "rate")
    report.compare("the same .mar, req/s", hosted, theirs, more_is_better=True, target=2)


def plot(curves: dict[str, list[Load]]) -> None:
    axes = (figure := Figure((7, 4), layout="tight")).subplots()
    for name, points in curves.items():
        axes.loglog([each.rate for each in points], [each.p99 for each in points], "o-", label=name)
    axes.set(xlabel="Requests a second", ylabel="p99 latency, ms")
    axes.set_title(f"MLP, at {', '.join(map(str, CURVE))} connections")
    axes.legend()
    PLOT.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
    print(f"The plot of throughput against latency is in {PLOT}.")


def run(folder: Path, rounds: int) -> None:
    torch.manual_seed(0)
    mlp = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    row, model, script = torch.randn(1, 32), folder / "model.pt", folder / "post.lua"
    torch.jit.save(torch.jit.trace(mlp.eval(), row), model)
    body = json.dumps(row.tolist()).encode()
    script.write_text(WRK_SCRIPT % body.decode())

    curves: dict[str, list[Load]] = {}
    for connections, batch in ((1, 1), (64, 32)):
        launches = {
            "berth": servers.berth(model, body),
            "TorchServe": servers.torchserve(model, body, batch),
            "mosec": servers.mosec(model, body, batch),
            "berth with the .mar": servers.berth_from(
                str(servers.archive(model, batch)), folder, body
            ),
        }
        with contextlib.ExitStack() as stack:
            running = {name: stack.enter_context(launch) for name, launch in launches.items()}
            loads: dict[str, list[Load]] = {name: [] for name in running}
            for name, server in running.items():
                torch.testing.assert_close(torch.tensor(json.loads(server.post(body))), mlp(row))
                load(
                    server, script, connections, JVM_WARM_UP_SECONDS if name == "TorchServe" else 2
                )
            # In turn, so that a slow spell of the machine falls on all.
            for _, (name, server) in itertools.product(range(rounds), running.items()):
                loads[name].append(load(server, script, connections, SECONDS))
            if batch > 1:
                curves = {
                    name: [load(server, script, count, 2) for count in CURVE]
                    for name, server in running.items()
                }
        compare(loads, connections)
    plot(curves)

    starts: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds):
        with servers.berth(model, body) as ours:
            starts[0].append(ours.first_answer_seconds)
        with servers.torchserve(model, body, 1) as theirs:
            starts[1].append(theirs.first_answer_seconds)
    report.compare("time to first answer, s", *starts, target=5)

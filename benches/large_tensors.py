"""Eight large tensors at once through an identity model, with /ping asked meanwhile."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from benches import machine, report, servers

CALLERS = 8
HEIGHT, WIDTH = 1824, 1369
# Linear would be 1; the rest is room for caches and noise.
MOST_GROWTH_PER_BYTE = 1.5


class Exchange(NamedTuple):
    send: Callable[[], bytes]
    is_right: Callable[[bytes], bool]


def as_json(server: servers.Server, x: NDArray[np.float32]) -> Exchange:
    send = partial(server.post, json.dumps(x.tolist()).encode())
    return Exchange(send, lambda reply: np.array_equal(json.loads(reply), x))


def as_binary(server: servers.Server, x: NDArray[np.float32]) -> Exchange:
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    inputs = [tensor | {"parameters": {"binary_data_size": x.nbytes}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    send = partial(server.post, head + x.tobytes(), "/v2/models/model/infer", headers)
    return Exchange(send, lambda reply: reply.endswith(x.tobytes()))


class Measured(NamedTuple):
    seconds: float
    slowest_ping_ms: float
    # Leaving out the pings during which the whole machine stood still.
    slowest_unpaused_ping_ms: float


def measure(server: servers.Server, exchange: Exchange) -> Measured:
    def call() -> tuple[bytes, float]:
        return exchange.send(), time.monotonic()

    pings = []
    with machine.pauses() as pauses, ThreadPoolExecutor(CALLERS) as pool:
        started = time.monotonic()
        calls = [pool.submit(call) for _ in range(CALLERS)]
        while not all(call.done() for call in calls):
            asked = time.monotonic()
            if server.request("GET", "/ping", None, {})[0] != 200:
                raise RuntimeError("/ping failed under load")
            pings.append(machine.Span(asked, time.monotonic()))
            time.sleep(0.02)
    replies, ends = zip(*(call.result() for call in calls), strict=True)
    if not all(map(exchange.is_right, set(replies))):
        raise RuntimeError("a tensor came back changed")
    unpaused = [ping for ping in pings if not any(map(ping.overlaps, pauses))]
    return Measured(max(ends) - started, machine.longest_ms(pings), machine.longest_ms(unpaused))


def run(folder: Path, rounds: int) -> None:
    torch.jit.save(torch.jit.script(torch.nn.Identity()), model := folder / "model.pt")
    x = np.random.default_rng(0).standard_normal((1, 1, HEIGHT, WIDTH), np.float32)
    quarter = x[:, :, : HEIGHT // 4]
    with servers.berth(model, b"[[1]]") as ours, servers.torchserve(model, b"[[1]]", 1) as theirs:
        cases = {
            "peer": (theirs, as_json(theirs, x)),
            "JSON": (ours, as_json(ours, x)),
            "JSON/4": (ours, as_json(ours, quarter)),
            "binary": (ours, as_binary(ours, x)),
            "binary/4": (ours, as_binary(ours, quarter)),
        }
        turns = [{name: measure(*case) for name, case in cases.items()} for _ in range(rounds)]
    seconds = {name: [turn[name].seconds for turn in turns] for name in cases}

    report.heading(f"{CALLERS} tensors of [1,1,{HEIGHT},{WIDTH}] FP32")
    report.compare("JSON, s", seconds["JSON"], seconds["peer"], target=10)
    report.alone("binary, s", seconds["binary"])
    for form in ("JSON", "binary"):
        pairs = zip(seconds[form], seconds[f"{form}/4"], strict=True)
        growth = [whole / (4 * part) for whole, part in pairs]
        report.alone(f"{form}: time a byte, against 1/4 size", growth, at_most=MOST_GROWTH_PER_BYTE)
        pings = [turn[form].slowest_ping_ms for turn in turns]
        report.alone(f"{form}: slowest /ping, ms", pings, at_most=100)
        unpaused = [turn[form].slowest_unpaused_ping_ms for turn in turns]
        report.alone(f"{form}: the same, outside machine pauses", unpaused)

"""Requests at every limit, in a container of 1 GB."""

import asyncio
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import decoders, extremes
from support.containers import address_of, docker, when_ready
from support.server import together

TOTAL = int(os.environ.get("EXTREME_REQUESTS", 100_000))


@pytest.mark.timeout(7200)
def test_the_server_lives_and_a_polite_caller_is_served(image, start, tmp_path):
    wanted = extremes.save_models(tmp_path / "models")
    (tmp_path / "models").chmod(0o755)
    for path in (tmp_path / "models").rglob("*"):
        path.chmod(0o755)
    limits = ["--memory=1g", "--memory-swap=1g", "--publish=127.0.0.1::8081"]
    volume = f"--volume={tmp_path}/models:/mnt/models:ro"
    name, address = start(
        *limits, volume, image, "serve", "--grpc-port=8081", "--log-level=error", *extremes.FLAGS
    )
    server = when_ready(name, address)
    idle, failures = asyncio.run(extremes.be_polite(server, wanted, lambda count: count < 1500))
    busy = extremes.run(server, address_of(name, 8081), wanted, TOTAL)

    state = json.loads(docker("inspect", "--format={{json .State}}", name).stdout)
    assert state["Running"] and not state["OOMKilled"] and not failures
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{state['Pid']}/status").read_text())[1]
    before, after = (1000 * np.percentile(times, 99) for times in (idle, busy))
    print(f"  p99 {before:.1f} ms when idle, {after:.1f} ms under load; peak {int(peak) >> 10} MB")
    assert after <= 20 * before


def test_ten_times_the_queued_work_costs_at_most_15_times_the_cpu(berth, tmp_path):
    # A second thread spins between steps, which would count as work.
    server = berth.serve(decoders.save(tmp_path / "model"), "--request-timeout=10m", "--threads=1")
    body = {"prompt": [[7]] * 32, "n": 128, "max_tokens": 1}

    def cpu_seconds():
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(") ")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def cost(count):
        before = cpu_seconds()
        assert all(together([lambda: server.post("/v1/completions", json=body).ok] * count))
        return cpu_seconds() - before

    cost(3)
    few, many = np.mean([cost(3) for _ in range(10)]), cost(30)
    print(f"\n  {few:.2f} CPU-seconds for 3 requests, {many:.2f} for 30")
    assert many <= 15 * few

"""Many requests, and too many."""

import asyncio
import gc
import os
import statistics
import time

import pytest
import torch
from support import models
from support.wire import Link

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 1_000_000))
SECONDS = 10


@pytest.mark.timeout(1800)
def test_a_million_requests(serve):
    server, memory, started = serve(), [], time.monotonic()
    with server.traffic(callers=64) as traffic:
        while traffic.sent < REQUESTS and traffic.thread.is_alive():
            time.sleep(0.5)
            if traffic.sent > REQUESTS / 2:
                memory.append(server.megabytes())
    print(
        f"  in {time.monotonic() - started:.0f} s:",
        {kind: n for (kind, _), n in traffic.outcomes.items()},
    )
    assert traffic.sent >= REQUESTS and not traffic.failures()
    steps = server.metric("requests_total", protocol="workflow")
    assert server.metric("requests_total") - steps == traffic.sent

    fifth = len(memory) // 5
    first, last = statistics.median(memory[:fifth]), statistics.median(memory[-fifth:])
    print(f"  memory: {first:.1f} MB half-way, {last:.1f} MB at the end")
    assert last < first * 1.02


async def offer(server, rate):
    """Sends at this rate whatever comes back. Returns each status with its seconds, and pings'."""
    idle, outcomes, pings, tasks, started = [], [], [], [], time.monotonic()

    async def timed(into, path, body):
        link, sent = idle.pop() if idle else Link(server), time.monotonic()
        status = (await link.send(path, body)).status
        into.append((status, time.monotonic() - sent, time.monotonic() - started))
        idle.append(link)

    async def ping():
        while time.monotonic() < started + SECONDS:
            await timed(pings, "/ping", b"")
            await asyncio.sleep(0.02)

    pinging = asyncio.create_task(ping())
    while (elapsed := time.monotonic() - started) < SECONDS:
        for _ in range(len(tasks), int(elapsed * rate)):
            tasks.append(asyncio.create_task(timed(outcomes, "/invocations", b"[[0.5]]")))
        await asyncio.sleep(0.002)
    await asyncio.gather(pinging, *tasks)
    for link in idle:
        link.close()
    return outcomes, pings


def useful_rate(outcomes):
    return sum(status == 200 and at < SECONDS for status, _, at in outcomes) / SECONDS


def test_ten_times_capacity(berth, tmp_path):
    layers = [torch.nn.Linear(1, 512), *(torch.nn.Linear(512, 512) for _ in range(16))]

    class Heavy(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x.unsqueeze(1).expand(-1, 64, -1)).mean((1, 2)).unsqueeze(1)

    folder = models.save(torch.jit.trace(Heavy(*layers).eval(), torch.ones(1, 1)), tmp_path / "m")
    server = berth.serve(folder, "--threads=1", "--max-batch-size=8", "--max-queue=64")

    async def saturate():
        async def call(link, count=0):
            while time.monotonic() < end:
                count += (await link.send("/invocations", b"[[0.5]]")).status == 200
            link.close()
            return count

        end = (started := time.monotonic()) + SECONDS
        counts = await asyncio.gather(*(call(Link(server)) for _ in range(32)))
        return sum(counts) / (time.monotonic() - started)

    peak = asyncio.run(saturate())
    # A collection in this process, which has torch in it, would look like a slow server.
    gc.freeze()
    outcomes, pings = asyncio.run(offer(server, 10 * peak))
    refusals = sorted(seconds for status, seconds, _ in outcomes if status == 503)
    slow_refusal, slowest_ping = refusals[len(refusals) * 99 // 100], max(ping[1] for ping in pings)
    print(
        f"\n  peak {peak:.0f} a second; of {len(outcomes) / SECONDS:.0f} offered,"
        f" {useful_rate(outcomes):.0f} answered ({useful_rate(outcomes) / peak:.0%});"
        f" p99 of a 503 {slow_refusal * 1e3:.1f} ms; slowest /ping {slowest_ping * 1e3:.1f} ms"
    )
    assert {status for status, *_ in outcomes} == {200, 503} and {ping[0] for ping in pings} == {
        200
    }
    assert useful_rate(outcomes) > 0.9 * peak and slow_refusal < 0.1 and slowest_ping < 0.1

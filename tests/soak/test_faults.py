"""Each fault, while every protocol is under load."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import media
import numpy as np
import pytest
import test_s3
import test_transform
from support import s3, wire
from support.server import Process, answer, assert_refused, npy, wait_until
from test_s3 import bucket  # noqa: F401
from traffic import MIX

EVEN = dict.fromkeys(MIX, 1)


def let_pass(traffic, requests=300):
    target = traffic.sent + requests
    wait_until(lambda: traffic.sent > target)


def assert_well(server):
    with server.traffic(mix=EVEN) as traffic:
        let_pass(traffic, 1000)
    assert not traffic.failures()


@pytest.fixture
def loaded(serve):
    """Starts a server under a load in which nothing may fail."""
    with contextlib.ExitStack() as stack:
        loads = []

        def start(*flags, env=None):
            server = serve(*flags, env=env)
            loads.append(traffic := stack.enter_context(server.traffic(mix=EVEN)))
            let_pass(traffic)
            return server, traffic

        yield start
    assert not any(traffic.failures() for traffic in loads)


def test_sigterm(serve):
    server = serve("--shutdown-delay=5s")
    with server.traffic(mix=EVEN) as traffic:
        let_pass(traffic, 3000)
        server.process.terminate()
        # As a load balancer does, it goes on sending for a while after readiness has failed.
        wait_until(lambda: not server.get("/ping").ok)
        let_pass(traffic)
    assert server.wait() == 0 and not traffic.failures()


def test_reloads(loaded):
    server, traffic = loaded()
    for _ in range(10):
        for name in ("affine", "writer", "mood", "echo", "both", *media.NAMES):
            assert answer(server.post(f"/v2/repository/models/{name}/load"))
        assert answer(server.post("/models/writer/adapters/support/update"))
        let_pass(traffic)


def workers_of(server):
    listing = subprocess.run(["pgrep", "-P", str(server.process.pid)], capture_output=True)
    return list(map(int, listing.stdout.split()))


def test_killed_workers(serve):
    server, kills = serve(), 5
    with server.traffic(mix=EVEN) as traffic:
        for count in range(1, kills + 1):
            let_pass(traffic, 1000)
            [worker] = wait_until(lambda: workers_of(server))
            os.kill(worker, signal.SIGKILL)
            wait_until(lambda count=count: server.metric("worker_restarts_total") == count)
    # A request that was alone with its worker is taken for the cause.
    assert (
        set(traffic.failures()) <= {("python", 500)} and sum(traffic.failures().values()) <= kills
    )
    assert_well(server)


def test_panics_on_a_lane(serve, berth):
    server, panics, callers = serve(), 30, 32
    with server.traffic(callers, EVEN) as traffic:
        for count in range(1, panics + 1):
            let_pass(traffic)
            server.process.send_signal(signal.SIGUSR2)
            # Two signals before one forward pass would make one panic.
            wait_until(lambda count=count: len(server.events("panicked")) >= count)
        let_pass(traffic)
    assert {outcome for _, outcome in traffic.failures()} == {500}
    assert sum(traffic.failures().values()) <= panics * callers
    assert len(server.events("panicked")) == panics
    assert_well(server)
    # Or its log would fail the test.
    server.kill()
    berth.started.remove(server)


def test_rude_clients(loaded):
    (server, traffic), body = loaded("--stall-timeout=2s", "--request-timeout=5s"), b"[[1,2]]"
    whole = wire.head("/invocations", len(body)) + body
    prompt = b'{"model":"writer","prompt":"a","max_tokens":400,"ignore_eos":true,"stream":true}'
    large = npy(np.full([1 << 19, 2], 0.1, "f4"))
    sockets = Path(f"/proc/{server.process.pid}/fd")
    before = len(list(sockets.iterdir()))

    for request in 200 * [whole, wire.head("/v1/completions", len(prompt)) + prompt]:
        with wire.connect(server) as client:
            client.sendall(request[: random.choice([5, len(request) - 3, None])])
    with contextlib.ExitStack() as stack:
        deaf, silent, slow = (
            [stack.enter_context(wire.connect(server)) for _ in range(count)]
            for count in (4, 50, 50)
        )
        for client in deaf:
            client.sendall(wire.head("/invocations", len(large)) + large)
        for client in silent:
            client.sendall(whole[:-1])
        for index in range(len(whole)):
            for client in slow:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                client.sendall(whole[index : index + 1])
            time.sleep(0.01)
        assert all(client.recv(4096).endswith(b"[[3.0,5.0]]") for client in slow)
        assert all(client.recv(4096).startswith(b"HTTP/1.1 504") for client in silent)
        for client in slow + silent:
            client.close()
        wait_until(lambda: len(list(sockets.iterdir())) <= before)
    let_pass(traffic)


def test_an_unreliable_s3(loaded, bucket):  # noqa: F811
    versions, faults, lock = [], [], threading.Lock()

    def upload():
        versions.append(test_s3.large_model(seed=len(versions)))
        return bucket.put_model("model.pt", versions[-1])

    url = upload()

    def respond(request):
        with lock:
            fault = faults.pop() if faults and request.headers["Range"] else None
            if fault == "change":
                upload()
        time.sleep(2 * (fault == "slow"))
        if fault == "error":
            return request.reply(500)
        request.forward(bucket.endpoint, cut_at=100_000 if fault == "cut" else None)

    with s3.stand_in(respond) as proxy:
        server, _ = loaded(f"--allow-source={url}", env=bucket.through(proxy))

        def load(*met):
            upload()
            faults[:] = met
            return server.post("/models", json={"model_name": "late", "url": url})

        for met in (["slow"] * 3, ["error"] * 3, ["cut"] * 3, ["change", None]):
            assert answer(load(*met)) and not faults
            late = SimpleNamespace(invoke=lambda rows: server.post("/predictions/late", json=rows))
            test_s3.assert_serves(late, versions[-1])
            assert server.delete("/models/late").ok
        assert_refused(load(*["error"] * 1000), 503, "model.pt")
        assert answer(load())


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk(small_disk, loaded, berth, bucket, tmp_path):  # noqa: F811
    url = bucket.put_model("model.pt", test_s3.large_model())
    server, _ = loaded(f"--allow-source={url}", f"--cache-dir={small_disk}/cache", env=bucket.env)
    reply = server.post("/models", json={"model_name": "late", "url": url})
    assert_refused(reply, 503, "--cache-dir")

    (tmp_path / "rows.csv").write_text("0.1,0.2\n" * 500_000)
    paths = [f"--input={tmp_path}/rows.csv", f"--output={small_disk}/out"]
    job = Process(["transform", tmp_path / "models/affine", *paths], None, berth.cache)
    assert job.wait() == 1 and "No space left" in job.output
    assert not list((small_disk / "out").iterdir())


def test_a_kill_during_a_download(loaded, berth, bucket, tmp_path):  # noqa: F811
    loaded(f"--cache-dir={tmp_path}/another")
    test_s3.test_a_killed_download_shows_progress_and_leaves_nothing_that_is_reused(berth, bucket)


def test_a_kill_during_a_transform(loaded, transform, tmp_path):
    loaded()
    test_transform.test_a_rerun_after_a_crash_skips_finished_files(transform, tmp_path)

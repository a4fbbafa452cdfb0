"""Starting, stopping, health, logs and metrics."""

import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import requests
from support import models
from support.server import (
    ROOT,
    answer,
    assert_refused,
    free_port,
    from_npy,
    npy,
    wait_until,
)


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


def user_ticks(server, thread):
    stat = Path(f"/proc/{server.process.pid}/task/{thread}/stat").read_text()
    return int(stat.rpartition(") ")[2].split()[11])


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as executor:
        yield executor


def queue_up(server, pool, seconds, count):
    calls = [pool.submit(server.invoke, [[seconds]]) for _ in range(count)]
    server.wait_for_arrivals(count)
    return calls


def test_a_model_cut_short_is_never_ready(berth, tmp_path):
    file, port = models.save("lin", tmp_path / "m") / "model.pt", free_port()
    file.write_bytes(file.read_bytes()[:100])
    server = berth.launch("serve", file.parent, f"--http-port={port}", "--log-format=text")
    while server.process.poll() is None:
        assert not is_open(port)
    assert server.wait() == 1
    assert server.output.startswith("error: ") and len(server.output.splitlines()) == 3
    assert str(file) in server.output and "cut short" in server.output


def test_the_port_opens_only_after_warm_up(berth, tmp_path):
    port, started = free_port(), time.monotonic()
    folder = models.save("Slow", tmp_path / "m", 'batching = "off"\nsample = [[1.0]]')
    server = berth.launch(folder, f"--http_port={port}")
    wait_until(lambda: is_open(port))
    assert time.monotonic() - started > 1
    assert server.wait_until_ready().get("/ping").ok


def test_loading_has_its_own_limit_and_can_be_stopped(berth, tmp_path):
    folder = models.save("Slow", tmp_path / "m", "sample = [[80.0]]")
    assert "--load-timeout" in berth.fails(folder, "--load-timeout=1s")
    server = berth.launch(folder, "--http-port=0")
    # The lane has nothing to spend its time on but the sample.
    [lane] = wait_until(lambda: server.threads("lane-cpu"))
    wait_until(lambda: user_ticks(server, lane) > 10)
    server.process.terminate()
    assert server.process.wait(30) == 0


def test_a_port_in_use(berth, shared):
    port = shared("id").address.split(":")[1]
    assert f"cannot listen on 127.0.0.1:{port}" in berth.fails(
        ROOT / "examples/iris", "--http-port", port
    )


def test_health_holds_with_a_full_queue(berth, pool):
    server = berth.model("Slow", "--batching=off", "--max-queue=2")
    calls = [pool.submit(server.invoke, [[4]])]
    wait_until(lambda: server.forward_calls() == 1)
    calls += [pool.submit(server.invoke, [[0]]) for _ in range(2)]
    wait_until(lambda: server.metric("queue_depth") == 2)
    assert_refused(server.invoke([[0]]), 503, "queue is full")
    for path in ("/ping", "/v2/health/live", "/v2/health/ready", "/v2/models/model/ready"):
        assert server.get(path).status_code == 200
    assert not any(call.done() for call in calls), "none of that waited for the model"
    assert all(call.result().ok for call in calls)


def test_sigterm_loses_no_request(berth, pool):
    server = berth.model("Slow", "--batching=off", "--shutdown-delay=2s")
    with requests.Session() as idle:
        assert idle.get(server.url + "/ping").ok
        calls = queue_up(server, pool, 1, 5)
        server.process.terminate()
        server.wait_for_log("stopping")
        calls.append(pool.submit(server.invoke, [[1]]))
        assert_refused(server.get("/ping"), 503, "shutting down")
        assert server.get("/v2/health/ready").status_code == 503
        assert server.get("/v2/health/live").status_code == 200
        wait_until(lambda: not is_open(server.address.split(":")[1]))
        assert not calls[-1].done(), "the port closes before the drain ends"
        assert sorted(answer(call.result()) for call in calls) == [[[n]] for n in range(1, 7)]
        assert calls[-1].result().headers["Connection"] == "close"
        assert server.wait() == 0
    assert not server.warnings("drain is over"), "an idle connection holds nothing up"


def test_a_slow_reader_gets_its_whole_reply_after_sigterm(berth):
    server, x = berth.model("id", "--shutdown-delay=0s"), models.rows(4, 1 << 20)
    reply = server.invoke(npy(x), "application/x-npy", "application/x-npy", stream=True)
    server.process.terminate()
    wait_until(lambda: not is_open(server.address.split(":")[1]))
    # This waits for nothing: it is the reader's slowness, which the drain must outlast.
    time.sleep(2)
    assert np.array_equal(from_npy(reply), x)
    assert server.wait() == 0


def test_what_is_left_at_the_shutdown_timeout_gets_503(berth, pool):
    server = berth.model("Slow", "--batching=off", "--shutdown-timeout=1500ms")
    calls = queue_up(server, pool, 50, 3)
    server.process.terminate()
    for call in calls:
        assert_refused(call.result(), 503, "shutting down")
    assert server.process.wait(30) == 0


def test_ctrl_c_skips_the_delay_and_still_drains(berth, pool):
    server = berth.model("Slow", "--batching=off", "--shutdown-delay=1h", "--shutdown-timeout=1h")
    calls = queue_up(server, pool, 0.5, 2)
    server.process.send_signal(signal.SIGINT)
    assert all(call.result().ok for call in calls)
    assert server.wait() == 0


def test_failed_requests_are_logged_with_their_ids_and_without_their_bodies(berth):
    server = berth.model("id")
    named = server.invoke("1,private", "text/csv", headers={"X-Request-Id": "mine"})
    unnamed = server.infer([{"name": "x", "shape": "private"}], id="ignored")
    server.infer([{"name": "x", "shape": [1], "datatype": "INT8", "data": [4711]}], id="in-body")
    assert server.invoke([[1]]).headers["X-Request-Id"]
    assert "private" in named.text
    first, second, third = server.events("request")
    assert (first["id"], first["status"], first["model"]) == ("mine", 400, "model")
    assert second["id"] == unnamed.headers["X-Request-Id"] and third["body_id"] == "in-body"
    assert "private" not in server.output and "4711" not in third["error"]


def test_metrics(berth):
    from prometheus_client.openmetrics.parser import text_string_to_metric_families

    server = berth.model("lin", "--sample=[[1,2,3]]")
    server.invoke([[1, 2, 3], [4, 5, 6]])
    server.infer({"x": models.rows(1, 3)})
    server.invoke("oops")
    server.infer({"x": models.rows(1, 3)}, "chosen-by-the-caller")
    assert server.metric("requests_total", model="model", protocol="sagemaker", status=200) == 1
    assert server.metric("requests_total", model="model", protocol="v2", status=200) == 1
    assert (
        server.metric("errors_total", status=400) == server.metric("errors_total", status=404) == 1
    )
    assert server.metric("batch_rows_sum") == 3
    for stage, count in {"decode": 3, "queue": 2, "inference": 2, "encode": 2}.items():
        assert server.metric("stage_seconds_count", stage=stage) == count
        assert server.metric("stage_seconds_sum", stage=stage) > 0
    text = server.get("/metrics").text
    assert "berth_queue_depth" in [family.name for family in text_string_to_metric_families(text)]
    assert "chosen" not in text


def test_an_api_key_guards_everything_but_health(berth):
    server = berth.model("id", "--model-name=ready", env={"BERTH_API_KEY": "open-sesame"})
    for path in ("/ping", "/v2/health/ready", "/v2/models/ready/ready"):
        assert server.get(path).ok
    for path in ("/metrics", "/v2/models", "/v2/models/ready"):
        assert_refused(server.get(path), 401, "Bearer")
    assert_refused(server.invoke([[1]], headers={"Authorization": "Bearer wrong"}), 401)
    assert server.invoke([[1]], headers={"Authorization": "Bearer open-sesame"}).ok
    assert "open-sesame" not in server.output + berth.check(
        ROOT / "examples/iris", "--api-key=open-sesame"
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Mixed", "sample = {ids = [[1, 2]], x = [[0.5, 1]]}"),
        ("id", 'inputs = [{name = "it\'s", datatype = "FP32", shape = [-1, 3, 224, 224]}]'),
    ],
)
def test_check_prints_a_curl_line_that_works(berth, tmp_path, name, settings):
    folder, port = models.save(name, tmp_path / "m", settings), f"--http-port={free_port()}"
    [command] = [line for line in berth.check(folder, port).splitlines() if "| curl" in line]
    berth.serve(folder, port)
    reply = subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=True)
    assert '"outputs"' in reply.stdout


def test_check_reports_what_it_found(berth, tmp_path):
    report = " ".join(berth.check(ROOT / "examples/iris").split())
    for fact in ("kind pytorch_torchscript", "device cpu", "measurements FP32 [-1, 4]", "memory:"):
        assert fact in report
    folder = models.save("Centred", tmp_path / "m", "sample = [[1.0, 2.0]]")
    assert "off, because its answer for a row changes" in berth.check(folder)
    assert berth.launch("check", tmp_path / "gone").wait() == 1

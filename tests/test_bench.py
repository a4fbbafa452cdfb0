"""`berth bench`. No figure here is a speed: each model takes a time that it is told."""

import json
import subprocess

import pytest
from support import decoders, encoders, models
from support.server import ROOT, free_port

QUICK = ["--step-time=100ms", "--log-level=error"]


def test_it_finds_the_most_callers_within_a_latency(berth, tmp_path):
    """Each request takes 50 ms by itself, so N callers wait at least N times that."""
    folder = models.save("Slow", tmp_path / "m")
    (tmp_path / "a.jsonl").write_text("[[0.05]]\n")
    flags = [folder, *QUICK, f"--requests={tmp_path}/a.jsonl", "--batching=off", "--json"]
    report = json.loads(berth.run("bench", *flags, "--p99=640ms"))
    steps = {step["concurrency"]: step for step in report["steps"]}
    assert 1 <= report["concurrency"] <= 12 and list(steps) == sorted(steps)
    assert steps[report["concurrency"]]["latency_ms"]["p99"] <= 640
    assert steps[report["concurrency"] + 1]["latency_ms"]["p99"] > 640
    assert all(0 < step["requests_per_second"] <= 20 for step in steps.values())
    assert json.loads(berth.run("bench", *flags, "--p99=40ms", status=1))["concurrency"] is None
    full = json.loads(berth.run("bench", *flags, "--p99=1m", "--max-queue=2"))
    assert full["concurrency"] <= 3 and full["steps"][-1]["failed"]


@pytest.mark.parametrize("kind", ["tensors", "generator", "classifier", "embedder"])
def test_made_up_requests_and_checks_line(berth, tmp_path, browser, kind):
    folder, route = {
        "tensors": lambda: (ROOT / "examples/iris", "/infer"),
        "generator": lambda: (decoders.save(tmp_path / "m"), "/v1/chat/completions"),
        "classifier": lambda: (encoders.save(tmp_path / "m", encoders.model()), "/invocations"),
        "embedder": lambda: (
            encoders.save(tmp_path / "m", encoders.model(task="feature-extraction")),
            "/v1/embeddings",
        ),
    }[kind]()
    task = ["--task=sentence-embeddings"] * (kind == "embedder")
    flags = [*QUICK, *task, "--concurrency=3", "--p99=1m", f"--report={tmp_path}/a.html"]
    output = berth.run("bench", folder, *flags)
    assert "scaleTarget: 3" in output and "TargetValue of 3" in output and "--concurrency" in output
    page = browser.new_page()
    page.goto((tmp_path / "a.html").as_uri())
    assert page.locator("circle").count() == 6 and page.locator("tr").count() == 4

    port = f"--http-port={free_port()}"
    [line] = [line for line in berth.check(folder, *task, port).splitlines() if "curl" in line]
    berth.serve(folder, *task, port)
    assert route in line and subprocess.run(f"{line} --fail", shell=True).returncode == 0


def test_it_says_why_it_cannot_run(berth, tmp_path):
    folder = models.save("Picky", tmp_path / "m")
    (tmp_path / "a.jsonl").write_text('"text"\n')
    assert "400" in berth.run("bench", folder, f"--requests={tmp_path}/a.jsonl", status=2)
    assert "--requests" in berth.run("bench", models.save("Mixed", tmp_path / "n"), status=2)

"""Flags, variables and berth.toml."""

import os
import re
import subprocess

import pytest
from support import models
from support.server import BINARY, ROOT, answer

IRIS = ROOT / "examples/iris"


def effective(report, name):
    return re.search(rf"^ +{name} +(\S+) +\((.*)\)$", report, re.M).groups()


def test_the_strongest_source_wins(berth, tmp_path):
    folder = models.save("id", tmp_path / "m", 'request_timeout = "4s"')
    platform = {"SAGEMAKER_MODEL_SERVER_TIMEOUT": "3"}
    own = platform | {"BERTH_REQUEST_TIMEOUT": "2s"}
    flags = ["--request-timeout=9s", "--request_timeout", "1s"]
    reports = [
        berth.check(folder, *flags, env=own),
        berth.check(folder, env=own),
        berth.check(folder, env=platform | {"BERTH_REQUEST_TIMEOUT": ""}),
        berth.check(folder),
        berth.check(IRIS),
    ]
    assert [effective(report, "request-timeout") for report in reports] == [
        ("1s", "--request-timeout"),
        ("2s", "BERTH_REQUEST_TIMEOUT"),
        ("3s", "SAGEMAKER_MODEL_SERVER_TIMEOUT"),
        ("4s", f"request_timeout in {folder}/berth.toml"),
        ("60s", "default"),
    ]


def test_check_shows_what_was_set_and_help_has_examples(berth):
    report = berth.run("check", IRIS, "--max-queue=7")
    assert effective(report, "max-queue")[0] == "7" and "request-timeout" not in report
    for command in "serve", "check", "transform", "compare", "bench":
        assert f"Examples:\n  berth {command} " in berth.run(command, "--help")


def test_as_kserve_starts_it(berth):
    env = {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "INFERENCE_SERVICE_NAME": "service",
        "BERTH_PORT": "tcp://127.0.0.1:80",
        "BERTH_PORT_80_TCP_PORT": "80",
        "BERTH_HTTP_PORT": "tcp://127.0.0.1:80",
        "BERTH_SERVICE_HOST": "127.0.0.1",
        "BERTH_REQUIRE_GPU": "False",
    }
    flags = ["--model_name=a", "--model_name", "b", f"--model_dir={IRIS}", "--http_port=0"]
    server = berth.launch(*flags, "--workers", "2", env=env).wait_until_ready()
    assert answer(server.get("/v2/models")) == {"models": ["b"]}
    assert [warning["message"].split()[0] for warning in server.warnings()] == ["--workers"]
    report = berth.check(IRIS, env=env)
    assert "model service" in report and effective(report, "shutdown-delay")[0] == "5s"


def test_unknown_names_get_a_suggestion(berth, tmp_path):
    usage = berth.launch("serve", "--max-batch-siz=4")
    assert usage.wait() == 2 and "--max-batch-size" in usage.output
    folder = models.save("id", tmp_path / "m", "max_batchsize = 4")
    assert "did you mean max_batch_size?" in berth.fails(folder)
    server = berth.serve(IRIS, env={"BERTH_MAX_QEUE": "4", "OPTION_DTYPE": "fp16"})
    assert len(server.warnings("BERTH_MAX_QUEUE")) == len(server.warnings("OPTION_DTYPE")) == 1


@pytest.mark.parametrize(
    "flag",
    [
        "--max-batch-delay=5",
        "--max-request-size=100",
        "--max-batch-size=0",
        "--batching=maybe",
        "--http-port=70000",
        "--devices=gpu",
        "--inputs=x",
        "--log-format=xml",
    ],
)
def test_a_bad_value_names_its_setting(berth, flag):
    name, value = flag.split("=")
    assert f'{name} cannot be "{value}"' in berth.fails(IRIS, flag)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_settings_file_from_windows(berth, tmp_path, encoding):
    folder = models.save("id", tmp_path / "m")
    (folder / "berth.toml").write_bytes("# mine\r\nmax_queue = 7\r\n".encode(encoding))
    assert effective(berth.check(folder), "max-queue")[0] == "7"


def test_threads_follow_the_cpuset():
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    command = [*one_core, BINARY, "check", IRIS, "--devices=cpu", "--all-settings"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert effective(report, "threads") == ("1", "default")


def test_a_missing_prerequisite_is_named(tmp_path):
    make = subprocess.run(["which", "make"], capture_output=True, text=True).stdout.strip()
    result = subprocess.run(
        [make, "build"], cwd=ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode != 0
    assert "Rust is missing" in result.stderr and "C++20 compiler is missing" in result.stderr

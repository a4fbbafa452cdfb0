"""Other servers' launch lines, and the manual's tables of them."""

import json
import re
import subprocess

import pytest
import requests
from support import decoders, encoders, models
from support.server import BINARY, ROOT, answer, assert_refused

IRIS = ROOT / "examples/iris"
SERVERS = ["vllm", "tgi", "tei", "triton", "kserve", "torchserve"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("like")
    decoders.save(folder / "llama")
    encoders.save(folder / "bert", encoders.model(task="feature-extraction"))
    return folder


def settings(report):
    return {
        name: value for name, value, _ in re.findall(r"^    (\S+) +(.+?) +\((.*)\)$", report, re.M)
    }


@pytest.mark.parametrize("server", SERVERS)
def test_the_manual_has_each_table_as_it_is(server):
    table = subprocess.run([BINARY, "flags", server], capture_output=True, text=True).stdout
    assert len(table.splitlines()) > 5
    assert table in (ROOT / "docs/migration.md").read_text(), f"paste `berth flags {server}`"


@pytest.mark.parametrize(
    ("line", "env", "wanted"),
    [
        (
            "--model {}/llama --max-model-len 0.1K --max_num_seqs=3 -tp 1 --enforce-eager "
            "--no-enable-prefix-caching --gpu-memory-utilization 0.9 --limit-mm-per-prompt.image 2",
            {},
            {"like": "vllm", "http-port": "8000", "max-model-len": "102", "max-batch-size": "3"}
            | {"prefix-cache-size": "off"},
        ),
        (
            "--served-model-name a b --port 1 --port 2 --enable-lora {}/llama "
            "--root-path= --response-role assistant",
            {},
            {"like": "vllm", "http-port": "2", "served-name": "b"},
        ),
        (
            "",
            {
                "SM_VLLM_MODEL": "{}/llama",
                "SM_VLLM_MAX_NUM_SEQS": "5",
                "SM_VLLM_ENFORCE_EAGER": "true",
            },
            {"like": "vllm", "http-port": "8080", "max-batch-size": "5"},
        ),
        ("", {"SAGEMAKER_MODEL_PATH": "{}/llama"}, {"like": None, "speculation": "on"}),
        (
            "--model-id {}/llama --num-shard 1 --max-batch-size 7 --quantize eetq",
            {"PORT": "81"},
            {"like": "tgi", "http-port": "81", "max-batch-requests": "7", "quantize": "int8"},
        ),
        (
            "",
            {"MODEL_ID": "{}/llama", "API_KEY": "k", "HOSTNAME": "pod-1"},
            {"like": "tgi", "http-port": "80", "api-key": "(hidden)", "host": "127.0.0.1"},
        ),
        ("", {"MODEL_ID": "{}/bert", "POOLING": "cls"}, {"like": "tei", "pooling": "cls"}),
        (
            "--model-id {}/bert --auto-truncate false --payload-limit 2000000",
            {"SAGEMAKER_REGION": "x"},
            {"like": "tei", "http-port": "8080", "max-request-size": "2000000B"},
        ),
        (
            "--model_name=m --model_id={}/bert --max_model_len=32 --backend huggingface",
            {},
            {"like": "kserve", "grpc-port": "8081", "max-model-len": "32", "model-name": "m"},
        ),
        (
            f"--model-repository={IRIS} --log-verbose 0 --log-format=ISO8601 --allow-metrics=false",
            {},
            {"like": "triton", "http-port": "8000", "grpc-port": "8001", "metrics-port": "off"},
        ),
        # Three servers have this flag, so it says nothing of the rest.
        (f"{IRIS} --port 5", {}, {"like": None, "http-port": "5"}),
        # These started before they were read, and keep their port and their replies.
        (
            "{}/llama",
            {"MODEL_ID": "x/y", "PORT": "81", "NUM_SHARD": "2"},
            {"like": None, "http-port": "8080", "tensor-parallel": "1"},
        ),
        (
            "{}/llama --max-batch-size=9",
            {"SM_VLLM_MAX_MODEL_LEN": "40", "SM_VLLM_PIPELINE_PARALLEL_SIZE": "2"},
            {"like": None, "http-port": "8080", "max-model-len": "40", "max-batch-size": "9"},
        ),
    ],
)
def test_a_launch_line_sets_what_it_means(berth, folder, line, env, wanted):
    env = {name: value.replace("{}", str(folder)) for name, value in env.items()}
    report = berth.check(*line.replace("{}", str(folder)).split(), env=env)
    assert {name: settings(report).get(name) for name in wanted} == wanted
    assert (f"as with --like {wanted['like']}" in report) == (wanted["like"] is not None)


def test_what_cannot_be_done_is_refused_with_the_way_out(berth, folder):
    llama = f"--model={folder}/llama"
    error = berth.fails(llama, "--pipeline-parallel-size", "2", "--hf-token", "secret")
    assert "vLLM's --pipeline-parallel-size" in error and "--tensor-parallel" in error
    assert "HF_TOKEN" in error and "secret" not in error
    assert "rope_parameters" in berth.fails(env={"MODEL_ID": folder / "llama", "ROPE_FACTOR": 2})
    assert "one of vllm, tgi" in berth.fails(IRIS, "--like=ollama")
    berth.check(llama, "--pipeline-parallel-size=1", "--generation-config", "auto")
    unknown = berth.launch("serve", llama, "--no-such-flag")
    assert unknown.wait() == 2 and "--no-such-flag" in unknown.output


def test_a_missing_like_is_pointed_out(berth):
    server = berth.serve(IRIS, env={"MAX_INPUT_TOKENS": 9, "PORT": 1, "MODEL_ID": "a/b"})
    assert [event["message"] for event in server.warnings()] == [
        "MAX_INPUT_TOKENS has no effect: it is read when --like, or BERTH_LIKE, is tgi",
        "MODEL_ID has no effect: it is read when --like, or BERTH_LIKE, is tgi or tei",
    ]


def test_cors(berth):
    server = berth.serve(IRIS, "--allow-origin=https://a.example", "--api-key=k")
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}

    def preflight(origin):
        return requests.options(f"{server.url}/invocations", headers=asks | {"Origin": origin})

    allowed = preflight("https://a.example")
    assert allowed.ok and allowed.headers["Access-Control-Allow-Headers"] == "x-a"
    other = preflight("https://b.example")
    assert not other.ok and "Access-Control-Allow-Origin" not in other.headers
    refused = server.invoke([[1]], headers=asks | {"Origin": "https://a.example"})
    assert refused.status_code == 401
    assert refused.headers["Access-Control-Allow-Origin"] == "https://a.example"


def test_several_sources_go_by_the_model_in_the_body(berth, folder, tmp_path):
    table = models.save("lin", tmp_path / "table")
    server = berth.serve(folder / "llama", table / "model.pt", "--enable-management")
    assert answer(server.get("/v2/models")) == {"models": ["llama", "table"]}
    assert server.post("/v2/repository/models/table/load").ok
    body = {"model": "llama", "inputs": "How is", "parameters": {"max_new_tokens": 6}}
    wanted = decoders.greedy(decoders.model(), "How is", 6)
    assert answer(server.invoke(body))["generated_text"] == wanted
    rows = models.rows(2, 3)
    reply = server.invoke(json.dumps({"inputs": rows.tolist(), "model": "table"}))
    models.assert_close(answer(reply), models.expected("lin", rows))
    assert_refused(server.invoke({"inputs": "a"}), 400, "llama, table", "the body's model")
    assert_refused(server.invoke({"inputs": "a", "model": "other"}), 404, "llama, table")
    assert "two models would be named" in berth.fails(table, table)

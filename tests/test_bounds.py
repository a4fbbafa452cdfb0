"""No request, caller or file takes more than its share, or ends the server."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import decoders, encoders, extremes, wire
from support.decoders import complete, generate, greedy, text_of
from support.handlers import PYTHON, write
from support.server import answer, assert_refused, together, wait_until
from support.triton_grpc import address_of

PROMPT = "How is the weather"
MEMORY = "--request-memory"


def test_requests_at_every_limit(berth, tmp_path):
    """`make soak` has the long form."""
    wanted = extremes.save_models(tmp_path / "models")
    server = berth.serve(
        tmp_path / "models", "--memory-limit=1GB", "--grpc-port=0", *extremes.FLAGS
    )
    extremes.run(server, address_of(server), wanted, 600)
    assert server.megabytes("VmHWM") < 1024


def test_a_reply_that_cannot_fit_is_refused_on_every_path(berth, tmp_path):
    extremes.save_models(tmp_path / "models")
    endless = """
        def load(folder, device): return None
        def handle(model, requests): return [iter(lambda: b"x" * 99999, None) for _ in requests]
    """
    write(tmp_path / "models/endless", {"berth_handler.py": endless})
    server = berth.serve(
        tmp_path / "models", f"{MEMORY}=32MB", "--default-model=states", env=PYTHON
    )
    chat = {
        "model": "writer",
        "messages": extremes.CHAT,
        "n": 128,
        "max_tokens": 400,
        "top_logprobs": 20,
    }
    assert_refused(server.post("/v1/chat/completions", json=chat), 413, MEMORY)
    assert server.metric("generated_tokens_total") == 0
    lines = (json.dumps({"inputs": encoders.TEXTS[0]}) + "\n") * 6000
    assert_refused(server.invoke(lines, "application/jsonlines"), 413, MEMORY)
    assert_refused(server.post("/predictions/table", json=[[1] * 50_000]), 413, MEMORY)
    text = {"name": "x", "datatype": "BYTES", "shape": [1], "data": ["a"]}
    assert_refused(server.infer([text], "endless"), 413, MEMORY)
    assert server.invoke({"inputs": "no"}).ok


def test_a_caller_with_every_slot_gives_one_up(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "model", "slow"))
    greedy_caller = {"prompt": ["a", "b", "c"], "n": 128, "max_tokens": 300, "ignore_eos": True}
    with wire.invoke(server, json.dumps(greedy_caller).encode()):
        wait_until(lambda: server.metric("running_sequences") > 128)
        before = server.forward_calls()
        complete(server, {"prompt": PROMPT, "max_tokens": 1})
        assert server.forward_calls() - before < 10


def test_tokenising_takes_turns_and_ends_with_its_caller(berth, tmp_path):
    extremes.save_models(tmp_path / "models")
    server = berth.serve(tmp_path / "models", "--default-model=states")
    body = {"input": ["no"] * 1024, "prompt": "no " * 300_000, "truncation": True}
    with wire.invoke(server, json.dumps(body).encode()):
        wait_until(lambda: server.metric("batch_requests_count", model="states"))
        assert server.post("/predictions/mood", json={"inputs": "no"}).ok
    assert server.invoke({"input": "no"}).ok
    assert server.metric("batch_requests_sum", model="states") < 100


@pytest.fixture
def reloading(berth, tmp_path):
    """A server, and a context in which its model is reloaded without end."""
    folder = decoders.save(tmp_path / "model")
    server = berth.serve(folder, "--enable-management", f"--allow-source={tmp_path}")

    @contextlib.contextmanager
    def meanwhile():
        is_over = threading.Event()

        def reload():
            while not is_over.is_set():
                server.post("/v2/repository/models/model/load")

        with ThreadPoolExecutor() as pool:
            running = pool.submit(reload)
            try:
                yield
            finally:
                is_over.set()
            running.result()

    return server, meanwhile


def test_a_change_of_adapters_outlasts_reloads(reloading, tmp_path):
    server, meanwhile = reloading
    decoders.save_adapter(tmp_path / "adapter")
    with meanwhile():
        for number in range(40):
            assert server.post(
                "/adapters", json={"name": f"a{number}", "src": f"{tmp_path}/adapter"}
            ).ok
            assert number % 2 or server.delete(f"/adapters/a{number}").ok
    statuses = [generate(server, adapter=f"a{number}").status_code for number in range(40)]
    assert statuses == [404, 200] * 20


def test_weights_that_change_while_they_are_read(reloading, tmp_path):
    server, meanwhile = reloading
    weights = tmp_path / "model/model.safetensors"
    original, wanted = shutil.copy(weights, tmp_path), greedy(decoders.model(), PROMPT, 8)
    with meanwhile():
        for _ in range(150):
            shutil.copyfile(original, weights)
            assert text_of(generate(server)) == wanted


STUBBORN = """
    import os, time
    def load(folder, device): return None
    def handle(model, requests):
        bodies = [request.body for request in requests]
        if b"crash" in bodies: os._exit(1)
        if b"hang" in bodies: time.sleep(999)
        return bodies
"""


def test_a_request_that_hangs_fails_alone(berth, tmp_path):
    flags = ["--max-batch-requests=9", "--max-batch-delay=1s", "--request-timeout=8s"]
    server = berth.serve(
        write(tmp_path / "model", {"berth_handler.py": STUBBORN}), *flags, env=PYTHON
    )
    replies = together([partial(server.invoke, body) for body in ["hang", *"12345678"]])
    assert [reply.status_code for reply in replies] == [504] + [200] * 8


def test_good_requests_are_answered_between_crashes(berth, tmp_path):
    folder = write(tmp_path / "model", {"berth_handler.py": STUBBORN})
    server = berth.serve(folder, "--request-timeout=5s", env=PYTHON)
    assert [server.invoke("crash").status_code for _ in range(9)] == [500] * 9
    assert server.invoke("good").text == "good"


def test_code_that_names_a_gpu_runs_on_the_cpu(berth):
    class OnGpu(torch.nn.Module):
        def forward(self, x):
            return x + torch.ones(1, device="cuda:0")

    assert answer(berth.model(torch.jit.script(OnGpu())).invoke([[1]])) == [[2]]


def test_a_models_files_cannot_point_outside_the_allowed_sources(berth, tmp_path):
    outside = decoders.save(tmp_path / "outside")
    write(tmp_path / "allowed/pointer", {"berth.toml": f"weights = '{outside}'"})
    decoders.save_adapter(adapter := tmp_path / "allowed/adapter")
    decoders.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(outside))
    server = berth.model("id", "--enable-management", f"--allow-source={tmp_path}/allowed")
    for name in "pointer", "adapter":
        reply = server.post(
            "/models", json={"model_name": name, "url": f"{tmp_path}/allowed/{name}"}
        )
        assert_refused(reply, 403, "--allow-source")


def test_readiness_names_no_model_to_a_caller_without_the_key(berth):
    server = berth.model("id", "--api-key=key", "--model-name=hidden")
    reply = server.get("/v2/models/other/ready")
    assert reply.status_code == 404 and "hidden" not in reply.text


def test_the_adapter_header_beats_a_model_field_that_names_nothing(berth, tmp_path):
    adapted = decoders.save_adapter(decoders.save(tmp_path / "model") / "adapters/a")
    server = berth.serve(tmp_path / "model")
    body = {"model": "anything", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    for path in "/invocations", "/v1/completions":
        reply = server.post(path, json=body, headers={"X-Amzn-SageMaker-Adapter-Identifier": "a"})
        assert answer(reply)["choices"][0]["text"] == greedy(adapted, PROMPT, 8)


def test_a_requests_own_texts_take_turns_to_be_tokenised(berth, classifier, tmp_path):
    server = berth.serve(encoders.save(tmp_path / "m", encoders.model()), "--memory-limit=900MB")
    wanted = answer(encoders.ask(classifier, "a " * 100, truncation=True))
    got = answer(encoders.ask(server, ["a " * 400_000] * 3, truncation=True))
    encoders.assert_same(got, wanted * 3)

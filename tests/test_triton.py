"""Repositories of Triton's, with its own clients."""

import json
import queue

import numpy as np
import pytest
import torch
import tritonclient.http
from conftest import Berth
from support import decoders, models, onnx_files, triton_grpc
from support.handlers import write
from support.models import assert_close, expected, rows
from support.server import Client, answer, assert_refused, v2_input, v2_outputs
from support.triton_grpc import triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]
PAIR = """
    name: "pair"
    platform: "pytorch_libtorch"
    max_batch_size: 8  # A comment.
    input [
      { name: "INPUT__1" data_type: TYPE_FP32 dims: [ 3 ] },
      { name: "INPUT__0", data_type: TYPE_FP32, dims: [ 3 ] }
    ]
    output [ { name: "OUTPUT__1" data_type: TYPE_FP32 dims: 3 } ]
    output { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" }
    dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
    instance_group [ { count: 2 kind: KIND_CPU } ]
    version_policy: { specific: { versions: [ 1 ] } }
"""
# As in Triton's quick start, the file has a batch axis and the config has none.
FLAT = """
    platform: "onnxruntime_onnx"
    input { name: "data.0" data_type: TYPE_FP32 dims: [ 3 ] reshape { shape: [ 1, 3 ] } }
    output { name: "fc" data_type: TYPE_FP32 dims: [ 2 ] reshape { shape: [ 1, 2 ] } }
"""
CHAIN = """
    platform: "ensemble"
    max_batch_size: 8
    input [ { name: "A" data_type: TYPE_FP32 dims: 3 }, { name: "B" data_type: TYPE_FP32 dims: 3 } ]
    output [ { name: "OUT" data_type: TYPE_FP32 dims: 2 },
             { name: "P" data_type: TYPE_FP32 dims: 3 } ]
    ensemble_scheduling { step [
      { model_name: "bare" model_version: -1
        input_map { key: "x" value: "between" } output_map { key: "y" value: "OUT" } },
      { model_name: "pair" model_version: 1
        input_map { key: "INPUT__0" value: "A" } input_map { key: "INPUT__1" value: "B" }
        output_map { key: "OUTPUT__0" value: "between" }
        output_map { key: "OUTPUT__1" value: "P" } }
    ] }
"""
A, B = rows(2, 3), rows(2, 3, seed=1)


class Pair(torch.nn.Module):
    def forward(self, left, right):
        return left - right, left * right


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton") / "repository"
    models.save(torch.jit.script(Pair()), folder / "pair/1")
    write(folder / "pair/2", {"model.pt": "a version that the policy leaves out"})
    linear = models.module("lin"), torch.zeros(1, 3)
    onnx_files.export(*linear, folder / "flat/1/model.onnx", ["data.0"], ["fc"], is_dynamic=False)
    onnx_files.export(*linear, folder / "bare/3/model.onnx", ["x"], ["y"])
    (folder / "chain/1").mkdir(parents=True)
    configs = {"pair": PAIR, "flat": FLAT, "chain": CHAIN}
    write(folder, {f"{name}/config.pbtxt": text for name, text in configs.items()})
    return write(folder, {"pair/labels.txt": "cat\ndog\nbird\n"})


@pytest.fixture(scope="module")
def server(repository):
    with Berth(repository.parent) as runner:
        line = ["tritonserver", f"--model-repository={repository}", "--strict-model-config=false"]
        yield runner.launch(*line, *PORTS).wait_until_ready()


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    library = tritonclient.http if request.param == "http" else triton
    address = server.address if request.param == "http" else triton_grpc.address_of(server)
    with library.InferenceServerClient(address) as opened:
        opened.library = library
        opened.as_json = {} if request.param == "http" else {"as_json": True}
        yield opened


def tensors(library, **arrays):
    inputs = [
        library.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)) for name, a in arrays.items()
    ]
    return [each.set_data_from_numpy(a) for each, a in zip(inputs, arrays.values(), strict=True)]


def infer(client, model, outputs=None, **arrays):
    return client.infer(model, tensors(client.library, **arrays), outputs=outputs)


def test_names_shapes_versions_and_ensembles(client, server):
    reply = infer(client, "pair", INPUT__1=B, INPUT__0=A)
    assert_close(reply.as_numpy("OUTPUT__0"), A - B)
    assert_close(reply.as_numpy("OUTPUT__1"), A * B)
    assert client.is_model_ready("pair", "1") and not client.is_model_ready("pair", "2")
    assert_close(infer(client, "flat", **{"data.0": A[0]}).as_numpy("fc"), expected("lin", A[0]))
    reply = infer(client, "chain", A=A, B=B)
    assert_close(reply.as_numpy("OUT"), expected("lin", A - B))
    assert_close(reply.as_numpy("P"), A * B)
    with pytest.raises(InferenceServerException, match=r"takes \[3\]"):
        infer(client, "flat", **{"data.0": A})
    assert not server.warnings("no effect")


def test_classification(client):
    asked = [client.library.InferRequestedOutput("OUTPUT__0", class_count=2)]
    classes = infer(client, "pair", asked, INPUT__0=A, INPUT__1=B).as_numpy("OUTPUT__0")
    labels = ["cat", "dog", "bird"]
    assert classes.tolist() == [
        [f"{row[at]:f}:{at}:{labels[at]}".encode() for at in np.argsort(-row)[:2]] for row in A - B
    ]
    asked = [client.library.InferRequestedOutput("fc", class_count=5)]
    assert infer(client, "flat", asked, **{"data.0": A[0]}).as_numpy("fc").shape == (2,)


def test_config_and_statistics(client, server):
    def config(name):
        given = client.get_model_config(name, **client.as_json)
        return given.get("config", given)

    assert config("pair")["max_batch_size"] == 8
    assert config("pair")["dynamic_batching"]["preferred_batch_size"] == [4, 8]
    [made_up] = config("bare")["input"]
    assert (made_up["name"], made_up["data_type"], [*map(int, made_up["dims"])]) == (
        "x",
        "TYPE_FP32",
        [3],
    )
    outputs = client.get_model_metadata("pair", **client.as_json)["outputs"]
    assert [each["name"] for each in outputs] == ["OUTPUT__1", "OUTPUT__0"]

    def counts():
        [own] = client.get_inference_statistics("bare", **client.as_json)["model_stats"]
        success = own["inference_stats"]["success"].get("count", 0)
        return np.array([own.get("inference_count", 0), success], int)

    before = counts()
    infer(client, "bare", x=A)
    assert list(counts() - before) == [2, 1]
    assert len(client.get_inference_statistics(**client.as_json)["model_stats"]) == 4
    metrics = Client(server.events("ready")[0]["metrics_address"])
    assert "berth_requests" in metrics.get("/metrics").text and not metrics.get("/v2").ok


def streamed(server, requests, is_done, **options):
    answers, seen = queue.Queue(), []
    with triton_grpc.connect(server) as client:
        client.start_stream(lambda result, error: answers.put(result or error), **options)
        for index, (model, arrays) in enumerate(requests):
            client.async_stream_infer(model, tensors(triton, **arrays), request_id=str(index))
        while not is_done(seen):
            seen.append(answers.get(timeout=60))
    return seen


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_stream_goes_on_after_a_bad_request(server, compression):
    large = rows(50_000, 3)
    requests = [("bare", {"x": A}), ("none", {"x": A}), ("bare", {"x": large})]
    seen = streamed(
        server, requests, lambda seen: len(seen) == 3, compression_algorithm=compression
    )
    [error] = [each for each in seen if isinstance(each, Exception)]
    assert "there is no model" in str(error)
    by_id = {each.get_response().id: each.as_numpy("y") for each in seen if each is not error}
    assert_close(by_id["0"], expected("lin", A))
    assert_close(by_id["2"], expected("lin", large))


def test_a_generator_streams_its_tokens(berth, tmp_path):
    adapted = decoders.save_adapter(tmp_path / "m/adapters/a")
    defaults = '--parameters={"max_new_tokens": 3}'
    server = berth.serve(decoders.save(tmp_path / "m"), "--grpc-port=0", defaults)
    arrays = {
        "text_input": np.array([b"How is"], object),
        "stream": np.array([True]),
        "sampling_parameters": np.array([b'{"max_tokens": 7}'], object),
        "exclude_input_in_output": np.array([False]),
    }

    def is_done(seen):
        return seen and seen[-1].get_response().parameters["triton_final_response"].bool_param

    for built, headers in [
        (decoders.model(), {}),
        (adapted, {"x-amzn-sagemaker-adapter-identifier": "a"}),
    ]:
        seen = streamed(server, [("model", arrays)], is_done, headers=headers)
        pieces = [each.as_numpy("text_output")[0] for each in seen]
        assert len(pieces) == 7
        assert b"".join(pieces).decode() == decoders.greedy(built, "How is", 7)


def test_explicit_control_loads_an_ensemble_with_its_models(berth, repository):
    line = [f"--model-repository={repository}", "--model-control-mode=explicit", *PORTS]
    server = berth.serve(*line, "--load-model=chain")
    assert answer(server.get("/v2/models"))["models"] == ["bare", "chain", "pair"]
    body = json.dumps({"inputs": [v2_input("A", A), v2_input("B", B)]})
    assert_close(v2_outputs(server.invoke(body))["P"], A * B)
    with tritonclient.http.InferenceServerClient(server.address) as client:
        assert not client.is_model_ready("flat")
        client.load_model("flat")
        assert client.is_model_ready("flat")
        body, length = client.generate_request_body(tensors(tritonclient.http, A=A, B=B))
        kind = "application/vnd.sagemaker-triton.binary+json;json-header-size="
        reply = server.invoke(body, f"{kind}{length}")
        length = int(reply.headers["Content-Type"].removeprefix(kind))
        assert_close(
            client.parse_response_body(reply.content, header_length=length).as_numpy("P"), A * B
        )


def test_the_names_from_before_the_config_was_read_still_work(berth, repository):
    server = berth.serve(repository / "pair")
    reply = server.infer({"left": A, "right": B}, "model", outputs=[{"name": "output_1"}])
    assert_close(v2_outputs(reply)["output_1"], A * B)
    assert_close(answer(server.invoke({"left": A.tolist(), "right": B.tolist()})), [A - B, A * B])
    assert server.get("/v2/models/model/ready").ok and server.get("/v2/models/pair/ready").ok
    assert_refused(server.infer({"INPUT__0": A}, "pair"), 400, "missing")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('backend: "tensorrt"', ["backend tensorrt", "onnxruntime"]),
        ('platform: "tensorflow_savedmodel"', ["tensorflow_savedmodel"]),
        (
            'backend: "fastertransformer" parameters [{key: "tensor_para_size" value: '
            '{string_value: "2"}}, {key: "data_type" value: {string_value: "fp16"}}]',
            ["berth.toml", "tensor_parallel = 2", 'dtype = "fp16"'],
        ),
        ("sequence_batching { max_sequence_idle_microseconds: 5 }", ["sequence_batching"]),
        ("# [ '\nname: 'a ['\nmax_batch_sise: 3", ["line 3", "max_batch_sise"]),
        ("version_policy { specific { versions: 4 } }", ["version 4"]),
        ("instance_group { kind: KIND_GPU gpus: [ 1 ] }", ["cuda:1"]),
        ('output { name: "y" data_type: TYPE_FP32 dims: 2 label_filename: "../x" }', ["outside"]),
        ('input { name: "x" data_type: TYPE_FP32 dims: 3 reshape { shape: 4 } }', ["reshape"]),
        (
            'output [{ name: "a" data_type: TYPE_FP32 }, { name: "b" data_type: TYPE_STRING }]',
            ["STRING"],
        ),
    ],
)
def test_what_is_not_supported_is_named(berth, tmp_path, config, words):
    models.save("lin", tmp_path / "m/1")
    error = berth.fails(write(tmp_path / "m", {"config.pbtxt": config}))
    assert all(word in error for word in words), error

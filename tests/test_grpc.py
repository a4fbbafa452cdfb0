"""KServe's v2 protocol over gRPC, with its real clients."""

import asyncio
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import kserve
import numpy as np
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from kserve.protocol.grpc import grpc_predict_v2_pb2 as kserve_messages
from kserve.protocol.grpc import grpc_predict_v2_pb2_grpc as kserve_stubs
from support import decoders, models
from support.models import assert_close, expected, rows
from support.server import DATATYPES, answer, free_port, together, v2_outputs, wait_until
from support.triton_grpc import address_of, connect, infer, messages, stubs, triton
from tritonclient.utils import InferenceServerException

GRPC = "--grpc-port=0"
Code = grpc.StatusCode


def channel(server):
    return grpc.insecure_channel(address_of(server))


def assert_fails(call, code, *words):
    with pytest.raises((grpc.RpcError, InferenceServerException)) as caught:
        call()
    error = caught.value
    is_plain = isinstance(error, grpc.RpcError)
    status, message = (error.code(), error.details()) if is_plain else (error.status(), str(error))
    assert str(status) == str(code), message
    for word in words:
        assert word in message


def send(server, *raw, **tensor):
    request = messages.ModelInferRequest(
        model_name="model", inputs=[{"name": "x", **tensor}], raw_input_contents=raw
    )
    return stubs.GRPCInferenceServiceStub(channel(server)).ModelInfer(request)


@pytest.mark.parametrize("is_raw", [True, False])
def test_the_kserve_client(shared, is_raw):
    address, x = address_of(shared("lin")), rows(2, 3)

    async def use():
        async with kserve.InferenceGRPCClient(address) as client:
            assert await client.is_server_live() and await client.is_server_ready()
            assert await client.is_model_ready("model") and not await client.is_model_ready("other")
            tensor = kserve.InferInput("x", [2, 3], "FP32", None if is_raw else x.ravel().tolist())
            if is_raw:
                tensor.set_data_from_numpy(x)
            return await client.infer(kserve.InferRequest("model", [tensor], request_id="k1"))

    reply = asyncio.run(use())
    assert (reply.id, reply.model_name) == ("k1", "model")
    assert_close(reply.outputs[0].as_numpy(), expected("lin", x))


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_the_triton_client(shared, compression):
    server, x = shared("lin"), rows(300, 3)
    reply = infer(server, {"x": x}, request_id="t1", compression_algorithm=compression)
    assert reply.get_response().id == "t1"
    assert_close(reply.as_numpy("output_0"), expected("lin", x))


def test_health_and_metadata_agree_with_rest(berth):
    # A model learns its outputs' shapes from its first answer, so this must be its first request.
    server = berth.model("lin", "--grpc-port=0")
    server.infer({"x": rows(1, 3)})
    with connect(server) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model") and not client.is_model_ready("model", "7")
        assert client.get_server_metadata(as_json=True) == answer(server.get("/v2"))
        metadata = client.get_model_metadata("model")
        assert metadata.platform == "pytorch_torchscript"
        assert [(one.name, one.datatype, one.shape) for one in metadata.outputs] == [
            ("output_0", "FP32", [-1, 2])
        ]
        assert_fails(partial(client.get_model_metadata, "other"), Code.NOT_FOUND, "other")
        assert_fails(client.get_system_shared_memory_status, Code.UNIMPLEMENTED)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_raw_and_typed(shared, datatype):
    server, kind = shared("id"), DATATYPES[datatype]
    limits = np.iinfo(kind) if "INT" in datatype else np.finfo(np.float16)
    x = np.array([[0, 1]] if datatype == "BOOL" else [[limits.min, limits.max]], kind)
    assert infer(server, {"x": x}).as_numpy("output_0").tobytes() == x.tobytes()
    field = datatype.lower() if datatype[-2:] == "64" else datatype.lower().rstrip("81632")
    field = {"FP32": "fp32", "FP16": "fp32"}.get(datatype, field) + "_contents"
    typed = partial(send, server, datatype=datatype, shape=[1, 2], contents={field: x[0].tolist()})
    if datatype == "FP16":
        assert_fails(typed, Code.INVALID_ARGUMENT, "raw_input_contents")
    else:
        assert typed().raw_output_contents == [x.tobytes()]


@pytest.mark.parametrize(
    ("raw", "tensor", "words"),
    [
        ([bytes(20)], {}, "takes 24 bytes"),
        ([bytes(24), b""], {}, "2 entries for 1 inputs"),
        ([bytes(24)], {"contents": {"fp32_contents": [1]}}, "cannot be mixed"),
        ([], {"contents": {"fp64_contents": [1] * 6}}, "belong in fp32_contents"),
        ([], {"datatype": "INT8", "contents": {"int_contents": [0, 200]}}, "value 1 does not fit"),
        ([bytes(24)], {"shape": [-1, 3]}, "negative"),
        ([b""], {"shape": [2**62, 2**62]}, "too large"),
        ([bytes(24)], {"datatype": "FLOAT"}, "FLOAT"),
        ([bytes(24)], {"parameters": {"shared_memory_region": {"string_param": "a"}}}, "shared"),
    ],
)
def test_a_bad_tensor(shared, raw, tensor, words):
    tensor = {"datatype": "FP32", "shape": [2, 3]} | tensor
    assert_fails(partial(send, shared("lin"), *raw, **tensor), Code.INVALID_ARGUMENT, words)


def test_a_message_that_is_not_one(shared):
    call = channel(shared("lin")).unary_unary("/inference.GRPCInferenceService/ModelInfer")
    assert_fails(partial(call, b"\xff\xff"), Code.INVALID_ARGUMENT, "cannot be read")


def test_outputs_by_name(shared):
    server, x = shared("TwoOutputs"), rows(2, 3)
    reply = infer(server, {"x": x}, outputs=[triton.InferRequestedOutput("logits")])
    assert_close(reply.as_numpy("logits"), 2 * x)
    assert reply.as_numpy("probs") is None
    ask = partial(infer, server, {"x": x}, outputs=[triton.InferRequestedOutput("nope")])
    assert_fails(ask, Code.INVALID_ARGUMENT, "nope", "logits")


def test_requests_share_a_batch_with_rest(berth):
    server = berth.model("lin", GRPC, "--max-batch-delay=20s", "--max-batch-size=6")
    a, b, c = (rows(count, 3, seed=count) for count in (1, 2, 3))
    answers = together(
        [
            lambda: infer(server, {"x": a}).as_numpy("output_0"),
            lambda: v2_outputs(server.infer({"x": b}))["output_0"],
            lambda: infer(server, {"x": c}).as_numpy("output_0"),
        ]
    )
    for actual, x in zip(answers, (a, b, c), strict=True):
        assert_close(actual, expected("lin", x))
    assert server.forward_calls() == 1
    assert server.metric("requests_total", protocol="grpc", status=200) == 2


def test_a_large_tensor_and_the_limit(berth):
    server, x = berth.model("id", GRPC, "--max-request-size=12MB"), rows(1, 1, 1824, 1369)
    assert infer(server, {"x": x}).as_numpy("output_0").tobytes() == x.tobytes()
    for compression in (None, "gzip"):
        ask = partial(
            infer, server, {"x": np.zeros([4, 1 << 20], "f4")}, compression_algorithm=compression
        )
        assert_fails(ask, Code.RESOURCE_EXHAUSTED, "--max-request-size")
    assert [event["status"] for event in server.warnings("request failed")] == [413, 413]


def test_a_call_without_tensors_has_a_small_limit(shared):
    ask = stubs.GRPCInferenceServiceStub(channel(shared("lin"))).ModelMetadata
    below, above = (messages.ModelMetadataRequest(name="a" * size) for size in (60_000, 70_000))
    assert_fails(partial(ask, below), Code.NOT_FOUND)
    assert_fails(partial(ask, above), Code.INVALID_ARGUMENT, "limit of 64 KB")


def test_text_with_an_adapter(berth, tmp_path):
    adapted = decoders.save_adapter(tmp_path / "a")
    server = berth.serve(decoders.save(tmp_path / "m"), GRPC, f"--adapter=a={tmp_path}/a")
    prompts = ["How is", "Él 日本"]

    def texts(model="model", **parameters):
        inputs = {"text_input": np.array([prompt.encode() for prompt in prompts], object)}
        reply = infer(server, inputs, model, parameters={"max_tokens": 6, **parameters})
        return [text.decode() for text in reply.as_numpy("text_output")]

    assert texts() == [decoders.greedy(decoders.model(), prompt, 6) for prompt in prompts]
    assert (
        texts("a")
        == texts(adapter="a")
        == [decoders.greedy(adapted, prompt, 6) for prompt in prompts]
    )
    assert_fails(partial(texts, adapter="b"), Code.NOT_FOUND, "adapter")


def test_the_repository_in_both_forms(berth, tmp_path):
    for name in ("lin", "id"):
        models.save(name, tmp_path / "all" / name)
    server, x = berth.serve(tmp_path / "all", GRPC, "--enable-management"), rows(1, 3)
    with connect(server) as client:
        client.unload_model("lin")
        index = client.get_model_repository_index().models
        assert [(one.name, one.state) for one in index] == [("id", "READY"), ("lin", "UNAVAILABLE")]
        assert_fails(partial(infer, server, {"x": x}, "lin"), Code.NOT_FOUND)
        client.load_model("lin")
        assert_fails(
            partial(client.load_model, "lin", config="{}"), Code.INVALID_ARGUMENT, "config"
        )
    assert_close(infer(server, {"x": x}, "lin").as_numpy("output_0"), expected("lin", x))

    stub = kserve_stubs.GRPCInferenceServiceStub(channel(server))
    reply = stub.RepositoryModelUnload(
        kserve_messages.RepositoryModelUnloadRequest(model_name="id")
    )
    assert (reply.model_name, reply.isUnloaded) == ("id", True)
    assert answer(server.get("/v2/models")) == {"models": ["lin"]}
    reply = stub.RepositoryModelLoad(kserve_messages.RepositoryModelLoadRequest(model_name="id"))
    assert (reply.model_name, reply.isLoaded) == ("id", True)


def test_access(berth):
    server, x = berth.model("lin", GRPC, "--api-key=secret"), rows(1, 3)
    key, wrong = ({"authorization": f"Bearer {token}"} for token in ("secret", "secre"))
    with connect(server) as client:
        assert (
            client.is_server_live() and client.is_server_ready() and client.is_model_ready("model")
        )
        assert_fails(client.get_server_metadata, Code.UNAUTHENTICATED)
        assert_fails(
            partial(client.unload_model, "model", key),
            Code.PERMISSION_DENIED,
            "--enable-management",
        )
    assert_fails(partial(infer, server, {"x": x}, headers=wrong), Code.UNAUTHENTICATED)
    assert_fails(
        ProtoReflectionDescriptorDatabase(channel(server)).get_services, Code.UNAUTHENTICATED
    )
    assert_close(infer(server, {"x": x}, headers=key).as_numpy("output_0"), expected("lin", x))


def test_a_client_made_from_reflection_alone(shared):
    link, x = channel(shared("lin")), rows(1, 3)
    database = ProtoReflectionDescriptorDatabase(link)
    assert {"inference.GRPCInferenceService", "grpc.health.v1.Health"} <= set(
        database.get_services()
    )
    method = descriptor_pool.DescriptorPool(database).FindMethodByName(
        "inference.GRPCInferenceService.ModelInfer"
    )
    request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    call = link.unary_unary(
        "/inference.GRPCInferenceService/ModelInfer", request.SerializeToString, reply.FromString
    )
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "contents": {"fp32_contents": x[0]}}
    [raw] = call(request(model_name="model", inputs=[tensor])).raw_output_contents
    assert_close(np.frombuffer(raw, "f4"), expected("lin", x)[0])


def test_a_call_that_was_given_up_never_runs(berth):
    server = berth.model("Slow", GRPC, "--batching=off")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.invoke, [[1.0]])
        wait_until(server.forward_calls)
        ask = partial(infer, server, {"x": np.zeros([1, 1], "f4")})
        with pytest.raises(InferenceServerException):
            ask(client_timeout=0.2)
        assert answer(first.result()) == [[1]]
    assert ask().as_numpy("output_0") == [[2]]


def test_sigterm_fails_health_and_answers_what_is_in_hand(berth):
    server = berth.model("Slow", GRPC, "--shutdown-delay=300ms")
    health, Status = health_pb2_grpc.HealthStub(channel(server)), health_pb2.HealthCheckResponse
    watch = health.Watch(health_pb2.HealthCheckRequest(service="inference.GRPCInferenceService"))
    assert (
        health.Check(health_pb2.HealthCheckRequest()).status == next(watch).status == Status.SERVING
    )
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(infer, server, {"x": np.full([1, 1], 1.5, "f4")})
        wait_until(server.forward_calls)
        started = time.monotonic()
        server.process.send_signal(signal.SIGTERM)
        assert next(watch).status == Status.NOT_SERVING
        assert slow.result().as_numpy("output_0") == [[1]]
    assert server.wait() == 0 and time.monotonic() - started < 20
    assert not server.warnings("the drain is over")


def test_the_port(berth, tmp_path):
    folder = models.save("lin", tmp_path / "m")
    assert "grpc_address" not in berth.serve(folder).events("ready")[0]
    assert "grpc_address" not in berth.serve(folder, GRPC, "--enable_grpc=False").events("ready")[0]
    assert " 8081 " in berth.run("check", folder, "--enable_grpc", "True")
    with socket.create_server(("127.0.0.1", port := free_port())):
        assert "--grpc-port" in berth.fails(folder, f"--grpc_port={port}")


def test_a_call_that_passes_its_own_deadline_is_counted(berth):
    server = berth.model("Slow", GRPC)
    with pytest.raises(InferenceServerException):
        infer(server, {"x": np.float32([[1]])}, client_timeout=0.2)
    wait_until(lambda: server.metric("errors_total", protocol="grpc", status=504) == 1)

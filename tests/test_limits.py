"""Each limit on requests and connections, most of them in a container that is capped at 1 GB."""

import contextlib
import gzip
import io
import json
import queue
import socket
from functools import partial

import grpc
import numpy as np
import pytest
from PIL import Image
from support import decoders, encoders, models, wire
from support.containers import TIME_TO_BUILD, address_of, docker, when_ready
from support.handlers import write
from support.server import answer, assert_refused, npy, together, wait_until
from support.triton_grpc import address_of as grpc_address
from support.triton_grpc import infer, messages, triton

MB = 1 << 20
MEMORY = "--request-memory"
NPY = "application/x-npy"


def blank_png(side, mode="RGB"):
    Image.new(mode, (side, side)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def repeated(item, size, start="[", end="]"):
    return start + f"{item}," * (size // (len(item) + 1)) + item + end


def call_with(address, message, **options):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message, **options)
    return caught.value.code(), caught.value.details()


@pytest.fixture
def capped(image, start, tmp_path):
    models.save("id", tmp_path / "m/id")
    models.save(
        models.tiny_vision_model(), tmp_path / "m/images", "task = 'image-feature-extraction'"
    )
    decoders.save(tmp_path / "m/writer")
    encoders.save(tmp_path / "m/mood", encoders.model())
    write(tmp_path / "m/both", {"berth.toml": "steps = [{ name = 'mood' }]"})
    limits = ["--memory=1g", "--memory-swap=1g", "--publish=127.0.0.1::8081"]
    volume = f"--volume={tmp_path}/m:/mnt/models:ro"
    caches = ["--kv-cache-size=16MB", "--adapter-memory=16MB"]
    container, address = start(*limits, volume, image, "serve", "--grpc-port=8081", *caches)
    client = when_ready(container, address)
    client.grpc_address = address_of(container, 8081)
    yield client
    assert answer(client.post("/predictions/id", json=[[1.5]])) == [[1.5]]
    assert docker("inspect", "--format={{.State.OOMKilled}}", container).stdout.strip() == "false"


def send(client, model, body, content_type="application/json", **headers):
    headers["Content-Type"] = content_type
    return client.post(f"/predictions/{model}", data=body, headers=headers)


@TIME_TO_BUILD
def test_past_each_limit_the_refusal_names_it(capped):
    post = partial(send, capped)
    assert_refused(post("id", bytes(101 * MB), NPY), 413, "--max-request-size")
    assert_refused(post("id", gzip.compress(bytes(150 * MB), 1)), 413, "decompressed", "100MB")
    assert_refused(post("id", "[" * 33 + "1" + "]" * 33), 400, "32 deep")
    assert_refused(post("writer", '{"inputs":' + "[" * 100_000), 400, "128 deep")
    assert_refused(post("id", json.dumps({f"x{n}": 1 for n in range(1025)})), 400, "1024 keys")
    vast = {"name": "x", "datatype": "FP32", "shape": [1 << 40, 1 << 40], "data": [1]}
    assert_refused(capped.infer([vast], "id"), 400, "shape")
    assert_refused(post("images", blank_png(8001, "1"), "image/png"), 413, "--max-image-pixels")
    assert_refused(post("mood", json.dumps({"inputs": "a " * MB})), 413, "1MB")
    assert_refused(post("mood", json.dumps({"inputs": ["a"] * 100_001})), 400, "100000")
    assert_refused(post("writer", json.dumps({"inputs": "a " * MB})), 400, "512")


@TIME_TO_BUILD
def test_a_small_body_cannot_grow_past_the_memory(capped):
    post, size = partial(send, capped), 60 * MB
    for item in ("1", "[]", "{}", '""', "[[1]]"):
        body = repeated(item, size, '{"inputs":"a","other":[', "]}")
        for model in ("writer", "mood", "both", "images"):
            assert_refused(post(model, body), 413, MEMORY)
    assert_refused(post("id", repeated("1", size)), 413, MEMORY)
    assert_refused(post("mood", "a\n" * (size // 2), "text/csv"), 413, MEMORY)
    assert_refused(capped.post("/v1/embeddings", data=repeated("1", size)), 413, MEMORY)

    empty_inputs, whole_numbers = b"\x2a\x00" * (size // 2), bytes(size)
    for message in (empty_inputs, as_field(5, as_field(5, as_field(3, whole_numbers)))):
        for compression in (None, grpc.Compression.Gzip):
            code, words = call_with(capped.grpc_address, message, compression=compression)
            assert code == grpc.StatusCode.RESOURCE_EXHAUSTED and MEMORY in words


def as_field(tag, inner):
    """A protobuf field that has a length."""
    written = messages.InferTensorContents(bytes_contents=[inner]).SerializeToString()
    return bytes([tag << 3 | 2]) + written[1:]


@TIME_TO_BUILD
def test_large_requests_at_once_are_answered_or_refused(capped):
    tensor = npy(np.ones([40, MB // 4], "f4"))
    text = repeated("[1]", MB, '{"inputs":"a","metadata":[', "]}")
    for model, body, content_type in [
        ("id", tensor, NPY),
        ("images", blank_png(6000), "image/png"),
        ("writer", text, "application/json"),
    ]:
        post = partial(send, capped, model, body, content_type, Accept=f"{NPY}, */*;q=0.1")
        for reply in together([post] * 12):
            if not reply.ok:
                assert_refused(reply, 503, MEMORY)
        assert post().ok


def test_a_reply_that_is_never_read_is_cut_off_and_its_room_returned(berth):
    server = berth.model("id", f"{MEMORY}=64MB", "--stall-timeout=3s", "--grpc-port=0")
    body = npy(np.full([1, 3 * MB // 2], 0.1, "f4"))
    with wire.connect(server) as deaf:
        deaf.sendall(wire.head("/invocations", len(body), {"Content-Type": NPY}) + body)
        assert deaf.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        large = partial(server.invoke, body, NPY)
        assert_refused(large(), 503, MEMORY)
        assert server.invoke([[1]]).ok
        with triton.InferenceServerClient(grpc_address(server)) as client:
            assert server.get("/ping").ok and client.is_server_live()
        wait_until(lambda: large().ok)


def test_a_requests_own_images_take_turns(berth, tmp_path):
    folder = models.save(models.tiny_vision_model(), tmp_path / "m", "image_resize = 256")
    server, file = berth.serve(folder, f"{MEMORY}=32MB"), blank_png(2000)
    assert len(answer(server.post("/invocations", files=[("image", ("a.png", file))] * 8))) == 8
    assert_refused(server.invoke(blank_png(3000), "image/png"), 413, MEMORY)


def test_a_stream_that_is_not_served_is_refused_at_once(shared):
    with grpc.insecure_channel(grpc_address(shared("id"))) as channel:
        call = channel.stream_stream("/inference.GRPCInferenceService/OtherStream")
        messages_to_come = queue.Queue()
        assert call(iter(messages_to_come.get, None), 20).code() == grpc.StatusCode.UNIMPLEMENTED
        messages_to_come.put(None)


def test_a_stated_length_holds_no_room(berth):
    server = berth.model("id", f"{MEMORY}=1MB")
    with wire.connect(server) as slow:
        slow.sendall(wire.head("/invocations", MB) + b"[")
        assert server.invoke(npy(np.ones([1, 50_000], "f4")), NPY, NPY).ok


def test_connections(berth):
    server, x = berth.model("id", "--max-connections=4", "--grpc-port=0"), np.ones([1, 1], "f4")
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            idle = stack.enter_context(wire.connect(server))
            idle.sendall(wire.head("/ping", 0))
            assert b" 200 " in idle.recv(4096)
        assert_refused(reply := server.invoke([[1]]), 503, "--max-connections")
        assert reply.headers["Connection"] == "close" and server.get("/ping").ok
        code, words = call_with(grpc_address(server), b"")
        assert code == grpc.StatusCode.UNAVAILABLE and "--max-connections" in words
        with triton.InferenceServerClient(grpc_address(server)) as client:
            assert client.is_server_ready()
    wait_until(lambda: server.invoke([[1]]).ok)
    assert infer(server, {"x": x}).as_numpy("output_0") == x

"""KServe's v2 protocol, with its real clients."""

import asyncio
import json
from functools import partial

import kserve
import numpy as np
import pytest
import tritonclient.http as triton
from support import models
from support.models import assert_close, expected, rows
from support.server import (
    DATATYPES,
    answer,
    assert_refused,
    from_npy,
    npy,
    together,
    v2_input,
    v2_outputs,
)
from tritonclient.utils import InferenceServerException


def triton_infer(server, x, datatype="FP32", binary=True, **options):
    tensor = triton.InferInput("x", list(x.shape), datatype).set_data_from_numpy(x, binary)
    with triton.InferenceServerClient(server.address) as client:
        return client.infer("model", [tensor], **options)


@pytest.mark.parametrize("binary", [True, False])
def test_the_kserve_client(shared, binary):
    url, x = shared("lin").url, rows(2, 3)

    async def use():
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        assert await client.is_server_live(url) and await client.is_server_ready(url)
        assert await client.is_model_ready(url, "model")
        assert not await client.is_model_ready(url, "other")
        tensor = kserve.InferInput("x", [2, 3], "FP32")
        tensor.set_data_from_numpy(x, binary_data=binary)
        parameters = {"binary_data_output": binary}
        request = kserve.InferRequest("model", [tensor], request_id="k1", parameters=parameters)
        reply = await client.infer(url, request, model_name="model")
        with pytest.raises(Exception, match="there is no model"):
            await client.infer(url, request, model_name="other")
        await client.close()
        return reply

    reply = asyncio.run(use())
    assert (reply.id, reply.model_name) == ("k1", "model")
    assert_close(reply.outputs[0].as_numpy(), expected("lin", x))


def test_the_triton_clients_health_and_metadata(berth):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    server = berth.model("lin", "--inputs", json.dumps(inputs))
    with triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model") and not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_metadata("model") == {
            "name": "model",
            "versions": [],
            "platform": "pytorch_torchscript",
            "inputs": inputs,
            "outputs": [{"name": "output_0", "datatype": "FP32", "shape": [-1, 2]}],
        }
    assert answer(server.get("/v2/models")) == {"models": ["model"]}


@pytest.mark.parametrize("datatype", DATATYPES)
def test_binary_tensors_of_every_datatype(shared, datatype):
    x = np.abs(rows(2, 3) * 50).astype(DATATYPES[datatype])
    np.testing.assert_array_equal(
        triton_infer(shared("id"), x, datatype).as_numpy("output_0"), x, strict=True
    )


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_binary_and_json_outputs_mix(shared, binary, compression):
    x = rows(2, 3)
    outputs = [triton.InferRequestedOutput("probs", False), triton.InferRequestedOutput("logits")]
    options = {"outputs": outputs, "request_compression_algorithm": compression}
    result = triton_infer(shared("TwoOutputs"), x, binary=binary, **options)
    assert "data" in result.get_output("probs") and "data" not in result.get_output("logits")
    assert_close(result.as_numpy("logits"), x * 2)
    assert_close(result.as_numpy("probs"), np.exp(x) / np.exp(x).sum(1, keepdims=True))


def test_binary_and_json_inputs_mix(shared):
    a, b = rows(2, 2), rows(2, 2, seed=1)
    inputs = [triton.InferInput(name, [2, 2], "FP32") for name in "ab"]
    inputs[0].set_data_from_numpy(a, binary_data=False)
    inputs[1].set_data_from_numpy(b)
    with triton.InferenceServerClient(shared("DictToDict").address) as client:
        assert_close(client.infer("model", inputs).as_numpy("sum"), a + b)


def test_an_option_that_is_not_supported_is_refused(shared):
    with pytest.raises(InferenceServerException, match="shared_memory"):
        output = triton.InferRequestedOutput("output_0")
        output.set_shared_memory("region", 12)
        triton_infer(shared("id"), rows(1, 3), outputs=[output])


def test_a_raw_binary_body(berth, shared):
    options = {"data": rows(1, 3).tobytes(), "headers": {"Inference-Header-Content-Length": "0"}}
    reply = berth.model("lin", "--sample=[[1,2,3]]").post("/v2/models/model/infer", **options)
    length = int(reply.headers["Inference-Header-Content-Length"])
    result = triton.InferResult.from_response_body(reply.content, header_length=length)
    assert_close(result.as_numpy("output_0"), expected("lin", rows(1, 3)))
    assert_refused(shared("lin").post("/v2/models/model/infer", **options), 400, "--inputs")


def test_nested_data_comes_back_flat_with_an_id(shared):
    reply = answer(shared("id").infer([v2_input("x", rows(2, 2)) | {"data": [[1, 2], [3, 4]]}]))
    assert reply["outputs"][0]["data"] == [1, 2, 3, 4]
    assert reply["id"] and "model_version" not in reply


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": [1, 2, 3, 4, 5]}, "holds 6 values, but data has 5"),
        ({"shape": [-1, 3]}, "negative"),
        ({"shape": [2**32, 2**32, 2**32]}, "too large"),
        ({"shape": [2**40, 3]}, "but data has 6"),
        ({"shape": [2**40, 0], "data": []}, "too large"),
        ({"shape": [1] * 40, "data": [1]}, "32 axes"),
        ({"data": [[1, 2], [3, 4], [5, 6]]}, "nested as [3, 2]"),
        ({"datatype": "FLOAT"}, "FP32"),
        ({"data": None}, "binary_data_size"),
        ({"data": None, "parameters": {"binary_data_size": 24}}, "0 bytes are left"),
        ({"shape": "2,3"}, "invalid JSON"),
    ],
)
def test_shapes_are_checked(shared, change, words):
    assert_refused(shared("id").infer([v2_input("x", rows(2, 3)) | change]), 400, words)


@pytest.mark.parametrize(
    ("datatype", "data", "size", "words"),
    [
        ("FP32", b"1234567", 7, "takes 8 bytes"),
        ("FP32", b"123456789", 8, "1 bytes follow"),
        ("BOOL", b"\x00\x02", 2, "0 or 1"),
    ],
)
def test_binary_sizes_are_checked(shared, datatype, data, size, words):
    tensor = {"name": "x", "shape": [2], "datatype": datatype}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": size}}]}).encode()
    post = partial(shared("id").post, "/v2/models/model/infer", data=head + data)
    assert_refused(post(headers={"Inference-Header-Content-Length": str(len(head))}), 400, words)
    assert_refused(post(headers={"Inference-Header-Content-Length": "9999"}), 400, "9999")


def test_versions(berth, tmp_path):
    models.save("id", tmp_path / "m/2")
    models.save("InPlace", tmp_path / "m/10")
    server, x = berth.serve(tmp_path / "m"), {"x": np.float32([[1]])}
    assert answer(server.get("/v2/models/model"))["versions"] == ["2", "10"]
    for path, version, value in [("model", "10", 2), ("model/versions/2", "2", 1)]:
        reply = answer(server.infer(x, path))
        assert (reply["model_version"], reply["outputs"][0]["data"]) == (version, [value])
    assert server.get("/v2/models/model/versions/2/ready").ok
    assert_refused(server.infer(x, "model/versions/3"), 404, "2, 10")


def test_large_tensors_come_back_whole_while_health_answers(berth):
    server = berth.model("id")
    inputs = [rows(1, 1, 1824, 1369, seed=seed) for seed in range(8)]
    digits = [np.round(x).clip(-9, 9) for x in inputs]

    def as_json(x):
        return v2_outputs(server.infer({"x": x}))["output_0"]

    def as_binary(x):
        return triton_infer(server, x).as_numpy("output_0")

    def as_npy(x):
        return from_npy(server.invoke(npy(x), "application/x-npy", "application/x-npy"))

    def ping():
        return [server.get("/ping").status_code for _ in range(20)]

    for send, tensors in [(as_json, digits), (as_binary, inputs), (as_npy, inputs)]:
        *answers, statuses = together([*(partial(send, x) for x in tensors), ping])
        assert all(np.array_equal(*pair) for pair in zip(answers, tensors, strict=True))
        assert set(statuses) == {200}

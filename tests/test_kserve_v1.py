"""KServe's v1 protocol, and how KServe starts a runtime."""

import asyncio

import kserve
import pytest
import torch
from cloudevents.conversion import to_binary, to_structured
from cloudevents.http import CloudEvent, from_http
from support import decoders, models
from support.models import assert_close, expected, rows
from support.server import answer, assert_refused, wait_until


def test_the_kserve_client(shared):
    url, x = shared("lin").url, rows(2, 3)

    async def use():
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v1"))
        assert await client.is_server_live(url) and await client.is_model_ready(url, "model")
        reply = await client.infer(url, {"instances": x.tolist()}, model_name="model")
        with pytest.raises(Exception, match="there is no model"):
            await client.infer(url, {"instances": x.tolist()}, model_name="other")
        await client.close()
        return reply

    assert_close(asyncio.run(use())["predictions"], expected("lin", x))


def test_there_is_one_prediction_for_each_instance(shared):
    x, server = rows(3, 3), shared("TwoOutputs")
    reply = server.post("/v1/models/model:predict", json={"instances": x.tolist()})
    wanted = models.module("TwoOutputs")(torch.tensor(x))
    for name, tensor in wanted.items():
        assert_close([each[name] for each in answer(reply)["predictions"]], tensor.detach().numpy())
    assert_refused(server.post("/v1/models/model:predict", data="{"), 400, "invalid JSON")
    assert_refused(server.post("/v1/models/model:explain", json={}), 400, "explainer")
    assert_refused(server.get("/v1/models/other"), 404, "other")


def test_instances_of_text(llama):
    body = {"instances": ["How is", "The fox"], "parameters": {"max_tokens": 6}}
    wanted = [decoders.greedy(decoders.model(), prompt, 6) for prompt in body["instances"]]
    assert answer(llama.post("/v1/models/model:predict", json=body)) == {"predictions": wanted}


def test_health_needs_no_key_and_predict_does(berth):
    server = berth.model("lin", "--api-key=secret")
    assert server.get("/").ok and server.get("/v1/models/model").ok
    for path in ("/v1/models/model:predict", "/v1/models/model%3Apredict"):
        assert server.post(path, json={"instances": [[1, 2, 3]]}).status_code == 401


def test_a_link_that_appears_late(berth, tmp_path):
    flags, late = (
        [f"--model_dir={tmp_path}/link", "--model_name=iris"],
        {"MODEL_INIT_MODE": "async"},
    )
    assert "--load-timeout" in berth.fails(*flags, "--load-timeout=300ms", env=late)
    server = berth.launch(*flags, "--http_port=0", env=late)
    wait_until(lambda: server.events("waiting for"))
    (tmp_path / "link").symlink_to(models.save("lin", tmp_path / "m"))
    assert answer(server.wait_until_ready().get("/v1/models/iris"))["ready"]


@pytest.mark.parametrize("encode", [to_binary, to_structured])
def test_a_cloud_event_gets_one_back(shared, encode):
    x, attributes = rows(2, 3), {"type": "com.example.order", "source": "shop"}
    headers, body = encode(CloudEvent(attributes, {"instances": x.tolist()}))
    reply = shared("lin").post("/v1/models/model:predict", data=body, headers=headers)
    event = from_http(dict(reply.headers), reply.content)
    assert ("ce-id" in reply.headers) == (encode is to_binary)
    assert (event["type"], event["source"]) == (
        "io.kserve.inference.response",
        "io.kserve.inference.model",
    )
    assert_close(event.data["predictions"], expected("lin", x))

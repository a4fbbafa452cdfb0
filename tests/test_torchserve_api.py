"""TorchServe's management API, metrics and envelopes, against TorchServe itself."""

import pytest
import requests
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from support import peers
from support.handlers import PYTHON, write
from support.server import Client, answer, assert_refused

HANDLER = """
    import os
    from ts.metrics.dimension import Dimension

    def handle(data, context):
        if data is None:
            return None
        context.metrics.add_counter("Calls", len(data), dimensions=[Dimension("Kind", 'a"b')])
        context.metrics.add_time("Took", 1.5)
        for item in data:
            if isinstance(item, dict) and item.get("body") == "flood":
                for index in range(1000):
                    context.metrics.add_counter(f"berth_{index}", 1)
        version = context.manifest["model"]["modelVersion"]
        return [f"{version} {item if isinstance(item, int) else item.get('data')}" for item in data]
"""
PORTS = ["--http-port=0", "--management-port=0", "--metrics-port=0"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    source = write(tmp_path_factory.mktemp("source"), {"echo.py": HANDLER})
    store = tmp_path_factory.mktemp("store")
    for version in "2.0", "1.0":
        file = peers.archive(store, "echo", "--handler=echo.py", cwd=source, version=version)
        file.rename(store / f"echo{version}.mar")
    return store


def start(berth, store, *flags, env=None):
    line = ["torchserve", "--start", "--ncs", "--model-store", store, *flags, *PORTS]
    server = berth.launch(*line, env=PYTHON | (env or {})).wait_until_ready()
    server.management = Client(server.events("ready")[0]["management_address"])
    return server


def test_the_same_calls_give_the_same_replies(berth, tmp_path, store):
    def summary(reply):
        body = reply.json() if reply.text.startswith(("[", "{")) else reply.text
        if isinstance(body, list):
            keys = ["modelName", "modelVersion", "modelUrl", "minWorkers", "batchSize"]
            return sorted([*map(each.get, keys), len(each["workers"])] for each in body)
        return (reply.status_code, body) if reply.ok else reply.status_code

    calls = [
        "GET /models",
        "POST /models?url=echo1.0.mar&initial_workers=1&batch_size=3&max_batch_delay=5",
        "POST /models?url=echo1.0.mar",
        "POST /models?url=none.mar",
        "POST /models?url=echo2.0.mar&initial_workers=1",
        "GET /models",
        "GET /models/echo/all",
        "POST /predictions/echo",
        "PUT /models/echo/2.0/set-default",
        "POST /predictions/echo",
        "PUT /models/echo?min_worker=2&synchronous=true",
        "GET /models/echo",
        "GET /models/other",
        "DELETE /models/echo/2.0",
        "DELETE /models/echo/1.0",
        "POST /predictions/echo/1.0",
        "DELETE /models/echo",
        "POST /predictions/echo",
    ]
    server = start(berth, store, "--enable-model-api", "--threads=2")
    with peers.torchserve(store, tmp_path, "--enable-model-api") as peer:
        for method, path in map(str.split, calls):
            is_inference = "predictions" in path
            urls = [
                (each if is_inference else each.management).url + path for each in (server, peer)
            ]
            body = {"data": "x"} if is_inference else None
            own, other = (requests.request(method, url, data=body, timeout=120) for url in urls)
            assert summary(own) == summary(other), (method, path, own.text, other.text)


def test_changes_need_the_switch_and_stay_in_the_store(berth, store, tmp_path):
    server = start(berth, store, "--models", "mine=echo1.0.mar", "--python-workers=1")
    assert answer(server.management.get("/models/mine"))[0]["modelVersion"] == "1.0"
    assert_refused(server.management.post("/models?url=echo2.0.mar"), 403, "--enable-management")
    assert_refused(server.management.delete("/models/mine"), 403)
    assert server.management.post("/predictions/mine").status_code == 404
    server = start(berth, store, "--enable-model-api")
    assert_refused(server.management.post("/models?url=../x.mar"), 403, "outside")
    (tmp_path / "flow.war").write_bytes(b"PK")
    assert ".war workflows are not supported" in berth.fails(tmp_path / "flow.war")


def test_a_handlers_metrics_are_served_within_a_bound(berth, store):
    server = berth.serve(store / "echo1.0.mar", "--python-workers=2", env=PYTHON)
    for body in "a", "b", "flood":
        assert server.post("/predictions/echo", json=body).ok
    families = {
        each.name: each for each in text_string_to_metric_families(server.get("/metrics").text)
    }
    [calls], [took] = families["Calls"].samples, families["Took"].samples
    assert (calls.value, calls.labels["ModelName"], calls.labels["Kind"]) == (3, "echo", "a_b")
    assert (families["Took"].type, took.value) == ("gauge", 1.5)
    assert sum(name.startswith("handler_berth_") for name in families) == 254


def test_kserves_envelopes(berth, store):
    serve = [store / "echo1.0.mar", "--python-workers=1"]
    server = berth.serve(*serve, env=PYTHON | {"TS_SERVICE_ENVELOPE": "kserve"})
    for path in "/predictions/echo", "/v1/models/echo:predict":
        reply = server.post(path, json={"instances": [1, 2]})
        assert answer(reply) == {"predictions": ["1.0 1", "1.0 2"]}
    assert not server.warnings()
    server = berth.serve(*serve, env=PYTHON | {"TS_SERVICE_ENVELOPE": "kservev2"})
    body = {
        "id": "7",
        "inputs": [{"name": "in", "datatype": "BYTES", "shape": [-1], "data": ["x"]}],
    }
    for path in "/predictions/echo", "/v2/models/echo/infer":
        reply = answer(server.post(path, json=body))
        assert (reply["id"], reply["outputs"][0]["data"]) == ("7", ["1.0 x"])


def test_the_store_may_be_in_the_config(berth, store, tmp_path):
    archive = min(store.glob("*.mar")).name
    (config := tmp_path / "config.properties").write_text(
        f"model_store={store}\nload_models=only={archive}\n"
    )
    ports = ["--management-port=off", "--metrics-port=off"]
    server = berth.serve("--start", "--ts-config", config, *ports, env=PYTHON)
    assert answer(server.get("/v2/models")) == {"models": ["only"]}

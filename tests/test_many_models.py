"""Models that come and go: SageMaker's multi-model endpoints, and the v2 repository."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from support import decoders, models, s3
from support.models import assert_close, expected, rows
from support.server import answer, assert_refused, together, v2_outputs, wait_until

WIDTH = 2290


class Scaled(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def save_scaled(folder, factor, settings=None):
    return models.save(torch.jit.script(Scaled(factor)), folder, settings)


def factor_of(server, name):
    return v2_outputs(server.infer({"x": np.ones([1, 1], "f4")}, name))["output_0"].item()


def change(server, name, action, **options):
    return server.post(f"/v2/repository/models/{name}/{action}", **options)


def states(server):
    index = answer(server.post("/v2/repository/index"))
    return [(one["name"], one.get("version"), one["state"]) for one in index]


@pytest.fixture
def endpoint(berth, tmp_path):
    """Starts as SageMaker does, with tmp_path for /opt/ml."""
    platform = {"SAGEMAKER_MULTI_MODEL": "true", "SAGEMAKER_BASE_DIR": tmp_path}
    return lambda *flags: berth.serve(*flags, env=platform)


@pytest.fixture(scope="module")
def large():
    """20 MB."""
    torch.manual_seed(0)
    return torch.jit.script(torch.nn.Linear(WIDTH, WIDTH))


def load(server, name, folder):
    return server.post("/models", json={"model_name": name, "url": str(folder)})


def invoke(server, name, body):
    headers = {"X-Amzn-SageMaker-Target-Model": "any/path.tar.gz"}
    return server.post(f"/models/{name}/invoke", json=body, headers=headers)


def test_a_models_life(endpoint, tmp_path):
    server, folder, x = endpoint(), models.save("lin", tmp_path / "models/a/model"), rows(2, 3)
    assert server.get("/ping").ok and answer(server.get("/models")) == {"models": []}
    assert_refused(invoke(server, "a", x.tolist()), 404, "none")
    assert_refused(server.invoke(x.tolist()), 400, "multi-model")

    assert sorted(
        reply.status_code for reply in together([partial(load, server, "a", folder)] * 4)
    ) == [200, 409, 409, 409]
    entry = {"modelName": "a", "modelUrl": str(folder)}
    assert answer(server.get("/models/a")) == entry
    assert answer(server.get("/models")) == {"models": [entry]}
    assert_close(answer(invoke(server, "a", x.tolist())), expected("lin", x))
    assert server.metric("requests_total", model="a") == 1

    assert server.delete("/models/a").ok
    for reply in (server.delete("/models/a"), server.get("/models/a"), invoke(server, "a", [[1]])):
        assert_refused(reply, 404)
    wait_until(lambda: 'model="a"' not in server.get("/metrics").text)
    assert states(server) == [] and load(server, "a", folder).ok


def test_pages(endpoint, tmp_path):
    server, folder = endpoint(), save_scaled(tmp_path / "m", 2)
    names = [f"{number:03}" for number in range(103)]
    assert all(load(server, name, folder).ok for name in names)
    first = answer(server.get("/models"))
    second = answer(server.get("/models", params={"next_page_token": first["nextPageToken"]}))
    assert "nextPageToken" not in second
    assert [one["modelName"] for one in first["models"] + second["models"]] == names


def test_a_load_that_fails_leaves_the_server_well(endpoint, tmp_path, tmp_path_factory):
    server, good = endpoint(), save_scaled(tmp_path / "good", 2)
    (broken := models.save("lin", tmp_path / "broken") / "model.pt").write_bytes(b"PK")
    outside = save_scaled(tmp_path_factory.mktemp("outside"), 3)
    (tmp_path / "link").symlink_to(outside)
    save_scaled(tmp_path / "two/a", 1), save_scaled(tmp_path / "two/b", 1)
    for url, status, words in [
        (broken.parent, 400, "cut short"),
        (tmp_path / "missing", 400, "No such file"),
        (tmp_path / "two", 400, "several models"),
        (outside, 403, "--allow-source"),
        (tmp_path / "link", 403, "outside"),
        (f"{tmp_path}/../{outside.name}", 403, "outside"),
        ("s3://bucket/model", 403, "outside"),
    ]:
        assert_refused(load(server, "a", url), status, words)
    assert_refused(load(server, "a/b", good), 400, "slash")
    assert_refused(server.post("/models", json={"url": str(good)}), 400, "model_name")
    assert 'model="a"' not in server.get("/metrics").text
    assert load(server, "a", good).ok and answer(invoke(server, "a", [[1]])) == [[2]]


def test_the_routes_are_off_by_default(shared):
    server = shared("lin")
    for reply in (
        load(server, "a", "/opt/ml/a"),
        server.delete("/models/model"),
        change(server, "model", "load"),
        change(server, "model", "unload"),
    ):
        assert_refused(reply, 403, "--enable-management")
    assert states(server) == [("model", None, "READY")]


def test_the_budget(endpoint, tmp_path, large):
    server, folder = endpoint("--memory-limit=230MB"), models.save(large, tmp_path / "large")
    assert all(load(server, name, folder).ok for name in "abc")
    assert_refused(load(server, "d", folder), 507, "unload a model")
    full = server.megabytes()
    assert full < 230
    assert server.delete("/models/a").ok and server.megabytes() < full - 18
    assert load(server, "d", folder).ok
    # SageMaker would answer a 507 by evicting every model.
    huge = models.save(torch.jit.script(torch.nn.Linear(4500, 4500)), tmp_path / "huge")
    assert_refused(load(server, "e", huge), 400, "--memory-limit")


def test_memory_levels_off_and_calls_in_flight_are_answered(endpoint, tmp_path, large):
    server, folder, x = endpoint(), models.save(large, tmp_path / "large"), rows(1, WIDTH)
    wanted, after = large(torch.from_numpy(x)).detach(), []
    for cycle in range(100):
        assert load(server, f"m{cycle}", folder).ok
        assert_close(answer(invoke(server, f"m{cycle}", x.tolist())), wanted, 1e-4)
        assert server.delete(f"/models/m{cycle}").ok
        after.append(server.megabytes())
    assert max(after[50:]) < max(after[:10]) + 10

    assert load(server, "slow", models.save("Slow", tmp_path / "slow", "batching = 'off'")).ok
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(invoke, server, "slow", [[0.3]]) for _ in range(3)]
        server.wait_for_arrivals(3)
        assert server.delete("/models/slow").ok
        assert sorted(answer(call.result()) for call in calls) == [[[1]], [[2]], [[3]]]


def test_a_text_model_comes_and_goes(endpoint, tmp_path):
    folder = decoders.save(tmp_path / "m")
    adapted = decoders.save_adapter(folder / "adapters/a")
    server, body = endpoint("--memory-limit=300MB"), {"inputs": "How is", "adapters": "a"}
    for _ in range(2):
        assert load(server, "one", folder).ok
        assert decoders.text_of(invoke(server, "one", body)) == decoders.greedy(
            adapted, "How is", 30
        )
        assert_refused(load(server, "two", folder), 507)
        assert server.delete("/models/one").ok
    assert not server.warnings("outlasts")


def test_the_repository_with_tritons_client(berth, tmp_path):
    root = tmp_path / "all"
    save_scaled(root / "a/1", 1), save_scaled(root / "a/2", 2), save_scaled(root / "b", 3)
    server = berth.serve(root, "--enable-management")
    save_scaled(root / "a/10", 10), shutil.rmtree(root / "a/1")
    shutil.make_archive(root / "c", "gztar", save_scaled(tmp_path / "c", 4))
    (root / "d").mkdir(), (root / "d/model.pt").write_text("not a model")
    with triton.InferenceServerClient(server.address) as client:
        client.unload_model("b")
        assert not client.is_model_ready("b") and client.is_server_ready()
        client.load_model("a"), client.load_model("c")
        assert_refused(change(server, "d", "load"), 400, "d/model.pt")
        assert "d/model.pt" in client.get_model_repository_index()[-1]["reason"]
    assert states(server) == [
        ("a", "2", "READY"),
        ("a", "10", "READY"),
        ("b", None, "UNAVAILABLE"),
        ("c", None, "READY"),
        ("d", None, "UNAVAILABLE"),
    ]
    assert len(answer(server.post("/v2/repository/index", json={"ready": True}))) == 3
    assert answer(change(server, "b", "load", json={})) == {"name": "b", "load": True}
    assert [factor_of(server, name) for name in ("a", "a/versions/2", "b", "c")] == [10, 2, 3, 4]
    save_scaled(tmp_path / "beside", 5)
    for name in ("nope", "..%2Fbeside", "a%2F2", "%2E%2E"):
        assert change(server, name, "load").status_code == 404
    assert_refused(change(server, "nope", "unload"), 404, "nope")


def test_a_sole_model_keeps_its_name_and_its_place(berth, tmp_path):
    save_scaled(tmp_path / "all/first", 2)
    server = berth.serve(tmp_path / "all", "--enable-management", "--model-name=mine")
    save_scaled(tmp_path / "all/first", 3), save_scaled(tmp_path / "all/second", 4)
    assert change(server, "mine", "load").ok and answer(server.invoke([[1]])) == [[3]]
    assert states(server) == [("mine", None, "READY"), ("second", None, "UNAVAILABLE")]
    shutil.rmtree(tmp_path / "all/first")
    assert_refused(change(server, "mine", "load"), 400, "no model in", "first")
    assert factor_of(server, "mine") == 3


def test_a_repository_that_starts_empty(berth, tmp_path):
    (root := tmp_path / "all").mkdir()
    server = berth.serve(root, "--multi-model")
    save_scaled(root / "a", 2)
    assert states(server) == [("a", None, "UNAVAILABLE")]
    assert change(server, "a", "load").ok and factor_of(server, "a") == 2


def test_no_request_fails_during_reloads(berth, tmp_path):
    signature = 'inputs = [{name = "x", datatype = "FP32", shape = [-1, 1]}]'
    folder, done = save_scaled(tmp_path / "m", 1, signature), threading.Event()
    server = berth.serve(folder, "--enable-management")

    def call(x):
        factors = []
        while not done.is_set():
            factors.append(answer(server.invoke([[x]]))[0][0] / x)
        return factors

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call, x) for x in (3, 7, 11, 13)]
        try:
            for factor in range(2, 12):
                save_scaled(folder, factor)
                assert change(server, "model", "load").ok and factor_of(server, "model") == factor
            models.save("lin", folder)
            assert_refused(change(server, "model", "load"), 400, "declared signature")
            (folder / "model.pt").write_bytes(b"")
            assert_refused(change(server, "model", "load"), 400, "model.pt")
        finally:
            done.set()
    seen = [caller.result() for caller in callers]
    assert all(factors == sorted(factors) and set(factors) <= set(range(1, 12)) for factors in seen)
    assert factor_of(server, "model") == 11 and states(server) == [("model", None, "READY")]
    assert server.metric("requests_total", protocol="sagemaker", model="model") == sum(
        map(len, seen)
    )


def test_a_reload_keeps_streams_and_registered_adapters(berth, tmp_path):
    folder, adapted = (
        decoders.save(tmp_path / "m", "slow"),
        decoders.save_adapter(tmp_path / "a", "slow"),
    )
    server = berth.serve(folder, "--enable-management", f"--allow-source={tmp_path}")
    assert server.post("/adapters", json={"name": "a", "src": f"{tmp_path}/a"}).ok
    parameters = {"max_new_tokens": 300, "ignore_eos": True}
    stream = server.invoke({"inputs": "How", "parameters": parameters, "stream": True}, stream=True)
    assert change(server, "model", "load").ok
    assert len(decoders.stream_events(stream)) == 300
    reply = decoders.generate(server, "How is", 5, "a")
    assert decoders.text_of(reply) == decoders.greedy(adapted, "How is", 5)


def test_a_reload_from_s3_fetches_only_its_own_model(berth, tmp_path, s3_endpoint):
    bucket = s3.connect(s3_endpoint)
    bucket.create_bucket(Bucket="repository")

    def put(name, factor):
        file = save_scaled(tmp_path / "upload", factor) / "model.pt"
        bucket.upload_file(file, "repository", f"all/{name}/model.pt")

    put("a", 1), put("b", 2)
    paths = []

    def respond(handler):
        paths.append(handler.path)
        handler.forward(s3_endpoint)

    with s3.stand_in(respond) as proxy:
        access = s3.CREDENTIALS | {"AWS_ENDPOINT_URL": proxy.url}
        server = berth.serve("s3://repository/all", "--enable-management", env=access)
        put("a", 3), put("c", 4), paths.clear()
        assert states(server)[-1] == ("c", None, "UNAVAILABLE")
        assert change(server, "a", "load").ok and change(server, "c", "load").ok
    assert [factor_of(server, name) for name in "abc"] == [3, 2, 4]
    assert not [path for path in paths if "/b/" in path]

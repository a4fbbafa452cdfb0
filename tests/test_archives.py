"""TorchServe's archives, made by its archiver, against TorchServe itself."""

import csv
import json
import shutil
import zipfile
from functools import partial

import numpy as np
import pytest
import requests
import torch
from support import models, peers
from support.encoders import assert_same
from support.handlers import PYTHON, write
from support.pictures import as_file, photos
from support.server import answer, assert_refused, together, v2_outputs

FILES = {
    "net.py": """
        import torch

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(3, 2)
    """,
    "rows.py": """
        import torch
        from ts.torch_handler.base_handler import BaseHandler
        from ts.utils.util import PredictionException

        class Rows(BaseHandler):
            def preprocess(self, data):
                rows = [each.get("body", each.get("data")) for each in data]
                if "no" in rows:
                    raise PredictionException("not that", 422)
                scale = self.context.model_yaml_config["handler"]["scale"]
                return torch.tensor(rows).float() * scale
    """,
    "rows.yaml": "batchSize: 4\nmaxBatchDelay: 200\nmaxWorkers: 1\nhandler:\n  scale: 2\n",
    "echo.py": """
        from ts.handler_utils.utils import send_intermediate_predict_response

        def handle(data, context):
            if data is None:
                return None
            if context.get_request_header(0, "X-Stream"):
                for piece in "ab":
                    ids = context.request_ids
                    send_intermediate_predict_response([piece], ids, "", 200, context)
                return ["c"]
            own = context.get_request_header(0, "X-Own")
            context.set_response_header(0, "X-Back", own or "none")
            context.metrics.add_counter("Calls", 1)
            fields = sorted(data[0].items())
            seen = {name: [type(value).__name__, len(value)] for name, value in fields}
            return [[seen, context.model_name, context.manifest["model"]["modelVersion"]]]
    """,
    "first.py": "def handle(data, context): return data and [data[0]['body']]",
    "index_to_name.json": json.dumps({str(index): ["id", f"kind {index}"] for index in range(8)}),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    source = write(tmp_path_factory.mktemp("source"), FILES)
    archive = partial(peers.archive, store := tmp_path_factory.mktemp("store"), cwd=source)
    torch.save(models.module("lin").state_dict(), source / "weights.pth")
    weights = ["--model-file=net.py", "--serialized-file=weights.pth"]
    archive("rows", *weights, "--handler=rows.py", "--config-file=rows.yaml")
    archive("echo", "--handler=echo.py")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 16, 16), torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten()
    models.save(torch.jit.script(torch.nn.Sequential(*layers)), source)
    vision = ["--serialized-file=model.pt", "--extra-files=index_to_name.json"]
    archive("vision", *vision, "--handler=image_classifier")
    return store


def test_the_same_store_gives_the_same_replies(berth, tmp_path, store):
    photo, server = (
        as_file(photos()[0], "PNG"),
        berth.serve(store, "--python-workers=1", env=PYTHON),
    )
    cases = [
        ("rows", {"json": [1, 2, 3]}),
        ("rows/1.0", {"json": [4, 5, 6]}),
        ("rows/2.0", {"json": [4, 5, 6]}),
        ("rows", {"json": "no"}),
        ("echo", {"json": {"a": 1}, "headers": {"X-Own": "mine"}}),
        ("echo", {"data": "é".encode(), "headers": {"Content-Type": "text/plain"}}),
        ("echo?top=3", {"data": b"\xff\x00"}),
        ("echo", {"data": {"data": "a b", "other": "c"}}),
        ("echo", {"files": {"data": ("a.png", photo, "image/png")}}),
        ("vision", {"data": photo}),
        ("vision", {"files": {"data": ("a.png", photo, "image/png")}}),
    ]
    with peers.torchserve(store, tmp_path) as peer:
        for path, options in cases:
            own, other = (each.post(f"/predictions/{path}", **options) for each in (server, peer))
            assert own.status_code == other.status_code, (path, own.text, other.text)
            assert own.headers.get("X-Back") == other.headers.get("X-Back")
            if other.ok:
                assert_same(own.json(), other.json(), 0.002 if path == "vision" else 1e-6)
        for each in (server, peer):
            assert (
                each.post("/predictions/echo", data=b"x", headers={"X-Stream": "1"}).text == "abc"
            )

    bodies = [[1, 2, 3], "no", [1], [4, 5, 6]]
    replies = together([partial(server.post, "/predictions/rows", json=body) for body in bodies])
    wanted = models.expected("lin", [[2, 4, 6], [8, 10, 12]])
    models.assert_close([answer(replies[0]), answer(replies[3])], wanted)
    assert_refused(replies[1], 422, "not that")
    assert_refused(replies[2], 500, "cannot be multiplied")


def test_the_image_classifier_needs_no_python(berth, store):
    server = berth.serve(store / "vision.mar", "--python=/no/such/python")
    reply = requests.put(f"{server.url}/predictions/vision", data=as_file(photos()[0], "JPEG"))
    assert len(answer(reply)) == 5 and all(label.startswith("kind") for label in reply.json())
    as_form = server.post("/predictions/vision", data={"data": as_file(photos()[0], "JPEG")})
    assert answer(as_form) == reply.json()


def test_a_handler_that_answers_only_the_first(berth, tmp_path):
    source = write(tmp_path / "source", FILES)
    file = peers.archive(
        tmp_path, "first", "--handler=first.py", "--config-file=rows.yaml", cwd=source
    )
    server, bodies = berth.serve(file, env=PYTHON), [[number] for number in range(8)]
    replies = together([partial(server.invoke, body) for body in bodies])
    assert [answer(reply) for reply in replies] == bodies
    instances = [{"body": body} for body in bodies]
    reply = server.post("/v1/models/first:predict", json={"instances": instances})
    assert answer(reply) == {"predictions": bodies}
    server.wait_for_log("one at a time")
    assert len(server.warnings("one at a time")) == 1


def test_a_handler_that_writes_beside_its_files_keeps_its_folder(berth, tmp_path):
    code = "def handle(data, context):\n    open('note', 'a').close()\n    return [1]"
    file = peers.archive(tmp_path, "m", "--handler=h.py", cwd=write(tmp_path / "s", {"h.py": code}))
    first, second = (berth.serve(file, env=PYTHON) for _ in range(2))
    assert answer(first.invoke([])) == answer(second.invoke([])) == 1


def test_kserves_layout(berth, tmp_path, store):
    snapshot = {"models": {"linear": {"1.0": {"marName": "rows.mar", "minWorkers": 1}}}}
    properties = "inference_address=http://0.0.0.0:8085\nmodel_store=/mnt/models/model-store\n"
    properties += f"model_snapshot={json.dumps(snapshot)}\n"
    folder = write(tmp_path / "m", {"config/config.properties": properties})
    shutil.copytree(store, folder / "model-store")
    server, wanted = berth.serve(folder, env=PYTHON), models.expected("lin", [[2, 4, 6]] * 2)
    assert answer(server.get("/v1/models"))["models"] == ["linear"] and not server.warnings(
        "effect"
    )
    reply = server.post("/v1/models/linear:predict", json={"instances": [{"data": [1, 2, 3]}] * 2})
    models.assert_close(answer(reply)["predictions"], wanted)
    outputs = v2_outputs(server.infer({"x": np.float32([1, 2, 3])}, "linear"))
    models.assert_close(outputs["x"], wanted[0])


def test_the_image_classifier_keeps_its_labels_on_every_path(berth, tmp_path, store):
    server, pixels = berth.serve(store / "vision.mar"), torch.rand(2, 3, 32, 32)
    with zipfile.ZipFile(store / "vision.mar") as archive:
        best = torch.jit.load(archive.extract("model.pt", tmp_path))(pixels).softmax(1).topk(5)
    wanted = [
        {f"kind {index}": score for score, index in zip(*row, strict=True)}
        for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]
    reply = server.post("/v1/models/vision:predict", json={"instances": pixels.tolist()})
    assert_same(answer(reply)["predictions"], wanted)
    photo = as_file(photos()[0], "PNG")
    [_, [cell]] = csv.reader(server.invoke(photo, "image/png", "text/csv").text.splitlines())
    assert json.loads(cell) == answer(server.invoke(photo, "image/png"))

"""What a caller may load, on HTTP and gRPC alike, and where its text may end up."""

import csv
import io
import re
from urllib.parse import quote

import numpy as np
import pytest
import requests
from support import decoders, encoders, models
from support.server import Client, answer, assert_refused, free_port, wait_until
from support.triton_grpc import connect, triton
from tritonclient.utils import InferenceServerException

ODD = 'x"}\n{"level":"ERROR","message":"forged\x1b[2J\r\nX-Forged: 1'


def post_as_written(server, path, **options):
    """requests would tidy the path."""
    request = requests.Request("POST", server.url, **options).prepare()
    request.url = server.url + path
    with requests.Session() as session:
        return session.send(request, timeout=60)


def test_no_name_or_source_leaves_the_repository(berth, tmp_path):
    models.save("lin", tmp_path / "repository/inside")
    outside = models.save("id", tmp_path / "outside")
    models.save("id", tmp_path / "repository2")
    server = berth.serve(tmp_path / "repository", "--enable-management", "--grpc-port=0")
    (tmp_path / "repository/link").symlink_to(outside)

    names = ["..", "../outside", "inside/../../outside", "..\\outside", str(outside), "link"]
    for name in [*names, "%2e%2e%2foutside", "inside\0", "../repository2"]:
        for written in (quote(name, safe=""), quote(name, safe="").replace(".", "%2e")):
            reply = post_as_written(server, f"/v2/repository/models/{written}/load")
            assert reply.status_code in (400, 403, 404), name
            reply = post_as_written(server, f"/predictions/{written}", json=[[1]])
            assert reply.status_code == 404, name
        with connect(server) as client, pytest.raises(InferenceServerException):
            client.load_model(name)
    for source in ["../outside", "../repository2", "link", "gone/../../outside"]:
        for prefix in ("", "file://"):
            body = {"model_name": "x", "url": f"{prefix}{tmp_path}/repository/{source}"}
            assert_refused(server.post("/models", json=body), 403, "--allow-source")
    assert answer(server.get("/v1/models"))["models"] == ["model"]


@pytest.mark.parametrize("form", ["json", "text"])
def test_callers_text_stays_out_of_logs_headers_and_labels(berth, tmp_path, form):
    models.save("lin", tmp_path / "m/lin")
    decoders.save_adapter(adapter := tmp_path / "m/.adapter")
    decoders.save(tmp_path / "m/writer")
    flags = ["--enable-management", "--log-level=debug"]
    ports = [f"--http-port={(port := free_port())}", f"--grpc-port={(grpc_port := free_port())}"]
    server = berth.launch(tmp_path / "m", *flags, *ports, f"--log-format={form}")
    Client.__init__(server, f"127.0.0.1:{port}")
    wait_until(lambda: "ready" in server.output and "address" in server.output)

    in_path, x = quote(ODD, safe=""), np.ones([1, 3], "f4")
    replies = [
        server.post(f"/predictions/{in_path}", json=[[1]]),
        server.post(f"/predictions/lin?adapter={in_path}", json=[[1]]),
        server.post(f"/{in_path}"),
        server.infer({ODD: x, "other": x}, "lin", id=ODD),
        server.infer({"x": x}, "lin", id=ODD, parameters={ODD: ODD}),
        server.post("/predictions/writer", json={"inputs": "a", "parameters": {ODD: 1}}),
        server.post("/models/writer/adapters", json={"name": ODD, "src": str(adapter)}),
        server.post("/predictions/writer", json={"inputs": "a", "adapters": ODD}),
        server.post("/models", json={"model_name": ODD, "url": f"{tmp_path}/m/lin"}),
        server.post("/models", json={"model_name": "x", "url": f"{tmp_path}/m/{ODD}"}),
        server.post(f"/v2/repository/models/{in_path}/load"),
    ]
    with triton.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client:
        for call in (client.get_model_metadata, client.load_model):
            with pytest.raises(InferenceServerException):
                call(ODD)
    assert all(reply.status_code < 500 and "X-Forged" not in reply.headers for reply in replies)
    assert "forged" not in server.get("/metrics").text and "\x1b" not in server.output
    start = r'\{"timestamp"' if form == "json" else r"\d{4}-\d\d-\d\dT"
    assert all(re.match(start, line) for line in server.output.splitlines())


def test_callers_text_stays_in_its_cell_and_is_no_formula(berth, tmp_path):
    server = berth.serve(encoders.save(tmp_path / "m", encoders.model(task="question-answering")))
    for text, wanted in {"=": r"\=", "@": r"\@", "+": r"\+", '"': '"', ",": ",", "a": "a"}.items():
        reply = server.invoke({"inputs": {"question": "who", "context": text}}, accept="text/csv")
        [row] = csv.DictReader(io.StringIO(reply.text))
        assert row["answer"] == wanted

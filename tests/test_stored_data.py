"""What the release at commit cb95438 stored, which every later release must still use.

Never make the files in stored/cb95438 again: a new release adds a folder of its own.

- iris/ is that commit's examples/iris/model.pt.
- cache/ is the --cache-dir after that binary ran `berth check` on each of SOURCES, against the
  `remote` fixture below.
- settings/ and graphs/ hold every key of its berth.toml, and it passed the tests below with them.
- job/out is what `berth transform iris --input=job/in --output=job/out` left under
  `prlimit --fsize=1000 --core=0`, with which the kernel killed it in the middle of a write.
"""

import contextlib
import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import decoders, encoders, models, s3
from support.handlers import PYTHON, write
from support.models import assert_close
from support.server import Process, answer, wait_until

STORED = Path(__file__).parent / "stored/cb95438"
MODEL = STORED / "iris/model.pt"
FLOWERS = [[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]]

# An entry's name is a hash that covers the endpoint, so the port is part of what was stored.
PORT = 29438
SOURCES = ["s3://stored/iris/model.pt", "s3://stored/iris", "hf://org/iris"]

# Each folder's keys, with their values as `berth check` prints them.
SETTINGS = {
    "table": {
        "batching": "off",
        "max_batch_size": "7",
        "max_batch_requests": "3",
        "max_batch_delay": "5ms",
        "max_queue": "11",
        "request_timeout": "45s",
        "load-timeout": "2m",
        "inputs": '[{"name":"measurements","datatype":"FP32","shape":[-1,4]}]',
        "sample": "[[5.1,3.5,1.4,0.2]]",
        "csv_header": "id,a,b,note,c,d",
        "input_columns": "a,b,c,d",
        "id_columns": "id",
        "on_bad_record": "mark",
        "invocations_format": "pytorch",
    },
    "pictures": {
        "task": "image-feature-extraction",
        "image_resize": "48x64",
        "image_crop": "32",
        "image_filter": "bicubic",
        "image_mean": "[0.5,0.25,0.75]",
        "image_std": "[0.5,0.5,0.25]",
        "max_image_pixels": "1000000",
    },
    "writer": {
        "devices": "cpu,cpu",
        "tensor_parallel": "2",
        "stream_format": "sse",
        "dtype": "fp32",
        "quantize": "int8",
        "max_model_len": "96",
        "max_batch_tokens": "64",
        "kv_cache_size": "8MB",
        "prefix_cache_size": "2MB",
        "adapters": "./shelf",
        "adapter_refresh": "10s",
        "max_adapters": "4",
        "adapter_memory": "16MB",
        "pin_adapters": "voice",
    },
    "mood": {"parameters": '{"top_k":2}'},
    "piped": {"pipeline": "true"},
    "script": {"python_workers": "2", "worker_timeout": "20s", "whole_bodies": "true"},
}
# The other keys have tests of their own: weights, ensemble, combine, output, and steps with name,
# model, version, adapter, input, content_type, when.value and when.is.

TELL_TYPE = """
    def handle(model, requests):
        return [request.headers["content-type"] for request in requests]
"""


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def iris(rows):
    with torch.no_grad():
        return torch.jit.load(MODEL)(torch.tensor(rows, dtype=torch.float32)).numpy()


@pytest.fixture
def remote(s3_endpoint):
    """S3 and the Hub, each with the model. `downloads` has the paths that it was fetched from."""
    client, data = s3.connect(s3_endpoint), MODEL.read_bytes()
    with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
        client.create_bucket(Bucket="stored")
    client.put_object(Bucket="stored", Key="iris/model.pt", Body=data)
    client.put_object(Bucket="stored", Key="iris/notes/about.txt", Body=b"Three kinds of iris.\n")
    commit, oid = "0123456789" * 4, hashlib.sha256(data).hexdigest()
    listing = [{"path": "model.pt", "size": len(data), "lfs": {"oid": oid}}]
    hub = {
        "/api/models/org/iris/revision/main": json.dumps({"sha": commit}).encode(),
        f"/api/models/org/iris/tree/{commit}": json.dumps(listing).encode(),
        f"/org/iris/resolve/{commit}/model.pt": data,
    }

    def respond(request):
        path = request.path.partition("?")[0]
        if request.command == "GET" and path.endswith((".pt", ".txt")):
            server.downloads.append(path)
        request.reply(200, hub[path]) if path in hub else request.forward(s3_endpoint)

    with contextlib.ExitStack() as stack:

        def listen():
            # Another run of these tests may have the port.
            with contextlib.suppress(OSError):
                return stack.enter_context(s3.stand_in(respond, port=PORT))

        server = wait_until(listen)
        server.downloads = []
        server.env = s3.CREDENTIALS | {"AWS_ENDPOINT_URL": server.url, "HF_ENDPOINT": server.url}
        yield server


@pytest.mark.parametrize("source", SOURCES)
def test_a_cached_source_is_not_fetched_again(berth, stored, remote, source):
    server = berth.serve(source, f"--cache-dir={stored}/cache", env=remote.env)
    assert_close(answer(server.invoke(FLOWERS)), iris(FLOWERS))
    assert remote.downloads == []
    berth.check(source, env=remote.env)
    assert remote.downloads, "with an empty cache, a download is noticed"


def add_model(folder):
    match folder.name:
        case "pictures":
            models.save(models.tiny_vision_model(), folder)
        case "writer":
            decoders.save_adapter(decoders.save(folder) / "shelf/voice")
        case "mood" | "piped":
            encoders.save(folder, encoders.model())
        case "script":
            write(folder, {"berth_handler.py": TELL_TYPE})


@pytest.mark.parametrize("name", SETTINGS)
def test_every_setting_in_a_model_file_takes_effect(berth, stored, name):
    add_model(folder := stored / "settings" / name)
    report = berth.check(folder, env=PYTHON).replace(str(folder), ".")
    lines = re.findall(r"^ +(\S+) +(.*?) +\((\S+) in \./berth.toml\)$", report, re.M)
    wanted = [(key.replace("_", "-"), value, key) for key, value in SETTINGS[name].items()]
    assert sorted(lines) == sorted(wanted) and "no effect" not in report


def test_weights_that_are_elsewhere(berth, stored):
    server = berth.serve(stored / "settings/table")
    reply = server.invoke("id,a,b,note,c,d\nx7,5.1,3.5,wet,1.4,0.2\n", "text/csv", "text/csv")
    header, (name, *scores, error) = (line.split(",") for line in reply.text.splitlines())
    assert (header[0], name, error) == ("id", "x7", "")
    assert_close([float(score) for score in scores], iris(FLOWERS)[0])


def test_an_ensemble_and_a_workflow(berth, stored):
    folder, x = stored / "graphs", models.rows(2, 3)
    for path, name in {"same": "id", "scaled/1": "lin", "scaled/2": "InPlace"}.items():
        models.save(name, folder / path)
    write(folder, {"told/berth_handler.py": TELL_TYPE})
    voice = decoders.save_adapter(decoders.save(folder / "writer") / "adapters/voice")
    server = berth.serve(folder, env=PYTHON)

    mean = (models.expected("id", x) + models.expected("InPlace", x)) / 2
    assert_close(answer(server.post("/predictions/mean", json=x.tolist())), mean)
    for mode, text in {"long": decoders.greedy(voice, "$5 long", 6), "short": None}.items():
        reply = answer(server.post("/predictions/flow", json={"x": x.tolist(), "mode": mode}))
        assert_close(reply.pop("numbers"), models.expected("lin", x))
        assert reply == {"type": "application/x-npy", "text": text}


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def table_in(file):
    if ".csv" in file.suffixes:
        return np.loadtxt(file, delimiter=",")
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_a_killed_job_is_resumed(berth, stored):
    given, out = stored / "job/in", stored / "job/out"
    finished = ["a.csv.out", "b.jsonl.out"]
    assert files_in(out) == [*finished, "part/.c.csv.out.partial"]

    def state():
        # Written again, they would have the same bytes.
        return [((out / name).read_bytes(), (out / name).stat().st_mtime_ns) for name in finished]

    before = state()
    arguments = ["transform", stored / "iris", f"--input={given}", f"--output={out}"]
    berth.started.append(job := Process(arguments, None, berth.cache))
    assert job.wait() == 0 and "2 written, 2 already finished" in job.output, job.output
    assert state() == before
    assert files_in(out) == [*finished, "part/c.csv.out", "part/d.jsonl.out"]
    for name in files_in(given):
        assert_close(table_in(out / f"{name}.out"), iris(table_in(given / name)))

"""hf:// sources, from a stand-in for the Hub. test_checkpoints.py fetches real models."""

import hashlib
import json
import shutil

import pytest
from support import decoders, s3
from support.decoders import generate, greedy
from support.decoders import text_of as text

PROMPT = "How is the weather"


@pytest.fixture
def hub(tmp_path):
    """Serves org/name from a folder. `tamper` may answer a download in its place."""
    folder = decoders.save(tmp_path / "repository")
    for unwanted in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx", "README.md"):
        (folder / unwanted).write_text("never fetched")

    def listed(file):
        oid = hashlib.sha256(file.read_bytes()).hexdigest()
        return {"path": file.name, "size": file.stat().st_size, "lfs": {"oid": oid}}

    def respond(handler):
        hub.paths.append(handler.path)
        *route, last = handler.path.split("/")
        if route[-3:] == ["org", "name", "revision"]:
            handler.reply(200, json.dumps({"sha": f"commit-of-{last}"}).encode())
        elif route[-1] == "tree":
            handler.reply(200, json.dumps([listed(file) for file in folder.iterdir()]).encode())
        elif route[-2] != "resolve":
            handler.reply(401)
        else:
            start = int(handler.headers.get("Range", "=0-").split("=")[1][:-1])
            data = (folder / last).read_bytes()[start:]
            handler.reply(206 if start else 200, **hub.tamper(last, {"body": data}))

    with s3.stand_in(respond) as hub:
        hub.paths, hub.tamper, hub.env = [], lambda _, reply: reply, {"HF_ENDPOINT": hub.url}
        yield hub


def test_only_what_is_read_is_fetched_and_only_once(berth, hub):
    env = hub.env | {"HF_MODEL_ID": "org/name", "HF_MODEL_REVISION": "v2", "HF_TOKEN": "secret"}
    server = berth.serve(env=env)
    assert text(generate(server)) == greedy(decoders.model(), PROMPT, 8)
    assert {headers["Authorization"] for headers in hub.seen} == {"Bearer secret"}
    assert "secret" not in server.output
    files = {path.split("/")[-1] for path in hub.paths if "/resolve/commit-of-v2/" in path}
    assert {name for name in files if not name.endswith(("json", "jinja"))} == {"model.safetensors"}
    hub.paths.clear()
    berth.serve("hf://org/name@v2", env=hub.env)
    assert hub.paths == ["/api/models/org/name/revision/v2"]


def test_a_download_resumes_and_is_verified(berth, hub):
    hub.tamper = lambda _, reply: {"body": reply["body"][::-1]}
    assert "SHA-256" in berth.fails("hf://org/name", env=hub.env)
    hub.tamper = lambda _, reply: reply | {"cut_at": 100_000}
    server = berth.serve("hf://org/name", env=hub.env)
    assert text(generate(server)) == greedy(decoders.model(), PROMPT, 8)
    assert any("Range" in headers for headers in hub.seen)


def test_a_model_that_is_not_there(berth, hub):
    assert "HF_TOKEN" in berth.fails("hf://org/gated", env=hub.env)
    assert "hf://org/name" in berth.fails("org/name", env=hub.env)
    assert "hf://org/name" in berth.fails("hf://org/../name", env=hub.env)


def test_an_adapter_finds_its_base_on_the_hub(berth, hub, tmp_path):
    adapted = decoders.save_adapter(tmp_path / "a")
    decoders.edit_json(tmp_path / "a/adapter_config.json", base_model_name_or_path="org/name")
    assert text(generate(berth.serve(tmp_path / "a", env=hub.env))) == greedy(adapted, PROMPT, 8)


def test_offline_uses_hugging_faces_own_cache(berth, hub, tmp_path):
    env = hub.env | {"HF_HUB_OFFLINE": "1", "HF_HOME": tmp_path / "home"}
    assert "HF_HUB_OFFLINE" in berth.fails("hf://org/name", env=env)
    cached = tmp_path / "home/hub/models--org--name"
    shutil.copytree(tmp_path / "repository", cached / "snapshots/abc")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    assert generate(berth.serve("hf://org/name", env=env)).ok and not hub.paths

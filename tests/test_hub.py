"""hf:// sources, from a stand-in for the Hub. test_checkpoints.py fetches real models."""

import hashlib
import json
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType
from support import decoders, gguf_files, models, onnx_files, s3
from support.decoders import generate, greedy
from support.decoders import text_of as text

PROMPT = "How is the weather"


@pytest.fixture
def hub(tmp_path):
    """Serves org/name from a folder. `tamper` changes a download, and `intercept` any reply."""
    folder = decoders.save(tmp_path / "repository")
    for unwanted in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx", "README.md"):
        (folder / unwanted).write_text("never fetched")

    def listed(file):
        oid = hashlib.sha256(file.read_bytes()).hexdigest()
        return {"path": file.name, "size": file.stat().st_size, "lfs": {"oid": oid}}

    def respond(handler):
        hub.paths.append(handler.path)
        *route, last = handler.path.split("/")
        if reply := hub.intercept(handler.path):
            status, body, headers = reply
            handler.reply(status, body, headers | {"Content-Length": len(body)})
        elif route[-3:] == ["org", "name", "revision"]:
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
        hub.intercept, hub.listing = lambda _: None, [listed(file) for file in folder.iterdir()]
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


def test_onnx_is_fetched_if_there_are_no_other_weights(berth, hub, tmp_path):
    folder = tmp_path / "repository"
    for file in [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        file.unlink()
    onnx_files.export(models.module("lin"), torch.zeros(1, 3), folder / "model.onnx", ["x"], ["y"])
    reply = berth.serve("hf://org/name", env=hub.env).invoke([[1, 2, 3]])
    models.assert_close(reply.json(), models.expected("lin", [[1, 2, 3]]))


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


def test_the_token_follows_a_redirect_only_on_the_same_host(berth, hub, tmp_path):
    with s3.stand_in(lambda handler: handler.forward(hub.url)) as storage:

        def redirect(path):
            if "org/old" in path:
                return 307, b"", {"Location": path.replace("org/old", "org/name")}
            is_first = path.endswith("model.safetensors") and hub.paths.count(path) == 1
            return is_first and (302, b"", {"Location": storage.url + path})

        hub.intercept = redirect
        (tmp_path / "token").write_text("secret\n")
        assert generate(berth.serve("hf://org/old", env=hub.env | {"HF_HOME": tmp_path})).ok
    assert [headers["Authorization"] for headers in storage.seen] == [None]
    assert sum(headers["Authorization"] != "Bearer secret" for headers in hub.seen) == 1


def test_a_listing_has_pages_and_a_limit_is_waited_out(berth, hub):
    def limit(path):
        if "/revision/" in path and hub.paths.count(path) == 1:
            return 429, b"", {"Retry-After": 0}
        if "/tree/" in path:
            link = {"Link": f'<{hub.url}/page-two>; rel="next"'}
            return 200, json.dumps(hub.listing[:2]).encode(), link
        return path == "/page-two" and (200, json.dumps(hub.listing[2:]).encode(), {})

    hub.intercept = limit
    assert text(generate(berth.serve("hf://org/name", env=hub.env))) == greedy(
        decoders.model(), PROMPT, 8
    )


def test_berths_own_cache_serves_when_the_hub_does_not(berth, hub):
    berth.serve("hf://org/name", env=hub.env)
    hub.intercept = lambda _: (503, b"", {"Retry-After": 600})
    assert berth.serve("hf://org/name", env=hub.env).warnings("cached copy")
    hub.paths.clear()
    assert generate(berth.serve("hf://org/name", env=hub.env | {"HF_HUB_OFFLINE": "1"})).ok
    assert not hub.paths


def test_a_hub_id_names_its_model(berth, hub, tmp_path):
    (tmp_path / "pointer").mkdir()
    (tmp_path / "pointer/berth.toml").write_text('weights = "hf://org/name"')
    server = berth.serve(tmp_path / "pointer", env=hub.env)
    assert server.post("/v1/completions", json={"model": "org/name", "prompt": PROMPT}).ok


def test_an_adapters_base_has_its_revision(berth, hub, tmp_path):
    decoders.save_adapter(tmp_path / "a")
    base = {"base_model_name_or_path": "org/name", "revision": "v7"}
    decoders.edit_json(tmp_path / "a/adapter_config.json", **base)
    berth.serve(tmp_path / "a", env=hub.env)
    assert hub.paths[0].endswith("/revision/v7")


def test_hooks_from_the_hub_must_be_trusted(berth, hub, tmp_path):
    (tmp_path / "repository/model.py").write_text(
        "from djl_python.input_parser import input_formatter"
    )
    assert "--trust-remote-code" in berth.fails("hf://org/name", env=hub.env)


def test_a_gguf_file_is_named_by_its_quantisation(berth, hub, tmp_path):
    folder = tmp_path / "repository"
    # With no such file, it is a branch.
    berth.serve("hf://org/name:F16", env=hub.env)
    assert "/api/models/org/name/revision/F16" in hub.paths
    shutil.rmtree(folder)
    references = {
        name: gguf_files.save(
            folder / f"m-{name}.gguf", decoders.model(), [GGMLQuantizationType[name]]
        )
        for name in ("BF16", "F16")
    }
    hub.paths.clear()
    for name, reference in references.items():
        server = berth.serve(f"hf://org/name:{name}", env=hub.env)
        decoders.check(server, reference, decoders.prompt_ids(9))
        assert hub.paths[-1].endswith(f"/m-{name}.gguf")
    server = berth.serve(env=hub.env | {"HF_MODEL_ID": "org/name:F16"})
    decoders.check(server, references["F16"], decoders.prompt_ids(9))
    assert sum("/resolve/" in path for path in hub.paths) == 2
    assert "GGUF files are in BF16, F16" in berth.fails("hf://org/name", env=hub.env)


def test_the_config_is_checked_before_the_weights_are_downloaded(berth, hub, tmp_path):
    decoders.edit_json(tmp_path / "repository/config.json", architectures=["OtherForCausalLM"])
    assert "OtherForCausalLM is not implemented" in berth.fails("hf://org/name", env=hub.env)
    assert [path.split("/")[-1] for path in hub.paths if "/resolve/" in path] == ["config.json"]

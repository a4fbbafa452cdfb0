"""ViT, DINOv2, CLIP and SigLIP beside transformers."""

import http.server
import subprocess
import threading
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from support import pictures, seq2seq, sight
from support.decoders import COMPILER, edit_json
from support.encoders import ask, assert_same
from support.jobs import finished, json_lines
from support.pictures import as_text, opened
from support.server import answer, assert_refused
from support.sight import data_url

WAYS = {"kernels": [], "libtorch": ["--gpu-kernels=emulated"]}
KINDS = ["vit", "dinov2", "dinov2 swiglu"]
FILES = sight.files()
IMAGES = [opened(file) for file in FILES]
LABELS = ["a cat", "The Weather, today!", "fox"]


def embeddings(server, inputs, **fields):
    reply = server.post("/v1/embeddings", json={"input": inputs, **fields})
    return [each["embedding"] for each in answer(reply)["data"]]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_classifier_and_its_adapters_in_one_batch(berth, tmp_path, kind, way):
    base, processor = sight.image_model(kind, classifies=True)
    folder, models = sight.save(tmp_path / "m", base, processor), {None: base}
    for name, targets in {"a": "all-linear", "patches": ["projection"]}.items():
        lora = {"target_modules": targets, "modules_to_save": ["classifier"]}
        adapted = seq2seq.save_adapter(folder / "adapters" / name, base, len(name), **lora)
        models[name] = adapted.merge_and_unload()
    server = berth.serve(folder, "--max-batch-delay=300ms", *WAYS[way], env=COMPILER)
    texts = [as_text(file) for file in FILES]
    calls = [partial(ask, server, texts, name) for name in models]
    replies = server.batched(calls, (len(models) * len(FILES) - 1) // 2)
    for reply, built in zip(replies, models.values(), strict=True):
        classify = transformers.pipeline("image-classification", built, image_processor=processor)
        assert_same(answer(reply), classify(IMAGES))
    assert not server.warnings()


@pytest.mark.parametrize("kind", KINDS)
def test_features_and_embeddings(berth, tmp_path, kind):
    built, processor = sight.image_model(kind)
    server = berth.serve(sight.save(tmp_path / "m", built, processor))
    extract = transformers.pipeline("image-feature-extraction", built, image_processor=processor)
    assert_same(answer(server.invoke(FILES[0], "image/png")), extract(IMAGES[0]))
    assert_same(answer(ask(server, [*map(as_text, FILES)], pool=True)), extract(IMAGES, pool=True))
    first = [states[0][0] for states in extract(IMAGES)]
    assert_same(embeddings(server, [data_url(FILES[0]), *map(as_text, FILES[1:])]), first)
    assert_same(embeddings(server, [{"image": as_text(FILES[1])}]), first[1:2])
    assert_refused(server.post("/v1/embeddings", json={"input": "a cat, ok?"}), 400, "base64")
    assert_refused(server.invoke(b"\x89PNG\r\n\x1a\n", "image/png"), 400, "cannot be decoded")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["clip", "older clip", "siglip"])
def test_both_towers_and_zero_shot(berth, tmp_path, kind, way):
    base, processor = sight.dual_model(kind)
    folder = sight.save(tmp_path / "m", base, processor)
    lora = {"target_modules": ["q_proj", "v_proj", "fc1"]}
    adapted = seq2seq.save_adapter(folder / "adapters/a", base, **lora).merge_and_unload()
    server = berth.serve(folder, "--model-name=model", *WAYS[way], env=COMPILER)
    parts = {"tokenizer": processor.tokenizer, "image_processor": processor.image_processor}
    for name, built in {None: base, "a": adapted}.items():
        classify = transformers.pipeline("zero-shot-image-classification", built, **parts)
        reply = ask(server, [*map(as_text, FILES)], name, candidate_labels=LABELS)
        assert_same(answer(reply), classify(IMAGES, LABELS))

        padding = "max_length" if kind == "siglip" else True
        inputs = processor(text=LABELS, images=IMAGES, padding=padding, return_tensors="pt")
        with torch.no_grad():
            output = built(**inputs)
        mixed = [data_url(FILES[0]), *LABELS, {"image": as_text(FILES[1])}]
        wanted = torch.cat([output.image_embeds[:1], output.text_embeds, output.image_embeds[1:2]])
        got = embeddings(server, mixed, model=name or "model", normalize=True)
        assert_same(got, wanted.numpy())
    form = {"data": {"candidate_labels": LABELS}, "files": {"file": FILES[0]}}
    assert_same(answer(server.post("/invocations?adapter=a", **form)), classify(IMAGES[0], LABELS))
    assert not server.warnings()
    assert_refused(server.invoke(FILES[0], "image/png"), 400, "candidate_labels")


@pytest.fixture
def classifier(tmp_path):
    built, processor = sight.image_model("vit", classifies=True)
    classify = transformers.pipeline("image-classification", built, image_processor=processor)
    return sight.save(tmp_path / "m", built, processor), classify


def test_kserve_and_batch_jobs_and_the_checks_own_line(berth, transform, tmp_path, classifier):
    folder, classify = classifier
    server = berth.serve(folder, "--model-name=model")
    instances = [{"b64": as_text(file)} for file in FILES]
    reply = server.post("/v1/models/model:predict", json={"instances": instances})
    assert_same(answer(reply)["predictions"], classify(IMAGES))

    port = server.address.split(":")[1]
    report = berth.check(folder, "--model-name=model", f"--http-port={port}")
    assert "task      image-classification" in report
    [line] = [line for line in report.splitlines() if "curl" in line]
    assert "score" in subprocess.check_output(line, shell=True, text=True)

    (tmp_path / "in/a.png").write_bytes(FILES[0])
    finished(transform(folder))
    assert_same(json_lines(tmp_path / "out/a.png.out"), [classify(IMAGES[0])])


def test_limits_and_misfits(berth, classifier):
    folder, _ = classifier
    server = berth.serve(folder, "--max-image-pixels=100")
    assert_refused(server.invoke(FILES[0], "image/png"), 413, "150×100", "--max-image-pixels")  # noqa: RUF001
    assert "fill-mask" in berth.fails(folder, "--task=fill-mask")
    edit_json(folder / "preprocessor_config.json", size={"height": 48, "width": 48})
    assert "made for 32" in berth.fails(folder)


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        is_moved = self.path.endswith("moved")
        self.send_response(302 if is_moved else 200 if "." in self.path else 404)
        self.send_header("Location", "/secret/a.png")
        self.end_headers()
        self.wfile.write(bytes(1 << 21) if "huge" in self.path else FILES[0])

    def log_message(self, *_):
        pass


def test_a_link_is_fetched_only_where_it_is_allowed(berth, classifier):
    folder, classify = classifier
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.asked, url = [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, daemon=True).start()
        assert_refused(ask(berth.serve(folder), f"{url}/open/a.png"), 400, "--allow-source")
        server = berth.serve(folder, f"--allow-source={url}/open", "--max-request-size=1MB")
        for path in [
            "secret",
            "opener",
            "open/../secret",
            "open/%2e%2e/secret",
            "open/..%2fsecret",
        ]:
            assert_refused(ask(server, f"{url}/{path}/a.png"), 400, "--allow-source")
        assert not site.asked
        assert_same(answer(ask(server, f"{url}/open/a.png")), classify(IMAGES[0]))
        assert_refused(ask(server, f"{url}/open/moved"), 400, "302")
        assert_refused(ask(server, f"{url}/open/gone"), 400, "404")
        assert_refused(ask(server, f"{url}/open/huge.png"), 413, "--max-request-size")
        assert all(path.startswith("/open/") for path in site.asked)
        site.shutdown()


def test_every_form_of_file_is_close_to_the_processors_own(berth, classifier):
    folder, classify = classifier
    server, files = berth.serve(folder), pictures.every_form()
    for name, file in files.items():
        got = answer(server.invoke(file, "application/x-image"))
        scores = {each["label"]: each["score"] for each in classify(opened(file), top_k=6)}
        wanted = [scores[each["label"]] for each in got]
        assert np.allclose([each["score"] for each in got], wanted, atol=0.01), name

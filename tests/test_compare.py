"""`berth compare`, and known answers. The recorded replies come from PyTorch and transformers."""

import base64
import gzip
import json
import uuid

import numpy as np
import pytest
import torch
from support import decoders, encoders, models, s3
from support.encoders import TEXTS
from support.jobs import as_lines
from support.server import answer, assert_refused, free_port, npy, v2_input

ROWS = models.rows(6, 3)
DOUBLED = models.expected("InPlace", ROWS)
EVENT = "org.kubeflow.serving.inference."
MARKUP = "<img src=x onerror=alert(1)>"


def compare(berth, folder, requests, *flags, status=0, env=None):
    if isinstance(requests, list):
        (berth.folder / "requests.jsonl").write_text(as_lines(requests))
        requests = berth.folder / "requests.jsonl"
    flags = [f"--requests={requests}", "--json", "--log-level=error", *flags]
    output = berth.run("compare", folder, *flags, status=status, env=env)
    return output if status == 2 else json.loads(output)


def counts(report):
    return report["compared"], report["differ"]


def encoded(body):
    return base64.b64encode(body if isinstance(body, bytes) else json.dumps(body).encode()).decode()


def captured(id, content_type, request, reply, encoding):
    def part(mode, data):
        return {
            "observedContentType": content_type,
            "mode": mode,
            "data": data,
            "encoding": encoding,
        }

    parts = {"endpointInput": part("INPUT", request), "endpointOutput": part("OUTPUT", reply)}
    return {"captureData": parts, "eventMetadata": {"eventId": id}, "eventVersion": "0"}


def known(replies=DOUBLED):
    pairs = zip(ROWS.tolist(), replies.tolist(), strict=True)
    return [
        {"id": f"r{at}", "request": [row], "response": [own]} for at, (row, own) in enumerate(pairs)
    ]


@pytest.fixture
def doubler(tmp_path):
    return models.save("InPlace", tmp_path / "m")


def test_data_capture_in_s3(berth, doubler, s3_endpoint):
    def cells(row):
        return ",".join(map(str, row))

    lines = [
        captured("csv", "text/csv", cells(ROWS[0]), cells(DOUBLED[0]), "CSV"),
        captured("json", "application/json", str(ROWS.tolist()), str(DOUBLED.tolist()), "JSON"),
        captured("npy", "application/x-npy", encoded(npy(ROWS)), encoded(npy(DOUBLED)), "BASE64"),
    ]
    wrong = captured("wrong", "text/csv", "1,2,3", "2,4.5,6", "CSV")
    (client := s3.connect(s3_endpoint)).create_bucket(Bucket=(bucket := f"b{uuid.uuid4().hex}"))
    for hour, body in [
        (10, as_lines(lines).encode()),
        (11, gzip.compress(as_lines([wrong]).encode())),
    ]:
        client.put_object(
            Bucket=bucket, Key=f"capture/AllTraffic/2026/01/02/{hour}/a.jsonl", Body=body
        )
    env, source = s3.CREDENTIALS | {"AWS_ENDPOINT_URL": s3_endpoint}, f"s3://{bucket}/capture"
    assert counts(compare(berth, doubler, source, "--limit=3", env=env)) == (3, 0)
    report = compare(berth, doubler, source, status=1, env=env)
    worst = {
        "id": "wrong",
        "kind": "number",
        "place": "[1]",
        "token": None,
        "ours": "4",
        "theirs": "4.5",
    }
    assert counts(report) == (4, 1) and report["worst"] == [worst]
    assert report["largest_difference"] == pytest.approx(0.5 / 4.5)
    assert report["latency_ms"]["ours"]["p99"] > 0 and report["latency_ms"]["theirs"] is None
    assert counts(compare(berth, doubler, source, "--tolerance=0.2", env=env)) == (4, 0)


def test_lines_that_were_saved_as_one_list(berth, doubler):
    capture = captured("csv", "text/csv", "1,2,3", "2,4,6", "CSV")
    assert counts(compare(berth, doubler, [known(), [capture] * 2])) == (len(ROWS) + 2, 0)


def test_rows_of_csv_and_recorded_errors(berth, doubler):
    table = {"request": "1,2,3\n4,5,6", "request_type": "text/csv", "response_type": "text/csv"}
    lines = [table | {"response": rows} for rows in ("2,4,6\r\n8,10,12", "2,4\n6,8\n10,12")]
    lines.append({"request": "text", "response": {"error": "not a number"}})
    report = compare(berth, doubler, lines, status=1)
    assert counts(report) == (2, 1) and report["both_refused"] == 1
    assert (report["worst"][0]["id"], report["worst"][0]["kind"]) == ("requests.jsonl:2", "shape")


def test_kserves_events_are_paired_by_id(berth, doubler, tmp_path):
    def record(id, kind, body, component="predictor"):
        about = {"ContentType": "application/json", "Component": component}
        return {"Id": id, "ReqType": EVENT + kind, "Bytes": encoded(body), **about}

    outputs = [v2_input("output_0", DOUBLED)]
    v2 = {
        "request": {"inputs": [v2_input("x", ROWS)]},
        "response": {"model_name": "old", "outputs": outputs},
    }
    files = {
        "a.json": json.dumps(record("1", "response", {"predictions": DOUBLED.tolist()}), indent=2),
        "b.json": json.dumps(
            [
                record("1", "request", {"instances": ROWS.tolist()}),
                record("1", "request", {"instances": ["a picture"]}, "transformer"),
                record("lost", "request", {"instances": ROWS.tolist()}),
            ]
        ),
        "c.jsonl": as_lines(
            {"specversion": "1.0", "id": "2", "type": EVENT + kind, "data": data}
            for kind, data in v2.items()
        ),
    }
    (tmp_path / "log").mkdir()
    for name, text in files.items():
        (tmp_path / "log" / name).write_text(text)
    report = compare(berth, doubler, tmp_path / "log")
    assert counts(report) == (2, 0) and report["requests"] == 3


def test_against_another_model_a_version_and_a_url(berth, doubler, tmp_path):
    bodies = [[row] for row in ROWS.tolist()]
    same = models.save("Picky", tmp_path / "same")
    report = compare(berth, doubler, bodies, f"--against={same}", "--concurrency=3")
    assert counts(report) == (6, 0) and report["latency_ms"]["theirs"]["p50"] > 0
    report = compare(berth, doubler, [*bodies, [[13]], "text"], f"--against={same}", status=1)
    [worst] = report["worst"]
    assert (worst["id"], worst["kind"], worst["ours"]) == ("requests.jsonl:7", "status", "200")
    assert "unlucky" in worst["theirs"] and report["both_refused"] == 1

    for version, name in enumerate(["Identity", "Picky", "InPlace"], 1):
        models.save(name, tmp_path / f"versions/{version}")
    versions = tmp_path / "versions"
    assert counts(compare(berth, versions, bodies, "--against=version=2")) == (6, 0)
    assert counts(compare(berth, versions, bodies, "--against=version=1", status=1)) == (6, 6)
    assert counts(compare(berth, versions, known(ROWS), "--use-version=1")) == (6, 0)
    named = [
        {"path": "/predictions/old/1", "request": bodies[0]},
        {"path": "/v2/models/old/versions/1/infer", "request": {"inputs": [v2_input("x", ROWS)]}},
    ]
    assert counts(compare(berth, versions, named, "--against=version=2")) == (2, 0)

    server = berth.serve(same, "--model-name=other", "--api-key=secret")
    env, url = {"AGAINST_API_KEY": "secret"}, f"--against={server.url}"
    assert counts(compare(berth, doubler, bodies, url, env=env)) == (6, 0)
    assert counts(compare(berth, doubler, bodies, f"{url}/predictions/other", env=env)) == (6, 0)
    assert (
        "401"
        in compare(berth, doubler, bodies, url, "--api-key=secret", status=1)["worst"][0]["theirs"]
    )


def test_what_cannot_run_exits_with_2(berth, doubler, tmp_path):
    (broken := tmp_path / "broken.jsonl").write_text("[[1]]\n\n{oops}\n")
    for folder, requests, flags, words in [
        (doubler, broken, [], "line 3"),
        (doubler, tmp_path / "none", [], "No such file"),
        (doubler, [], [], "no requests"),
        (doubler, [[[1]]], [], "--against"),
        (doubler, [{"request": [[1]], "reply": [[2]]}], [], '"reply"'),
        (doubler, ["text"], [f"--against={doubler}"], "refused by both"),
        (doubler, known(), [f"--against=http://127.0.0.1:{free_port()}"], "no reply"),
        (doubler, known(), ["--against=colour=red"], "colour"),
        (doubler, known(), ["--use-adapter=a"], "adapters"),
        (doubler, known(), ["--against=quantize=int8"], "no effect"),
        (doubler, known(), [f"--save={tmp_path}/requests.jsonl"], "write over"),
        (doubler, known(), [f"--report={tmp_path}/requests.jsonl"], "write over"),
        (doubler, known(), ["--report=s3://bucket/a.html"], "local file"),
        (doubler, known(), ["--against=dtype="], "no value"),
        (doubler, known(), ["--against=localhost:8080"], "http://"),
        (tmp_path / "none", known(), [], "No such file"),
    ]:
        assert words in compare(berth, folder, requests, *flags, status=2)


def test_a_chosen_adapter_replaces_that_of_each_request(berth, tmp_path):
    folder, prompt = decoders.save(tmp_path / "m"), "How is the weather"
    built = {
        name: decoders.save_adapter(folder / "adapters" / name, seed=ord(name)) for name in "ab"
    }
    length, greedy = {"max_new_tokens": 8}, {"max_tokens": 8, "temperature": 0}
    plain = {"inputs": prompt, "parameters": length}
    triton = {"text_input": prompt, "sampling_parameters": '{"lora_name": "a", "max_tokens": 8}'}
    lines = [
        plain | {"adapters": "a"},
        plain | {"parameters": length | {"adapter_id": "a"}},
        {"request": plain, "path": "/invocations?adapter=a"},
        {"request": plain, "headers": {"X-Amzn-SageMaker-Adapter-Identifier": "a"}},
        {"request": {"model": "a", "prompt": prompt} | greedy, "path": "/v1/completions"},
        {"request": triton, "path": "/v2/models/a/generate"},
    ]
    assert counts(compare(berth, folder, lines, "--against=adapter=a")) == (6, 0)
    for other in ("", "b"):
        report = compare(berth, folder, lines, f"--against=adapter={other}", status=1)
        assert [each["kind"] for each in report["worst"]] == ["text"] * 6

    compare(berth, folder, lines, "--use-adapter=b", f"--save={folder}/known-answers.jsonl")
    saved = (folder / "known-answers.jsonl").read_text().splitlines()
    wanted = decoders.greedy(built["b"], prompt, 8)
    assert json.loads(saved[0])["response"]["generated_text"] == wanted
    assert berth.serve(folder).events("it gives its known answers")[0]["count"] == 6


def test_text_by_its_first_other_token_and_samples_by_shape(berth, tmp_path):
    folder, words = decoders.save(tmp_path / "m"), decoders.tokenizer()
    adapted = decoders.save_adapter(folder / "adapters/a")
    prompt = "How is the weather"
    texts = [decoders.greedy(each, prompt, 12) for each in (decoders.model(), adapted)]
    greedy = {"inputs": prompt, "parameters": {"max_new_tokens": 12}}
    chat = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 4}
    message = {"role": "assistant", "content": "Anything"}
    stream = "".join(
        f"data: {json.dumps({'choices': [{'text': piece}]})}\n\n" for piece in texts[0]
    )
    lines = [
        {"request": greedy, "response": {"generated_text": texts[0]}},
        {
            "path": "/v1/chat/completions",
            "request": chat,
            "response": {"id": "x", "choices": [{"message": message}]},
        },
        {
            "path": "/v1/completions",
            "request": {"prompt": prompt, "max_tokens": 12, "temperature": 0, "stream": True},
            "response": stream,
            "response_type": "text/event-stream",
        },
    ]
    report = compare(berth, folder, lines)
    assert counts(report) == (3, 0) and report["shape_only"] == 1

    ids = [words.encode(text, add_special_tokens=False) for text in texts]
    first = next(at for at, (one, other) in enumerate(zip(*ids, strict=False)) if one != other)
    [worst] = compare(berth, folder, [greedy], "--against=adapter=a", status=1)["worst"]
    assert (worst["kind"], worst["place"], worst["token"]) == ("text", "generated_text", first)
    mine = [{"request": greedy, "response": {"generated_text": texts[1]}}]
    assert counts(compare(berth, folder, mine, "--use-adapter=a")) == (1, 0)

    # Only the checkpoint says that it samples.
    decoders.edit_json(folder / "generation_config.json", do_sample=True, temperature=9.0)
    drawn = [{"request": greedy, "response": [{"generated_text": "Anything"}]}]
    assert compare(berth, folder, drawn, "--invocations-format=huggingface")["shape_only"] == 1


def test_labels_and_embeddings_and_another_precision(berth, tmp_path):
    built = encoders.model()
    folder, classify = (
        encoders.save(tmp_path / "m", built),
        encoders.pipeline("text-classification", built),
    )
    lines = [
        {
            "request": {"inputs": text, "parameters": {"top_k": 2}},
            "response": classify(text, top_k=2),
        }
        for text in TEXTS
    ]
    assert counts(compare(berth, folder, lines)) == (len(TEXTS), 0)
    best, second = lines[0]["response"]
    best["label"], second["label"] = second["label"], best["label"]
    assert compare(berth, folder, lines, status=1)["worst"][0]["kind"] == "label"

    built = encoders.model(task="feature-extraction")
    folder = encoders.save(tmp_path / "e", built)
    with torch.no_grad():
        vector = (
            built(**encoders.tokenizer("bert")(TEXTS[0], return_tensors="pt"))[0][0].mean(0).numpy()
        )
    turned = vector + 0.2 * np.roll(vector, 1)
    request = {"path": "/v1/embeddings", "request": {"input": TEXTS[0]}}
    lines = [
        request | {"response": {"data": [{"embedding": each.tolist()}]}}
        for each in (vector, turned)
    ]
    report = compare(berth, folder, lines, status=1)
    cosine = vector @ turned / np.linalg.norm(vector) / np.linalg.norm(turned)
    assert counts(report) == (2, 1) and report["least_cosine"] == pytest.approx(cosine, abs=1e-5)
    assert (
        0.99
        < compare(berth, folder, lines, "--against=quantize=w8a8", "--min-cosine=0.99")[
            "least_cosine"
        ]
        < 1
    )


def test_the_report_stands_alone_and_shows_text_as_text(berth, doubler, tmp_path, browser):
    lines = [*known(), {"id": MARKUP, "request": [[1.5]], "response": [[MARKUP]]}]
    (tmp_path / "a.jsonl").write_text(as_lines(lines))
    flags = [f"--requests={tmp_path}/a.jsonl", f"--report={tmp_path}/a.html"]
    assert "7 compared: 6 agree, and 1 differ" in berth.run("compare", doubler, *flags, status=1)
    page, asked = browser.new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url := (tmp_path / "a.html").as_uri())
    assert asked == [url] and page.locator("svg polyline").count() == 2
    assert page.get_by_text(MARKUP).count() == 2 and not page.locator("img").count()


def test_known_answers_keep_a_bad_model_from_traffic(berth, tmp_path):
    folder = models.save("InPlace", tmp_path / "m")
    (folder / "known-answers.jsonl").write_text(as_lines(known()))
    server = berth.serve(folder, "--enable-management", "--api-key=k")
    key = {"Authorization": "Bearer k"}
    assert server.events("it gives its known answers")[0]["count"] == len(ROWS)
    assert "berth_requests_total{" not in server.get("/metrics", headers=key).text

    models.save("Identity", folder)
    assert_refused(
        server.post("/v2/repository/models/model/load", headers=key), 400, "fails 6 of the 6"
    )
    assert answer(server.invoke([[1.5]], headers=key)) == [[3]]
    assert "known-answers.jsonl" in berth.fails(folder)
    assert "fails 6" in berth.run("check", folder, status=1)
    assert counts(compare(berth, folder, folder / "known-answers.jsonl", status=1)) == (6, 6)
    berth.serve(folder, "--known-answers=off")
    assert "missing" in berth.fails(folder, "--known-answers=other.jsonl")

    # What is saved can be known, in any format.
    binary = {"request_base64": encoded(npy(ROWS)), "request_type": "application/x-npy"}
    text = {"request": "1,2.5", "request_type": "text/csv", "headers": {"Accept": "text/csv"}}
    compare(berth, folder, [binary, text, [[1]]], f"--save={folder}/known-answers.jsonl")
    assert answer(server.post("/v2/repository/models/model/load", headers=key))
    assert answer(server.invoke([[1.5]], headers=key)) == [[1.5]]
    assert server.events("it gives its known answers")[1]["count"] == 3

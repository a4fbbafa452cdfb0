"""A task on every protocol and in every format."""

import csv
import json
import subprocess

import numpy as np
import pytest
import tritonclient.http
from support import encoders
from support.encoders import LONG, TEXTS, assert_same, pipeline
from support.server import Process, answer, assert_refused
from support.triton_grpc import triton

CSV, LINES, JOB = "text/csv", "application/jsonlines", {"SAGEMAKER_BATCH": "true"}
PAIRS = [{"text": "no", "text_pair": text} for text in TEXTS]


@pytest.fixture(scope="module")
def classify():
    return pipeline("text-classification", encoders.model())


def lines(reply):
    assert reply.status_code == 200 and reply.text.endswith("\n"), reply.text
    return reply.content.decode().split("\n")[:-1]


def labelled(rows):
    return [{"label": label, "score": float(score)} for label, score in rows]


def quoted(texts):
    return "".join(f'"{text}"\n' for text in texts)


def test_invocations(classifier, classify):
    wanted = classify(TEXTS)
    assert_same(answer(classifier.invoke(TEXTS[1], "text/plain")), wanted[1:2])
    assert_same(answer(classifier.invoke(TEXTS)), wanted)
    assert_same(answer(classifier.invoke(PAIRS[0])), classify(PAIRS[0]))
    reply = classifier.post("/invocations?top_k=2", json={"inputs": "no"})
    assert_same(answer(reply), classify("no", top_k=2))

    body = "\n".join(json.dumps({"inputs": text}) for text in TEXTS)
    for media_type in (LINES, "application/json"):
        replies = [json.loads(line) for line in lines(classifier.invoke(body, media_type))]
        assert_same(replies, [[each] for each in wanted])

    body = "inputs\n" + quoted(TEXTS)
    assert_same(answer(classifier.invoke(body, CSV)), wanted)
    for reply in (classifier.invoke(body, CSV, CSV), classifier.invoke(TEXTS, accept=CSV)):
        header, *rows = csv.reader(lines(reply))
        assert header == ["label", "score"]
        assert_same(labelled(rows), wanted)
    body = "text_pair,text\n" + "".join(f'"{text}",no\n' for text in TEXTS)
    assert_same(answer(classifier.invoke(body, CSV)), classify(PAIRS))
    assert_same(answer(classifier.invoke(body.replace("text", "Text", 2), CSV)), classify(PAIRS))
    assert_same(
        answer(classifier.post("/invocations?top_k=null", json={"inputs": "no"})),
        classify("no", top_k=None),
    )
    assert_refused(classifier.invoke("good, I think", CSV), 400, "line 1", "quote text")


def test_kserve_v1(classifier, classify):
    body = {"instances": TEXTS, "parameters": {"top_k": None}}
    reply = classifier.post("/v1/models/model:predict", json=body)
    assert_same(answer(reply), {"predictions": classify(TEXTS, top_k=None)})


@pytest.mark.parametrize("library", [tritonclient.http, triton])
def test_v2_and_grpc(classifier, classify, library):
    [ready] = classifier.events("ready")
    address = ready["grpc_address"] if library is triton else classifier.address

    def infer(parameters=None, **columns):
        inputs = []
        for name, texts in columns.items():
            array = np.array(texts, object)
            inputs.append(library.InferInput(name, list(array.shape), "BYTES"))
            inputs[-1].set_data_from_numpy(array)
        with library.InferenceServerClient(address) as client:
            reply = client.infer("model", inputs, parameters=parameters)
        return [json.loads(each) for each in reply.as_numpy("output_0")]

    assert_same(infer(text=TEXTS), classify(TEXTS))
    assert_same(infer({"top_k": 2}, any=TEXTS), classify(TEXTS, top_k=2))
    assert_same(infer(text_pair=TEXTS, text=["no"] * 4), classify(PAIRS))
    assert_same(infer(pairs=[["no", text] for text in TEXTS]), classify(PAIRS))


def test_a_batch_job_gets_a_line_for_each_record(berth, tmp_path, classify):
    folder = encoders.save(tmp_path / "m", encoders.model())
    server = berth.serve(folder, "--on-bad-record=mark", "--max-queue=2", env=JOB)
    assert answer(server.get("/execution-parameters"))["MaxPayloadInMB"] == 1
    texts, wanted = TEXTS * 50, classify(TEXTS) * 50
    *rows, bad = csv.reader(lines(server.invoke(quoted([*texts, LONG]), CSV)))
    assert_same(labelled(row[:2] for row in rows), wanted)
    assert bad[:2] == ["", ""] and bad[2].startswith("line 201: the text has")
    for media_type, records in (
        ("text/plain", texts),
        ("application/json", map(json.dumps, texts)),
    ):
        replies = lines(server.invoke("\n".join(records), media_type))
        assert_same([json.loads(line)[0] for line in replies], wanted)


@pytest.mark.parametrize("task", [*encoders.CLASSES, "zero-shot-classification"])
def test_every_task_answers_alike_everywhere(berth, tmp_path, task):
    """test_encoders.py compares the reply on /invocations with transformers."""
    saved = task if task in encoders.CLASSES else "text-classification"
    folder, flags = encoders.save(tmp_path / "m", encoders.model("bert", saved)), [f"--task={task}"]
    if saved != task:
        flags += ['--parameters={"candidate_labels": "a,b"}']
    cells = ["where?", TEXTS[0]] if task == "question-answering" else ["Ada is in [MASK]"]
    item = dict(zip(["question", "context"], cells, strict=True)) if len(cells) > 1 else cells[0]
    server = berth.serve(folder, *flags)
    wanted = answer(server.invoke({"inputs": [item, item]}))

    reply = server.post("/v1/models/model:predict", json={"instances": [item, item]})
    assert_same(answer(reply)["predictions"], wanted)
    given = {"name": "text", "datatype": "BYTES", "shape": [2, len(cells)], "data": cells * 2}
    [output] = answer(server.infer([given]))["outputs"]
    assert_same([json.loads(each) for each in output["data"]], wanted)

    (tmp_path / "a.csv").write_text(f"7,{quoted(cells).strip().replace(chr(10), ',')}\n" * 3)
    paths = [f"--input={tmp_path}/a.csv", f"--output={tmp_path}/out", "--id-columns=1"]
    process = Process(["transform", folder, *flags, *paths], None, berth.cache)
    assert process.wait() == 0, process.output
    _, _, (name, *row) = csv.reader((tmp_path / "out/a.csv.out").read_text().splitlines())
    if len(row) > 1:
        assert_same(
            [type(own)(cell) for cell, own in zip(row, wanted[0].values(), strict=True)],
            [*wanted[0].values()],
        )
    else:
        assert_same(json.loads(row[0]), wanted[0])
    assert name == "7"

    report = berth.check(folder, *flags, f"--http-port={server.address.split(':')[1]}")
    [command] = [line for line in report.splitlines() if "curl" in line]
    done = subprocess.run(command + " --fail", shell=True, capture_output=True, text=True)
    assert f"task      {task}" in report and json.loads(done.stdout)

"""Graphs of models."""

import json

import numpy as np
import pytest
import torch
from support import decoders, encoders, models, wire
from support.encoders import TEXTS, assert_same
from support.handlers import PYTHON, write
from support.models import assert_close, expected
from support.server import Process, answer, assert_refused, v2_outputs, wait_until
from support.triton_grpc import triton

ROWS = models.rows(4, 3)

DIAMOND = """
    output = { product = "$join.product", probs = "$two.probs" }

    [[steps]]
    name = "join"
    input = { a = "$two.logits", b = "$double" }

    [[steps]]
    name = "two"
    input = "$input.x"

    [[steps]]
    name = "double"
    model = "in_place"
    input = { x = "$input.x" }
"""
TEXT = """
    sample = { text = "Ada" }

    [[steps]]
    name = "clean"
    input = "$input.text"

    [[steps]]
    name = "label"
    adapter = "own"
    input = { inputs = "$clean", parameters = { top_k = 2 } }

    [[steps]]
    name = "write"
    adapter = "voice"
    input = { inputs = "$$5 ${label.0.label}: ${clean}", parameters = { max_new_tokens = 6 } }

    [output]
    labels = "$label.*.label"
    text = "$write.generated_text"
"""
CLEAN = """
    def handle(model, requests):
        return [request.json().strip() for request in requests]
"""
# It answers only once its sibling has a request too.
MEET = """
    import time

    def load(folder, device):
        return folder

    def handle(folder, requests):
        (folder / "came").touch()
        while len(list(folder.parent.glob("*/came"))) < 2:
            time.sleep(0.01)
        return [folder.name]
"""


class Minus(torch.nn.Module):
    def forward(self, a, b):
        return a - b


def test_named_tensors_fan_out_and_in(berth, tmp_path):
    for name, model in {"two": "TwoOutputs", "in_place": "InPlace", "join": "DictToDict"}.items():
        models.save(model, tmp_path / "m" / name, "sample = [[1.0]]" if name == "two" else None)
    folder = write(tmp_path / "m", {"flow/berth.toml": DIAMOND})
    server, wanted = (
        berth.serve(folder),
        {"product": 4 * ROWS**2, "probs": torch.tensor(ROWS).softmax(1)},
    )
    replies = [answer(server.invoke(body)) for body in ({"x": ROWS.tolist()}, ROWS.tolist())]
    for reply in [*replies, v2_outputs(server.infer({"x": ROWS}, "flow"))]:
        assert list(reply) == list(wanted)
        for name in wanted:
            assert_close(reply[name], wanted[name])
    assert_refused(server.invoke({"y": [[1]], "z": [[1]]}), 400, "$input.x")
    report = berth.check(folder)
    assert "input --> double (model in_place)" in report and "two + double --> join" in report


def test_python_an_encoder_and_a_generator_on_every_protocol(berth, tmp_path):
    folder = write(tmp_path / "m", {"flow/berth.toml": TEXT, "clean/berth_handler.py": CLEAN})
    encoders.save(folder / "label", encoders.model())
    merged = encoders.save_adapter(
        folder / "label/adapters/own", encoders.model(), "text-classification"
    )
    voice = decoders.save_adapter(decoders.save(folder / "write") / "adapters/voice")

    def reference(text):
        labels = [
            each["label"]
            for each in encoders.pipeline("text-classification", merged)(text, top_k=2)
        ]
        return {"labels": labels, "text": decoders.greedy(voice, f"$5 {labels[0]}: {text}", 6)}

    server, texts = berth.serve(folder, "--grpc-port=0", env=PYTHON), TEXTS[:2]
    wanted = [reference(text) for text in texts]
    assert answer(server.invoke({"text": f" {texts[0]} "})) == wanted[0]
    assert answer(server.invoke(texts[0], "text/plain")) == wanted[0]
    for body, kind in [
        ("".join(f'"{text}"\n' for text in texts), "text/csv"),
        ("\n".join(map(json.dumps, texts)), "application/jsonlines"),
    ]:
        lines = server.invoke(body, kind).content.split(b"\n")[:-1]
        assert [json.loads(line) for line in lines] == wanted
    reply = server.post("/v1/models/flow:predict", json={"instances": texts})
    assert answer(reply) == {"predictions": wanted}
    client = triton.InferenceServerClient(server.events("ready")[0]["grpc_address"])
    given = triton.InferInput("text", [2], "BYTES").set_data_from_numpy(np.array(texts, object))
    assert [
        json.loads(each) for each in client.infer("flow", [given]).as_numpy("output_0")
    ] == wanted

    assert_refused(server.invoke({"text": encoders.LONG}), 400, "step label", "tokens")
    assert_refused(server.invoke({"text": 1}), 500, "step clean", "AttributeError")
    assert_refused(server.invoke({"txet": "a"}), 400, "there is no text")
    assert server.metric("requests_total", model="write", protocol="workflow") == 11

    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    arguments = ["transform", folder, f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/out"]
    assert (process := Process(arguments, PYTHON, berth.cache)).wait() == 0, process.output
    lines = (tmp_path / "out/in.jsonl.out").read_bytes().split(b"\n")[:-1]
    assert [json.loads(line) for line in lines] == wanted

    write(folder, {"flow/berth.toml": TEXT.replace("0.label", "0.labl")})
    assert "step write: $label.0.labl" in berth.fails(folder, env=PYTHON)
    write(folder, {"flow/berth.toml": TEXT.replace('"own"', '"other"')})
    assert "has no adapter other" in berth.fails(folder, env=PYTHON)


def test_tensors_reach_python_and_come_back(berth, tmp_path):
    code = """
        import io, numpy

        def handle(model, requests):
            return [numpy.load(io.BytesIO(request.body))[:, [0, 1, 0]] for request in requests]
    """
    steps = """
        steps = [
            { name = "lin" },
            { name = "widen", input = "$lin", content_type = "application/x-npy" },
            { name = "again", model = "lin", input = "$widen" },
        ]
    """
    models.save("lin", tmp_path / "m/lin")
    folder = write(tmp_path / "m", {"flow/berth.toml": steps, "widen/berth_handler.py": code})
    server, wanted = (
        berth.serve(folder, env=PYTHON),
        expected("lin", expected("lin", ROWS)[:, [0, 1, 0]]),
    )
    assert_close(answer(server.invoke(ROWS.tolist())), wanted)
    assert_close(v2_outputs(server.infer({"x": ROWS}, "flow"))["output_0"], wanted)
    reply = server.invoke(
        "\n".join(",".join(map(str, row)) for row in ROWS), "text/csv", "text/csv"
    )
    assert_close(np.loadtxt(reply.text.splitlines(), delimiter=","), wanted)


def test_a_condition_on_a_tensor_and_inputs_by_place(berth, tmp_path):
    steps = """
        [[steps]]
        name = "first"
        model = "id"

        [[steps]]
        name = "minus"
        when = { value = "$first", is = [1, 2] }
        input = ["$first", [[10]]]
    """
    models.save("id", tmp_path / "m/id")
    models.save(torch.jit.trace(Minus(), (torch.ones(1, 1),) * 2), tmp_path / "m/minus")
    server = berth.serve(write(tmp_path / "m", {"flow/berth.toml": steps}))
    assert [answer(server.invoke([[value]])) for value in (2, 3)] == [[[-8]], None]
    reply = server.post("/v1/models/flow:predict", json={"instances": [[1], [3]]})
    assert answer(reply) == {"predictions": [[[-9]], None]}
    assert_refused(server.invoke([[1], [3]]), 400, "one value")
    broken = steps.replace('["$first", [[10]]]', '{ a = "$first" }')
    assert "no input b" in berth.fails(write(tmp_path / "m", {"flow/berth.toml": broken}))


def test_independent_steps_run_at_the_same_time(berth, tmp_path):
    files = {f"{name}/berth_handler.py": MEET for name in "ab"}
    files["flow/berth.toml"] = 'request_timeout = "20s"\nsteps = [{ name = "a" }, { name = "b" }]'
    server = berth.serve(write(tmp_path / "m", files), env=PYTHON)
    assert_same(answer(server.invoke({})), {"a": "a", "b": "b"})


@pytest.mark.parametrize("is_impatient", [False, True])
def test_the_deadline_and_cancellation_reach_every_step(berth, tmp_path, is_impatient):
    models.save("Slow", tmp_path / "m/slow", 'batching = "off"')
    steps = """
        steps = [
            { name = "a", model = "slow" },
            { name = "b", model = "slow" },
            { name = "slow", input = "$a" },
        ]
    """
    timeout = "" if is_impatient else 'request_timeout = "200ms"\n'
    server = berth.serve(write(tmp_path / "m", {"flow/berth.toml": timeout + steps}))
    if is_impatient:
        with wire.invoke(server, b"[[1.0]]"):
            wait_until(server.forward_calls)
    else:
        assert_refused(server.invoke([[1.0]]), 504, "200ms")
    # Only the step that had begun has run.
    assert answer(server.post("/predictions/slow", json=[[0.0]])) == [[2]]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (
            '{name="a", input="$b"}, {name="b", input="$c"}, {name="c", input="$b"}',
            "b reads c reads b",
        ),
        ('{name="lin", input="$nobody"}', "reads $nobody"),
        ('{name="lin", when={value="input.0", is=1}}', "write when as"),
        ('{name="nobody"}', "there is no model nobody"),
        ('{name="lin", version=7}', "no version 7"),
        ('{name="lin", inputs="$input"}', "unknown field `inputs`"),
        ('{name="lin", input="costs $5 each"}', "$$ for a dollar sign"),
        ('{name="lin"}, {name="ids", input="$lin"}', "$lin is FP32, and ids takes INT64"),
        ('{name="lin"}, {name="ids", input="$lin.logits"}', "there is no $lin.logits"),
    ],
)
def test_what_is_refused_at_load(berth, tmp_path, steps, words):
    models.save(torch.jit.trace(models.module("lin"), torch.tensor(ROWS)), tmp_path / "m/lin")
    models.save(torch.jit.trace(models.module("emb"), torch.tensor([[1]])), tmp_path / "m/ids")
    assert words in berth.fails(write(tmp_path / "m", {"flow/berth.toml": f"steps = [{steps}]"}))


def test_a_workflow_that_cannot_answer_its_sample_is_not_loaded_later(berth, tmp_path):
    models.save("lin", tmp_path / "m/lin")
    flow = 'sample = {}\nsteps = [{{ name = "lin" }}]'.format
    folder = write(tmp_path / "m", {"flow/berth.toml": flow("[[1, 2, 3]]")})
    server = berth.serve(folder, "--enable-management")
    write(folder, {"flow/berth.toml": flow("[[1, 2]]")})
    assert_refused(server.post("/v2/repository/models/flow/load"), 400, "its sample")
    assert_close(
        answer(server.post("/predictions/flow", json=ROWS.tolist())), expected("lin", ROWS)
    )


def test_a_large_whole_number_stays_whole(berth, tmp_path):
    code = "def handle(model, requests): return [[16777217] for _ in requests]"
    files = {"flow/berth.toml": 'steps = [{ name = "count" }]', "count/berth_handler.py": code}
    server = berth.serve(write(tmp_path / "m", files), env=PYTHON)
    assert server.invoke([1], accept="text/csv").text.strip() == "16777217"

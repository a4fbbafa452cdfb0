"""inference.py, against the PyTorch container's own handler."""

import io
import json
import tarfile
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from support import encoders, models
from support.encoders import TEXTS, assert_same
from support.handlers import PYTHON, is_running, write
from support.peers import toolkit_replies
from support.server import answer, assert_refused, npy, together, wait_until

JSON, CSV, NPY = "application/json", "text/csv", "application/x-npy"
ROWS = models.rows(2, 3)
BATCH_OF_THREE = {"SAGEMAKER_TS_BATCH_SIZE": "3", "SAGEMAKER_TS_MAX_BATCH_DELAY": "20000"}

LOAD = """
    import json, os, torch

    def model_fn(model_dir):
        model = torch.nn.Linear(3, 2)
        model.load_state_dict(torch.load(os.path.join(model_dir, "model.pth")))
        model.register_forward_hook(lambda _, given, __: print("rows:", len(given[0])))
        return model
"""
EVERY_HOOK = """
    import json, os, torch
    from helpers import SCALE
    from sagemaker_inference.errors import GenericInferenceToolkitError

    def model_fn(model_dir, context):
        assert context.system_properties["model_dir"] == model_dir
        return [torch.jit.load(os.path.join(model_dir, name, "model.pt")) for name in "hg"]

    def input_fn(body, content_type):
        if content_type != "application/json":
            raise GenericInferenceToolkitError(415, f"no {type(body).__name__}")
        return torch.tensor(json.loads(body)["rows"]) * SCALE

    def predict_fn(data, models, context):
        given = context.get_request_header(0, "X-Amzn-SageMaker-Custom-Attributes")
        return {"given": given, "answers": [model(data.clone()).tolist() for model in models]}

    def output_fn(prediction, accept):
        return json.dumps(prediction | {"accept": accept}), "application/x-own"
"""
TRANSFORM = """
    def model_fn(model_dir):
        return "model"

    def transform_fn(model, body, content_type, accept):
        return {"model": model, "type": type(body).__name__, "size": len(body), "accept": accept}
"""
BERT = """
    import json, torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    def model_fn(folder):
        model = AutoModelForSequenceClassification.from_pretrained(folder)
        return model, AutoTokenizer.from_pretrained(folder)

    def input_fn(body, content_type):
        return json.loads(body)["text"] if content_type == "application/json" else body

    def predict_fn(text, loaded):
        model, tokenizer = loaded
        return model(**tokenizer(text, return_tensors="pt")).logits.softmax(1)[0].tolist()

    def output_fn(scores, accept):
        return json.dumps(scores)
"""


def with_state_dict(folder, script=LOAD):
    write(folder, {"code/inference.py": script})
    torch.save(models.module("lin").state_dict(), folder / "model.pth")
    return folder


def case(body, content_type=JSON, accept=JSON, **others):
    body = (
        body
        if isinstance(body, bytes)
        else (body if isinstance(body, str) else json.dumps(body)).encode()
    )
    return body, {"Content-Type": content_type, "Accept": accept, **others}


def parsed(body, content_type):
    if content_type == NPY:
        array = np.load(io.BytesIO(body))
        return [str(array.dtype), array.tolist()]
    return (
        np.loadtxt(io.BytesIO(body), delimiter=",").tolist()
        if content_type == CSV
        else json.loads(body)
    )


def assert_like_the_toolkit(server, folder, cases):
    """All at once, so that each has others in its batch."""
    calls = [partial(server.post, "/invocations", data=body, headers=own) for body, own in cases]
    wanted = toolkit_replies(folder, cases)
    for reply, (status, kind, body) in zip(together(calls), wanted, strict=True):
        assert reply.status_code == status, (reply.text, body)
        if status == 200:
            assert reply.headers["Content-Type"] == kind
            assert_same(parsed(reply.content, kind), parsed(body, kind), 1e-6)
    return [status for status, _, _ in wanted]


def test_the_defaults_for_missing_hooks(berth, tmp_path):
    folder = with_state_dict(tmp_path / "m")
    with tarfile.open(source := tmp_path / "model.tar.gz", "w:gz") as file:
        file.add(folder, ".")
    server = berth.serve(source, "--max-batch-delay=300ms", "--python-workers=1", env=PYTHON)
    bodies = [(ROWS.tolist(), JSON), ([1, 2, 3], JSON), (npy(ROWS), NPY)]
    bodies += [("1.5,2.5,3.5\n4.5,5.5,6.5\n", CSV), ("1.5,2.5,3.5", CSV)]
    cases = [case(*body, accept) for body in bodies for accept in (JSON, CSV, NPY, "*/*")]
    assert set(assert_like_the_toolkit(server, folder, cases)) == {200}
    wait_until(
        lambda: any(int(event["message"].split()[1]) > 2 for event in server.events("rows:"))
    )

    good, bad, worse = together(
        [partial(server.invoke, body) for body in ([[1, 2, 3]], [[1]], "[")]
    )
    models.assert_close(answer(good), models.expected("lin", [[1, 2, 3]]))
    assert_refused(bad, 500, "cannot be multiplied")
    assert_refused(worse, 400, "invalid JSON")
    assert_refused(server.invoke("x", "text/html"), 415, "input_fn")


def test_every_hook_with_two_models(berth, tmp_path):
    folder = write(
        tmp_path / "m", {"code/inference.py": EVERY_HOOK, "code/helpers.py": "SCALE = 2.0"}
    )
    models.save("InPlace", folder / "h")
    models.save("lin", folder / "g")
    server = berth.serve(folder, env=PYTHON | BATCH_OF_THREE)
    attributes = "X-Amzn-SageMaker-Custom-Attributes"
    cases = [
        case({"rows": ROWS.tolist()}, **{attributes: "a=1"}),
        case({"rows": [1, 2, 3]}, accept=CSV),
    ]
    cases += [case(b"x", NPY), case({}), cases[0], cases[1]]
    assert assert_like_the_toolkit(server, folder, cases) == [200, 200, 415, 500, 200, 200]
    assert not list(folder.rglob("__pycache__"))


def test_transform_fn(berth, tmp_path):
    folder = write(tmp_path / "m", {"code/inference.py": TRANSFORM})
    cases = [case("é", CSV), case(b"\xff", "image/png"), case("text", "text/plain", "*/*")]
    assert set(assert_like_the_toolkit(berth.serve(folder, env=PYTHON), folder, cases)) == {200}
    write(folder, {"code/inference.py": TRANSFORM + "\n    def input_fn(body, kind): pass"})
    assert "cannot go with" in berth.fails(folder, env=PYTHON)


def test_three_requests_to_a_bert_classifier_get_three_answers(berth, tmp_path):
    folder = write(encoders.save(tmp_path / "m", encoders.model()), {"code/inference.py": BERT})
    server = berth.serve(folder, env=PYTHON | BATCH_OF_THREE)
    cases = [case({"text": TEXTS[0]}), case(TEXTS[1], CSV), case({"text": TEXTS[2]})]
    assert assert_like_the_toolkit(server, folder, cases) == [200] * 3
    assert server.forward_calls() == 1


def test_a_hugging_face_script_gets_that_containers_defaults(berth, tmp_path):
    script = "def output_fn(prediction, accept): return str([each['label'] for each in prediction])"
    folder = write(encoders.save(tmp_path / "m", encoders.model()), {"code/inference.py": script})
    wanted = encoders.pipeline("text-classification", encoders.model())(TEXTS)
    reply = berth.serve(folder, "--python-workers=1", env=PYTHON).invoke({"inputs": TEXTS})
    assert reply.text == str([each["label"] for each in wanted])


def test_requirements_go_into_the_cache_and_leave_torch_alone(berth, tmp_path):
    about = "Metadata-Version: 2.1\nName: own-package\nVersion: 1\nRequires-Dist: torch\n"
    script = "import own_package\n" + "from importlib.metadata import version\n"
    script += "def model_fn(folder): pass\n"
    script += "def transform_fn(a, b, c, d): return [own_package.ANSWER, version('torch')]"
    requirements = "--no-index\n--find-links .\n-r base.txt\nown-package\n"
    write(tmp_path / "m", {"code/base.txt": "torch==1.13.1"})
    folder = write(
        tmp_path / "m", {"code/inference.py": script, "code/requirements.txt": requirements}
    )
    with zipfile.ZipFile(folder / "code/own_package-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("own_package.py", "ANSWER = 42")
        wheel.writestr("own_package-1.dist-info/METADATA", about)
        wheel.writestr(
            "own_package-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"
        )
        wheel.writestr("own_package-1.dist-info/RECORD", "")
    before = sorted(folder.rglob("*"))
    server = berth.serve(folder, env=PYTHON)
    assert answer(server.invoke([])) == [42, torch.__version__.partition("+")[0]]
    assert server.warnings("torch==1.13.1 is left out") and sorted(folder.rglob("*")) == before
    assert not list(berth.cache.rglob("torch"))

    write(folder, {"code/requirements.txt": "--no-index\nno-such-package\n"})
    assert "no-such-package" in berth.fails(folder, env=PYTHON)


def test_a_multi_model_endpoint_has_one_worker_for_each(berth, tmp_path):
    script = "import os\ndef model_fn(folder): return folder\n"
    script += "def transform_fn(folder, body, kind, accept): return [folder, os.getpid()]"
    env = PYTHON | {"SAGEMAKER_MULTI_MODEL": "true"}
    server, pids = berth.serve(f"--allow-source={tmp_path}", env=env), {}
    for name in "ab":
        folder = write(tmp_path / name, {"code/inference.py": script})
        assert server.post("/models", json={"model_name": name, "url": str(folder)}).ok
        replies = together([partial(server.post, f"/models/{name}/invoke", json=[])] * 4)
        [(own, pids[name])] = {tuple(answer(reply)) for reply in replies}
        assert own == str(folder)
    assert server.delete("/models/a").ok
    assert not is_running(pids["a"]) and is_running(pids["b"])


@pytest.mark.parametrize("saved", [models.module("lin").state_dict(), models.module("lin")])
def test_weights_with_no_code_are_refused(berth, tmp_path, saved):
    torch.save(saved, tmp_path / "model.pth")
    assert "model_fn" in berth.fails(tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("start", "keep", "kept"),
    [
        ("state = {}", "state['id'] = number", "state['id']"),
        ("", "global last; last = number", "last"),
        ("class State: ...", "setattr(State, 'id', number)", "State.id"),
        ("ids = []\ndef note(number): ids.append(number)", "note(number)", "ids.pop()"),
    ],
)
def test_what_a_script_keeps_between_its_hooks_stays_with_its_request(
    berth, tmp_path, start, keep, kept
):
    script = f"""
import torch
{start}
def input_fn(body, kind):
    number = int(body)
    {keep}
    return torch.tensor([[number]])
def output_fn(prediction, accept): return [{kept}, prediction.item()]
"""
    folder = write(models.save("id", tmp_path / "m"), {"code/inference.py": script})
    server = berth.serve(folder, "--python-workers=1", env=PYTHON | BATCH_OF_THREE)
    replies = together([partial(server.invoke, number) for number in range(3)])
    assert [answer(reply) for reply in replies] == [[number] * 2 for number in range(3)]


def test_hooks_that_keep_nothing_are_batched(berth, tmp_path):
    script = """
        import json, torch
        from torch import Tensor

        SCALE, NAMES = torch.tensor(2.0), ["a", "b", "c", "d"]

        def input_fn(body, kind): return Tensor(json.loads(body)) * SCALE
        def output_fn(prediction, accept): return json.dumps(NAMES[prediction.item()])
    """
    folder = write(models.save("id", tmp_path / "m"), {"code/inference.py": script})
    assert "batching  on" in berth.check(folder, "--python-workers=1", env=PYTHON)

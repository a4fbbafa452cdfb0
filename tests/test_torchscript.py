"""What a TorchScript model may take and return, and how it is loaded."""

import json
import subprocess
from functools import partial

import numpy as np
import pytest
import torch
from support import models
from support.models import assert_close, expected, rows
from support.server import (
    DATATYPES,
    ROOT,
    answer,
    assert_refused,
    together,
    v2_input,
    v2_outputs,
)

IDS = '[[inputs]]\nname = "ids"\ndatatype = "INT64"\nshape = [-1, 2]\n'


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("DictToDict", ["sum", "product"]),
        ("DictToTuple", ["output_0", "output_1"]),
        ("DictToList", ["output_0", "output_1"]),
    ],
)
def test_structured_outputs_are_named_and_split_for_each_caller(berth, name, outputs):
    server = berth.model(name, "--max-batch-requests=2", "--max-batch-delay=20s")
    batches = [
        {"a": rows(1, 2), "b": rows(1, 2, seed=1)},
        {"b": rows(3, 2), "a": rows(3, 2, seed=2)},
    ]
    replies = together([partial(server.infer, batch) for batch in batches])
    for reply, batch in zip(replies, batches, strict=True):
        assert list(v2_outputs(reply)) == outputs
        wanted = [batch["a"] + batch["b"], batch["a"] * batch["b"]]
        assert_close(list(v2_outputs(reply).values()), wanted)
    assert server.forward_calls() == 1


@pytest.mark.parametrize(
    "body",
    [
        {"a": [[1], [2]], "b": [[3], [4]]},
        {"batch": {"a": [[1], [2]], "b": [[3], [4]]}},
        {"inputs": {"a": [[1], [2]], "b": [[3], [4]]}},
        {"instances": [{"a": [1], "b": [3]}, {"b": [4], "a": [2]}]},
    ],
)
def test_named_inputs_on_invocations(shared, body):
    assert answer(shared("DictToDict").invoke(body)) == {"sum": [[4], [6]], "product": [[3], [8]]}
    assert answer(shared("DictToTuple").invoke(body)) == [[[4], [6]], [[3], [8]]]


def test_list_and_tuple_inputs(shared):
    items = {f"items.{index}": np.float32([[index]]) for index in reversed(range(12))}
    assert v2_outputs(shared("ListInput").infer(items))["output_0"].tolist() == [list(range(12))]
    assert answer(shared("ListInput").invoke({"z": [[1]], "a": [[2]]})) == [[1, 2]]
    assert_refused(shared("ListInput").invoke({"items": [[[1]], [[2]]]}), 400, "items.0")
    assert_refused(shared("ListInput").invoke({"items.1": [[1]]}), 400, "items.0 is missing")
    assert answer(shared("TupleInput").invoke({"pair.1": [[1]], "pair.0": [[5]]})) == [[4]]
    assert_refused(shared("TupleInput").invoke({"pair.0": [[5]]}), 400, "tuple of 2")


def test_nested_outputs(shared):
    assert answer(shared("Nested").invoke([[0]])) == [[[1]], {"inner": [[[2]], [[3]]]}]
    outputs = v2_outputs(shared("Nested").infer({"x": np.float32([[0]])}))
    assert list(outputs) == ["output_0", "output_1.inner.0", "output_1.inner.1"]


def test_several_inputs_with_defaults_and_their_own_datatypes(berth):
    server = berth.model("Mixed")
    with torch.no_grad():
        wanted = models.module("Mixed")(torch.tensor([[1, 2]]), torch.tensor([[3.0, 4.0]])).numpy()
    body = {"x": [[3, 4]], "ids": [[1, 2]]}
    assert_close(answer(server.invoke(body)), wanted)
    assert_close(answer(server.invoke(body | {"shift": [[1, 1]]})), wanted + 1)
    assert_refused(server.invoke({"ids": [[1, 2]]}), 400, "x is missing")
    assert_refused(server.invoke(body | {"y": [[1]]}), 400, '"y"', "ids, x, shift")
    assert_refused(server.invoke([[1, 2]]), 400, "must name its inputs")


def test_an_argument_that_cannot_be_sent_is_an_error_at_start(berth, tmp_path):
    assert "argument mode" in berth.fails(models.save("NeedsText", tmp_path / "m"))


def test_integers_are_tried_when_fp32_is_rejected_and_then_remembered(berth):
    server = berth.model("emb")
    assert_close(answer(server.invoke("1,2", "text/csv")), expected("emb", [[1, 2]], torch.int64))
    assert_refused(server.invoke([[1.5]]), 400, "1.5", "INT64")


def extremes(kind):
    if kind is np.bool_:
        return np.array([[True, False]])
    limits = np.finfo(kind) if np.issubdtype(kind, np.floating) else np.iinfo(kind)
    small = getattr(limits, "smallest_subnormal", 1)
    return np.array([[limits.min, limits.max, small, limits.max // 3]], kind)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_comes_back_exactly(shared, datatype):
    x = extremes(DATATYPES[datatype])
    np.testing.assert_array_equal(
        v2_outputs(shared("id").infer({"x": x}))["output_0"], x, strict=True
    )


def test_bf16(shared):
    values = torch.tensor([0.1, -3e38, 257.0]).bfloat16().float().tolist()
    reply = shared("id").infer([{"name": "x", "datatype": "BF16", "shape": [3], "data": values}])
    [output] = answer(reply)["outputs"]
    assert (output["datatype"], np.float32(output["data"]).tolist()) == ("BF16", values)


@pytest.mark.parametrize(
    ("datatype", "value"),
    [
        ("UINT8", 256),
        ("UINT64", -1),
        ("INT8", -129),
        ("INT32", 1.5),
        ("INT64", 2**63),
        ("INT64", 1e17),
        ("FP16", 70000),
        ("FP32", 1e39),
        ("BOOL", 2),
        ("INT32", None),
        ("FP32", "1"),
        ("BYTES", "text"),
    ],
)
def test_a_value_that_its_datatype_cannot_hold_is_refused(shared, datatype, value):
    reply = shared("id").infer([{"name": "x", "datatype": datatype, "shape": [1], "data": [value]}])
    assert_refused(reply, 400, 'input "x"')


def test_eval_mode_is_forced(berth):
    torch.manual_seed(0)
    server = berth.model(torch.jit.script(models.regularised().train()))
    for _ in range(2):
        assert_close(
            answer(server.invoke(rows(4, 3).tolist())), expected("regularised", rows(4, 3))
        )


def test_a_trace_made_in_training_mode_gets_a_warning(berth):
    trace = partial(torch.jit.trace, example_inputs=torch.rand(4, 3), check_trace=False)
    server = berth.model(trace(models.regularised().train()))
    [warning] = server.warnings("traced in training mode")
    assert "batch_norm, dropout" in warning["message"]
    assert server.warnings("varying answers")
    assert not berth.model(trace(models.regularised().eval())).warnings()


def test_a_model_whose_answers_vary_gets_a_warning(berth):
    assert berth.model("Noisy", "--sample=[[1, 2]]").warnings("varying answers")


def test_a_known_shape_is_warmed_before_ready(berth):
    cold = berth.model("Slow", "--batching=off")
    assert cold.warnings("not warmed") and answer(cold.invoke([[0]])) == [[1]]
    warm = berth.model("Slow", "--batching=off", settings="sample = [[0.0]]")
    assert not warm.warnings("not warmed") and answer(warm.invoke([[0]]))[0][0] > 1


def test_a_trace_gives_its_signature(berth):
    example = {"a": torch.zeros(2, 5, dtype=torch.int64), "b": torch.zeros(2, 1, dtype=torch.int64)}
    server = berth.model(torch.jit.trace(models.DictToTuple(), (example,)))
    metadata = answer(server.get("/v2/models/model"))
    assert metadata["inputs"] == [
        {"name": "batch.a", "datatype": "INT64", "shape": [-1, 5]},
        {"name": "batch.b", "datatype": "INT64", "shape": [-1, 1]},
    ]
    assert metadata["outputs"][1] == {"name": "output_1", "datatype": "INT64", "shape": [-1, 5]}
    assert answer(server.invoke({"a": [[2**60 + 1]], "b": [[1]]}))[0] == [[2**60 + 2]]


def test_a_declared_signature_is_enforced(berth):
    server = berth.model("emb", settings=IDS)
    wanted = expected("emb", [[1, 2]], torch.int64)
    assert_close(answer(server.invoke([[1, 2]])), wanted)
    assert_close(answer(server.invoke([1, 2])), wanted[0])
    assert_refused(server.invoke([[1, 2, 3]]), 400, "ids", "[1, 3]", "[-1, 2]")
    assert_refused(server.infer([v2_input("ids", np.float32([[1, 2]]))]), 400, "FP32", "INT64")


def test_csv_rows_take_the_declared_shape(berth):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [-1, 2, 2]}]
    server = berth.model("id", "--inputs", json.dumps(inputs))
    assert answer(server.invoke("1,2,3,4", "text/csv")) == [[[1, 2], [3, 4]]]


def test_a_model_that_cannot_answer_its_signature_or_sample_never_gets_ready(berth, tmp_path):
    assert "declared signature" in berth.fails(models.save("lin", tmp_path / "a", IDS))
    folder = models.save("lin", tmp_path / "b", 'sample = "sample.csv"')
    (folder / "sample.csv").write_text("1,2\n")
    assert "cannot answer its sample" in berth.fails(folder)


def test_the_example_model_knows_its_flowers(berth):
    from sklearn.datasets import load_iris

    features, species = load_iris(return_X_y=True)
    server = berth.serve(ROOT / "examples/iris")
    probabilities = np.array(answer(server.invoke(features.tolist())))
    assert (probabilities.argmax(1) == species).mean() > 0.95
    reference = torch.jit.load(ROOT / "examples/iris/model.pt")
    assert_close(probabilities, reference(torch.tensor(features).float()).detach())


@pytest.mark.parametrize("flag", ["--require-gpu", "--devices=cuda:0"])
def test_a_gpu_that_was_asked_for_and_is_missing(berth, flag):
    message = berth.fails(ROOT / "examples/iris", flag)
    assert "a GPU was asked for" in message and "CUDA_VISIBLE_DEVICES" in message


def test_a_gpu_that_is_present_and_unusable(berth, tmp_path):
    driver = """
        extern "C" int cuInit(unsigned) { return 0; }
        extern "C" int cuDeviceGetCount(int* count) { *count = 1; return 0; }
        extern "C" int cuDriverGetVersion(int* version) { *version = 12020; return 0; }
    """
    build = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=driver.encode(), check=True)
    env = {"LD_LIBRARY_PATH": tmp_path, "CUDA_VISIBLE_DEVICES": None}
    message = berth.fails(ROOT / "examples/iris", env=env)
    assert "a GPU is present, but cuda:0 cannot be used" in message and "--devices cpu" in message
    assert berth.serve(ROOT / "examples/iris", "--devices=cpu", env=env).get("/ping").ok

"""ONNX models, against ONNX Runtime in this process."""

from functools import partial

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from support import models, onnx_files
from support.models import assert_close, rows
from support.server import DATATYPES, answer, assert_refused, v2_outputs


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = models.module("Mixed")

    def forward(self, ids, x):
        return self.inner(ids, x)


def save_graph(path, nodes, inputs, outputs):
    graph = helper.make_graph(nodes, "graph", inputs, outputs)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path
    )
    return path


def test_callers_share_batches_and_a_bad_one_fails_alone(berth, tmp_path):
    examples = torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, 2)
    file = onnx_files.export(Lookup(), examples, tmp_path / "m/net.onnx", ["ids", "x"], ["y"])
    server = berth.serve(tmp_path / "m", "--max-batch-delay=50ms")
    assert not server.warnings()
    sent = [{"ids": np.array([[index, 1]]), "x": rows(1, 2, seed=index)} for index in range(11)]
    *replies, bad = server.batched([partial(server.infer, inputs) for inputs in sent], 9)
    for inputs, reply in zip(sent, replies, strict=False):
        assert_close(v2_outputs(reply)["y"], onnx_files.run(file, inputs)[0])
    assert_refused(bad, 400, "out of data bounds")
    plain = server.invoke({name: array.tolist() for name, array in sent[0].items()})
    assert_close(answer(plain), onnx_files.run(file, sent[0])[0])
    assert_refused(server.infer({"ids": sent[0]["ids"], "x": rows(1, 3)}), 400, "[-1, 2]")
    metadata = answer(server.get("/v2/models/model"))
    assert metadata["platform"] == "onnxruntime_onnx"
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 2]}]


def test_every_datatype_and_an_empty_tensor(berth, tmp_path):
    kinds = {
        name: helper.np_dtype_to_tensor_dtype(np.dtype(kind)) for name, kind in DATATYPES.items()
    }
    nodes = [helper.make_node("Identity", [name], [f"{name}.out"]) for name in kinds]
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name + end, kind, ["rows", 2])
            for name, kind in kinds.items()
        ]
        for end in ("", ".out")
    )
    server = berth.serve(save_graph(tmp_path / "m.onnx", nodes, inputs, outputs))
    for values in [[0, 1], [100, 1]], np.zeros((0, 2)):
        sent = {name: np.array(values).astype(kind) for name, kind in DATATYPES.items()}
        given = v2_outputs(server.infer(sent))
        for name, array in sent.items():
            np.testing.assert_array_equal(given[f"{name}.out"], array, strict=True)


def test_weights_in_a_file_beside_it(berth, tmp_path):
    file = onnx_files.export(
        models.module("lin"), torch.zeros(1, 3), tmp_path / "model.onnx", ["x"], ["y"]
    )
    beside = {"location": "model.onnx_data", "size_threshold": 0}
    onnx.save(onnx.load(file), file, save_as_external_data=True, **beside)
    assert_close(answer(berth.serve(file).invoke([[1, 2, 3]])), models.expected("lin", [[1, 2, 3]]))


@pytest.mark.parametrize("fault", ["damaged", "strings", "no library"])
def test_what_cannot_run_says_why(berth, tmp_path, fault):
    ends = [[helper.make_tensor_value_info(name, TensorProto.STRING, [1])] for name in "ab"]
    file = save_graph(tmp_path / "m.onnx", [helper.make_node("Identity", ["a"], ["b"])], *ends)
    if fault == "damaged":
        file.write_bytes(file.read_bytes()[:20])
    error = berth.fails(file, env={"ORT_DYLIB_PATH": "/none.so"} if fault == "no library" else {})
    words = {"damaged": "parsing failed", "strings": "only tensors of numbers"}
    assert words.get(fault, "ORT_DYLIB_PATH") in error and str(file) in error

"""The two formats that follow TorchScript."""

from functools import partial

import numpy as np
import pytest
import torch
from support import models
from support.handlers import PYTHON
from support.server import answer, assert_refused, v2_outputs


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = torch.nn.Embedding(10, 4), torch.nn.Linear(4, 2)

    def forward(self, ids, mask):
        logits = self.linear((self.table(ids) * mask[..., None]).sum(1))
        return {"logits": logits, "best": logits.argmax(1)}


def inputs(rows, length=3):
    ids = np.random.default_rng(rows).integers(0, 10, (rows, length))
    return {"ids": ids, "mask": models.rows(rows, length)}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_package_answers_any_batch_size(berth, tmp_path, is_compiled):
    torch.manual_seed(0)
    model, file = Tagger().eval(), tmp_path / "model.pt2"
    axes = {0: torch.export.Dim("rows", max=64), 1: torch.export.Dim("length", max=32)}
    ids, mask = map(torch.tensor, inputs(4).values())
    program = torch.export.export(model, (ids,), {"mask": mask}, dynamic_shapes=[axes, axes])
    if is_compiled:
        torch._inductor.aoti_compile_and_package(program, package_path=str(file))
    else:
        torch.export.save(program, file)
    env = {"BERTH_PYTHON": "/no/such/python"} if is_compiled else PYTHON
    server = berth.serve(file, "--max-batch-delay=50ms", env=env)

    # A compiled package keeps no name for a positional argument.
    first = "input_0" if is_compiled else "ids"

    def infer(case):
        return server.infer({first: case["ids"], "mask": case["mask"]})

    declared = answer(server.get("/v2/models/model"))["inputs"]
    assert [list(each.values()) for each in declared] == [
        [first, "INT64", [-1, -1]],
        ["mask", "FP32", [-1, -1]],
    ]
    cases = [inputs(1), inputs(2), inputs(5), inputs(3, 7), inputs(200)]
    # The last has four pieces, so they would take eight calls alone.
    replies = server.batched([partial(infer, each) for each in cases], 7)
    for case, reply in zip(cases, replies, strict=True):
        with torch.no_grad():
            wanted = model(*map(torch.tensor, case.values()))
        outputs = v2_outputs(reply)
        assert list(outputs) == list(wanted)
        for name, output in outputs.items():
            models.assert_close(output, wanted[name].numpy())
    assert server.metric("batch_requests_sum") > server.forward_calls()

    for bad in [
        {"ids": np.int64([[1, 2, 10]])},
        {"ids": np.int64([[1, 2]])},
        {"mask": np.float32([1])},
    ]:
        assert_refused(infer(inputs(1) | bad), 400)
    assert answer(server.invoke({first: [[1, 2]], "mask": [[1, 1]]})).keys() == {"logits", "best"}


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(1000, 512)

    def forward(self, ids, year):
        return self.table(ids) + year[..., None]


@pytest.mark.timeout(600)
def test_a_bad_index_in_parallel_code_ends_only_its_request(berth, tmp_path):
    model, file = Lookup().eval(), tmp_path / "model.pt2"
    ids, year = torch.ones(64, 32, dtype=torch.long), torch.full([64, 32], 2500)
    program = torch.export.export(model, (ids, year))
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(file), inductor_configs={"cpp.threads": 2}
    )
    server = berth.serve(file, "--threads=2")
    for index in -2000, -1, 1000:
        assert_refused(server.infer({"input_0": ids * index, "input_1": year}), 400)
        [got] = v2_outputs(server.infer({"input_0": ids, "input_1": year})).values()
        models.assert_close(got, model(ids, year).detach())

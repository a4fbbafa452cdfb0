"""One input, several models."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from support import encoders, models
from support.encoders import TEXTS, ask, assert_same
from support.handlers import write
from support.models import assert_close, expected
from support.server import Process, answer, assert_refused, from_npy, npy, together, v2_outputs
from support.triton_grpc import triton

ROWS = models.rows(4, 3)


def traced(name, example=ROWS):
    return torch.jit.trace(models.module(name), torch.tensor(example))


def ensemble(folder, members, more=""):
    for name, model in members.items():
        models.save(model, folder / name)
    return write(folder, {"both/berth.toml": f"ensemble = {list(members)}\n{more}"})


def test_each_member_answers_as_it_does_alone(berth, tmp_path):
    training = torch.jit.script(models.regularised().train())
    members = {"h": "InPlace", "g": training, "two": "TwoOutputs"}
    server = berth.serve(ensemble(tmp_path / "m", members), "--grpc-port=0")
    alone = {
        name: answer(server.post(f"/predictions/{name}", json=ROWS.tolist())) for name in members
    }
    assert_close(alone["g"], training.eval()(torch.tensor(ROWS)).detach().numpy())
    for _ in range(5):
        assert answer(server.invoke(ROWS.tolist())) == alone
    assert answer(server.invoke(npy(ROWS), "application/x-npy")) == alone
    assert answer(server.invoke([1, 2, 3], headers={"X-Amzn-SageMaker-Target-Model": "h"})) == [
        2,
        4,
        6,
    ]

    outputs = v2_outputs(server.infer({"any": ROWS}, "both"))
    assert (
        list(outputs) == ["h", "g", "two.logits", "two.probs"]
        and outputs["g"].tolist() == alone["g"]
    )
    reply = server.post("/v1/models/both:predict", json={"instances": ROWS.tolist()})
    assert [row["g"] for row in answer(reply)["predictions"]] == alone["g"]
    client = triton.InferenceServerClient(server.events("ready")[0]["grpc_address"])
    given = triton.InferInput("x", ROWS.shape, "FP32").set_data_from_numpy(ROWS)
    assert client.infer("both", [given]).as_numpy("g").tolist() == alone["g"]
    assert_refused(server.invoke([[1, 2]]), 400, "member g")


def test_both_kinds_of_caller_share_a_batch(berth, tmp_path):
    folder = ensemble(tmp_path / "m", {"h": "BatchSize", "g": "id"})
    write(
        folder, {"h/berth.toml": 'batching = "on"\nmax_batch_requests = 2\nmax_batch_delay = "20s"'}
    )
    server = berth.serve(folder)
    both, alone = together(
        [partial(server.post, f"/predictions/{name}", json=[[1]]) for name in ("both", "h")]
    )
    assert (answer(both), answer(alone)) == ({"h": [2], "g": [[1]]}, [2])


def test_the_mean_in_every_format(berth, tmp_path):
    members = {"h": traced("lin"), "g": traced("regularised")}
    folder = ensemble(tmp_path / "m", members, 'combine = "mean"')
    server, wanted = (
        berth.serve(folder),
        (expected("lin", ROWS) + expected("regularised", ROWS)) / 2,
    )
    assert_close(from_npy(server.invoke(ROWS.tolist(), accept="application/x-npy")), wanted)
    metadata = answer(server.get("/v2/models/both"))
    assert metadata["platform"] == "ensemble" and metadata["inputs"][0]["shape"] == [-1, 3]
    assert metadata["outputs"] == [{"name": "output_0", "datatype": "FP32", "shape": [-1, 2]}]

    np.savetxt(tmp_path / "in.csv", ROWS, delimiter=",")
    arguments = ["transform", folder, f"--input={tmp_path}/in.csv", f"--output={tmp_path}/out"]
    assert (process := Process(arguments, None, berth.cache)).wait() == 0, process.output
    assert_close(np.loadtxt(tmp_path / "out/in.csv.out", delimiter=","), wanted)


def test_members_take_the_same_numbers_in_their_own_types(berth, tmp_path):
    server = berth.serve(ensemble(tmp_path / "m", {"h": traced("emb", [[1, 2, 3]]), "g": "lin"}))
    reply = answer(server.invoke([[1, 2, 3]]))
    assert_close(reply["h"], expected("emb", [[1, 2, 3]], torch.int64))
    assert_close(reply["g"], expected("lin", [[1, 2, 3]]))


def test_models_of_text(berth, tmp_path):
    built = {name: encoders.model(seed=seed) for seed, name in enumerate("hg")}
    for name, model in built.items():
        encoders.save(tmp_path / "m" / name, model)
    server = berth.serve(write(tmp_path / "m", {"both/berth.toml": 'ensemble = ["h", "g"]'}))
    wanted = {
        name: encoders.pipeline("text-classification", model)(TEXTS)
        for name, model in built.items()
    }
    assert_same(answer(ask(server, TEXTS)), wanted)
    reply = answer(server.post("/invocations?top_k=2", json={"inputs": "no"}))
    assert_same(reply["g"], encoders.pipeline("text-classification", built["g"])("no", top_k=2))
    body = {"instances": ["no"], "parameters": {"top_k": 2}}
    assert answer(server.post("/v1/models/both:predict", json=body)) == {"predictions": [reply]}
    lines = server.invoke('no\n"two\nlines"\n', "text/csv").text.splitlines()
    assert_same(json.loads(lines[1]), answer(ask(server, "two\nlines")))
    assert_refused(server.invoke("no, two\n", "text/csv"), 400, "one cell")


def test_a_member_can_be_reloaded_and_unloaded(berth, tmp_path):
    folder = ensemble(tmp_path / "m", {"h": "id", "g": "id"})
    server = berth.serve(folder, "--enable-management")
    models.save("InPlace", folder / "g")
    assert server.post("/v2/repository/models/g/load").ok
    assert answer(server.invoke([[1]])) == {"h": [[1]], "g": [[2]]}

    shutil.rmtree(folder / "g")
    write(folder, {"g/berth.toml": 'ensemble = ["both"]'})
    assert_refused(server.post("/v2/repository/models/g/load"), 400, "cycle")
    assert server.post("/v2/repository/models/g/unload").ok
    assert_refused(server.invoke([[1]]), 503, "member g")
    assert not server.get("/v2/models/both/ready").ok


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('ensemble = ["h", "nobody"]', "there is no model nobody"),
        ('ensemble = ["h", "h"]', "used twice"),
        ('ensemble = ["h", "both"]', "cycle"),
        ("ensemble = []", "needs 1 to"),
        ('ensemble = ["h"]\ncombine = "sum"', "all or mean"),
        ('ensemble = ["h", "ids"]', "as FP32, and step ids as INT64"),
        ('ensemble = ["h", "wide"]\ncombine = "mean"', "there is no mean"),
        ('ensembel = ["h"]', "did you mean ensemble"),
    ],
)
def test_what_is_refused_at_load(berth, tmp_path, settings, words):
    members = {"h": traced("lin"), "ids": traced("emb", [[1]]), "wide": traced("Wide")}
    assert words in berth.fails(
        write(ensemble(tmp_path / "m", members), {"both/berth.toml": settings})
    )

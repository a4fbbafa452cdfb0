"""What KServe's own runtimes serve, with its client and its own reading of requests."""

import asyncio

import joblib
import kserve
import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from kserve.utils.utils import get_predict_input
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support import encoders
from support.encoders import LONG, TEXTS, assert_same
from support.handlers import PYTHON
from support.models import assert_close
from support.server import answer, assert_refused, v2_outputs

X, Y = load_iris(return_X_y=True)
ROWS = X[::40]


def infer(server, model, array, datatype):
    tensor = kserve.InferInput("input-0", list(array.shape), datatype)
    tensor.set_data_from_numpy(array, binary_data=False)

    async def ask():
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        return await client.infer(server.url, kserve.InferRequest(model, [tensor]), model)

    [output] = asyncio.run(ask()).outputs
    assert output.name == "output-0"
    return output


def predict(server, model, instances):
    reply = server.post(f"/v1/models/{model}:predict", json={"instances": instances})
    return answer(reply)["predictions"]


@torch.no_grad()
def run(built, texts):
    return built(
        **encoders.tokenizer("bert")(texts, truncation=True, padding=True, return_tensors="pt")
    )


def serve(berth, folder, built, *flags):
    line = ["--model_name=m", f"--model_id={encoders.save(folder / 'm', built)}", "--grpc_port=0"]
    return berth.serve(*line, *flags)


def test_a_classifier_gives_an_index_or_every_probability(berth, tmp_path):
    built, texts = encoders.model(), [*TEXTS, LONG]
    logits = run(built, texts).logits
    server = serve(
        berth, tmp_path, built, "--backend=huggingface", "--task=sequence_classification"
    )
    assert predict(server, "m", texts) == logits.argmax(1).tolist()
    output = infer(server, "m", np.array(texts, object), "BYTES")
    assert (output.datatype, output.as_numpy().tolist()) == ("INT64", logits.argmax(1).tolist())
    for flag, wanted in (
        ("--return_probabilities", logits.softmax(1)),
        ("--return_raw_logits", logits),
    ):
        given = predict(serve(berth, tmp_path, built, flag), "m", texts)
        assert_same(given, [dict(zip("012", row, strict=True)) for row in wanted.tolist()], 2e-4)


def test_tokens_masks_and_embeddings(berth, tmp_path):
    built = encoders.model(task="token-classification")
    server = serve(berth, tmp_path / "tags", built)
    wanted = run(built, TEXTS[:1]).logits.argmax(2).tolist()
    long, short = predict(server, "m", [TEXTS[0], "no"])
    assert long == wanted and len(short[0]) == len(long[0])
    assert infer(server, "m", np.array(TEXTS[:1], object), "BYTES").as_numpy().tolist() == [wanted]

    built, words = encoders.model(task="fill-mask"), encoders.tokenizer("bert")
    word = words.decode(run(built, ["[MASK] lives"]).logits[0, 1].argmax())
    server = serve(berth, tmp_path / "masks", built)
    assert predict(server, "m", ["[MASK] lives"]) == [word]
    assert infer(server, "m", np.array(["[MASK] lives"], object), "BYTES").data == [word]

    built = encoders.model(task="feature-extraction")
    vector = torch.nn.functional.normalize(run(built, TEXTS[:1]).last_hidden_state.mean(1))
    server = serve(berth, tmp_path / "vectors", built, "--task=text_embedding")
    assert_same(predict(server, "m", TEXTS[:1]), vector.numpy())
    assert_close(infer(server, "m", np.array(TEXTS[:1], object), "BYTES").as_numpy(), vector)


def test_files_of_three_libraries(berth, tmp_path):
    for name in "linear", "trees", "light":
        (tmp_path / "m" / name).mkdir(parents=True)
    joblib.dump(
        linear := LogisticRegression(max_iter=500).fit(X, Y), tmp_path / "m/linear/model.joblib"
    )
    trees = xgboost.train({"objective": "multi:softprob", "num_class": 3}, xgboost.DMatrix(X, Y), 3)
    trees.save_model(tmp_path / "m/trees/model.json")
    table = pd.DataFrame(X, columns=list("abcd"))
    light = lightgbm.train({"verbose": -1}, lightgbm.Dataset(table, Y), 3)
    light.save_model(tmp_path / "m/light/model.bst")
    server = berth.serve(tmp_path / "m", "--python-workers=1", env=PYTHON)
    assert not server.warnings()
    for name, wanted in [
        ("linear", linear.predict(ROWS)),
        ("trees", trees.predict(xgboost.DMatrix(ROWS))),
        ("light", light.predict(ROWS)),
    ]:
        assert_close(predict(server, name, ROWS.tolist()), wanted)
        assert_close(infer(server, name, ROWS, "FP64").as_numpy(), wanted)
        target = {"X-Amzn-SageMaker-Target-Model": name}
        lines = "\n".join(",".join(map(str, row)) for row in ROWS)
        assert_close(answer(server.invoke(lines, "text/csv", headers=target)), wanted)
        assert_close(answer(server.invoke(ROWS.tolist(), headers=target)), wanted)
        assert_refused(server.invoke([[1, 2]], headers=target), 400, "cannot read this input")
    # As in the example of KServe's LightGBM runtime, but with the columns in another order.
    body = {"inputs": [{name: {"0": table[name][0]} for name in "dcba"}]}
    wanted = light.predict(get_predict_input(body, light.feature_name()))
    assert_close(answer(server.post("/v1/models/light:predict", json=body))["predictions"], wanted)


def test_a_pipeline_with_named_columns(berth, tmp_path):
    table = pd.DataFrame({"size": X[:, 0], "kind": np.array(["a", "b", "c"])[Y]})
    steps = make_column_transformer((StandardScaler(), ["size"]), (OneHotEncoder(), ["kind"]))
    joblib.dump(
        model := make_pipeline(steps, LogisticRegression()).fit(table, Y), tmp_path / "p.pkl"
    )
    server = berth.serve(
        tmp_path / "p.pkl", "--python-workers=1", env=PYTHON | {"PREDICT_PROBA": "True"}
    )
    some = table[::50]
    wanted = model.predict_proba(some)
    for instances in [some.to_dict("list")], some.to_dict("records"), some.to_numpy().tolist():
        assert_close(predict(server, "model", instances), wanted)
    inputs = [
        {"name": "kind", "datatype": "BYTES", "shape": [3], "data": list(some["kind"])},
        {"name": "size", "datatype": "FP64", "shape": [3], "data": list(some["size"])},
    ]
    assert_close(v2_outputs(server.infer(inputs, id="BYTES"))["output-0"], wanted)


def test_categories_and_csv_headers(berth, tmp_path):
    kinds = pd.Categorical(np.array(["c", "a", "b"])[Y])
    table = pd.DataFrame({"size": X[:, 0], "kind": kinds})
    for name in "trees", "light":
        (tmp_path / "m" / name).mkdir(parents=True)
    trees = xgboost.train({}, xgboost.DMatrix(table, Y, enable_categorical=True), 3)
    trees.save_model(tmp_path / "m/trees/model.json")
    light = lightgbm.train({"verbose": -1}, lightgbm.Dataset(table, Y), 3)
    light.save_model(tmp_path / "m/light/model.txt")
    server = berth.serve(tmp_path / "m", "--python-workers=1", "--csv-header=kind,size", env=PYTHON)
    some = table.iloc[[0, 149]]
    for name, wanted in [
        ("trees", trees.predict(xgboost.DMatrix(some, enable_categorical=True))),
        ("light", light.predict(some)),
    ]:
        assert_close(predict(server, name, some.to_dict("records")), wanted)
        target = {"X-Amzn-SageMaker-Target-Model": name}
        for header in True, False:
            lines = some[["kind", "size"]].to_csv(index=False, header=header)
            assert_close(answer(server.invoke(lines, "text/csv", headers=target)), wanted)


@pytest.mark.parametrize("place", ["m/scaler.joblib", "m/other/scaler.joblib"])
def test_a_scaler_beside_a_model_is_no_model(berth, tmp_path, place):
    from support import models

    models.save("lin", tmp_path / "m/net")
    (tmp_path / place).parent.mkdir(exist_ok=True)
    joblib.dump(StandardScaler(), tmp_path / place)
    assert answer(berth.serve(tmp_path / "m").get("/v2/models")) == {"models": ["model"]}

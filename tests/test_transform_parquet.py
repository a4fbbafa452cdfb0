"""Parquet in and out. pyarrow writes the inputs and reads the answers."""

import datetime
import decimal
import json

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import decoders, encoders, models
from support.encoders import TEXTS, assert_same
from support.jobs import as_lines, finished, json_lines
from support.models import assert_close, expected, rows
from test_images import colours  # noqa: F401

MARK = "--on-bad-record=mark"


@pytest.fixture
def run(transform, tmp_path):
    def run_table(model, table, *flags, **options):
        pq.write_table(pa.table(table), tmp_path / "in/a.parquet", **options)
        finished(transform(model, *flags))
        return pq.read_table(tmp_path / "out/a.parquet.out")

    return run_table


def test_ids_keep_their_type_across_row_groups(run):
    x, count = rows(1000, 3), range(1000)
    ids = {
        "large": pa.array([2**63 + index for index in count], pa.uint64()),
        "code": [None if index == 5 else f"{index:04}" for index in count],
        "when": pa.array(count, pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2020, 1, 1) + datetime.timedelta(index) for index in count],
        "price": [decimal.Decimal(index) / 100 for index in count],
        "tags": [{"all": [index] * (index % 3)} for index in count],
    }
    table = ids | {name: x[:, index] for index, name in enumerate("abc")}
    answers = run("cube", table, f"--id-columns={','.join(ids)}", row_group_size=301)
    assert answers.column_names == [*ids, "output_0"]
    assert answers.select(list(ids)).equals(pa.table(ids))
    assert answers["output_0"].type.value_type.value_type == pa.float32()
    assert_close(answers["output_0"].to_pylist(), expected("cube", x))


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_every_type_of_number_and_every_compression(run, compression):
    table = {
        "double": [0.25, -1e30],
        "half": pa.array(np.array([0.5, 2], np.float16)),
        "small": pa.array([-3, 4], pa.int8()),
        "unsigned": pa.array([2**31, 1], pa.uint32()),
        "flag": [True, False],
        "decimal": [decimal.Decimal("-1.25"), decimal.Decimal("300.50")],
        "list": [[1.0, 2.0], [3.0, 4.0]],
    }
    answers = run("id", table, compression=compression)["output_0"].to_pylist()
    wanted = [[0.25, 0.5, -3, 2**31, 1, -1.25, 1, 2], [-1e30, 2, 4, 1, 0, 300.5, 3, 4]]
    assert answers == np.float32(wanted).tolist()


def test_lists_keep_their_shape_and_may_differ_in_length(run):
    ids = [[[1, 2], [3, 4]], [[5, 6], [7, 8]], [[9]]]
    answers = run("emb", {"ids": ids})["output_0"].to_pylist()
    for each, own in zip(answers, ids, strict=True):
        assert_close(each, expected("emb", own, torch.int64))


def test_columns_that_are_named_as_the_inputs(run, tmp_path):
    ids, x = np.array([[1, 2, 3], [4, 5, 6]]), rows(2, 2)
    signature = """inputs = [{ name = "ids", datatype = "INT64", shape = [-1, 3] },
                             { name = "x", datatype = "FP32", shape = [-1, 2] }]"""
    answers = run(models.save("Mixed", tmp_path / "m", signature), {"x": list(x), "ids": list(ids)})
    wanted = models.module("Mixed")(torch.tensor(ids), torch.tensor(x)).detach()
    assert_close(answers["output_0"].to_pylist(), wanted)


def test_a_bad_row_is_named_or_marked(run, transform, tmp_path):
    frame = pandas.DataFrame({"id": [7, 8, 9, 10], "a": [1, None, 13, 4]}, index=[5, 3, 2, 0])
    frame.index.name = "customer"
    frame.to_parquet(tmp_path / "in/a.parquet")
    assert 'row 2: column "a"' in finished(transform("Picky", "--id-columns=id"), 1)
    answers = run("Picky", pa.Table.from_pandas(frame), "--id-columns=id", MARK).to_pydict()
    assert answers["id"] == [7, 8, 9, 10] and answers["output_0"] == [[2], None, None, [8]]
    assert answers["error"][::3] == [None, None] and "unlucky" in answers["error"][2]


def test_what_cannot_be_read_is_named(transform, tmp_path):
    pq.write_table(pa.table({"a": [1.0], "note": ["x"]}), path := tmp_path / "in/a.parquet")
    assert '"note" does not hold numbers' in finished(transform("id"), 1)
    path.write_bytes(path.read_bytes()[:-9])
    assert "cannot be read as Parquet" in finished(transform("id"), 1)


def test_an_empty_table_gives_an_empty_table(run):
    table = {"id": pa.array([], pa.int16()), "a": pa.array([], pa.float32())}
    answers = run("id", table, "--id-columns=id")
    assert answers.num_rows == 0 and answers["id"].type == pa.int16()


def test_texts(run, transform, tmp_path):
    folder = encoders.save(tmp_path / "text", encoders.model())
    table = {"stars": [5] * len(TEXTS), "label": list(range(len(TEXTS))), "review": TEXTS}
    flags = ["--id-columns=label", "--input-columns=Review"]
    answers = run(folder, table, *flags)
    wanted = encoders.pipeline("text-classification", encoders.model())(TEXTS)
    assert answers.column_names == ["label", "output_label", "score"]
    assert_same(answers.drop("label").rename_columns(["label", "score"]).to_pylist(), wanted)

    finished(transform(folder, *flags, "--output-format=jsonl", "--on-change=redo"))
    lines = json_lines(tmp_path / "out/a.parquet.out")
    assert_same(lines, [{"label": index, "output": [one]} for index, one in enumerate(wanted)])


def test_chats(run, tmp_path):
    chat = [{"role": "user", "content": "How is the weather"}]
    answers = run(decoders.save(tmp_path / "text"), {"messages": [chat]})
    prompt = decoders.tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    tokens = decoders.model().generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)
    wanted = decoders.tokenizer().decode(tokens[0, len(prompt) :], skip_special_tokens=True)
    assert answers.to_pydict() == {"generated_text": [wanted]}


def test_images_as_bytes(run, colours):  # noqa: F811
    folder, files, wanted = colours
    for column in (files, [{"bytes": file, "path": None} for file in files]):
        answers = run(folder, {"image": column})["output"].to_pylist()
        assert_same([json.loads(each) for each in answers], wanted, 2e-3)


def test_other_formats_become_parquet(transform, tmp_path):
    (tmp_path / "in/a.csv").write_text("id,x,y\n007,1,2\n008,3,4\n")
    (tmp_path / "in/b.jsonl").write_text(as_lines({"id": 7 + n, "inputs": [n, 0]} for n in (0, 1)))
    finished(transform("TwoOutputs", "--id-columns=id", "--output-format=parquet"))
    first, second = (pq.read_table(path) for path in sorted((tmp_path / "out").iterdir()))
    assert first.column_names == ["id", "logits", "probs"]
    assert first["id"].to_pylist() == ["007", "008"] and second["id"].to_pylist() == [7, 8]
    assert first["logits"].to_pylist() == [[2, 4], [6, 8]]


class CountsRows(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(weights))

    def forward(self, x):
        return torch.ones_like(x) * x.size(0) * self.weight[0]


@pytest.mark.parametrize(
    ("weights", "flags", "batch"),
    [(9, [], 4096), (9, ["--max-batch-size=256"], 256), (2**15, [], 256)],
)
def test_only_a_tiny_model_gets_larger_batches(run, tmp_path, weights, flags, batch):
    (folder := tmp_path / "m").mkdir()
    torch.jit.trace(CountsRows(weights).eval(), torch.ones(1, 1)).save(folder / "model.pt")
    answers = run(folder, {"x": np.zeros(8192, np.float32)}, "--batching=on", *flags)
    assert answers["output_0"].to_pylist() == [[batch]] * 8192

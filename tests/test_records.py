"""SageMaker batch transform: N records in, N lines out."""

import csv
import json
from functools import partial

import numpy as np
import pytest
import torch
from support import decoders, models
from support.models import assert_close, expected, rows
from support.server import answer, assert_refused, together

CSV, JSON, LINES = "text/csv", "application/json", "application/jsonlines"
JOB = {"SAGEMAKER_BATCH": "true"}
MARK = "--on-bad-record=mark"


def lines(reply):
    assert reply.status_code == 200, reply.text
    *all_lines, end = reply.content.decode().split("\n")
    assert end == ""
    return all_lines


def cells(reply):
    return list(csv.reader(lines(reply)))


def as_csv(table):
    return "".join(",".join(map(repr, row)) + "\n" for row in np.asarray(table).tolist())


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, [4, "MULTI_RECORD", 6]),
        ({"SAGEMAKER_BATCH": "True"}, [4, "MultiRecord", 6]),
        ({"SAGEMAKER_BATCH_STRATEGY": "SINGLE_RECORD"}, [4, "SINGLE_RECORD", 6]),
        ({"SAGEMAKER_MAX_PAYLOAD_IN_MB": 40}, [2, "MULTI_RECORD", 40]),
        ({"SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": 50}, [50, "MULTI_RECORD", 2]),
        ({"BERTH_THREADS": 64}, [16, "MULTI_RECORD", 6]),
    ],
)
def test_execution_parameters(berth, variables, wanted):
    server = berth.model("id", env=JOB | {"BERTH_THREADS": 2} | variables)
    names = ["MaxConcurrentTransforms", "BatchStrategy", "MaxPayloadInMB"]
    assert answer(server.get("/execution-parameters")) == dict(zip(names, wanted, strict=True))


@pytest.mark.parametrize("count", [1, 3, 1000])
def test_the_reply_has_the_requests_format_and_its_count_of_lines(berth, count):
    server, x = berth.model("cube", "--max-batch-size=64", env=JOB), rows(count, 3)
    wanted = expected("cube", x)
    reply = server.invoke(as_csv(x) + "\r\n\n", CSV)
    assert reply.headers["Content-Type"] == CSV
    assert_close(np.array(cells(reply), float), wanted.reshape(count, 4))
    for media_type in (JSON, LINES):
        reply = server.invoke("\n".join(json.dumps(row) for row in x.tolist()), media_type)
        assert reply.headers["Content-Type"] == media_type
        assert_close([json.loads(line) for line in lines(reply)], wanted)
    [line] = lines(server.invoke(json.dumps(x[0].tolist(), indent=2)))
    assert_close(json.loads(line), wanted[0])
    assert server.metric("batch_rows_bucket", le="64.0") == server.forward_calls()


@pytest.mark.parametrize("name", ["Centred", "RunningSum", "ColumnSums", "Total"])
def test_a_record_gets_its_solo_answer_wherever_the_file_was_cut(berth, name):
    x = rows(5, 3)
    reply = berth.model(name, env=JOB).invoke(as_csv(x), CSV)
    assert_close(np.array(cells(reply), float), [expected(name, [row]).ravel() for row in x])


BAD = [
    ("4,5", "2 cells"),
    ("", "blank"),
    ("4,,6", "empty"),
    ("4,five,6", "not a number"),
    ("4,13,6", "unlucky"),
    ('4,"5,6', "quote"),
]


def test_a_bad_record_is_a_400_that_names_its_line(berth):
    server = berth.model("Picky", env=JOB)
    for line, cause in BAD:
        assert_refused(server.invoke(f"1,2,3\n1,2,3\n{line}\n7,8,9", CSV), 400, "line 3: ", cause)
    assert_refused(server.invoke("[1]\n[2\n[3]", LINES), 400, "line 2: ")


def test_a_marked_record_keeps_its_place_and_is_counted(berth):
    # The first line is rejected before the model has answered anything.
    server, good = berth.model("Picky", MARK, env=JOB), ["2.0", "4.0", "6.0", ""]
    body = "13,2,3\n" + "".join(f"{line}\n1,2,3\n" for line, _ in BAD)
    first, *table = cells(server.invoke(body, CSV))
    assert "unlucky" in first[3] and table[1::2] == [good] * len(BAD)
    for index, (row, (_, cause)) in enumerate(zip(table[::2], BAD, strict=True)):
        assert row[:3] == [""] * 3 and row[3].startswith(f"line {2 * index + 2}: ")
        assert cause in row[3]
    assert server.metric("bad_records_total") == len(BAD) + 1

    replies = [json.loads(line) for line in lines(server.invoke("[1]\n\n[13]\n[3]", LINES))]
    assert replies[::3] == [[2], [6]] and [each["line"] for each in replies[1:3]] == [2, 3]
    assert_refused(server.invoke("a,b,c\n1,2,3", CSV), 400, "--csv-header")


def test_a_model_that_answers_nothing_fails_the_body_even_with_mark(berth):
    assert_refused(berth.model("lin", MARK, env=JOB).invoke("1,2\n3,4", CSV), 500, "line 1")


def test_columns_are_chosen_and_ids_pass_through_as_text(berth):
    settings = 'csv_header = ["id", "note", "a", "b"]\nid_columns = ["id"]\ninput_columns = [4, 3]'
    server = berth.model("id", MARK, settings=settings, env=JOB)
    body = 'id,note,a,b\n007,x,1,2\n"Doe, ""J""",y;z,3,4\n12345678901234567890,,5,oops\n'
    header, *table, bad = cells(server.invoke(body, CSV))
    assert header == ["id", "output_0_0", "output_0_1", "error"]
    assert table == [["007", "2.0", "1.0", ""], ['Doe, "J"', "4.0", "3.0", ""]]
    assert bad[:3] == ["12345678901234567890", "", ""] and "oops" in bad[3]
    # A later piece of the same file has no header.
    assert cells(server.invoke("8;x;1,5;2", CSV)) == [["8", "2.0", "1.5", ""]]
    [line] = lines(server.invoke("007,x,1,2", CSV, LINES))
    assert json.loads(line) == {"id": "007", "output": [2, 1]}


def test_columns_by_number_outside_a_job(berth):
    server = berth.model("emb", "--id-columns=1", "--input-columns=2-3")
    [[name, *numbers]] = cells(server.invoke("x1,4,5,ignored", CSV))
    assert name == "x1"
    assert_close(np.array(numbers, float), expected("emb", [4, 5], torch.int64).ravel())
    assert_refused(server.invoke("x1,4", CSV), 400, "--input-columns", "2 columns")


def test_records_wait_for_a_full_queue(berth):
    server = berth.model("Slow", "--max-queue=1", "--batching=off", env=JOB)
    replies = together([partial(server.invoke, "0.05\n0.05", CSV)] * 8)
    assert [len(lines(reply)) for reply in replies] == [2] * 8


def test_prompts_as_records(berth, tmp_path):
    adapted = decoders.save_adapter(decoders.save(tmp_path / "m") / "adapters/a")
    server = berth.serve(tmp_path / "m", MARK, "--max-queue=2", env=JOB)
    assert answer(server.get("/execution-parameters"))["MaxPayloadInMB"] == 1
    prompts = [decoders.STORY[:length] for length in (80, 5, 40, 9, 60)]
    wanted = [decoders.greedy(decoders.model(), prompt, 30) for prompt in prompts]

    records = [{"inputs": prompt} for prompt in prompts]
    records += [{"inputs": "x", "adapters": "b"}, {"inputs": "x", "adapters": "a"}]
    reply = server.invoke("\n".join(map(json.dumps, records)))
    *plain, unknown, last = (json.loads(line) for line in lines(reply))
    assert [each["generated_text"] for each in plain] == wanted and unknown["line"] == 6
    assert last["generated_text"] == decoders.greedy(adapted, "x", 30)

    body = "inputs\n" + "".join(f'"{prompt}"\n' for prompt in prompts) + "a, b\n"
    header, *table, bad = cells(server.invoke(body, CSV))
    escaped = [
        each.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r") for each in wanted
    ]
    assert header == ["generated_text", "error"] and table == [[each, ""] for each in escaped]
    assert "line 7" in bad[1]


def test_an_ordinary_endpoint_is_unchanged(berth, tmp_path):
    server = berth.serve(models.save("id", tmp_path / "m"))
    assert answer(server.invoke("1,2\n3,4", CSV)) == [[1, 2], [3, 4]]


def test_a_cell_may_hold_another_delimiter(berth):
    server = berth.model("id", MARK, "--id-columns=1", "--input-columns=3-4", env=JOB)
    body = " 7 ,red; small|x,1,2\n8,red; small,3,4"
    assert cells(server.invoke(body, CSV)) == [[" 7 ", "1.0", "2.0", ""], ["8", "3.0", "4.0", ""]]
    bad, *good = cells(server.invoke("5;3\n7,a,1,2\n8,b,3,4", CSV))
    assert "line 1" in bad[-1] and [row[0] for row in good] == ["7", "8"]
    assert cells(server.invoke("a\\b,c\tx\t1\t2", CSV)) == [["a\\b,c", "1.0", "2.0", ""]]


def test_no_bad_row_fails_the_body_under_mark(berth):
    server = berth.model("id", MARK, "--csv-header=id,a,b", "--id-columns=id", env=JOB)
    table = cells(server.invoke(b'1,NA,NA\n\xe9,1,2\n"x,1,2\n4,1,n/a\n5,1,2', CSV))
    assert {len(row) for row in table} == {4} and table[-1] == ["5", "1.0", "2.0", ""]
    for row, cause in zip(table, ["not numbers", "UTF-8", "quote", "column 3"], strict=False):
        assert cause in row[3]
    assert cells(server.invoke("ID, a,b\n5,1,2", CSV))[1] == ["5", "1.0", "2.0", ""]
    # The file's later pieces would be read in the declared order.
    assert_refused(server.invoke("id,b,a\n5,1,2", CSV), 400, "not the header", "later pieces")

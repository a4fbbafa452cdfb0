"""Folders of files, and what scripts get of a job."""

import io
import json
import os

import joblib
import numpy as np
import pandas
import pytest
from sklearn.linear_model import LinearRegression
from support import encoders, models
from support.encoders import TEXTS, assert_same
from support.handlers import PYTHON, write
from support.jobs import finished, json_lines
from support.models import assert_close, expected
from support.server import answer, npy

MARK, JOB = "--on-bad-record=mark", {"SAGEMAKER_BATCH": "true"}
LITTER = ["_committed_123", "_started_1", "q.csv.metadata", "Thumbs.db", "~$a.csv", "_temporary/0"]
DESCRIBES = """
    def model_fn(folder): return None

    def transform_fn(model, body, content_type, accept):
        if body[:3] == b"bad":
            raise ValueError("unreadable")
        return f'["{content_type}", {len(body)}]', "application/json"
"""
SUMS = """
    import csv, io, json

    def model_fn(folder): return None

    def input_fn(body, content_type):
        if content_type == "text/csv":
            return [int(row["a"]) + int(row["b"]) for row in csv.DictReader(io.StringIO(body))]
        return sum(json.loads(bytes(body) if isinstance(body, bytearray) else body))

    def predict_fn(data, model): return data

    def output_fn(prediction, accept): return json.dumps(prediction)
"""
WITHOUT_HEADER = """
    import csv, io

    def model_fn(folder): return None

    def transform_fn(model, body, content_type, accept):
        rows = csv.reader(io.StringIO(body))
        return "".join(f"{len(''.join(row))}\\n" for row in rows), "text/csv"
"""


def test_litter_is_passed_over_and_a_stray_file_is_a_bad_record(transform, tmp_path):
    write(tmp_path / "in", dict.fromkeys(LITTER, "x") | {"_a.csv": "1,2\n"})
    assert "1 written" in finished(transform("id"))
    write(tmp_path / "in", {"notes.txt": "x", "cat.jpg": "x"})
    assert "cat.jpg" in finished(transform("id"), 1)
    assert "0 written" in finished(transform("id", "--include=*.{CSV,tsv}"))
    assert "matches --include" in finished(transform("id", "--include=*.png"), 1)
    output = finished(transform("id", MARK))
    assert "0 answered, 2 marked" in output and "1 like cat.jpg: this is an image" in output
    assert "--input-format" in json_lines(tmp_path / "out/notes.txt.out")[0]["error"]


def test_files_go_to_a_script_with_their_types(transform, tmp_path):
    folder = write(tmp_path / "script", {"code/inference.py": DESCRIBES})
    files = {f"cats/{index}.JPG": "x" * index for index in range(1, 41)}
    write(tmp_path / "in", files | {"a.wav": "RIFF", "b.png": "bad", "skip/c.jpg": "x"})
    flags = ["--include=cats/*", "--include=?.wav", "--include=b.png", MARK]
    assert "41 answered, 1 marked" in finished(transform(folder, *flags, env=PYTHON))
    for name, text in files.items():
        assert json_lines(tmp_path / f"out/{name}.out") == [["image/jpeg", len(text)]]
    assert json_lines(tmp_path / "out/a.wav.out") == [["audio/wav", 4]]
    assert "unreadable" in (tmp_path / "out/b.png.out").read_text()
    assert "0 written, 42 already" in finished(transform(folder, *flags, env=PYTHON))


def test_folders_of_texts_and_of_arrays(transform, tmp_path):
    texts = {"a.txt": f"{TEXTS[0]},\n{TEXTS[1]}", "b.txt": TEXTS[2]}
    write(tmp_path / "in", texts)
    (tmp_path / "in/c.npy").write_bytes(npy(x := models.rows(2, 3)))
    finished(transform(encoders.save(tmp_path / "text", encoders.model()), "--include=*.txt"))
    classify = encoders.pipeline("text-classification", encoders.model())
    for name, text in texts.items():
        assert_same(json_lines(tmp_path / f"out/{name}.out"), [classify(text)])
    finished(transform("lin", "--include=*.npy"))
    assert_close(json_lines(tmp_path / "out/c.npy.out"), [expected("lin", x)])


def test_a_pipe(transform, tmp_path):
    os.mkfifo(pipe := tmp_path / "rows.csv")
    job = transform("id", f"--input={pipe}")
    pipe.write_text("1,2\n" * 100_000)
    assert "100000 answered" in finished(job)


def test_a_sagemaker_script_gets_the_whole_body(berth, tmp_path):
    server = berth.serve(write(tmp_path / "m", {"code/inference.py": SUMS}), env=PYTHON | JOB)
    assert answer(server.invoke("a,b\n1,2\n3,4", "text/csv")) == [3, 7]
    # It raises on two documents, so it gets one at a time.
    assert server.invoke("[1, 2]\n[3, 4]\n", "application/jsonlines").text == "3\n7\n"


def test_a_setting_for_records_gives_it_records(berth, tmp_path):
    folder = write(tmp_path / "m", {"code/inference.py": SUMS})
    server = berth.serve(folder, "--csv-header=a,b", "--python-workers=1", env=PYTHON | JOB)
    assert server.invoke("1,2\n3,4", "text/csv").text == "[3]\n[7]\n"


@pytest.mark.parametrize(("flags", "wanted"), [([], [[3], [7]]), (["--whole-bodies"], [[3, 7]])])
def test_a_script_sees_a_files_header(transform, tmp_path, flags, wanted):
    folder = write(tmp_path / "script", {"code/inference.py": SUMS})
    write(tmp_path / "in", {"a.csv": "a,b\n1,2\n3,4\n"})
    finished(transform(folder, "--output-format=jsonl", "--python-workers=1", *flags, env=PYTHON))
    assert json_lines(tmp_path / "out/a.csv.out") == wanted


def test_a_script_that_reads_no_header_gets_none(transform, tmp_path):
    folder = write(tmp_path / "script", {"code/inference.py": WITHOUT_HEADER})
    write(tmp_path / "in", {"a.csv": 'id,a,b\n7,1,2\n8,3,"\n4 "\n'})
    finished(transform(folder, "--id-columns=id", "--python-workers=1", env=PYTHON))
    assert (tmp_path / "out/a.csv.out").read_text() == "id,output\n7,2\n8,4\n"
    flags = ["--id-columns=id", "--csv-header=id,a,b", "--on-change=redo", "--python-workers=1"]
    assert "leave out --csv-header" in finished(transform(folder, *flags, env=PYTHON), 1)


def test_a_tabular_model_finds_its_columns_under_any_delimiter(transform, tmp_path):
    frame = pandas.DataFrame(models.rows(9, 2).astype(float), columns=["a", "b"])
    model = LinearRegression().fit(frame, frame["a"] - 3 * frame["b"])
    (tmp_path / "m").mkdir(), joblib.dump(model, tmp_path / "m/model.joblib")
    frame[["b", "a"]].to_csv(tmp_path / "in/a.csv", index=False, sep=";", decimal=",")
    frame.to_csv(tmp_path / "in/b.tsv", index=False, sep="\t")
    finished(transform(tmp_path / "m", "--output-format=jsonl", "--python-workers=1", env=PYTHON))
    for name in ("a.csv", "b.tsv"):
        assert_close(json_lines(tmp_path / f"out/{name}.out"), model.predict(frame))


def test_a_sample_shows_answers_and_writes_nothing(transform, tmp_path):
    np.savetxt(text := io.StringIO(), x := models.rows(50_000, 3), "%+.6f", ",")
    write(tmp_path / "in", {"a.csv": text.getvalue(), "b.csv": text.getvalue()})
    output = finished(transform("lin", "--sample-rows=3", "--output-format=jsonl"))
    shown = [json.loads(line) for line in output.splitlines() if line.startswith("[")]
    assert_close(shown, expected("lin", x[:3]))
    assert "3 answered" in output and "forecast: about 100000 records" in output
    assert not (tmp_path / "out").exists()


def test_the_summary_counts_errors_by_cause(transform, tmp_path):
    write(tmp_path / "in", {"a.csv": "1,2\n1,x\n1\n1,y\n13,1\n1,z\n"})
    summary = finished(transform("Picky", MARK)).split("records: 1 answered, 5 marked\n")[1]
    first, *others, time = summary.splitlines()
    assert first == '  3 like a.csv: line 2: column 2: "x" is not a number'
    assert len(others) == 2 and "records a second" in time


@pytest.mark.parametrize(
    ("seconds", "wanted"), [(0.0, [4, "MULTI_RECORD", 6]), (0.05, [16, "SINGLE_RECORD", 6])]
)
def test_sagemaker_is_offered_what_the_model_answers_in_time(berth, seconds, wanted):
    settings = f'sample = "[[{seconds}]]"\nbatching = "on"'
    server = berth.model("Paced", "--threads=2", settings=settings, env=JOB)
    assert list(answer(server.get("/execution-parameters")).values()) == wanted

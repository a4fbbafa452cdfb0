"""`berth transform`."""

import gzip
import json
import os
import signal
import uuid

import numpy as np
from support import decoders, s3
from support.jobs import as_csv, finished
from support.models import assert_close, expected, rows
from support.server import wait_until


def test_a_folder_of_files_in_several_formats(transform, tmp_path):
    x = rows(60_000, 3)
    (tmp_path / "in/part").mkdir()
    (tmp_path / "in/a.csv").write_bytes(b"\xef\xbb\xbf" + as_csv(x).replace(b"\n", b"\r\n") + b"\n")
    lines = "\n".join(json.dumps(row) for row in x[:5].tolist())
    (tmp_path / "in/part/b.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    for name in ("empty.csv", "_SUCCESS", ".DS_Store"):
        (tmp_path / "in" / name).touch()
    assert "60005 answered, 0 marked" in finished(transform("lin"))
    assert sorted(os.listdir(tmp_path / "out")) == ["a.csv.out", "empty.csv.out", "part"]
    assert_close(np.loadtxt(tmp_path / "out/a.csv.out", delimiter=","), expected("lin", x))
    answers = (tmp_path / "out/part/b.jsonl.gz.out").read_text().splitlines()
    assert_close([json.loads(line) for line in answers], expected("lin", x[:5]))


def test_flags_give_the_formats(transform, tmp_path):
    (tmp_path / "in/part-0").write_text("x7,1,2\n")
    assert "--input-format" in finished(transform("id"), 1)
    finished(transform("id", "--input-format=csv", "--output-format=jsonl", "--id-columns=1"))
    assert (tmp_path / "out/part-0.out").read_text() == '{"column_1":"x7","output":[1.0,2.0]}\n'


def test_a_bad_line_is_named_or_marked_wherever_the_file_is_cut(transform, tmp_path):
    # Each line has 8 bytes, so the blank ones lie across the end of the first piece.
    lines = [f"{number % 1000:03},2,3" for number in range(300_000)]
    lines[131_071:131_071] = [""] * 20
    lines[250_000] = "1,2"
    (tmp_path / "in/a.csv").write_text("\n".join(lines))
    assert "line 131072: it is blank" in finished(transform("id"), 1)
    assert os.listdir(tmp_path / "out") == []

    assert "299999 answered, 21 marked" in finished(transform("id", "--on-bad-record=mark"))
    answers = (tmp_path / "out/a.csv.out").read_text().splitlines()
    for number, (line, answer) in enumerate(zip(lines, answers, strict=True), 1):
        start = f"{int(line[:3])}.0,2.0,3.0," if len(line) == 7 else f',,,"line {number}: '
        assert answer.startswith(start)


def test_a_rerun_after_a_crash_skips_finished_files(transform, tmp_path):
    (tmp_path / "in/a.csv").write_text("0\n")
    (tmp_path / "in/b.csv").write_text("60\n")
    process = transform("Slow")
    wait_until((tmp_path / "out/.b.csv.out.partial").exists)
    process.process.send_signal(signal.SIGKILL)
    process.wait()
    assert not (tmp_path / "out/b.csv.out").exists()
    (tmp_path / "in/b.csv").write_text("0\n")
    assert "1 written, 1 already finished" in finished(transform("Slow"))
    assert sorted(os.listdir(tmp_path / "out")) == ["a.csv.out", "b.csv.out"]


def test_a_gzip_file_that_is_cut_short_leaves_no_output(transform, tmp_path):
    (tmp_path / "in/a.csv.gz").write_bytes(gzip.compress(as_csv(rows(99, 3)))[:-20])
    assert "a.csv.gz" in finished(transform("id"), 1) and os.listdir(tmp_path / "out") == []


def test_s3_in_and_out(transform, s3_endpoint):
    client, bucket, x = s3.connect(s3_endpoint), f"b{uuid.uuid4().hex}", rows(300_000, 3)
    client.create_bucket(Bucket=bucket)
    # The large one's output takes more than one part.
    for key, table in (("in/large.csv", x), ("in/2/small.csv", x[:2]), ("input/other.csv", x[:1])):
        client.put_object(Bucket=bucket, Key=key, Body=as_csv(table))
    flags = [f"--input=s3://{bucket}/in", f"--output=s3://{bucket}/out/"]
    env = s3.CREDENTIALS | {"AWS_ENDPOINT_URL": s3_endpoint}
    assert "2 written" in finished(transform("id", *flags, env=env))
    for key, table in (("out/large.csv.out", x), ("out/2/small.csv.out", x[:2])):
        stored = client.get_object(Bucket=bucket, Key=key)
        assert ("-" in stored["ETag"]) == (table is x)
        assert_close(np.loadtxt(stored["Body"].iter_lines(), delimiter=","), table, 0)
    assert "0 written, 2 already finished" in finished(transform("id", *flags, env=env))


def test_prompts(transform, tmp_path):
    prompts = ["How is the weather", "The quick brown fox"]
    records = [json.dumps({"inputs": prompt}) for prompt in prompts]
    (tmp_path / "in/a.jsonl").write_text("\n".join(records * 200))
    finished(transform(decoders.save(tmp_path / "m")))
    wanted = [{"generated_text": decoders.greedy(decoders.model(), each, 30)} for each in prompts]
    lines = (tmp_path / "out/a.jsonl.out").read_bytes().split(b"\n")[:-1]
    assert [json.loads(line) for line in lines] == wanted * 200


def test_tabs_and_carriage_returns(transform, tmp_path):
    (tmp_path / "in/a.tsv").write_text("7\tHow is, the\n")
    finished(transform(decoders.save(tmp_path / "text"), "--id-columns=1", "--output-format=jsonl"))
    wanted = {"generated_text": decoders.greedy(decoders.model(), "How is, the", 30)}
    assert json.loads((tmp_path / "out/a.tsv.out").read_text()) == {
        "column_1": "7",
        "output": wanted,
    }
    (tmp_path / "in/b.csv").write_bytes(b"1,2\r" * 600_000)
    assert "600000 answered" in finished(transform("id", "--max-request-size=2MB"))


def test_a_large_json_document_is_one_record(transform, tmp_path):
    (tmp_path / "in/a.json").write_text(json.dumps(table := [[1.5, 2]] * 60_000, indent=2))
    assert "1 answered" in finished(transform("id"))
    assert json.loads((tmp_path / "out/a.json.out").read_text()) == table


def test_a_file_that_fits_no_setting_gets_no_output(transform, tmp_path):
    (tmp_path / "in/a.csv").write_text("x7,1,2\n" * 20)
    assert "all bad" in finished(transform("id", "--on-bad-record=mark"), 1)
    assert os.listdir(tmp_path / "out") == []
    assert "No such file" in finished(transform("id", f"--input={tmp_path}/none"), 1)

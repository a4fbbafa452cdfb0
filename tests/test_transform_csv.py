"""CSV as people export it. Python's `csv` says what a file holds."""

import csv
import gzip
import io
import random

import pandas
import pytest
from support import decoders, encoders, models
from support.encoders import TEXTS, assert_same
from support.jobs import finished, json_lines
from support.models import assert_close, expected
from support.server import answer, assert_refused

CSV, LINES, JOB = "text/csv", "application/jsonlines", {"SAGEMAKER_BATCH": "true"}
MARK, JSONL, REDO = "--on-bad-record=mark", "--output-format=jsonl", "--on-change=redo"
LETTER = "Dear team,\nAt first, I loved it\nbut it broke."
REVIEWS = [("007", 'Fine; a 5" disk'), ("2", LETTER), ("3", '"Wow", she said\r\n')]
# With this, an answer is its prompt and one token.
ECHO = '--parameters={"return_full_text": true, "max_new_tokens": 1}'


def written(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return decoders.save(tmp_path_factory.mktemp("generator"))


def echoed(text):
    return {"generated_text": text + decoders.greedy(decoders.model(), text, 1)}


def run_each(transform, tmp_path, model, files, *flags):
    for name, text in files.items():
        (tmp_path / "in" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    finished(transform(model, JSONL, *flags))
    return {name: json_lines(tmp_path / f"out/{name}.out") for name in files}


HEADED = [("id", "review"), *REVIEWS]
EXPORTS = {
    "plain.csv": written(HEADED),
    "quoted.csv": written(HEADED, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "semicolons.csv": written(HEADED, delimiter=";"),
    "mac.csv": written(HEADED, lineterminator="\r"),
    "windows-python.csv": "".join(written([row])[:-2] + "\r\r\n" for row in HEADED),
    "excel.csv": "\ufeffsep=;\r\n" + written(HEADED, delimiter=";") + ";\r\n;\r\n",
    "titled.csv": written([("Reviews of May", ""), (), *HEADED]),
    "gaps.csv": written([*HEADED[:2], (), ("", ""), *HEADED[2:]]),
    "trailing.csv": written([(*row, "") for row in HEADED]),
    "joined.csv": written(HEADED[:2]) + "\ufeff" + written([HEADED[0], *HEADED[2:]]),
    "unicode.tsv": written(HEADED, delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(written(HEADED).encode()),
}


@pytest.mark.parametrize("ids", ["id", "1"])
def test_every_export_gives_the_same_records(transform, tmp_path, generator, ids):
    wanted = [{"id": name, "output": echoed(text)} for name, text in REVIEWS]
    answers = run_each(transform, tmp_path, generator, EXPORTS, ECHO, f"--id-columns={ids}")
    assert answers == dict.fromkeys(EXPORTS, wanted)


@pytest.mark.parametrize("flag", ["--input-columns=review", "--csv-header=id,review"])
def test_columns_are_found_by_name(transform, tmp_path, generator, flag):
    rows = [(text, 5, name) for name, text in REVIEWS]
    files = {
        "other.csv": written([(" Review", "Stars", "ID "), *rows], delimiter=";"),
        "pandas.csv": pandas.DataFrame(rows, columns=["review", "stars", "id"]).to_csv(),
    }
    wanted = [{"id": name, "output": echoed(text)} for name, text in REVIEWS]
    answers = run_each(transform, tmp_path, generator, files, ECHO, "--id-columns=id", flag)
    assert answers == dict.fromkeys(files, wanted)


def test_random_cells_are_read_as_python_reads_them(transform, tmp_path, generator):
    chooser = random.Random(0)
    texts = ["a" + "".join(chooser.choices('ab ,;"\n\r\t', k=8)) for _ in range(150)]
    # The ids make the file many times the size that is read at once.
    rows = [(f"{index}\n" + "x" * 20_000, text) for index, text in enumerate(texts)]
    files = {"a.csv": written([("id", "text"), *rows])}
    [answers] = run_each(transform, tmp_path, generator, files, ECHO, "--id-columns=id").values()
    assert answers == [{"id": name, "output": echoed(text)} for name, text in rows]


def test_ids_come_back_in_csv(transform, tmp_path):
    rows = [('a "b"\nc', 1, 2), ("=x;y", 3, 4)]
    (tmp_path / "in/a.csv").write_text(written([("Name", "x", "y"), *rows], delimiter=";"))
    finished(transform("id", "--id-columns=name"))
    with (tmp_path / "out/a.csv.out").open(newline="") as file:
        header, *table = csv.reader(file)
    assert header == ["name", "output_0_0", "output_0_1"]
    assert table == [[name, f"{x}.0", f"{y}.0"] for name, x, y in rows]


def test_files_whose_columns_stand_in_different_orders(transform, tmp_path):
    files = {"a.csv": "x,y\n1,2\n", "b.csv": "Y,x\n2,1\n"}
    answers = run_each(transform, tmp_path, "id", files, "--input-columns=x,y")
    assert list(answers.values()) == [[[1, 2]]] * 2
    assert "--input-columns" in finished(transform("id", REDO), 1)


def test_numbers_under_their_own_header(transform, tmp_path):
    x = models.rows(4, 3).astype(float).round(4)
    frame = pandas.DataFrame(x, columns=["sepal length (cm)", "b", "c2"])
    files = {
        "pandas.csv": frame.to_csv(index=False),
        "german.csv": "Messwerte;;\n" + frame.to_csv(index=False, sep=";", decimal=","),
        "bare.csv": frame.to_csv(index=False, header=False),
        "ends.csv": frame.to_csv(index=False, header=False, lineterminator=",\n") + ",,,\n",
    }
    for answers in run_each(transform, tmp_path, "lin", files).values():
        assert_close(answers, expected("lin", x))


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("0,1\n0.5,1.5\n", [], ["line 1", "--header-line"]),
        (",a,b\n0,0.5,1.5\n", [], ["column 1", "--id-columns"]),
        ("Sales, May\nx,y\n1,2\n", [], ["line 1", "--header-line to 2"]),
        ("\\N,#DIV/0!\n1,2\n3,4\n", [], ["line 1", "not numbers"]),
        ("1.0e+00 2.0e+00\n", [], ["line 1", "not a number"]),
        ("1,2\n,\n3,4\n", [], ["line 2", "empty"]),
        ("id,a\n1,2\n", ["--id-columns=key"], ['"key"', '"id", "a"']),
        ("id,a,A\n1,2,3\n", ["--input-columns=a,b"], ['no column "b"']),
        ("id,a,a\n1,2,3\n", ["--input-columns=a"], ['2 columns are named "a"']),
        ("id,a\n1,2\na,id\n3,4\n", ["--id-columns=id", MARK], ["line 3", "header"]),
    ],
)
def test_what_is_unclear_stops_the_job(transform, tmp_path, text, flags, words):
    (tmp_path / "in/a.csv").write_text(text)
    output = finished(transform("id", *flags), 1)
    assert [word for word in words if word not in output] == []
    assert not (tmp_path / "out/a.csv.out").exists()


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("Nummer,Bewertung\n1,gut\n2,schlecht\n", ["--id-columns=1"]),
        ("Customer Feedback\ngood\nbad\n", []),
        ("0\ngood\nbad\n", []),
        ("Bewertung\n" + "das war gar nicht schlecht\n" * 5, []),
    ],
)
def test_header_line_settles_it(transform, tmp_path, generator, text, flags):
    (tmp_path / "in/a.csv").write_text(text)
    assert "line 1: this may be a header" in finished(transform(generator, *flags), 1)
    for line, count in [("1", text.count("\n") - 1), ("none", text.count("\n"))]:
        output = finished(transform(generator, ECHO, *flags, f"--header-line={line}", REDO))
        assert f"{count} answered" in output


def test_a_marked_record_shifts_and_invents_none(transform, tmp_path, generator):
    text = f'id,review\n1,"{LETTER}",extra\n2,"stray\n3,good\n4,"{LETTER}"\n5,\xe9\n6,end\n'
    files = {"a.csv": text.encode("latin-1")}
    [answers] = run_each(
        transform, tmp_path, generator, files, ECHO, MARK, "--id-columns=id"
    ).values()
    assert [each["id"] for each in answers] == list("123456")
    assert [each.get("line") for each in answers] == [2, 5, None, None, 10, None]
    assert [each["output"] for each in answers[2:4]] == [echoed("good"), echoed(LETTER)]

    (tmp_path / "in/a.csv").write_text(f'id,review\n1,good\n2,"{LETTER}\n3,good\n')
    output = finished(transform(generator, MARK, "--id-columns=id"), 1)
    assert "line 3: a quote is not closed" in output


def test_a_server_reads_whole_cells_and_names_a_cut_one(berth, tmp_path):
    folder = encoders.save(tmp_path / "m", encoders.model())
    server = berth.serve(folder, MARK, "--id-columns=1", env=JOB)
    text = f"{TEXTS[0]},\n{TEXTS[1]}"
    reply = answer(server.invoke(written([(1, text)]), CSV, LINES))
    assert_same(reply["output"], encoders.pipeline("text-classification", encoders.model())(text))
    lines = written([(1, "good"), (2, LETTER), (3, "bad")]).split("\n")
    for piece in (lines[:2], lines[:3], lines[2:], lines[3:]):
        assert_refused(server.invoke("\n".join(piece), CSV), 400, "quote", "SplitType")

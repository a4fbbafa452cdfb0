"""Jobs that are killed, changed, or spread over machines."""

import gzip
import io
import json
import os
import re
import shutil
import signal
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import models, s3
from support.containers import NO_METADATA, TIME_TO_BUILD, docker
from support.jobs import as_csv, as_lines, finished
from support.server import wait_until

# The model takes this long for each row, so that a job of them all is saved before it ends.
COUNT, SECONDS = 4000, 0.002
FLAGS = ["--id-columns=id", "--batching=on", "--max-batch-size=16"]


def slow_csv(count=COUNT):
    return "id,seconds,x\n" + "".join(f'"{n}\nrow",{SECONDS},{n}\n' for n in range(count))


def slow_answers(count=COUNT):
    """As the model `Paced` gives them."""
    return "id,output_0\n" + "".join(f'"{n}\nrow",{2.0 * n}\n' for n in range(count))


def slow_parquet():
    table = pa.table({"id": range(COUNT), "seconds": [SECONDS] * COUNT, "x": range(COUNT)})
    pq.write_table(table, file := io.BytesIO(), row_group_size=1500)
    return file.getvalue()


def resumed_after(output):
    return int(re.search(r"resuming .* after (\d+) records", output)[1])


def interrupt(job, partial):
    """Has it save some answers, and stop."""
    wait_until(lambda: partial.exists() and partial.stat().st_size)
    job.process.send_signal(signal.SIGTERM)
    assert "run it again" in finished(job, 1)


def test_a_killed_job_goes_on_within_a_file(transform, tmp_path):
    (tmp_path / "in/a.csv").write_text(slow_csv())
    job = transform("Paced", *FLAGS)
    wait_until((tmp_path / "out/.a.csv.out.progress").exists)
    job.kill()
    # A copy on another machine has other times and inodes.
    (
        shutil.move(tmp_path / "in", tmp_path / "old"),
        shutil.copytree(tmp_path / "old", tmp_path / "in"),
    )
    with (tmp_path / "out/.a.csv.out.partial").open("a") as partial:
        partial.write("half a li")
    output = finished(transform(tmp_path / "m", *FLAGS, "--threads=1"))
    assert 0 < resumed_after(output) < COUNT and f"{COUNT} answered" in output
    assert os.listdir(tmp_path / "out") == ["a.csv.out"]
    assert (tmp_path / "out/a.csv.out").read_text() == slow_answers()


def test_gzip_is_resumed_after_a_signal(transform, tmp_path):
    (tmp_path / "in/a.csv.gz").write_bytes(gzip.compress(slow_csv(1500).encode("utf-16")))
    interrupt(transform("Paced", *FLAGS), tmp_path / "out/.a.csv.gz.out.partial")
    assert resumed_after(finished(transform(tmp_path / "m", *FLAGS))) > 0
    assert (tmp_path / "out/a.csv.gz.out").read_text() == slow_answers(1500)


def test_a_resumed_output_has_the_bytes_of_an_unbroken_one(transform, tmp_path):
    (tmp_path / "in/a.csv").write_bytes(as_csv(models.rows(50_000, 3)) * 20)
    finished(transform("lin", f"--output={tmp_path}/whole"))
    interrupt(transform(tmp_path / "m"), tmp_path / "out/.a.csv.out.partial")
    assert resumed_after(finished(transform(tmp_path / "m"))) > 0
    resumed, whole = ((tmp_path / name / "a.csv.out").read_bytes() for name in ("out", "whole"))
    assert hash(resumed) == hash(whole)


def test_parquet_in_s3_is_resumed_on_another_machine(transform, tmp_path, s3_endpoint):
    client, bucket = s3.connect(s3_endpoint), f"b{uuid.uuid4().hex}"
    client.create_bucket(Bucket=bucket)
    client.put_object(Bucket=bucket, Key="in/a.parquet", Body=slow_parquet())
    flags = [*FLAGS, f"--input=s3://{bucket}/in", f"--output=s3://{bucket}/out"]
    env = s3.CREDENTIALS | {"AWS_ENDPOINT_URL": s3_endpoint}

    def outputs():
        listed = client.list_objects_v2(Bucket=bucket, Prefix="out/").get("Contents", [])
        return [each["Key"] for each in listed]

    job = transform("Paced", *flags, env=env)
    wait_until(lambda: "out/.a.parquet.out.progress" in outputs())
    job.kill()
    flags.append(f"--cache-dir={tmp_path}/another")
    assert 0 < resumed_after(finished(transform(tmp_path / "m", *flags, env=env))) < COUNT
    assert outputs() == ["out/a.parquet.out"]
    body = client.get_object(Bucket=bucket, Key="out/a.parquet.out")["Body"].read()
    wanted = {"id": list(range(COUNT)), "output_0": [2.0 * n for n in range(COUNT)]}
    assert pq.read_table(io.BytesIO(body)).to_pydict() == wanted

    assert "1 already finished" in finished(transform(tmp_path / "m", *flags, env=env))
    client.put_object(Bucket=bucket, Key="in/a.parquet", Body=b"PAR1")
    assert "since the input changed" in finished(transform(tmp_path / "m", *flags, env=env), 1)


def test_a_change_is_reported(transform, tmp_path):
    def run(*flags):
        output = finished(transform(tmp_path / "m", *flags))
        change = re.search("(?:since|though) (.*) changed", output)
        return change and change[1], (tmp_path / "out/a.csv.out").read_text()

    models.save("id", tmp_path / "m")
    (tmp_path / "in/a.csv").write_text("1,2\n")
    assert run() == (None, "1.0,2.0\n")
    (tmp_path / "in/a.csv").write_text("1,2\n")
    assert run("--max-queue=5", "--on-bad-record=fail") == (None, "1.0,2.0\n")
    (tmp_path / "in/a.csv").write_text("1,3\n")
    assert run() == ("the input", "1.0,3.0\n")
    models.save("InPlace", tmp_path / "m")
    assert run() == ("the model", "1.0,3.0\n")
    assert run("--on-change=redo") == ("the model", "2.0,6.0\n")
    assert run("--on-change=redo", "--id-columns=1") == ("the setting --id-columns", "1,6.0\n")


@pytest.mark.parametrize("damaged", ["in/a.csv", "out/.a.csv.out.partial"])
def test_saved_work_is_not_joined_to_other_work(transform, tmp_path, damaged):
    (tmp_path / "in/a.csv").write_text(slow_csv(1200))
    interrupt(transform("Paced", *FLAGS), tmp_path / "out/.a.csv.out.partial")
    path = tmp_path / damaged
    path.write_text(path.read_text().replace('"0\n', '"9\n'))
    output = finished(transform(tmp_path / "m", *FLAGS))
    assert "made again" in output and "resuming" not in output
    wanted = slow_answers(1200).replace('"0\n', '"9\n' if damaged == "in/a.csv" else '"0\n')
    assert (tmp_path / "out/a.csv.out").read_text() == wanted


def test_shards_add_up_to_the_whole(transform, tmp_path):
    # A line within these ids looks like a record, and only reading from the start tells.
    text = "id,x\n" + "".join(f'"{n}\n1,2\n",{n}\n' for n in range(3000))
    (tmp_path / "in/a.csv").write_text(text)
    (tmp_path / "in/b.csv.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "in/c.jsonl").write_text(as_lines({"id": n, "inputs": [n]} for n in range(2000)))
    (tmp_path / "in/d.csv").touch()
    pq.write_table(pa.table({"id": range(5000), "x": range(5000)}), tmp_path / "in/e.parquet")
    finished(transform("id", "--id-columns=id", f"--output={tmp_path}/whole"))
    variables = ["JOB_COMPLETION_INDEX", "AWS_BATCH_JOB_ARRAY_INDEX"]
    for index in range(5):
        env = {variables[index % 2]: index}
        finished(transform(tmp_path / "m", "--id-columns=id", "--shard=auto/5", env=env))

    for whole in (tmp_path / "whole").iterdir():
        parts = sorted((tmp_path / "out").glob(f"{whole.stem}.*out"))
        assert (len(parts) > 1) == (whole.stem in ("a.csv", "c.jsonl", "e.parquet"))
        if whole.stem == "e.parquet":
            assert pa.concat_tables(map(pq.read_table, parts)).equals(pq.read_table(whole))
        else:
            assert b"".join(part.read_bytes() for part in parts) == whole.read_bytes()
    for flags in ([], ["--shard=0/7"]):
        assert "--shard" in finished(transform(tmp_path / "m", "--id-columns=id", *flags), 1)


@pytest.mark.parametrize(
    ("shard", "words"),
    [("3/3", "from 0 to 2"), ("1", "I/N"), ("0/0", "I/N"), ("auto/2", "JOB_COMPLETION_INDEX")],
)
def test_a_shard_that_cannot_be(transform, shard, words):
    assert words in finished(transform("id", f"--shard={shard}"), 1)


@TIME_TO_BUILD
def test_three_containers_of_which_one_is_killed(image, store, tmp_path):
    client, access = store
    client.upload_file(models.save("Paced", tmp_path) / "model.pt", "models", "model.pt")
    client.put_object(Bucket="models", Key="in/a.csv", Body=slow_csv(3 * COUNT).encode())
    hosts = {"current_host": "algo-3", "hosts": ["algo-2", "algo-3", "algo-1"]}
    (tmp_path / "resourceconfig.json").write_text(json.dumps(hosts))
    places = [
        "--env=JOB_COMPLETION_INDEX=0",
        "--env=AWS_BATCH_JOB_ARRAY_INDEX=1",
        f"--volume={tmp_path}:/opt/ml/config:ro",
    ]
    job = [
        "transform",
        "s3://models/model.pt",
        "--input=s3://models/in",
        "--output=s3://models/out",
    ]
    job += [*FLAGS, "--shard=auto/3", "--threads=1"]

    def outputs():
        listed = client.list_objects_v2(Bucket="models", Prefix="out/").get("Contents", [])
        return [each["Key"] for each in listed]

    def start(place):
        started.append(
            docker("run", "-d", *NO_METADATA, *access, place, image, *job).stdout.strip()
        )

    started = []
    try:
        for place in places:
            start(place)
        wait_until(lambda: "out/.a.csv.00001-of-00003.out.progress" in outputs())
        docker("kill", started[1])
        start(places[1])
        assert docker("wait", *started).stdout.split() == ["0", "137", "0", "0"]
        assert resumed_after(docker("logs", started[3]).stderr) > 0
    finally:
        docker("rm", "--force", *started)
    assert len(outputs()) == 3
    parts = (client.get_object(Bucket="models", Key=key)["Body"].read() for key in outputs())
    assert b"".join(parts).decode() == slow_answers(3 * COUNT)

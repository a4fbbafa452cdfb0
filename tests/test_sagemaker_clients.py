"""The real image, driven by boto3 and by the SageMaker SDK's local mode."""

import io
import json
import os
import shutil
import subprocess
import sys
import uuid

import numpy as np
import pytest
from support import hosting, models, s3
from support.containers import TIME_TO_BUILD, docker, events_of, when_ready
from support.models import assert_close, expected
from support.server import ROOT, answer, free_port, npy, together, wait_until

pytestmark = TIME_TO_BUILD

NO_TELEMETRY = {
    "SchemaVersion": "1.0",
    "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}},
}


def model_error(client, **request):
    """The status and the message that the container gave."""
    with pytest.raises(client.exceptions.ModelError) as raised:
        client.invoke_endpoint(EndpointName="any", **request)
    error = raised.value.response
    return error["OriginalStatusCode"], json.loads(error["OriginalMessage"])["message"]


def test_boto3_invokes_an_endpoint(image, start, tmp_path):
    volume = f"--volume={models.save('lin', tmp_path / 'model')}:/opt/ml/model:ro"
    container, address = start(volume, image, "serve")
    rows = models.rows(2, 3)
    formats = {
        "application/json": (json.dumps(rows.tolist()), json.load),
        "text/csv": (csv_of(rows), lambda body: np.loadtxt(body, delimiter=",")),
        "application/x-npy": (npy(rows), np.load),
    }
    with hosting.runtime_client(when_ready(container, address)) as client:
        for kind, (body, read) in formats.items():
            reply = client.invoke_endpoint(
                EndpointName="any", Body=body, ContentType=kind, Accept=kind, CustomAttributes="a=1"
            )
            assert reply["ContentType"].split(";")[0] == kind and reply["CustomAttributes"] == "a=1"
            assert_close(read(io.BytesIO(reply["Body"].read())), expected("lin", rows))

        bad = {"Body": "1,2,3\n1,two,3", "ContentType": "text/csv", "InferenceId": "call-7"}
        status, message = model_error(client, **bad)
        assert status == 400 and "line 2" in message
        wait_until(lambda: any("call-7" in event.values() for event in events_of(container)))
        status, message = model_error(client, Body="<a/>", ContentType="text/xml")
        assert status == 415 and "text/csv" in message


def test_boto3_invokes_a_multi_model_endpoint(image, start, tmp_path):
    def downloaded(target):
        return tmp_path / hosting.opaque_name(target) / "model"

    options = ["--env=SAGEMAKER_MULTI_MODEL=true", f"--volume={tmp_path}:/opt/ml/models:ro"]
    container = when_ready(*start(*options, image, "serve"))
    assert answer(container.get("/models"))["models"] == []
    names = ["lin", "regularised"]
    for name in names:
        models.save(name, downloaded(f"{name}.tar.gz"))
    downloaded("broken.tar.gz").mkdir(parents=True)
    (downloaded("broken.tar.gz") / "model.pt").write_text("not a model")

    with hosting.runtime_client(container) as client:

        def check(name, seed=0):
            rows = models.rows(2, 3, seed=seed)
            request = {
                "Body": csv_of(rows),
                "ContentType": "text/csv",
                "Accept": "application/json",
            }
            reply = client.invoke_endpoint(
                EndpointName="any", TargetModel=f"{name}.tar.gz", **request
            )
            assert_close(json.load(reply["Body"]), expected(name, rows))

        # Several first requests at once, so that their loads collide.
        together([lambda seed=seed: check(names[seed % 2], seed) for seed in range(8)])
        loaded = {each["modelName"] for each in answer(container.get("/models"))["models"]}
        assert loaded == {hosting.opaque_name(f"{name}.tar.gz") for name in names}

        request = {"Body": "1,2,3", "ContentType": "text/csv", "TargetModel": "broken.tar.gz"}
        status, message = model_error(client, **request)
        assert status == 400 and "model.pt" in message

        evicted = f"/models/{hosting.opaque_name('lin.tar.gz')}"
        answer(container.delete(evicted))
        assert container.get(evicted).status_code == 404
        check("lin")


def csv_of(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def local_mode(image, s3_endpoint, tmp_path):
    """A bucket with a model in it, and a way to run the SDK on that."""
    has_plugin = " v2" in docker("compose", "version", check=False).stdout
    if not (has_plugin or shutil.which("docker-compose")) or not shutil.which("pgrep"):
        pytest.skip("the SDK's local mode needs Docker Compose and pgrep")
    client, bucket = s3.connect(s3_endpoint), f"local-{uuid.uuid4().hex[:8]}"
    client.create_bucket(Bucket=bucket)
    archive = shutil.make_archive(tmp_path / "model", "gztar", models.save("lin", tmp_path / "m"))
    client.upload_file(archive, bucket, "model.tar.gz")
    (tmp_path / "config.yaml").write_text(json.dumps(NO_TELEMETRY))
    environment = s3.CREDENTIALS | {
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        # For every service, so that not even STS is asked elsewhere.
        "AWS_ENDPOINT_URL": s3_endpoint,
        "SAGEMAKER_USER_CONFIG_OVERRIDE": tmp_path / "config.yaml",
        "SAGEMAKER_SUPPRESS_V2_WARNING": "1",
        "HOME": tmp_path,
        "PATH": os.environ["PATH"],
    }
    environment |= {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}

    def run(task):
        script = [sys.executable, "-P", ROOT / "tests/support/local_mode.py"]
        arguments = [task, image, bucket, tmp_path, str(free_port())]
        subprocess.run([*script, *arguments], env=environment, check=True, timeout=150)

    had_network = docker("network", "inspect", "sagemaker-local", check=False).returncode == 0
    yield client, bucket, run
    # The SDK leaves both behind.
    for container in docker("ps", "-aq", f"--filter=label=berth-test={bucket}").stdout.split():
        docker("rm", "--force", container)
    if not had_network:
        docker("network", "rm", "sagemaker-local", check=False)


def test_the_sdk_deploys_and_predicts(local_mode, tmp_path):
    *_, run = local_mode
    np.save(tmp_path / "rows.npy", rows := models.rows(5, 3))
    run("endpoint")
    assert_close(np.load(tmp_path / "answer.npy"), expected("lin", rows))


def test_the_sdk_runs_a_transform_job(local_mode):
    client, bucket, run = local_mode
    # The first is more than one request holds.
    files = {"large.csv": models.rows(36_000, 3), "one.csv": models.rows(1, 3, seed=1)}
    for name, rows in files.items():
        client.put_object(Bucket=bucket, Key=f"in/{name}", Body=csv_of(rows))
    assert client.head_object(Bucket=bucket, Key="in/large.csv")["ContentLength"] > 1 << 20
    run("transform")
    for name, rows in files.items():
        output = client.get_object(Bucket=bucket, Key=f"out/job/{name}.out")["Body"].read().decode()
        assert output.count("\n") == len(rows)
        assert_close(np.loadtxt(output.splitlines(), delimiter=",", ndmin=2), expected("lin", rows))

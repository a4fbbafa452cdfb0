"""examples/sagemaker. botocore checks each request and sends none; berth gets what they declare."""

import io
import json
import re
import runpy
import shutil
import sys
from types import SimpleNamespace

import boto3
import numpy as np
import pytest
import regex
import yaml
from support import decoders, hosting, models, s3
from support.handlers import write
from support.models import assert_close, expected
from support.server import ROOT, Process, answer
from test_kserve_manifests import validate

ACCOUNT = ["--image=berth:test", "--role=arn:aws:iam::123456789012:role/test"]
MODEL = "--model=s3://bucket/model.tar.gz"
FILES = ["--input=s3://bucket/in", "--output=s3://bucket/out"]
# Without it, berth warns that it cannot warm a scripted model.
SIGNATURE = 'inputs = [{ name = "input", datatype = "FP32", shape = [-1, 3] }]'
REPLIES = {
    "DescribeEndpoint": {"EndpointStatus": "InService"},
    "DescribeInferenceComponent": {"InferenceComponentStatus": "InService"},
    "DescribeTransformJob": {"TransformJobStatus": "Completed"},
    "DescribeProcessingJob": {"ProcessingJobStatus": "Completed"},
    "InvokeEndpointAsync": {"OutputLocation": "s3://bucket/out/answer"},
}


def check_limits(value, shape):
    """botocore checks names, types and minimums, and leaves the rest to the service."""
    limits = shape.metadata
    if shape.type_name == "structure":
        for name, member in value.items():
            check_limits(member, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            check_limits(item, shape.member)
    elif shape.type_name == "map":
        for key, item in value.items():
            check_limits(key, shape.key)
            check_limits(item, shape.value)
    elif shape.type_name == "string":
        assert value in limits.get("enum", [value]), f"{value} is not a {shape.name}"
        # The patterns have Unicode classes, which `re` lacks.
        pattern = limits.get("pattern", ".*")
        assert regex.fullmatch(pattern, value), f"{value} is not a {shape.name}"
    if "max" in limits:
        assert (value if isinstance(value, int | float) else len(value)) <= limits["max"]


@pytest.fixture
def run(monkeypatch):
    """Runs a script, and returns the last request that it made of each operation."""
    made = {}

    def record(params, model, **_):
        check_limits(params, model.input_shape)
        made[model.name] = params

    def reply(model, **_):
        return SimpleNamespace(status_code=200), REPLIES.get(model.name, {"Body": io.BytesIO()})

    def refuse(request, **_):
        raise AssertionError(f"{request.url} was about to be sent")

    session = boto3.Session(s3.KEY, s3.SECRET, region_name="us-east-1")
    session.events.register("before-parameter-build", record)
    session.events.register("before-call", reply)
    session.events.register("before-send", refuse)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", session)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *ACCOUNT, *arguments])
        runpy.run_path(str(ROOT / "examples/sagemaker" / name), run_name="__main__")
        return made

    return run_script


def declared(made, tmp_path):
    """The container's environment, with `tmp_path` for /opt/ml."""
    environment = {"SAGEMAKER_BASE_DIR": tmp_path}
    environment |= made["CreateModel"]["PrimaryContainer"].get("Environment", {})
    return environment | made.get("CreateTransformJob", {}).get("Environment", {})


def serve(berth, environment):
    server = berth.serve(env=environment)
    assert {event["level"] for event in server.events()} == {"INFO"}, server.output
    return server


def replay(made, server, tmp_path):
    with hosting.runtime_client(server, tmp_path) as client:
        return json.load(client.invoke_endpoint(**made["InvokeEndpoint"])["Body"])


def test_a_value_that_the_service_would_refuse_is_noticed(run):
    with pytest.raises(AssertionError, match="not_a_name is not a ModelName"):
        run("endpoint.py", MODEL, "--name=not_a_name")


def test_endpoint(run, berth, tmp_path):
    made = run("endpoint.py", MODEL, "--row=1,2,3")
    models.save("lin", tmp_path / "model", SIGNATURE)
    server = serve(berth, declared(made, tmp_path))
    assert_close(replay(made, server, tmp_path), expected("lin", [[1, 2, 3]]))


def test_an_asynchronous_endpoint_has_the_services_limits(run, berth, tmp_path):
    made = run("async_endpoint.py", MODEL, *FILES)
    models.save("lin", tmp_path / "model", SIGNATURE)
    settings = berth.check(env=declared(made, tmp_path))
    assert made["InvokeEndpointAsync"]["InvocationTimeoutSeconds"] == 3600
    assert re.search(r"request-timeout +1h\b", settings)
    assert re.search(r"max-request-size +1GB\b", settings)

    past_the_default = b"[[1, 2, 3]]".ljust(101 << 20)
    server = serve(berth, declared(made, tmp_path))
    reply = server.invoke(past_the_default, made["InvokeEndpointAsync"]["ContentType"])
    assert_close(answer(reply), expected("lin", [[1, 2, 3]]))


def test_jobs_in_shards(run, berth, tmp_path):
    """Each example's own command takes the last of four shares."""
    run("../batch/array_job.py", MODEL, *FILES, "--queue=spot")
    made = run("../batch/processing_job.py", MODEL, *FILES)
    manifest = yaml.safe_load((ROOT / "examples/batch/indexed_job.yaml").read_text())
    validate(manifest, "V1Job")
    processing = made["CreateProcessingJob"]
    assert manifest["spec"]["completions"] == made["SubmitJob"]["arrayProperties"]["size"] == 4
    assert processing["ProcessingResources"]["ClusterConfig"]["InstanceCount"] == 4
    commands = [
        made["RegisterJobDefinition"]["containerProperties"]["command"],
        processing["AppSpecification"]["ContainerArguments"],
        manifest["spec"]["template"]["spec"]["containers"][0]["args"],
    ]
    for index, command in enumerate(commands):
        folder = models.save("id", tmp_path / str(index))
        shutil.make_archive(folder / "model", "gztar", folder, "model.pt")
        write(folder, {"in/a.csv": "1\n2\n3\n4\n"})
        command = [re.sub(r"s3://[\w-]+", str(folder), word) for word in command]
        job = Process(command, {"JOB_COMPLETION_INDEX": 3}, berth.cache)
        assert job.wait() == 0, job.output
        assert (folder / "out/a.csv.00003-of-00004.out").read_text() == "4.0\n"


def test_a_transform_job_keeps_a_line_for_a_bad_record(run, berth, tmp_path):
    made = run("transform_job.py", MODEL, *FILES)
    models.save("lin", tmp_path / "model", SIGNATURE)
    server = serve(berth, declared(made, tmp_path) | {"SAGEMAKER_BATCH": "true"})
    job = made["CreateTransformJob"]
    formats = job["TransformInput"]["ContentType"], job["TransformOutput"]["Accept"]
    first, bad, last = server.invoke("1,2,3\n1,two,3\n4,5,6\n", *formats).text.splitlines()
    numbers = np.loadtxt([first, last], delimiter=",", usecols=[0, 1])
    assert_close(numbers, expected("lin", [[1, 2, 3], [4, 5, 6]]))
    assert bad.startswith(",,") and "two" in bad


def test_multi_model_endpoint(run, berth, tmp_path):
    arguments = ["--models=s3://bucket/models/", "--target=a.tar.gz", "--row=1,2,3"]
    made = run("multi_model_endpoint.py", *arguments)
    assert made["CreateModel"]["PrimaryContainer"]["Mode"] == "MultiModel"
    server = serve(berth, declared(made, tmp_path) | {"SAGEMAKER_MULTI_MODEL": "true"})
    models.save("lin", tmp_path / "models" / hosting.opaque_name("a.tar.gz") / "model")
    assert_close(replay(made, server, tmp_path), expected("lin", [[1, 2, 3]]))


def test_adapter_components(run, berth, tmp_path, tmp_path_factory):
    made = run("adapter_components.py", MODEL, "--adapter=s3://bucket/adapter.tar.gz")
    decoders.save(tmp_path / "model")
    server = serve(berth, declared(made, tmp_path))
    adapted = decoders.save_adapter(folder := tmp_path_factory.mktemp("downloaded"))
    name = made["CreateInferenceComponent"]["InferenceComponentName"]
    answer(server.post("/adapters", params={"name": name, "src": folder}))

    wanted = decoders.greedy(adapted, "How is the weather", 25)
    assert wanted != decoders.greedy(decoders.model(), "How is the weather", 25)
    assert replay(made, server, tmp_path) == {"generated_text": wanted}


def test_the_gpu_hosts_have_the_driver_that_cuda_needs(run):
    run("endpoint.py", MODEL, "--gpu")
    made, service = (
        run("transform_job.py", MODEL, *FILES, "--gpu"),
        boto3.client("sagemaker").meta.service_model,
    )
    for shape, key, given in [
        (
            "ProductionVariant",
            "InferenceAmiVersion",
            made["CreateEndpointConfig"]["ProductionVariants"][0],
        ),
        (
            "TransformResources",
            "TransformAmiVersion",
            made["CreateTransformJob"]["TransformResources"],
        ),
    ]:
        about = service.shape_for(shape).members[key].documentation
        assert re.search(rf"<dt>{given[key]}</dt>.*?driver version: (\d+)", about)[1] == "580"

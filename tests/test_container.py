"""The real image. BERTH_TEST_IMAGE names one; otherwise the built binary is packed."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
import requests
from support import decoders, models, resnet, s3
from support.models import assert_close, expected
from support.server import ROOT, Client, answer, wait_until

pytestmark = pytest.mark.timeout(1200)

BASE = "berth-base-runtime"
NO_METADATA = ["--env", "AWS_EC2_METADATA_DISABLED=true"]


def docker(*arguments, check=True):
    result = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0 or not check, result.stderr
    return result


def as_flags(variables):
    return [f"--env={name}={value}" for name, value in variables.items()]


@pytest.fixture(scope="module")
def image():
    if not shutil.which("docker") or docker("info", check=False).returncode:
        pytest.skip("Docker is not running")
    if "BERTH_TEST_IMAGE" in os.environ:
        return os.environ["BERTH_TEST_IMAGE"]
    if not shutil.which("debootstrap") or os.geteuid() != 0:
        pytest.skip("the base image needs debootstrap and root; or set BERTH_TEST_IMAGE")
    subprocess.run([ROOT / "docker/make-base.sh", "runtime", BASE], check=True)
    make = ["make", "image-packed", "IMAGE=berth-test", f"RUNTIME_BASE={BASE}"]
    subprocess.run(make, cwd=ROOT, check=True)
    return "berth-test"


@pytest.fixture
def start():
    """Starts a container with one port on loopback, and returns its id and address."""
    started = []

    def run(*arguments, port=8080):
        publish = ["--publish", f"127.0.0.1::{port}"]
        started.append(
            name := docker("run", "--detach", *publish, *NO_METADATA, *arguments).stdout.strip()
        )
        return name, docker("port", name, port).stdout.split()[0]

    yield run
    for name in started:
        docker("rm", "--force", name)


@pytest.fixture
def network():
    docker("network", "create", name := f"berth-test-{uuid.uuid4().hex[:8]}")
    yield name
    docker("network", "rm", name)


def when_ready(container, address):
    client = Client(address)

    def is_ready():
        state = docker("inspect", "--format={{.State.Running}}", container).stdout
        assert state.strip() == "true", docker("logs", container).stderr
        with contextlib.suppress(requests.ConnectionError):
            return client.get("/ping").ok

    wait_until(is_ready, 120)
    return client


@pytest.fixture
def store(image, network, start):
    """A client of MinIO in a container, and the options that let berth's container reach it."""
    if not s3.MINIO:
        pytest.skip("it needs MinIO to run in a container")
    minio = [
        f"--volume={os.path.realpath(s3.MINIO)}:/minio:ro",
        "--entrypoint=/minio",
        "--tmpfs=/data",
    ]
    host = [f"--network={network}", "--network-alias=s3", *as_flags(s3.MINIO_ENV)]
    _, address = start(*host, *minio, image, "server", "/data", port=9000)
    client = s3.connect(f"http://{address}")
    client.create_bucket(Bucket="models")
    access = as_flags(s3.CREDENTIALS | {"AWS_ENDPOINT_URL": "http://s3:9000"})
    return client, [f"--network={network}", *access]


def test_resnet_from_s3_for_32_callers_at_once(image, store, start, tmp_path):
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    bucket, access = store
    bucket.upload_file(resnet.pack(model, tmp_path), "models", "resnet/model.tar.gz")
    client = when_ready(*start(*access, image, "serve", "s3://models/resnet/model.tar.gz"))
    error = resnet.check_concurrent_callers(client, model)
    print(f"largest error {error:.1e}, in {client.forward_calls():.0f} forward calls")
    assert client.forward_calls() < resnet.CALLERS


def test_a_base_in_s3_with_an_adapter_on_a_volume(image, store, start, tmp_path):
    import huggingface_hub
    import transformers

    name, (bucket, access) = "HuggingFaceTB/SmolLM2-135M-Instruct", store
    base = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    for file in Path(base).iterdir():
        bucket.upload_file(file, "models", f"base/{file.name}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    adapted = decoders.save_adapter(tmp_path / "finetuned", model, r=8, lora_alpha=2)

    volume = f"--volume={tmp_path}/finetuned:/finetuned:ro"
    command = ["serve", "s3://models/base", "--adapter", "support=/finetuned"]
    client = when_ready(*start(*access, volume, "--memory=2g", image, *command))
    reply = decoders.generate(client, ["How is the weather"], 25, "support")
    words = transformers.AutoTokenizer.from_pretrained(name)
    wanted, plain = (
        decoders.greedy(each, "How is the weather", 25, words) for each in (adapted, model)
    )
    assert answer(reply) == [{"generated_text": wanted}] and wanted != plain

    result = docker(
        "run", "--rm", *NO_METADATA, *access, volume, "--memory=500m", image, *command, check=False
    )
    assert result.returncode == 1 and "cpu has 500MB" in result.stderr


def test_a_bare_run_serves_the_example_and_stops_cleanly(image, start):
    container, address = start("--read-only", "--tmpfs=/tmp", "--user=54321", image)
    assert answer(when_ready(container, address).invoke([[5.1, 3.5, 1.4, 0.2]]))[0][0] > 0.9
    docker("stop", "--time=30", container)
    assert docker("wait", container).stdout.strip() == "0"


@pytest.mark.parametrize("folder", ["/opt/ml/model", "/mnt/models"])
def test_any_user_on_a_read_only_root(image, start, tmp_path, folder):
    shutil.make_archive(tmp_path / "mount/model", "gztar", models.save("lin", tmp_path / "m"))
    locked_down = [
        "--read-only",
        "--tmpfs=/tmp",
        "--user=54321:54321",
        "--cap-drop=ALL",
        "--ipc=none",
    ]
    client = when_ready(
        *start(*locked_down, f"--volume={tmp_path}/mount:{folder}:ro", image, "serve")
    )
    assert_close(answer(client.invoke([[1, 2, 3]])), expected("lin", [[1, 2, 3]]))


def test_a_misconfigured_endpoint_never_answers(image, tmp_path):
    for arguments in ([image, "serve"], [f"--volume={tmp_path}:/opt/ml/model", image]):
        result = docker("run", "--rm", "--network=none", *arguments, check=False)
        assert result.returncode == 1 and "there is no model to serve" in result.stderr


def test_an_archive_cannot_fill_a_small_disk(image, tmp_path):
    (models.save("lin", tmp_path / "m") / "padding").write_bytes(bytes(9_800_000))
    shutil.make_archive(tmp_path / "mount/model", "gztar", tmp_path / "m")
    mounts = ["--read-only", "--tmpfs=/tmp:size=10m", f"--volume={tmp_path}/mount:/mnt/models:ro"]
    result = docker("run", "--rm", "--network=none", *mounts, image, "check", check=False)
    assert result.returncode == 1 and "would fill its disk" in result.stderr


def test_threads_follow_the_quota_and_not_the_shares(image):
    def threads(limit):
        run = ["run", "--rm", "--network=none", *limit, image, "check", "--example-if-empty"]
        return int(re.search(r"threads +(\d+)", docker(*run).stdout)[1])

    if threads([]) == 1:
        pytest.skip("this host has one core")
    assert threads(["--cpus=1"]) == threads(["--cpuset-cpus=0"]) == 1
    assert threads(["--cpu-shares=2"]) == threads([])


def test_the_image_is_as_sagemaker_wants_it(image):
    [config] = [found["Config"] for found in json.loads(docker("inspect", image).stdout)]
    assert config["Entrypoint"] == ["/usr/local/bin/berth"] and not config["User"]
    for capability in ("accept-bind-to-port", "multi-models"):
        assert config["Labels"][f"com.amazonaws.sagemaker.capabilities.{capability}"] == "true"
    search = [
        "/usr",
        "/opt",
        "(",
        "-name",
        "python[0-9]*",
        "-o",
        "-name",
        "libpython*",
        ")",
        "-type",
        "f",
        "-executable",
    ]
    assert not docker("run", "--rm", "--network=none", "--entrypoint=find", image, *search).stdout

"""Runs the real image. BERTH_TEST_IMAGE names one; otherwise the built binary is packed."""

import contextlib
import json
import os
import shutil
import subprocess
import uuid

import pytest
import requests

from support.server import ROOT, Client, wait_until

# Whichever test asks for the image first also waits for it to be made.
TIME_TO_BUILD = pytest.mark.timeout(1200)

BASE = "berth-base-runtime"
NO_METADATA = ["--env", "AWS_EC2_METADATA_DISABLED=true"]


def docker(*arguments, check=True):
    command = ["docker", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0 or not check, result.stderr
    return result


def as_flags(variables):
    return [f"--env={name}={value}" for name, value in variables.items()]


def address_of(container, port):
    return docker("port", container, port).stdout.split()[0]


def events_of(container):
    """Docker copies the log in its own time, so the latest lines may be missing."""
    return [json.loads(line) for line in docker("logs", container).stderr.splitlines()]


@pytest.fixture(scope="session")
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
        return name, address_of(name, port)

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
    from support import s3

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


def larger_image(image, kind, bases):
    if "BERTH_TEST_IMAGE" not in os.environ:
        for base in bases:
            subprocess.run([ROOT / "docker/make-base.sh", base, f"berth-base-{base}"], check=True)
        chosen = [f"{base.upper()}_BASE=berth-base-{base}" for base in bases]
        # The ARGS of the make that runs the tests would otherwise reach `docker build`.
        make = ["make", f"image-{kind}", f"IMAGE={image}", "ARGS=", *chosen]
        subprocess.run(make, cwd=ROOT, check=True)
    return f"{image}-{kind}"


@pytest.fixture(scope="session")
def python_image(image):
    return larger_image(image, "python", ["python"])


@pytest.fixture(scope="session")
def transformers4_image(image):
    return larger_image(image, "transformers4", ["python"])


@pytest.fixture(scope="session")
def cuda_image(image):
    if "BERTH_TEST_IMAGE" not in os.environ and not shutil.which("micromamba"):
        pytest.skip("cuda-compat comes from conda-forge, which needs micromamba")
    return larger_image(image, "cuda", ["python", "compat"])

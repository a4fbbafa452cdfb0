import os
import shutil

import pytest

os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(ORT_DISABLE_TELEMETRY="1")
# Two processes of tests share the cores, where the threads of torch would spin for one another.
os.environ.update(OMP_NUM_THREADS="1")
os.environ.update(LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1")
pytest.register_assert_rewrite("support")

from support import models  # noqa: E402
from support.containers import (  # noqa: E402, F401
    cuda_image,
    image,
    network,
    python_image,
    start,
    store,
    transformers4_image,
)
from support.jobs import transform  # noqa: E402, F401
from support.server import Process, Server  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a skip fails, unless it is for a GPU")
    parser.addoption("--require-gpu", action="store_true", help="a skip for a GPU fails")


def pytest_make_parametrize_id(val, argname):
    """Every process must give a test the same name, and gzip's bytes hold the time."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process makes the images, and each file's tests share their fixtures."""
    for item in items:
        group = "image" if "image" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    option = "--require-gpu" if item.get_closest_marker("gpu") else "--no-skips"
    if report.skipped and item.config.getoption(option):
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report


class Berth:
    """Starts processes that share one cache, and kills what is left of them."""

    def __init__(self, folder):
        self.folder, self.cache, self.started = folder, folder / "cache", []

    def launch(self, *arguments, env=None):
        self.started.append(Server(arguments, env, self.cache))
        return self.started[-1]

    def serve(self, *arguments, env=None):
        return self.launch("serve", "--http-port=0", *arguments, env=env).wait_until_ready()

    def model(self, name, *arguments, settings=None, env=None):
        folder = models.save(name, self.folder / f"model-{len(self.started)}", settings)
        return self.serve(folder, *arguments, env=env)

    def check(self, *arguments, env=None):
        return self.run("check", "--all-settings", *arguments, env=env)

    def run(self, *arguments, status=0, env=None):
        """A command that ends by itself."""
        self.started.append(process := Process(arguments, env, self.cache))
        assert process.wait() == status, process.output
        return process.output

    def fails(self, *arguments, env=None):
        """The one error with which `berth serve` ends."""
        server = self.launch("serve", "--http-port=0", *arguments, env=env)
        assert server.wait() == 1, server.output
        assert "ready" not in [event["message"] for event in server.events()]
        [error] = [event for event in server.events() if event["level"] == "ERROR"]
        return error["message"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
        for process in self.started:
            assert "panicked" not in process.output


@pytest.fixture
def berth(tmp_path):
    with Berth(tmp_path) as runner:
        yield runner


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A server of the named model with default settings, for tests that leave no mark on it."""
    with Berth(tmp_path_factory.mktemp("shared")) as runner:
        servers = {}

        def get(name):
            if name not in servers:
                servers[name] = runner.model(name, "--grpc-port=0")
            return servers[name]

        yield get


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The same for a tiny Llama."""
    from support import decoders

    with Berth(folder := tmp_path_factory.mktemp("llama")) as runner:
        yield runner.serve(decoders.save(folder / "model"))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    from support import s3

    with s3.run_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """The same for a tiny BERT that classifies text."""
    from support import encoders

    with Berth(folder := tmp_path_factory.mktemp("classifier")) as runner:
        yield runner.serve(encoders.save(folder / "model", encoders.model()), "--grpc-port=0")

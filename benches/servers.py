"""Starts each server on loopback, and times it to its first answer."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

CORES = len(os.sched_getaffinity(0))
JSON = {"Content-Type": "application/json"}
START_LIMIT = 120


@dataclass
class Server:
    process: psutil.Process
    port: int
    path: str
    first_answer_seconds: float = 0

    def request(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 900)) as link:
            link.request(method, path, body, headers)
            reply = link.getresponse()
            return reply.status, reply.read()

    def post(self, body: bytes, path: str = "", headers: dict[str, str] = JSON) -> bytes:
        status, reply = self.request("POST", path or self.path, body, headers)
        if status != 200:
            raise ConnectionError(f"{path or self.path} answered {status}: {reply[:200]!r}")
        return reply

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def megabytes(self) -> float:
        """The proportional set size of all its processes."""
        return float(sum(process.memory_full_info().pss for process in self.processes())) / 2**20


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def running(
    command: list[str],
    folder: Path,
    port: int,
    path: str,
    body: bytes,
    headers: dict[str, str] = JSON,
) -> Iterator[Server]:
    environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    if "--devices=cuda:0" not in command:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    started = time.monotonic()
    with (log := folder / f"{port}.log").open("w") as output:
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    server = Server(psutil.Process(child.pid), port, path)
    try:
        while not server.first_answer_seconds:
            if child.poll() is not None or time.monotonic() - started > START_LIMIT:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-4000:]}")
            with contextlib.suppress(ConnectionError):
                server.post(body, headers=headers)
                server.first_answer_seconds = time.monotonic() - started
            time.sleep(0.01)
        yield server
    finally:
        # Parents first, or the JVM restarts its workers.
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in server.processes():
                process.kill()
        child.wait()


def berth(model: Path, body: bytes) -> contextlib.AbstractContextManager[Server]:
    """With default settings."""
    return berth_from(str(model), model.parent, body)


def berth_from(
    source: str, folder: Path, body: bytes, *flags: str, headers: dict[str, str] = JSON
) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    command = [os.environ["BERTH_BINARY"], "serve", source, f"--http-port={port}", *flags]
    return running(command, folder, port, "/invocations", body, headers)


def mosec(model: Path, body: bytes, batch: int) -> contextlib.AbstractContextManager[Server]:
    port, script = free_port(), Path(__file__).with_name("mosec_server.py")
    command = ["env", f"MODEL={model}", f"BATCH={batch}", sys.executable, str(script)]
    command += ["--address", "127.0.0.1", "--port", str(port), "--log-level", "error"]
    return running(command, model.parent, port, "/inference", body)


def archive(
    model: Path, batch: int, handler: str = "torchserve_handler.py", workers: int = 1
) -> Path:
    """`handler` is a file beside this one, or a built-in."""
    (store := Path(tempfile.mkdtemp(dir=model.parent)) / "store").mkdir()
    settings = {"minWorkers": workers, "maxWorkers": workers}
    settings |= {"batchSize": batch, "maxBatchDelay": 2, "responseTimeout": 900}
    (store.parent / "model.yaml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))
    if handler.endswith(".py"):
        handler = str(Path(__file__).with_name(handler))
    options = ["--model-name=model", "--version=1", f"--serialized-file={model}"]
    options += [f"--handler={handler}", "--config-file=model.yaml", "--export-path=store"]
    subprocess.run(["torch-model-archiver", *options], cwd=store.parent, check=True)
    return store / "model.mar"


def torchserve(
    model: Path,
    body: bytes,
    batch: int,
    handler: str = "torchserve_handler.py",
    workers: int = 1,
    headers: dict[str, str] = JSON,
) -> contextlib.AbstractContextManager[Server]:
    """With its fastest known settings."""
    port, threads = free_port(), CORES // workers
    folder = archive(model, batch, handler, workers).parents[1]
    properties = {
        "inference_address": f"http://127.0.0.1:{port}",
        "management_address": f"http://127.0.0.1:{free_port()}",
        "metrics_address": f"http://127.0.0.1:{free_port()}",
        "grpc_inference_port": free_port(),
        "grpc_management_port": free_port(),
        "disable_system_metrics": "true",
        "async_logging": "true",
        "job_queue_size": 1000,
        "max_request_size": 1 << 28,
        "max_response_size": 1 << 28,
    }
    (folder / "config.properties").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
    quiet = '<Configuration><Loggers><Root level="error"/></Loggers></Configuration>'
    (folder / "log4j2.xml").write_text(quiet)
    command = ["env", f"TMPDIR={folder}", f"OMP_NUM_THREADS={threads}"]
    command += ["torchserve", "--start", "--foreground", "--ncs"]
    command += ["--disable-token-auth", "--model-store=store", "--models=model.mar"]
    command += ["--ts-config=config.properties", "--log-config=log4j2.xml"]
    return running(command, folder, port, "/predictions/model", body, headers)

"""Runs the real binary, and talks to it."""

import contextlib
import io
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import requests

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("BERTH_BINARY", str(ROOT / "target/release/berth"))

DATATYPES = {
    "BOOL": np.bool_,
    "UINT8": np.uint8,
    "UINT16": np.uint16,
    "UINT32": np.uint32,
    "UINT64": np.uint64,
    "INT8": np.int8,
    "INT16": np.int16,
    "INT32": np.int32,
    "INT64": np.int64,
    "FP16": np.float16,
    "FP32": np.float32,
    "FP64": np.float64,
}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.01)
    return result


def together(calls):
    """Runs every call at once, and returns the results in order."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def from_npy(reply):
    assert reply.status_code == 200, reply.text
    return np.load(io.BytesIO(reply.content))


def v2_input(name, array):
    array = np.asarray(array)
    datatype = next(name for name, kind in DATATYPES.items() if array.dtype == kind)
    data = array.ravel().tolist()
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": data}


def v2_outputs(reply):
    return {
        output["name"]: np.array(output["data"], DATATYPES[output["datatype"]]).reshape(
            output["shape"]
        )
        for output in answer(reply)["outputs"]
    }


def answer(reply):
    assert reply.status_code == 200, reply.text

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(reply.text, parse_constant=refuse)


def assert_refused(reply, status, *words):
    assert reply.status_code == status, reply.text
    assert reply.headers["Content-Type"] == "application/json"
    is_kserve = "/v2" in reply.url or "/v1/models/" in reply.url
    body = reply.json()["error"] if "/v1/" in reply.url and not is_kserve else reply.json()
    message = body["error" if is_kserve else "message"]
    for word in words:
        assert word in message
    assert "Traceback" not in message and "frame #" not in message


class Client:
    def __init__(self, address):
        self.address = address
        self.url = f"http://{address}"

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=60, **options)

    def post(self, path, timeout=120, **options):
        return requests.post(self.url + path, timeout=timeout, **options)

    def delete(self, path):
        return requests.delete(self.url + path, timeout=60)

    def invoke(self, body, content_type="application/json", accept=None, headers=None, **options):
        if not isinstance(body, str | bytes):
            body = json.dumps(body)
        data = body.encode() if isinstance(body, str) else body
        headers = {"Content-Type": content_type, "Accept": accept, **(headers or {})}
        return self.post("/invocations", data=data, headers=headers, **options)

    def infer(self, inputs, model="model", **fields):
        """`inputs` is a dict of arrays, or the protocol's own list."""
        if isinstance(inputs, dict):
            inputs = [v2_input(name, array) for name, array in inputs.items()]
        return self.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **fields})

    def metric(self, name, **labels):
        """The sum of the series with these labels."""
        series = re.findall(rf"^berth_{name}\{{(.*)\}} (\S+)$", self.get("/metrics").text, re.M)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(value) for own, value in series if all(one in own for one in wanted))

    def forward_calls(self):
        return self.metric("batch_requests_count")

    def batched(self, calls, at_most):
        """The results of calls that have shared so many forward calls, or fewer.

        On a busy machine, a call can come too late for its batch, so all are made again.
        """

        def attempt():
            before, results = self.forward_calls(), together(calls)
            return self.forward_calls() - before <= at_most and results

        return wait_until(attempt, 20)

    def wait_for_arrivals(self, count):
        """Until this many requests have run or are queued, on a server that does not batch."""
        # In this order, one that leaves the queue between the two readings is not counted twice.
        wait_until(lambda: self.forward_calls() + self.metric("queue_depth") == count)


class Process:
    """berth with none of the test run's own environment."""

    def __init__(self, arguments, env, cache):
        descriptor, self.log_path = tempfile.mkstemp(dir=cache.parent, suffix=".log")
        environment = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "CUDA_VISIBLE_DEVICES": "",
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH"),
            "BERTH_CACHE_DIR": str(cache),
            **(env or {}),
        }
        self.process = subprocess.Popen(
            [BINARY, *map(str, arguments)],
            env={name: str(value) for name, value in environment.items() if value is not None},
            stdout=descriptor,
            stderr=descriptor,
        )
        os.close(descriptor)

    @property
    def output(self):
        return Path(self.log_path).read_text()

    def events(self, words=""):
        """The JSON log lines whose message holds these words."""
        lines = (json.loads(line) for line in self.output.split("\n")[:-1])
        return [event for event in lines if words in event["message"]]

    def warnings(self, words=""):
        return [event for event in self.events(words) if event["level"] == "WARN"]

    def wait_for_log(self, words):
        """The events with these words. A worker's lines can reach the log after its reply."""
        return wait_until(lambda: self.events(words))

    def threads(self, name):
        """The ids of the threads with this name. Any thread may end while they are listed."""
        found = []
        for task in Path(f"/proc/{self.process.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if (task / "comm").read_text().strip() == name:
                    found.append(int(task.name))
        return found

    def megabytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024

    def wait(self):
        return self.process.wait(timeout=90)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Server(Process, Client):
    def __init__(self, arguments, env, cache):
        Process.__init__(self, arguments, env, cache)

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.output
            return [event for event in self.events() if event["message"] == "ready"]

        Client.__init__(self, wait_until(ready, 120)[0]["address"])
        return self

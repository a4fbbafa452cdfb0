"""The servers that users come from, given the same files."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from support.server import Client, free_port, wait_until

TOOLS = Path(sys.executable).parent

# The container's handler, with the context and the request that TorchServe would give it.
TOOLKIT = """
import json, os, sys
folder, cases = sys.argv[1], json.load(sys.stdin)
sys.path.insert(0, folder + "/code")
replies, output = [], os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
from sagemaker_pytorch_serving_container.handler_service import HandlerService
from ts.context import Context, RequestProcessor
context, service = Context("model", folder, {}, 1, None, "0.12.0"), HandlerService()
service.initialize(context)
for body, headers in cases:
    context.request_ids, context.request_processor = {0: "id"}, [RequestProcessor(headers)]
    [reply] = service.handle([{"body": bytearray.fromhex(body)}], context)
    reply = reply if isinstance(reply, (str, bytes)) else json.dumps(reply)
    reply = reply.encode() if isinstance(reply, str) else reply
    status = context.get_response_status(0)[0] or 200
    replies.append([status, context.get_response_content_type(0), reply.hex()])
json.dump(replies, output)
output.flush()
"""


def toolkit_replies(folder, cases):
    """A status, a content type and a body for each body and its headers."""
    text = json.dumps([(body.hex(), headers) for body, headers in cases])
    command = [sys.executable, "-B", "-c", TOOLKIT, str(folder)]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [(status, kind, bytes.fromhex(body)) for status, kind, body in json.loads(done.stdout)]


def archive(store, name, *options, cwd, version="1.0"):
    store.mkdir(parents=True, exist_ok=True)
    command = [TOOLS / "torch-model-archiver", f"--model-name={name}", f"--version={version}"]
    subprocess.run([*command, f"--export-path={store}", *options], cwd=cwd, check=True)
    return store / f"{name}.mar"


@contextlib.contextmanager
def torchserve(store, folder, choice="--models=all"):
    """Each archive that it loads has one worker."""
    if not shutil.which("java"):
        pytest.skip("TorchServe needs Java")
    client = Client(f"127.0.0.1:{free_port()}")
    client.management = Client(f"127.0.0.1:{free_port()}")
    properties = {
        "inference_address": client.url,
        "management_address": client.management.url,
        "metrics_address": f"http://127.0.0.1:{free_port()}",
        "grpc_inference_port": free_port(),
        "grpc_management_port": free_port(),
        "disable_system_metrics": "true",
        "default_workers_per_model": 1,
    }
    (folder / "config.properties").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
    command = [TOOLS / "torchserve", "--start", "--foreground", "--ncs", "--disable-token-auth"]
    command += [f"--model-store={store}", choice, "--ts-config=config.properties"]
    with (log := folder / "torchserve.log").open("w") as output:
        options = {"cwd": folder, "env": os.environ | {"TMPDIR": str(folder)}}
        process = subprocess.Popen(
            command, stdout=output, stderr=output, process_group=0, **options
        )

    def is_listening():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(requests.ConnectionError):
            return client.get("/ping").ok

    try:
        wait_until(is_listening, 120)
        yield client
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

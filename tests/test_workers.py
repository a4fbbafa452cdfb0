"""berth's own handler interface, and what keeps its workers in order."""

import json
import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import wire
from support.handlers import PYTHON, is_running, write
from support.server import Process, answer, assert_refused, together, v2_outputs, wait_until
from support.triton_grpc import triton

HANDLER = """
    import os, pathlib, subprocess, sys, time
    import berth

    def load(folder, device):
        if (folder / "broken").exists():
            raise RuntimeError("the disk is gone")
        return {"device": device, "child": subprocess.Popen(["sleep", "600"]).pid}

    def count(request):
        try:
            for number in range(int(request.query["to"])):
                yield {"number": number}
                time.sleep(float(request.query.get("pause", 0)))
            if "fail" in request.query:
                raise ValueError("out of numbers")
        finally:
            print("the stream is closed")

    def one(model, request, size):
        match request.body:
            case b"who":
                threads = os.environ["OMP_NUM_THREADS"]
                return model | {"pid": os.getpid(), "size": size, "threads": threads}
            case b"hold":
                while os.path.exists(request.query["while"]):
                    time.sleep(0.01)
            case b"crash": os.abort()
            case b"hang": print("it hangs", flush=True); time.sleep(600)
            case b"raise": raise KeyError("no such thing")
            case b"refuse": return berth.Error("not today", 422)
            case b"print": print("to stdout"); os.write(1, b"raw \\xff\\n"); sys.stdin.read()
            case b"count": return count(request)
            case b"nan": return [float("nan"), 1.5]
            case b"typed": return berth.Response("a", headers={"Content-Type": "text/csv"})
            case b"headers":
                return berth.Response(request.headers["x-own"], "text/x-own", 201, {"X-Back": "b"})
        return berth.Response(request.body, request.headers.get("content-type"))

    def handle(model, requests):
        return [one(model, request, len(requests)) for request in requests]
"""


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "m", {"berth_handler.py": HANDLER})


@pytest.fixture
def serve(berth, folder):
    return partial(berth.serve, folder, env=PYTHON)


def in_one_batch(server, bodies):
    """They queue while another request holds the worker, which it does until a file is gone.

    Each is a body, or a function that sends one.
    """
    before = server.forward_calls()
    with ThreadPoolExecutor(1 + len(bodies)) as pool, tempfile.NamedTemporaryFile() as file:
        holder = pool.submit(server.invoke, "hold", params={"while": file.name})
        wait_until(lambda: server.forward_calls() > before)
        calls = []
        for body in bodies:
            calls.append(pool.submit(body if callable(body) else partial(server.invoke, body)))
            wait_until(lambda: server.metric("queue_depth") == len(calls))
    assert holder.result().text == "hold"
    return [call.result() for call in calls]


def test_each_request_gets_its_own_reply(serve):
    server = serve()
    who, raised, refused, plain = in_one_batch(server, ["who", "raise", "refuse", "plain"])
    assert answer(who)["device"] == "cpu" and plain.text == "plain"
    assert_refused(raised, 500, "KeyError", "no such thing")
    assert_refused(refused, 422, "not today")
    assert "berth_handler.py" in server.wait_for_log("Traceback")[0]["message"]
    assert [answer(reply)["size"] for reply in in_one_batch(server, ["who"] * 3)] == [3] * 3

    reply = server.invoke("headers", headers={"X-Own": "é"})
    assert (reply.status_code, reply.headers["Content-Type"]) == (201, "text/x-own")
    assert reply.headers["X-Back"] == "b"
    assert server.invoke("typed").headers["Content-Type"] == "text/csv"
    assert answer(server.invoke("nan")) == [None, 1.5]
    large = os.urandom(60 << 20)
    assert server.invoke(large, "application/octet-stream").content == large
    assert server.invoke("print").text == "print"
    wait_until(lambda: server.events("to stdout") and server.events("raw"))
    assert server.metric("worker_restarts_total") == 0


def test_tensors_that_fail_leave_nothing_to_the_next_request(serve, folder):
    write(folder, {"berth_handler.py": HANDLER + "\n    sys.modules['numpy'] = None\n"})
    server = serve()
    tensors = partial(server.infer, {"x": np.frombuffer(b"AAAAA", np.uint8)})
    failed, plain = in_one_batch(server, [tensors, "BBBBB"])
    assert "numpy" in failed.text and plain.text == "BBBBB"


def test_other_protocols(serve):
    server = serve("--grpc-port=0")
    assert server.post("/predictions/model", data="plain").text == "plain"
    reply = server.post("/v1/models/model:predict", json={"instances": [[1], [2]]})
    assert answer(reply) == {"predictions": [[1], [2]]}
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    assert np.array_equal(v2_outputs(server.infer({"x": array}))["output_0"], array)
    texts = np.array([b"one", b"\xff"], object)
    given = triton.InferInput("x", [2], "BYTES").set_data_from_numpy(texts)
    client = triton.InferenceServerClient(server.events("ready")[0]["grpc_address"])
    assert list(client.infer("model", [given]).as_numpy("output_0")) == list(texts)


def test_streams(serve):
    server = serve()
    lines = server.post("/invocations?to=3", data="count").text.splitlines()
    assert [json.loads(line) for line in lines] == [{"number": number} for number in range(3)]
    assert_refused(server.post("/invocations?to=0&fail=1", data="count"), 500, "out of numbers")
    with pytest.raises(OSError):
        server.post("/invocations?to=2&fail=1&pause=0.05", data="count")

    with server.post("/invocations?to=100000&pause=0.05", data="count", stream=True) as reply:
        assert next(reply.iter_lines(chunk_size=None)) == b'{"number":0}'
    wait_until(lambda: len(server.events("the stream is closed")) == 4)
    assert server.invoke("plain").text == "plain" and server.metric("worker_restarts_total") == 0


@pytest.mark.parametrize(
    ("body", "status", "words"), [("crash", 500, "signal 6"), ("hang", 504, "1s")]
)
def test_a_lost_worker_costs_only_the_guilty_request(serve, body, status, words):
    server = serve("--worker-timeout=1s")
    before = answer(server.invoke("who"))
    first, guilty, last = in_one_batch(server, ["first", body, "last"])
    assert_refused(guilty, status, words)
    assert (first.text, last.text) == ("first", "last")
    assert answer(server.invoke("who"))["pid"] != before["pid"]
    assert not is_running(before["pid"])
    # The server waits for the worker's end, but only signals its children.
    wait_until(lambda: not is_running(before["child"]))
    assert server.get("/ping").ok and server.metric("worker_restarts_total") == 2


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_the_server(serve, ending):
    server = serve("--shutdown-timeout=1s")
    who = answer(server.invoke("who"))
    with wire.invoke(server, b"hang"):
        server.wait_for_log("it hangs")
    server.process.send_signal(ending)
    server.wait()
    wait_until(lambda: not is_running(who["pid"]) and not is_running(who["child"]), 5)


def test_a_server_whose_workers_cannot_start_again_ends(serve, folder):
    server = serve()
    (folder / "broken").touch()
    os.kill(answer(server.invoke("who"))["pid"], signal.SIGKILL)
    wait_until(lambda: server.warnings("could not be started"))
    assert_refused(server.invoke("plain"), 503, "the disk is gone")
    assert server.wait() == 1


def test_workers_share_the_threads_and_servers_share_nothing(serve):
    for server in together([partial(serve, "--python-workers=2", "--threads=4")] * 2):
        replies = together([partial(server.invoke, "who")] * 4)
        assert {answer(reply)["threads"] for reply in replies} == {"2"}
        children = subprocess.check_output(["pgrep", "-P", str(server.process.pid)])
        assert len(children.split()) == 2


def test_what_cannot_be_loaded_ends_the_server(berth, folder, tmp_path):
    assert "image-python" in berth.fails(folder, "--python=/no/such/python")
    (folder / "broken").touch()
    assert "the disk is gone, at " in berth.fails(folder, env=PYTHON)
    for code, words in [
        ("import no_such_package", "requirements.txt"),
        ("def handle(:", "SyntaxError"),
        ("import os; os._exit(3)", "exit status 3"),
        ("import time; time.sleep(60)", "--load-timeout"),
        ("", "needs a function handle"),
    ]:
        write(folder, {"berth_handler.py": code})
        assert words in berth.fails(folder, "--load-timeout=3s", env=PYTHON)
    write(folder, {"berth_handler.py": "def handle(model, requests): return []"})
    write(folder, {"berth.toml": 'sample = "[1]"'})
    assert "one response for each request" in berth.fails(folder, env=PYTHON)


def test_a_batch_job_gets_a_line_for_each_record(berth, folder, tmp_path):
    (tmp_path / "in.csv").write_text("1,2\nraise\n3,4\n")
    write(folder, {"berth.toml": 'on_bad_record = "mark"'})
    arguments = ["transform", folder, f"--input={tmp_path}/in.csv", f"--output={tmp_path}/out"]
    assert (process := Process(arguments, PYTHON, berth.cache)).wait() == 0, process.output
    first, bad, last = (tmp_path / "out/in.csv.out").read_text().splitlines()
    assert first.startswith("1,2") and "line 2" in bad and last.startswith("3,4")

    server = berth.serve(folder, env=PYTHON | {"SAGEMAKER_BATCH": "true"})
    assert server.invoke('{"a": 1}\n[2]\n', "application/jsonlines").text == '{"a": 1}\n[2]\n'


DJL = """
    from djl_python import Input, Output

    greeting = None

    def handle(inputs: Input):
        global greeting
        if inputs.is_empty():
            greeting = inputs.get_properties()["greeting"]
            return None
        if inputs.get_property("Accept") == "application/jsonlines":
            return Output().add_stream_content(iter("ab"))
        output = Output()
        for index, each in enumerate(inputs.get_batches()):
            reply = [greeting, each.get_as_json()["name"], inputs.get_batch_size()]
            output.add_as_json(reply, batch_index=index if inputs.is_batch() else None)
        return output
"""


def test_djl(berth, tmp_path):
    properties = "engine=Python\noption.greeting=hello\nbatch_size=3\nmax_batch_delay=500\n"
    folder = write(tmp_path / "djl", {"model.py": DJL, "serving.properties": properties})
    server = berth.serve(folder, env=PYTHON)
    replies = server.batched([partial(server.invoke, {"name": name}) for name in "abc"], 1)
    assert [answer(reply) for reply in replies] == [["hello", name, 3] for name in "abc"]
    good, bad = together([partial(server.invoke, body) for body in ({"name": "a"}, {})])
    assert answer(good) == ["hello", "a", 1]
    assert_refused(bad, 500, "KeyError")
    lines = server.invoke({}, accept="application/jsonlines").text.splitlines()
    assert [json.loads(line) for line in lines] == [{"outputs": "a"}, {"outputs": "b"}]

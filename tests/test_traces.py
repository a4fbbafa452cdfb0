"""Spans, as a collector gets them."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services
from support import decoders, encoders, models
from support.handlers import PYTHON, write
from support.server import answer, free_port, wait_until

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PARENT = {"traceparent": f"00-{TRACE}-{CALLER}-01"}


class Collector(services.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, _=None):
        for group in request.resource_spans:
            self.services.add(attributes(group.resource)["service.name"])
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def tree(self, parent=CALLER):
        children = [span for span in self.spans if span.parent_span_id.hex() == parent]
        return {span.name: self.tree(span.span_id.hex()) for span in children}

    def named(self, name):
        return next(span for span in self.spans if span.name == name)


def attributes(item):
    return {each.key: each.value.string_value or each.value.int_value for each in item.attributes}


@contextlib.contextmanager
def over_http(collector):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["token"]) == ("/v1/traces", "secret")
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site.server_port
        site.shutdown()


@contextlib.contextmanager
def over_grpc(collector):
    services.add_TraceServiceServicer_to_server(
        collector, site := grpc.server(ThreadPoolExecutor(1))
    )
    port = site.add_insecure_port("127.0.0.1:0")
    site.start()
    yield port
    site.stop(None)


@pytest.fixture
def collector(request):
    protocol, own = getattr(request, "param", "http/protobuf"), Collector()
    with (over_grpc if protocol == "grpc" else over_http)(own) as port:
        own.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_HEADERS": "token=secret",
            "OTEL_BSP_SCHEDULE_DELAY": "20",
        }
        yield own


STAGES = {"queue": {}, "model": {}}


@pytest.mark.parametrize("collector", ["http/protobuf", "grpc"], indirect=True)
def test_a_workflow_continues_its_callers_trace(berth, tmp_path, collector):
    models.save("Slow", tmp_path / "all/slow")
    steps = '[[steps]]\nname = "slow"\n[[steps]]\nname = "echo"\ninput = "$slow"'
    script = "def model_fn(folder): pass\ndef predict_fn(data, model): return data"
    write(tmp_path / "all", {"flow/berth.toml": steps, "echo/code/inference.py": script})
    server = berth.serve(tmp_path / "all", env=PYTHON | collector.env)
    answer(server.invoke([[0.2]], headers=PARENT))
    wanted = {"POST /invocations": {"step slow": STAGES, "step echo": STAGES}}
    wait_until(lambda: collector.tree() == wanted)
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert collector.services == {"berth"}
    root, step = collector.named("POST /invocations"), collector.named("step slow")
    assert (
        attributes(root).items()
        >= {"berth.model": "flow", "http.response.status_code": 200}.items()
    )
    [work] = [
        span
        for span in collector.spans
        if (span.name, span.parent_span_id) == ("model", step.span_id)
    ]
    assert work.end_time_unix_nano - work.start_time_unix_nano >= 0.2e9


def test_a_stream_and_a_task(berth, tmp_path, collector):
    decoders.save_adapter(decoders.save(tmp_path / "all/writer") / "adapters/a")
    encoders.save(tmp_path / "all/judge", encoders.model())
    server = berth.serve(tmp_path / "all", env=collector.env | {"OTEL_SERVICE_NAME": "shop"})
    body = {"model": "a", "prompt": "private", "stream": True}
    assert server.post("/v1/completions", json=body, headers=PARENT).ok
    assert server.post("/predictions/judge", json={"inputs": "private"}, headers=PARENT).ok
    wait_until(lambda: list(collector.tree().values()) == [STAGES, STAGES])
    assert attributes(collector.named("POST /v1/completions"))["berth.adapter"] == "a"
    assert "private" not in str(collector.spans) and collector.services == {"shop"}


def test_a_request_that_reaches_no_model_has_its_status(berth, collector):
    server = berth.model("InPlace", env=collector.env)
    assert server.get("/v2", headers=PARENT).ok
    wait_until(lambda: collector.spans)
    assert attributes(collector.named("GET /v2"))["http.response.status_code"] == 200


def test_only_what_is_sampled_is_sent_and_the_last_spans_at_exit(berth, collector):
    server = berth.model(
        "InPlace", "--shutdown-delay=0s", env=collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
    )
    server.get("/ping")
    answer(server.invoke([[1]], headers={"traceparent": f"00-{TRACE}-{CALLER}-00"}))
    answer(server.invoke([[1]], headers={"traceparent": "damaged"}))
    server.process.terminate()
    assert server.wait() == 0 and collector.tree("") == {"POST /invocations": STAGES}
    assert len(collector.spans) == 3
    for off in {"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}:
        assert not berth.model("InPlace", env=collector.env | off).events("traces are sent")


def test_a_collector_that_is_down_fails_no_request(berth):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "OTEL_BSP_SCHEDULE_DELAY": "20",
    }
    server = berth.model("InPlace", "--shutdown-delay=0s", env=env)
    assert answer(server.invoke([[1.5]])) == [[3]]
    wait_until(lambda: '"ERROR"' in server.output)
    assert answer(server.invoke([[1.5]])) == [[3]]
    server.process.terminate()
    assert server.wait() == 0


def test_what_berth_cannot_send_is_named(berth, collector, tmp_path):
    asked = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json", "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    server = berth.model("InPlace", env=collector.env | asked)
    assert server.events("no http/json") and server.events("without compression")
    secure = {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"https://127.0.0.1:{free_port()}",
    }
    assert "without TLS" in berth.fails(tmp_path / "none", env=secure)

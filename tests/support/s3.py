"""A real S3 server, and a proxy that can misbehave in front of it."""

import contextlib
import http.client
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import botocore.config
import requests

from support.server import free_port, wait_until

KEY, SECRET = "test-access-key", "test-secret-key"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
MINIO = shutil.which("minio")
MINIO_ENV = {
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "MINIO_CALLHOME_ENABLE": "off",
}


def connect(endpoint):
    def is_up():
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(endpoint, timeout=10).status_code < 500

    wait_until(is_up)
    config = botocore.config.Config(max_pool_connections=16)
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)


@contextlib.contextmanager
def run_server(folder):
    """MinIO if it is installed, else moto. Yields the endpoint."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if MINIO:
        command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | MINIO_ENV, **quiet) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_any(self):
        self.server.seen.append(self.headers)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.suppress(ConnectionError):
            self.server.respond(self)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def reply(self, status, body=b"", headers=None, cut_at=None):
        self.send_response_only(status)
        for name, value in (headers or {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut_at])
        self.close_connection = cut_at is not None

    def forward(self, endpoint, cut_at=None):
        with contextlib.closing(http.client.HTTPConnection(endpoint.split("//")[1])) as upstream:
            upstream.request(self.command, self.path, self.body or None, dict(self.headers))
            response = upstream.getresponse()
            body, headers = response.read(), dict(response.getheaders())
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(body)
        self.reply(response.status, body, headers, cut_at)


@contextlib.contextmanager
def stand_in(respond, tls=None, port=0):
    """A server on loopback whose `respond` gets each Handler. `seen` has their headers."""
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        server.socket.listen(64)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.respond, server.seen = respond, []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

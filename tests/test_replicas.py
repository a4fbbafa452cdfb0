"""Two replicas behind nginx, replaced in turn as Kubernetes replaces pods."""

import collections
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import threading

import pytest
import requests
from support import models
from support.models import assert_close, expected
from support.server import Client, answer, free_port, together, wait_until

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
CALLERS = 8
CONFIG = """
daemon off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
    upstream replicas {{ {servers} keepalive 8; }}
    server {{
        listen {address};
        location / {{
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            # A retry would hide a lost request.
            proxy_next_upstream off;
            add_header Replica $upstream_addr;
        }}
    }}
}}
"""


class Balancer(Client):
    def __init__(self, folder, replicas):
        super().__init__(f"127.0.0.1:{free_port()}")
        self.config = folder / "nginx.conf"
        self.write(replicas)
        self.process = subprocess.Popen([NGINX, "-e", "stderr", "-p", folder, "-c", self.config])

    def write(self, replicas):
        servers = " ".join(f"server {replica.address};" for replica in replicas)
        self.config.write_text(CONFIG.format(servers=servers, address=self.address))

    def route_to(self, *replicas):
        self.write(replicas)
        self.process.send_signal(signal.SIGHUP)

    def is_up(self):
        assert self.process.poll() is None
        with contextlib.suppress(requests.ConnectionError):
            return self.get("/ping").ok

    def close(self):
        self.process.terminate()
        self.process.wait()


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_a_rolling_restart_loses_no_request_and_crosses_no_answer(berth, tmp_path):
    def replica():
        # The batch delay keeps several callers' requests in flight together.
        return berth.model("lin", "--shutdown-delay=2s", "--max-batch-delay=20ms")

    old = [replica(), replica()]
    answered, finished = collections.defaultdict(list), threading.Event()

    def call(caller):
        for seed in itertools.count(caller, CALLERS):
            if finished.is_set():
                return
            rows = models.rows(1 + seed % 3, 3, seed=seed)
            reply = balancer.invoke(rows.tolist())
            assert_close(answer(reply), expected("lin", rows))
            answered[reply.headers["Replica"]].append(seed)

    def wait_for_answers(server, count):
        goal = len(answered[server.address]) + count
        wait_until(lambda: len(answered[server.address]) >= goal, 20)

    def replace(leaving, staying):
        wait_for_answers(leaving, 40)
        assert leaving.forward_calls() < leaving.metric("batch_requests_sum")
        leaving.process.terminate()
        wait_until(lambda: leaving.get("/v2/health/ready").status_code == 503)
        # A balancer learns late that a replica is leaving.
        wait_for_answers(leaving, CALLERS)
        balancer.route_to(staying)
        assert leaving.wait() == 0
        balancer.route_to(staying, fresh := replica())
        wait_for_answers(fresh, 40)
        return fresh

    def roll():
        try:
            replace(old[1], replace(old[0], old[1]))
        finally:
            finished.set()

    with contextlib.closing(Balancer(tmp_path, old)) as balancer:
        wait_until(balancer.is_up)
        together([*(lambda caller=caller: call(caller) for caller in range(CALLERS)), roll])
    print(f"{sum(map(len, answered.values()))} answers from {len(answered)} processes")

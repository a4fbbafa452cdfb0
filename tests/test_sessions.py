"""SageMaker's stateful sessions, through boto3."""

from functools import partial

import boto3
import pytest
from botocore.config import Config
from support.handlers import PYTHON, write
from support.server import answer, assert_refused, together, wait_until

HANDLER = """
    import os, weakref

    class Words(list):
        pass

    alive = []

    def handle(model, requests):
        return [reply(request) for request in requests]

    def reply(request):
        if request.json() == "die":
            os._exit(1)
        if request.json() == "raise":
            raise ValueError
        if request.session is None:
            return sum(each() is not None for each in alive)
        if "words" not in request.session:
            alive.append(weakref.ref(request.session.setdefault("words", Words())))
        request.session["words"].append(request.json())
        return [os.getpid(), request.session["words"]]
"""
SESSION = "X-Amzn-SageMaker-Session-Id"


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "m", {"berth_handler.py": HANDLER})


def ask(server, session, body):
    return server.invoke(f'"{body}"' if isinstance(body, str) else body, headers={SESSION: session})


def try_to_open(server):
    return ask(server, "NEW_SESSION", {"requestType": "NEW_SESSION"})


def open_session(server):
    return try_to_open(server).headers["X-Amzn-SageMaker-New-Session-Id"].split(";")[0]


def test_each_stays_with_its_worker_until_it_is_closed(berth, folder):
    env = PYTHON | {"SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true"}
    server = berth.serve(folder, "--python-workers=2", "--max-sessions=2", env=env)
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "us-east-1"}
    config = Config(retries={"total_max_attempts": 1})
    client = boto3.client("sagemaker-runtime", endpoint_url=server.url, config=config, **keys)

    def to_container(request, **_):
        request.url = f"{server.url}/invocations"

    client.meta.events.register("before-send", to_container)

    def invoke(session, body):
        return client.invoke_endpoint(EndpointName="e", SessionId=session, Body=body)

    opened = [invoke("NEW_SESSION", '{"requestType": "NEW_SESSION"}')["NewSessionId"] for _ in "ab"]
    first, second = (each.split("; Expires=20")[0] for each in opened)
    assert_refused(try_to_open(server), 503, "--max-sessions")
    replies = {
        each: [answer(ask(server, each, word)) for word in "xyz"] for each in (first, second)
    }
    assert [own[-1][1] for own in replies.values()] == [list("xyz")] * 2
    workers = [{worker for worker, _ in own} for own in replies.values()]
    assert [len(own) for own in workers] == [1, 1] and workers[0] != workers[1]
    assert invoke(first, '{"requestType": "CLOSE"}')["ClosedSessionId"] == first
    assert_refused(ask(server, first, "x"), 400, "closed")
    assert answer(ask(server, open_session(server), "x"))[1] == ["x"]


def test_one_sessions_error_does_not_run_anothers_request_twice(berth, folder):
    server = berth.serve(folder, "--sessions", "--max-batch-delay=50ms", env=PYTHON)
    good, bad = open_session(server), open_session(server)
    together([partial(ask, server, good, "x"), partial(ask, server, bad, "raise")] * 8)
    assert answer(ask(server, good, "x"))[1] == ["x"] * 9


def test_state_goes_when_it_expires(berth, folder):
    server = berth.serve(
        folder, "--sessions", "--session-timeout=3s", "--max-sessions=1", env=PYTHON
    )
    session = open_session(server)
    assert ask(server, session, "x").ok
    wait_until(lambda: answer(server.invoke('"count"')) == 0)
    assert_refused(ask(server, session, "x"), 400, "expired")
    assert try_to_open(server).ok


def test_a_new_worker_does_not_pass_for_the_old(berth, folder):
    server = berth.serve(folder, "--sessions", env=PYTHON)
    session = open_session(server)
    assert ask(server, session, "x").ok
    assert server.invoke('"die"').status_code == 500
    assert_refused(ask(server, session, "y"), 410, "open a new session")
    assert_refused(ask(server, "NEW_SESSION", "x"), 400, "requestType")


def test_they_are_off_unless_asked_for(shared):
    assert_refused(try_to_open(shared("lin")), 400, "--sessions")

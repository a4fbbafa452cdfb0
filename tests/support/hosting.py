"""A stand-in for the service between boto3's `sagemaker-runtime` client and a container."""

import contextlib
import hashlib
import json
import re

import boto3
import botocore.config

from support import s3

PREFIX = "X-Amzn-SageMaker-"
# SageMaker strips the others.
FORWARDED = [
    "Content-Type",
    "Accept",
    f"{PREFIX}Custom-Attributes",
    f"{PREFIX}Inference-Id",
    f"{PREFIX}Target-Model",
]


def opaque_name(target):
    """What a multi-model container is told to call the archive with this key."""
    return hashlib.sha256(target.encode()).hexdigest()[:32]


def invoke(container, request, base_folder):
    headers = {name: request.headers[name] for name in FORWARDED}
    # The tests name only adapters' components.
    headers[f"{PREFIX}Adapter-Identifier"] = request.headers[f"{PREFIX}Inference-Component"]
    if not (target := request.headers[f"{PREFIX}Target-Model"]):
        return container.post("/invocations", data=request.body, headers=headers)

    name = opaque_name(target)
    reply = container.post(f"/models/{name}/invoke", data=request.body, headers=headers)
    if reply.status_code != 404:
        return reply
    load = {"model_name": name, "url": f"{base_folder}/models/{name}/model"}
    if (reply := container.post("/models", json=load)).status_code not in (200, 409):
        return reply
    return container.post(f"/models/{name}/invoke", data=request.body, headers=headers)


@contextlib.contextmanager
def runtime_client(container, base_folder="/opt/ml"):
    """Yields the real client, whose every endpoint is this container."""

    def respond(request):
        assert re.fullmatch(r"/endpoints/[^/]+/invocations", request.path)
        reply = invoke(container, request, base_folder)
        status, body = 200, reply.content
        headers = {name: reply.headers[name] for name in FORWARDED if name in reply.headers}
        if not reply.ok:
            error = {"OriginalStatusCode": reply.status_code, "OriginalMessage": reply.text[:2048]}
            status, body = 424, json.dumps(error).encode()
            headers = {"X-Amzn-ErrorType": "ModelError"}
        request.reply(status, body, headers | {"Content-Length": len(body)})

    with s3.stand_in(respond) as service:
        yield boto3.Session().client(
            "sagemaker-runtime",
            "us-east-1",
            endpoint_url=service.url,
            aws_access_key_id=s3.KEY,
            aws_secret_access_key=s3.SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

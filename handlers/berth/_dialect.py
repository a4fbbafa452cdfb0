"""What every kind of handler has in common, and how KServe's requests reach it."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import Error, Request, Response
from ._replies import Replies
from ._values import JSON, NPY, as_bytes, as_json, as_npy, from_npy

# Each is a name and an array, or a list of bytes.
Tensors = list[tuple[str, Any]]


@dataclass
class Setup:
    """What the server says about the model."""

    name: str
    dialect: str
    # A script's path, or TorchServe's name for a handler.
    entry: str
    # Where the code is, and where the weights are.
    folder: str
    weights: str
    has_gpu: bool
    batch_size: int
    batching: str
    default_accept: str
    task: str | None
    is_hugging_face: bool
    trusts_remote_code: bool
    options: dict[str, Any]
    # The most bytes that the server could take for one reply.
    max_reply: int
    # Only a model's first worker repeats what is the same for all.
    is_first: bool = False
    csv_header: list[str] | None = None

    @property
    def device(self) -> str:
        """A worker sees only its own GPU."""
        return "cuda:0" if self.has_gpu else "cpu"


class Dialect:
    # Whether several requests at once cost it less than each alone.
    gains_from_batches = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.has_warned = False

    def facts(self) -> dict[str, Any]:
        return {"gains_from_batches": self.gains_from_batches}

    def answer_all(self, requests: list[Request]) -> list[Any]:
        """A Response, its body or an exception, for each."""
        raise NotImplementedError

    def handle(self, requests: dict[int, Request], replies: Replies) -> None:
        for index, outcome in zip(requests, self.answer_all(list(requests.values())), strict=True):
            replies.add(index, outcome)

    def warn_of_retries(self, cause: object) -> None:
        if not self.has_warned:
            logging.getLogger("berth").warning("%s, so they are retried one at a time", cause)
        self.has_warned = True

    def _whole(self, requests: list[Request]) -> list[bytes]:
        bodies = []
        room = self.setup.max_reply
        for outcome in self.answer_all(requests):
            if isinstance(outcome, BaseException):
                raise outcome
            response = outcome if isinstance(outcome, Response) else Response(outcome)
            pieces = response.body if isinstance(response.body, Iterator) else [response.body]
            body = bytearray()
            for piece in pieces:
                body += as_bytes(piece)
                if len(body) > room:
                    limit = f"{self.setup.max_reply} bytes (--request-memory raises it)"
                    raise Error(f"the reply passes {limit}", 413)
            room -= len(body)
            bodies.append(bytes(body))
            if response.status >= 400:
                raise Error(bodies[-1].decode(errors="replace"), response.status)
        return bodies

    def body_for(self, instances: Any, parameters: Any) -> Any:
        """The JSON that this kind of handler expects for KServe's instances."""
        return instances

    def predict(self, request: Request) -> Any:
        """KServe v1: the predictions."""
        body = as_json(self.body_for(instances_of(request), request.json().get("parameters")))
        [reply] = self._whole([_typed(request, body, JSON, JSON)])
        try:
            return json.loads(reply)
        except ValueError:
            return reply.decode(errors="replace").splitlines()

    def infer(self, request: Request, inputs: Tensors, parameters: dict[str, Any]) -> Tensors:
        """KServe v2. Each BYTES element is a body, one array goes as npy, and several as JSON."""
        import numpy

        if len(inputs) == 1 and isinstance(bodies := inputs[0][1], list):
            given = parameters.get("content_type")
            requests = [_typed(request, body, given or _guess_type(body), JSON) for body in bodies]
            return [("output_0", numpy.array(self._whole(requests), object))]
        if len(inputs) == 1:
            sent = _typed(request, as_npy(inputs[0][1]), NPY, NPY)
        else:
            named = {name: _as_texts(value) for name, value in inputs}
            sent = _typed(request, as_json(named), JSON, JSON)
        [reply] = self._whole([sent])
        is_array = reply.startswith(b"\x93NUMPY")
        return [("output_0", from_npy(reply) if is_array else numpy.array([reply], object))]


def instances_of(request: Request) -> list[Any]:
    body = request.json()
    instances = body.get("instances", body.get("inputs")) if isinstance(body, dict) else None
    if not isinstance(instances, list) or not instances:
        raise Error("the body needs instances, a list that is not empty")
    return instances


def import_file(path: Path) -> Any:
    """Under its own name, so that pickles and its siblings find it."""
    import importlib.util
    import sys

    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None:
        raise Error(f"{path} is not a Python file")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _typed(request: Request, body: bytes, content_type: str, accept: str) -> Request:
    headers = request.headers | {"content-type": content_type, "accept": accept}
    return replace(request, body=body, headers=headers)


def _as_texts(value: Any) -> Any:
    return [each.decode(errors="replace") for each in value] if isinstance(value, list) else value


def _guess_type(body: bytes) -> str:
    try:
        return JSON if body.decode().lstrip().startswith(("[", "{")) else "text/plain"
    except UnicodeDecodeError:
        return "application/octet-stream"

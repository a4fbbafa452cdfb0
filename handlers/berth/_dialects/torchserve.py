"""A TorchServe archive's handler. Its own imports of ts come from the torchserve package."""

import contextlib
import importlib
import inspect
import io
import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from berth import Error, Request
from berth._context import Context, Processor
from berth._dialect import Dialect, Setup, Tensors, instances_of
from berth._replies import Replies
from berth._values import JSON, as_bytes, form_fields


class Miscount(Exception):
    pass


# The field by which a body shows that it is in each of KServe's envelopes.
KSERVE_FIELDS = {"kserve": "instances", "kservev2": "inputs"}


def option(setup: Setup, name: str, default: str = "") -> str:
    return str(setup.options.get(name) or os.environ.get(f"TS_{name.upper()}") or default)


def in_envelope(name: str, entry: Callable[..., Any]) -> Any:
    module = importlib.import_module(f"ts.torch_handler.request_envelope.{name}")
    return sole_class(module)(entry).handle


class Archive(Dialect):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.gains_from_batches = setup.batch_size > 1
        self.decodes = option(setup, "decode_input_request", "true").lower() == "true"
        # The batch in hand, for a handler that streams.
        self.sending: tuple[list[int], Replies] | None = None
        folder = Path(setup.folder)
        sys.path.insert(0, setup.folder)
        manifest = json.loads((folder / "MAR-INF/MANIFEST.json").read_bytes())
        config = None
        if name := manifest["model"].get("configFile"):
            import yaml

            config = yaml.safe_load((folder / name).read_bytes())
        self.context = Context(setup, manifest, config)
        self.take_over_streaming(folder)
        self.entry = start(setup.entry, folder, self.context)
        self.envelope = option(setup, "service_envelope")
        if self.envelope in ("json", "body"):
            self.entry = in_envelope(self.envelope, self.entry)
        elif self.envelope and self.envelope not in KSERVE_FIELDS and setup.is_first:
            logging.getLogger("berth").warning("the envelope %s has no effect", self.envelope)

    def take_over_streaming(self, folder: Path) -> None:
        """These functions write TorchServe's own frames. Importing them also imports torch."""
        name = "send_intermediate_predict_response"
        if any(name.encode() in path.read_bytes() for path in folder.rglob("*.py")):
            for module in ("ts.handler_utils.utils", "ts.protocol.otf_message_handler"):
                setattr(importlib.import_module(module), name, self.send_pieces)

    def send_pieces(self, pieces: list[Any], *_: Any, **__: Any) -> None:
        if self.sending:
            indices, replies = self.sending
            for index, processor, piece in zip(
                indices, self.context.request_processor, pieces, strict=False
            ):
                replies.write(
                    index, processor.response(b""), as_bytes(_sendable(piece)), goes_on=True
                )
            replies.flush()

    def item_of(self, request: Request) -> dict[str, Any]:
        is_json = request.is_record and request.content_type != "text/csv"
        whole = (JSON if is_json else request.content_type, request.body)
        fields = form_fields(request) or {"body": whole}
        return {name: self.decoded(*field) for name, field in fields.items()}

    def decoded(self, content_type: str, content: bytes) -> Any:
        with contextlib.suppress(ValueError, RecursionError):
            if self.decodes and content_type == JSON:
                return json.loads(content)
            if self.decodes and content_type.startswith("text"):
                return content.decode()
        return bytearray(content)

    def call(self, data: list[Any], requests: list[Request]) -> list[Any]:
        self.context.show([Processor(request) for request in requests])
        if not isinstance(items := self.entry(data, self.context), list):
            raise Error(
                f"the handler must return a list, and returned a {type(items).__name__}", 500
            )
        return items

    def handle_enveloped(
        self, requests: dict[int, Request], replies: Replies
    ) -> dict[int, Request]:
        """Answers those in KServe's envelope, which holds one request, and returns the others."""
        others = {}
        for index, request in requests.items():
            body = None
            with contextlib.suppress(Error):
                body = request.json()
            if not isinstance(body, dict) or KSERVE_FIELDS[self.envelope] not in body:
                others[index] = request
                continue
            try:
                self.context.show([processor := Processor(request)])
                [item] = in_envelope(self.envelope, self.entry)([{"body": body}], self.context)
                replies.add(index, processor.response(item))
            except Exception as error:
                replies.fail(index, error)
        return others

    def handle(self, requests: dict[int, Request], replies: Replies) -> None:
        if self.envelope in KSERVE_FIELDS and not (
            requests := self.handle_enveloped(requests, replies)
        ):
            return None
        indices, batch = list(requests), list(requests.values())
        self.sending = indices, replies
        try:
            items = self.call([self.item_of(request) for request in batch], batch)
            if len(items) != len(batch):
                raise Miscount(
                    f"the handler returned {len(items)} responses for {len(batch)} requests"
                )
        except Exception as error:
            return self.recover(requests, replies, error)
        finally:
            self.sending = None
        for index, processor, item in zip(
            indices, self.context.request_processor, items, strict=True
        ):
            replies.add(index, processor.response(_sendable(item)))

    def recover(self, requests: dict[int, Request], replies: Replies, error: Exception) -> None:
        if isinstance(error, Miscount) and len(requests) > 1:
            self.warn_of_retries(error)
        for index, request in requests.items():
            if len(requests) == 1 or index in replies.begun:
                replies.fail(
                    index, Error(str(error), 500) if isinstance(error, Miscount) else error
                )
            else:
                self.handle({index: request}, replies)
                replies.flush()

    def predict(self, request: Request) -> Any:
        instances = instances_of(request)
        items = self.call(instances, [request] * len(instances))
        if len(items) >= len(instances):
            return items
        error = f"the handler returned {len(items)} responses for {len(instances)} instances"
        self.warn_of_retries(error)
        alone = [self.call([instance], [request]) for instance in instances]
        if any(len(own) != 1 for own in alone):
            raise Error(error, 500)
        return [item for [item] in alone]

    def infer(self, request: Request, inputs: Tensors, parameters: dict[str, Any]) -> Tensors:
        """Each input is one item, and each output is flat and named after its input."""
        import numpy

        data = [_as_item(name, value) for name, value in inputs]
        items = self.call(data, [request] * len(data))
        if len(items) != len(inputs):
            raise Error(
                f"the handler returned {len(items)} responses for {len(inputs)} inputs", 500
            )
        return [
            (name, numpy.array(item).ravel()) for (name, _), item in zip(inputs, items, strict=True)
        ]


def _as_item(name: str, value: Any) -> dict[str, Any]:
    from berth._tensors import NAMES

    if not isinstance(value, list):
        return {
            "name": name,
            "shape": list(value.shape),
            "datatype": NAMES[value.dtype.name],
            "data": value.tolist(),
        }
    if len(value) > 1:
        raise Error("a TorchServe handler takes one element from each BYTES input")
    [data] = value
    with contextlib.suppress(UnicodeDecodeError):
        data = data.decode()
    return {"name": name, "shape": [1], "datatype": "BYTES", "data": data}


def _sendable(item: Any) -> Any:
    if (torch := sys.modules.get("torch")) and isinstance(item, torch.Tensor):
        torch.save(item, buffer := io.BytesIO())
        return buffer.getvalue()
    return item


def sole_class(module: Any) -> Any:
    classes = [
        own
        for _, own in inspect.getmembers(module, inspect.isclass)
        if own.__module__ == module.__name__
    ]
    if len(classes) != 1:
        raise Error(
            f"{module.__name__} needs a function handle, or one class, and has {len(classes)}"
        )
    return classes[0]


def start(handler: str, folder: Path, context: Context) -> Callable[..., Any]:
    """`handler` is a file, a module with its function, or the name of a built-in one."""
    path, _, function = handler.partition(":")
    name = Path(path).name.removesuffix(".py")
    is_own = (folder / f"{name}.py").exists() or path.endswith(".py") or "." in name or function
    module = importlib.import_module(name if is_own else f"ts.torch_handler.{name}")
    if function or hasattr(module, "handle"):
        entry: Callable[..., Any] = getattr(module, function or "handle")
        entry(None, context)
    else:
        (instance := sole_class(module)()).initialize(context)
        entry = instance.handle
    return entry


load = Archive

"""DJL's model.py, with handle(inputs)."""

from pathlib import Path
from typing import Any

from djl_python import Input, Output

from berth import Error, Request, Response
from berth._dialect import Dialect, Setup, import_file
from berth._values import form_fields


class Djl(Dialect):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.gains_from_batches = setup.batch_size > 1
        self.entry = getattr(import_file(Path(setup.entry)), setup.options.get("handler", "handle"))
        # An empty input asks it to load, and has the model's options as its properties.
        (empty := Input()).properties.update(setup.options, model_dir=setup.folder)
        empty.properties.setdefault("device_id", "0" if setup.has_gpu else "-1")
        if (output := self.entry(empty)) is not None and output.code >= 400:
            raise Error(f"the handler did not load: {output.message}")

    def body_for(self, instances: Any, parameters: Any) -> Any:
        return {"inputs": instances, "parameters": parameters or {}}

    def answer_all(self, requests: list[Request]) -> list[Any]:
        try:
            return self.call(requests)
        except Exception as error:
            return (
                [error] if len(requests) == 1 else [self.answer_all([each])[0] for each in requests]
            )

    def call(self, requests: list[Request]) -> list[Any]:
        inputs, is_batch = Input(), len(requests) > 1
        inputs.properties.update(self.setup.options, model_dir=self.setup.folder)
        inputs.properties.pop("batch_size", None)
        if is_batch:
            inputs.properties["batch_size"] = str(len(requests))
        prefixes = [Input.prefix(index) * is_batch for index in range(len(requests))]
        for prefix, request in zip(prefixes, requests, strict=True):
            for name, value in request.headers.items():
                # A caller's header must not pass for one of the model's options.
                inputs.properties.setdefault(prefix + name.title(), value)
            for name, (_, content) in (
                form_fields(request) or {"data": ("", request.body)}
            ).items():
                inputs.content.add(prefix + name, bytearray(content))
            for name, text in request.query.items():
                inputs.content.add(prefix + name, bytearray(text.encode()))
        if not isinstance(output := self.entry(inputs), Output):
            raise Error("handle must return an Output", 500)
        if is_batch and output.code >= 400:
            raise Error(output.message, output.code)
        return [respond(output, prefix) for prefix in prefixes]


def respond(output: Output, prefix: str) -> Response:
    """With the content and the properties that belong to this request of the batch."""
    properties = {
        name.removeprefix(prefix).lower(): value for name, value in output.properties.items()
    }
    headers = {name: value for name, value in properties.items() if not name.startswith("batch_")}
    if output.stream is not None and not prefix:
        return Response(output.stream, None, output.code, headers)
    pairs = zip(output.content.get_keys(), output.content.get_values(), strict=True)
    own = {
        (key or "").removeprefix(prefix): value
        for key, value in pairs
        if (key or "").startswith(prefix)
    }
    if prefix and not own:
        raise Error("the handler's output has nothing for this request", 500)
    return Response(own.get("data", next(iter(own.values()), b"")), None, output.code, headers)


load = Djl

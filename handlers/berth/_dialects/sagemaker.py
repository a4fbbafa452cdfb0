"""An inference.py, as SageMaker's PyTorch and Hugging Face containers run it."""

import inspect
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from berth import Error, Request, Response
from berth._context import Context, Processor
from berth._dialect import Dialect, Setup, import_file
from berth._replies import Replies
from berth._state import may_share_state

from . import hugging_face_defaults, pipeline_batches, pytorch_defaults

TEXT_TYPES = ("application/json", "text/csv")
STEPS = ("input_fn", "predict_fn", "output_fn")


class Script(Dialect):
    def __init__(self, setup: Setup, module: Any) -> None:
        """With no module, every hook is the default."""
        super().__init__(setup)
        self.module, self.context = module, Context(setup)
        flavour = hugging_face_defaults if setup.is_hugging_face else pytorch_defaults
        self.defaults = flavour.Defaults(setup)
        self.transform, self.decode = self.hook("transform_fn", 4), self.hook("input_fn", 2)
        self.run, self.encode = self.hook("predict_fn", 2), self.hook("output_fn", 2)
        if self.transform and (self.decode or self.run or self.encode):
            raise Error(f"{setup.entry} has transform_fn, which cannot go with {', '.join(STEPS)}")

        if prepare := self.hook("pre_model_fn", 1):
            prepare(setup.weights)
        self.model = (self.hook("model_fn", 1) or self.defaults.load)(setup.weights)
        if warm_up := self.hook("model_warmup_fn", 2):
            warm_up(setup.weights, self.model)
        can_batch = not setup.is_hugging_face or pipeline_batches.can_batch(self.model)
        self.gains_from_batches = can_batch and not (
            self.transform or self.run or self.keeps_state()
        )

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"task": getattr(self.defaults, "task", None)}

    def keeps_state(self) -> bool:
        hooks = [getattr(self.module, name, None) for name in ("input_fn", "output_fn")]
        share_context = all(hook and len(inspect.signature(hook).parameters) > 2 for hook in hooks)
        if self.setup.batching != "auto" or not (
            share_context or may_share_state(hooks[0], hooks[1], self.setup.folder)
        ):
            return self.setup.batching == "off"
        logging.getLogger("berth").info(
            "requests run one at a time, since input_fn and output_fn may keep state; "
            "if they do not, set --batching on"
        )
        return True

    def hook(self, name: str, count: int) -> Callable[..., Any] | None:
        """One more parameter than usual asks for the context."""
        if (function := getattr(self.module, name, None)) is None:
            return None
        found = len(inspect.signature(function).parameters)
        if found not in (count, count + 1):
            raise Error(
                f"{name} has {found} parameters, and must have {count}, or one more for the context"
            )
        extra = [self.context] * (found - count)
        return lambda *arguments: function(*arguments, *extra)

    def body_for(self, instances: Any, parameters: Any) -> Any:
        return (
            {"inputs": instances, "parameters": parameters}
            if self.setup.is_hugging_face
            else instances
        )

    def handle(self, requests: dict[int, Request], replies: Replies) -> None:
        if self.gains_from_batches:
            return super().handle(requests, replies)
        # Each answer leaves at once, and a crash costs none that is finished.
        for index, request in requests.items():
            super().handle({index: request}, replies)
            replies.flush()

    def answer_all(self, requests: list[Request]) -> list[Any]:
        processors = [Processor(request) for request in requests]

        def each(step: Callable[[Request, Any], Any], values: list[Any]) -> list[Any]:
            results = []
            for processor, value in zip(processors, values, strict=True):
                # Whatever the batch, a hook sees its own request as the first.
                self.context.show([processor])
                try:
                    results.append(
                        value if isinstance(value, Exception) else step(processor.request, value)
                    )
                except Exception as error:
                    results.append(error)
            return results

        values: list[Any] = [None] * len(requests)
        if transform := self.transform:
            values = each(
                lambda request, _: transform(
                    self.model, *self.input_of(request), self.accept_of(request)
                ),
                values,
            )
        else:
            values = each(self.read, values)
            run = self.run
            values = (
                each(lambda _, data: run(data, self.model), values)
                if run
                else self.defaults.predict(values, self.model)
            )
            values = each(self.write, values)
        return each(self.respond, values)

    def input_of(self, request: Request) -> tuple[Any, str | None]:
        """The toolkit matches a type exactly, so one with a charset is given without it."""
        if request.content_type in TEXT_TYPES:
            return request.text(), request.content_type
        return bytearray(request.body), request.headers.get("content-type")

    def accept_of(self, request: Request) -> str:
        accept = request.headers.get("accept", "*/*")
        return self.setup.default_accept if accept in ("", "*/*") else accept

    def read(self, request: Request, _: None) -> Any:
        return (
            self.decode(*self.input_of(request)) if self.decode else self.defaults.decode(request)
        )

    def write(self, request: Request, prediction: Any) -> Any:
        return (self.encode or self.defaults.encode)(prediction, self.accept_of(request))

    def respond(self, request: Request, result: Any) -> Response:
        body, content_type = (
            result[:2] if isinstance(result, tuple) else (result, self.accept_of(request))
        )
        return self.context.request_processor[0].response(body, content_type)


def load(setup: Setup) -> Script:
    sys.path.insert(0, setup.folder)
    return Script(setup, import_file(Path(setup.entry)))

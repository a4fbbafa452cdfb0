"""The few of vLLM's names that hooks use, over the server's own model."""

import json
import sys
from collections.abc import AsyncIterator
from types import ModuleType
from typing import Any

from berth import Error
from berth._values import as_bytes

from .calls import CURRENT, is_streamed

REQUESTS = ["ChatCompletionRequest", "CompletionRequest", "SamplingParams"]
RESPONSES = ["ChatCompletionResponse", "CompletionResponse"]
MODULES = [
    "vllm",
    "vllm.sampling_params",
    "vllm.entrypoints",
    "vllm.entrypoints.openai",
    "vllm.entrypoints.openai.protocol",
]


class Record(dict[str, Any]):
    """JSON that reads as one of vLLM's pydantic models."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def model_dump(self, **_: Any) -> Any:
        return json.loads(self.model_dump_json())

    def model_dump_json(self, **_: Any) -> str:
        return json.dumps(self, ensure_ascii=False)


class ErrorResponse:
    """Never made here, where a failure is an exception."""


def as_record(value: Any) -> Any:
    return json.loads(json.dumps(value), object_hook=Record)


def as_event(value: Any) -> str:
    return f"data: {as_bytes(value).decode()}\n\n"


def install() -> None:
    names = dict.fromkeys(REQUESTS + RESPONSES, Record) | {"ErrorResponse": ErrorResponse}
    for name in MODULES:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(names, __path__=[])


class Serving:
    """The application's `openai_serving_chat` and `openai_serving_completion`."""

    async def create_completion(self, request: Any, raw_request: Any = None) -> Any:
        call = CURRENT.get()
        if not is_streamed(request):
            return as_record(await call.whole(request))

        async def events() -> AsyncIterator[str]:
            async for event in call.generate(request):
                yield as_event(event)
            yield as_event("[DONE]")

        return events()

    create_chat_completion = create_completion


class Engine:
    """The application's `engine_client`."""

    async def check_health(self) -> None:
        """The server asks a hook only while its model is sound."""

    async def generate(
        self, prompt: Any, sampling_params: Any, request_id: str
    ) -> AsyncIterator[Any]:
        if not isinstance(prompt, str):
            raise Error("engine_client.generate takes a prompt as text", 500)
        parameters = {"do_sample": True, "max_tokens": 16} | sampling_params
        # The prompt's ids come with its details.
        parameters |= {"stream": True, "decoder_input_details": True}
        result = Record(request_id=request_id, prompt=prompt, prompt_token_ids=[])
        result.outputs = [
            Record(index=index, text="", token_ids=[], finish_reason=None)
            for index in range(parameters.get("n", 1))
        ]
        async for line in CURRENT.get().generate(
            {"inputs": prompt, "parameters": parameters}, as_lmi=True
        ):
            output = result.outputs[line.get("sequence", 0)]
            output.text += line["token"]["text"]
            output.token_ids.append(line["token"]["id"])
            if details := line.get("details"):
                output.finish_reason = "length" if details["finish_reason"] == "length" else "stop"
                result.prompt_token_ids = [token["id"] for token in details["prefill"]]
            result.finished = all(each.finish_reason for each in result.outputs)
            yield result

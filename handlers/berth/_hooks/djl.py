"""DJL's input and output formatters, as its vLLM backend calls them."""

import json
import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from typing import Any

from djl_python import Input
from djl_python.request_io import RequestInput, TextInput

from berth import Error, Request, Response
from berth._values import JSON

from . import rolling_batch
from .calls import Call, Setup, is_openai, is_streamed, parameters_of, read
from .vllm import Record, as_event, as_record

log = logging.getLogger("berth")
# DJL's status for users' code that fails.
FAILED = 424


class Payload(dict[str, Any], Input):
    """Newer formatters take the decoded body, and older ones an Input."""

    def __init__(self, request: Request) -> None:
        Input.__init__(self)
        self.properties.update({name.title(): value for name, value in request.headers.items()})
        self.content.add("data", bytearray(request.body))
        try:
            self.update(read(request))
        except Error:
            if request.content_type == JSON:
                raise


class Tokenizer:
    """It is loaded on first use, since importing transformers takes seconds."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    @cached_property
    def loaded(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loaded, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.loaded(*arguments, **options)


def guarded(formatter: Callable[..., Any], kind: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return formatter(*arguments, **options)
        except Error:
            raise
        except Exception as error:
            log.error("the %s formatter raised an exception", kind, exc_info=error)
            cause = f"{type(error).__name__}: {error}"
            raise Error(f"the {kind} formatter failed: {cause}", FAILED) from None

    return call


class Formatters:
    def __init__(self, setup: Setup) -> None:
        self.tokenizer = Tokenizer(setup.weights)
        self.of_input: Callable[..., Any] | None = None
        self.of_output: Callable[..., Any] | None = None
        self.takes_tokens = False

    def add(self, names: dict[str, Any], source: str) -> None:
        """Those of one script, over any that came before."""
        functions = [each for each in names.values() if callable(each)]
        inputs = [each for each in functions if hasattr(each, "is_input_formatter")]
        outputs = [each for each in functions if hasattr(each, "is_output_formatter")]
        # Older versions found it by this name.
        if not outputs and "custom_output_formatter" in names:
            outputs = [names["custom_output_formatter"]]
        if not inputs and not outputs:
            raise Error("the script has no function with @input_formatter or @output_formatter")
        if inputs:
            self.of_input = guarded(inputs[0], "input")
        if outputs:
            self.of_output = guarded(outputs[0], "output")
            self.takes_tokens = bool(re.search(r"\.sequences\b|get_tokens_as_dict", source))
        if re.search(r"""tokenizer("\]|'\])?[.(]""", source):
            _ = self.tokenizer.loaded

    async def answer(self, call: Call, request: Request) -> Response:
        given = None
        if self.of_input is None:
            body = read(request)
        elif isinstance(
            body := self.of_input(Payload(request), tokenizer=self.tokenizer), RequestInput
        ):
            given, body = body, rolling_batch.body_of(body)
        elif not isinstance(body, dict):
            raise Error("the input formatter must return a dict or a TextInput", FAILED)
        if self.of_output is None:
            return await call.respond(request, body)
        if self.takes_tokens:
            given = given or TextInput(
                input_text=body.get("inputs"), parameters=parameters_of(body)
            )
            return await rolling_batch.respond(call, body, given, self.of_output)
        if is_streamed(body):
            return await call.stream(request, body, self.events(call, body, self.of_output))
        return Response(await self.whole(call, body, self.of_output), JSON)

    async def whole(self, call: Call, body: Any, formatter: Callable[..., Any]) -> Any:
        if is_openai(body):
            return formatter(as_record(await call.whole(body)))
        parameters = parameters_of(body)
        reply = await call.whole(body | {"parameters": parameters | {"details": True}}, as_lmi=True)
        answers = reply if isinstance(reply, list) else [reply]
        texts = [(each["generated_text"], each["details"]) for each in answers]
        if not isinstance(result := formatter(completion(call, texts)), Record):
            return result
        for answer, choice in zip(answers, result.choices, strict=False):
            answer["generated_text"] = choice["text"]
            if not parameters.get("details"):
                del answer["details"]
        return reply

    async def events(
        self, call: Call, body: Any, formatter: Callable[..., Any]
    ) -> AsyncIterator[Any]:
        """The formatter gets each of OpenAI's events as text, and its last line too."""
        text = ""
        async for event in call.generate(body, as_lmi=True):
            if is_openai(body):
                chunk = event
            else:
                ending = {"finish_reason": "stop"} if "generated_text" in event else {}
                chunk = completion(call, [(event["token"]["text"], event.get("details", ending))])
            result = from_event(formatter(as_event(chunk)))
            if not is_openai(body) and isinstance(result, dict) and result.get("choices"):
                text += (piece := result["choices"][0]["text"])
                event["token"]["text"] = piece
                result = event | ({"generated_text": text} if "generated_text" in event else {})
            if result:
                yield result
        if last := from_event(formatter(as_event("[DONE]"))):
            yield last


def from_event(event: Any) -> Any:
    if not isinstance(event, str):
        return event
    data = event.removeprefix("data:").strip()
    try:
        return json.loads(data)
    except ValueError:
        return None if data == "[DONE]" else data


def completion(call: Call, texts: list[tuple[str, dict[str, Any]]]) -> Any:
    """OpenAI's form of LMI's answers, each of which is a text with its details."""
    choices = []
    for index, (text, details) in enumerate(texts):
        reason = details.get("finish_reason")
        reason = reason if reason in (None, "length") else "stop"
        choices.append({"index": index, "text": text, "logprobs": None, "finish_reason": reason})
    prompt = sum(details.get("input_length", 0) for _, details in texts)
    generated = sum(details.get("generated_tokens", 0) for _, details in texts)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
    }
    heading = {
        "id": "cmpl",
        "object": "text_completion",
        "created": int(time.time()),
        "model": call.setup.name,
    }
    return as_record(heading | {"choices": choices, "usage": usage})

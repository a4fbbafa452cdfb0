"""DJL's input and output formatters, as its vLLM backend calls them."""

import ast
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


def marked(names: dict[str, Any], kind: str) -> Any:
    """As in DJL, the first by name."""
    found = sorted(
        name for name, each in names.items() if getattr(each, f"is_{kind}_formatter", None) is True
    )
    for name in found[1:]:
        log.warning("the %s formatter %s does not run, since %s does", kind, name, found[0])
    return names[found[0]] if found else None


class Formatters:
    def __init__(self, setup: Setup) -> None:
        self.tokenizer = Tokenizer(setup.weights)
        self.of_input: Callable[..., Any] | None = None
        self.of_output: Callable[..., Any] | None = None
        self.takes_tokens = False

    def add(self, names: dict[str, Any], source: bytes) -> None:
        """Those of one script, over any that came before."""
        of_input, of_output = marked(names, "input"), marked(names, "output")
        # Older versions found it by this name.
        of_output = of_output or names.get("custom_output_formatter")
        if not of_input and not of_output:
            raise Error("no function has djl_python's @input_formatter or @output_formatter")
        nodes = ast.walk(ast.parse(source))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        if of_input:
            self.of_input = guarded(of_input, "input")
        if of_output:
            self.of_output = guarded(of_output, "output")
            self.takes_tokens = bool(attributes & {"sequences", "get_tokens_as_dict"})
        if re.search(rb"""tokenizer("\]|'\])?[.(]""", source):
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
            # The tokens would give away what the formatter has taken out.
            if answer["generated_text"] != choice["text"]:
                answer["details"].pop("top_tokens", None)
                answer["details"]["tokens"] = []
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
                if piece != event["token"]["text"]:
                    event["token"] |= {"id": -1, "text": piece}
                    event.pop("top_tokens", None)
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

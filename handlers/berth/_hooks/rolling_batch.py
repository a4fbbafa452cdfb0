"""DJL's formatters for its rolling batches, whose output formatter is called for each token."""

from collections.abc import AsyncIterator, Callable
from typing import Any

from djl_python.request_io import RequestInput, TextGenerationOutput, Token

from berth import Error, Response
from berth._values import JSON

from .calls import LINES, Call, is_streamed, parameters_of


def body_of(given: RequestInput) -> dict[str, Any]:
    body = {"inputs": getattr(given, "input_text", None), "parameters": given.parameters}
    return body | {"adapters": getattr(given, "adapters", None)}


def as_token(described: dict[str, Any]) -> Token:
    return Token(described["id"], described["text"], described["logprob"], described["special"])


async def respond(
    call: Call, body: dict[str, Any], given: RequestInput, formatter: Callable[..., Any]
) -> Response:
    sent = body | {"parameters": parameters_of(body) | {"stream": True, "details": True}}
    for key in ("messages", "prompt"):
        if key in sent and "inputs" not in sent:
            sent["inputs"] = sent.pop(key)
    inputs = sent.get("inputs")
    is_list = isinstance(inputs, list) and len(inputs) > 1 and not isinstance(inputs[0], dict)
    if is_list or (body | parameters_of(body)).get("n", 1) != 1:
        raise Error("this model's output formatter takes one prompt and one answer")
    output = TextGenerationOutput(given.request_id, given)

    async def pieces() -> AsyncIterator[Any]:
        async for line in call.generate(sent, as_lmi=True):
            index, details = line.get("sequence", 0), line.get("details")
            output.set_next_token(as_token(line["token"]), index, details is not None)
            output.sequences[index].top_tokens.append(
                list(map(as_token, line.get("top_tokens", [])))
            )
            if details:
                output.sequences[index].finish_reason = details["finish_reason"]
                output.prompt_tokens_details = list(map(as_token, details["prefill"]))
            output.finished = all(each.finish_reason for each in output.sequences.values())
            if piece := formatter(output):
                yield piece

    return Response(pieces(), LINES if is_streamed(body) else JSON)

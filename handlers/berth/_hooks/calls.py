"""One request in the worker, and its way to the model."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from berth import Error, Request, Response
from berth._frames import Channel
from berth._values import JSON, as_bytes, as_json

EVENTS, LINES = "text/event-stream", "application/jsonlines"


@dataclass
class Setup:
    """What the server says about the model."""

    name: str
    weights: str
    # The model's is a path, and need not exist. An adapter's is its text.
    script: str | None
    adapter_script: str | None
    has_hook_variable: bool
    # Whether /invocations streams JSON Lines unless it is asked for events.
    streams_lines: bool


class Call:
    def __init__(self, channel: Channel, number: int, path: str, setup: Setup) -> None:
        self.path, self.setup = path, setup
        self._channel, self._number = channel, number
        self._counter = itertools.count()
        self.pieces: dict[int, asyncio.Queue[bytes | Error]] = {}

    async def generate(self, body: Any, as_lmi: bool = False) -> AsyncIterator[Any]:
        """The model's answer to a body for /invocations: one value, or a stream's events."""
        address = {"call": self._number, "generation": (generation := next(self._counter))}
        self._channel.send({"generate": address | {"as_lmi": as_lmi}}, [as_json(body)])
        pieces = self.pieces[generation] = asyncio.Queue()
        try:
            while piece := await pieces.get():
                if isinstance(piece, Error):
                    raise piece
                yield json.loads(piece)
        finally:
            del self.pieces[generation]
            self._channel.send({"stop": address})

    async def whole(self, body: Any, as_lmi: bool = False) -> Any:
        [answer] = [piece async for piece in self.generate(body, as_lmi)]
        return answer

    async def respond(self, request: Request, body: Any) -> Response:
        """As the server does without hooks."""
        if is_streamed(body):
            return await self.stream(request, body, self.generate(body))
        return Response(await self.whole(body))

    async def stream(self, request: Request, body: Any, events: Any) -> Response:
        accept = request.headers.get("accept", "")
        is_usual = self.setup.streams_lines and self.path == "/invocations"
        is_lines = EVENTS not in accept and (is_usual or LINES in accept)
        start, end = (b"", b"\n") if is_lines else (b"data: ", b"\n\n")
        # Until the first one, a failure can still have its own status.
        first = await anext(events, None)

        async def framed() -> AsyncIterator[bytes]:
            async with aclosing(events):
                try:
                    if first is not None:
                        yield start + as_bytes(first) + end
                    async for event in events:
                        yield start + as_bytes(event) + end
                except Error as error:
                    yield start + as_json(error_body(error)) + end
                    return
            if is_openai(body) and not is_lines:
                yield start + b"[DONE]" + end

        return Response(framed(), LINES if is_lines else EVENTS)


CURRENT: ContextVar[Call] = ContextVar("call")


def error_body(error: Error) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "code": error.status}}


def read(request: Request) -> Any:
    is_json = request.content_type == JSON or request.body.lstrip().startswith(b"{")
    body = request.json() if is_json else request.text()
    return body if isinstance(body, dict) else {"inputs": body}


def is_openai(body: dict[str, Any]) -> bool:
    return "messages" in body or ("prompt" in body and "inputs" not in body)


def is_streamed(body: dict[str, Any]) -> bool:
    return parameters_of(body).get("stream", body.get("stream")) is True


def parameters_of(body: dict[str, Any]) -> dict[str, Any]:
    return given if isinstance(given := body.get("parameters"), dict) else {}

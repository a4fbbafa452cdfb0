"""A worker process that runs hooks. One event loop has all requests, as in the servers that the
hooks were written for."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from berth import Error, Request, Response, _worker
from berth._dialect import import_file
from berth._frames import Channel, Frame
from berth._replies import Replies
from berth._values import as_bytes

from . import vllm
from .calls import CURRENT, Call, Setup
from .djl import Formatters

Answer = Callable[[Call, Request], Awaitable[Response]]
# The server takes a longer silence for a hook that hangs.
HEARTBEAT = 0.5
STANDARDS_SIGNS = ("custom_sagemaker_", "model_hosting_container_standards")


def load(setup: Setup) -> tuple[Answer, bool]:
    """Also says whether a hook answers /ping."""
    vllm.install()
    path = Path(setup.script) if setup.script else None
    source = path.read_bytes() if path and path.is_file() else b""
    formatters = Formatters(setup)
    is_standard = setup.has_hook_variable or any(
        sign.encode() in source for sign in STANDARDS_SIGNS
    )
    application, module = None, None
    if path and is_standard:
        from .standards import Application

        application = Application(path, formatters.answer)
        module = application.module if b"djl_python" in source else None
    elif path and source:
        module = import_file(path)
    if module:
        formatters.add(vars(module), source)
    if setup.adapter_script:
        names: dict[str, Any] = {"__name__": "adapter"}
        exec(compile(setup.adapter_script, "model.py", "exec"), names)
        formatters.add(names, setup.adapter_script.encode())
    if application:
        return application.answer, application.has_ping
    return formatters.answer, False


class Worker:
    def __init__(self, channel: Channel, setup: Setup, answer: Answer) -> None:
        self.channel, self.setup, self.answer = channel, setup, answer
        self.calls: dict[int, tuple[Call, asyncio.Task[None]]] = {}

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self.listen, args=[loop], daemon=True).start()
        while True:
            self.channel.send({"alive": {}})
            await asyncio.sleep(HEARTBEAT)

    def listen(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while True:
                loop.call_soon_threadsafe(self.take, self.channel.receive())
        finally:
            os._exit(0)

    def take(self, frame: Frame) -> None:
        header, number = frame.header, frame.header["call"]
        if entry := header.get("request"):
            route = entry.get("route", "")
            body, query = frame.take(entry["size"]), entry.get("query", {})
            request = Request(body, entry["headers"], query, entry["id"], route == "record")
            path = route if route.startswith("/") else "/invocations"
            call = Call(self.channel, number, path, self.setup)
            task = asyncio.create_task(self.reply(call, number, request))
            task.add_done_callback(lambda _: self.calls.pop(number))
            self.calls[number] = call, task
        elif number in self.calls:
            call, task = self.calls[number]
            if "generation" not in header:
                task.cancel()
            elif (pieces := call.pieces.get(header["generation"])) is not None:
                pieces.put_nowait(Error(*header["error"]) if "error" in header else frame.rest())

    async def reply(self, call: Call, number: int, request: Request) -> None:
        CURRENT.set(call)
        replies = Replies(self.channel, 0)
        try:
            response = await self.answer(call, request)
            if isinstance(pieces := response.body, AsyncIterator):
                async for piece in pieces:
                    replies.write(number, response, as_bytes(piece), goes_on=True)
                    replies.flush()
            replies.write(
                number, response, b"" if isinstance(pieces, AsyncIterator) else as_bytes(pieces)
            )
        except (Exception, SystemExit) as error:
            replies.fail(number, error)
        replies.flush()


def serve(channel: Channel) -> None:
    setup = Setup(**channel.receive().header)
    try:
        answer, has_ping = load(setup)
    except (Exception, SystemExit) as error:
        return _worker.report_failure(channel, error)
    channel.send({"has_ping": has_ping})
    asyncio.run(Worker(channel, setup, answer).run())


def main() -> None:
    _worker.main(serve)

"""AWS's model-hosting-container-standards. Its own package puts the hooks on a FastAPI application,
whose default routes go to the server's model."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import fastapi
from fastapi.responses import JSONResponse, StreamingResponse
from model_hosting_container_standards import sagemaker
from model_hosting_container_standards.common.fastapi.middleware.source.decorator_loader import (
    decorator_loader,
)
from model_hosting_container_standards.common.handler import handler_registry
from model_hosting_container_standards.sagemaker.sagemaker_loader import SageMakerFunctionLoader

from berth import Error, Request, Response
from berth._values import JSON, as_bytes

from .calls import CURRENT, Call, error_body
from .vllm import Engine, Serving

log = logging.getLogger("berth")
MIDDLEWARE = [
    "CUSTOM_PRE_PROCESS",
    "CUSTOM_POST_PROCESS",
    "CUSTOM_FASTAPI_MIDDLEWARE_THROTTLE",
    "CUSTOM_FASTAPI_MIDDLEWARE_PRE_POST_PROCESS",
]
HANDLERS = ["CUSTOM_FASTAPI_INVOCATION_HANDLER", "CUSTOM_FASTAPI_PING_HANDLER"]


def warn_of_rivals() -> None:
    """The package takes the first of these that is given, and says nothing of the others."""
    rivals = {
        MIDDLEWARE[3]: os.environ.get(MIDDLEWARE[3]),
        " or ".join(MIDDLEWARE[:2]): any(map(os.environ.get, MIDDLEWARE[:2])),
        "@custom_middleware": decorator_loader.pre_post_middleware,
        "@input_formatter or @output_formatter": decorator_loader.pre_fn
        or decorator_loader.post_fn,
    }
    given = [name for name, hook in rivals.items() if hook]
    for name in given[1:]:
        log.warning("the hook of %s does not run, since that of %s does", name, given[0])


class Application:
    def __init__(
        self, script: Path, native: Callable[[Call, Request], Awaitable[Response]]
    ) -> None:
        os.environ.update(
            SAGEMAKER_MODEL_PATH=str(script.parent), CUSTOM_SCRIPT_FILENAME=script.name
        )
        # The package would only log a hook that it cannot load, and go on without it.
        loader = SageMakerFunctionLoader.get_function_loader()
        for variable in MIDDLEWARE + HANDLERS:
            spec = os.environ.get(variable, "")
            is_route = variable in HANDLERS and ":" not in spec
            if spec and not is_route and not callable(loader.load_function(spec)):
                raise Error(f"{variable} names {spec}, which is no function")
        self.module = loader.load_module_from_file(str(script)) if script.is_file() else None
        warn_of_rivals()

        async def invoke(request: fastapi.Request) -> fastapi.Response:
            own = Request(await request.body(), dict(request.headers), dict(request.query_params))
            try:
                response = await native(CURRENT.get(), own)
            except Error as error:
                return JSONResponse(error_body(error), error.status)
            if isinstance(response.body, AsyncIterator):
                return StreamingResponse(response.body, media_type=response.content_type)
            return fastapi.Response(as_bytes(response.body), media_type=JSON)

        async def ping() -> dict[str, str]:
            return {"status": "Healthy"}

        self.app = fastapi.FastAPI()
        self.app.state.engine_client = Engine()
        self.app.state.openai_serving_chat = self.app.state.openai_serving_completion = Serving()
        for path in ("/invocations", "/v1/chat/completions", "/v1/completions"):
            self.app.post(path)(invoke)
        self.app.get("/ping")(ping)
        sagemaker.bootstrap(self.app)
        self.has_ping = handler_registry.has_handler("ping")
        if handler_registry.has_handler("invoke"):
            log.warning("the invocation handler answers only /invocations, and not OpenAI's routes")

    async def answer(self, call: Call, request: Request) -> Response:
        headers = request.headers | {"content-length": str(len(request.body))}
        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": "GET" if call.path == "/ping" else "POST",
            "scheme": "http",
            "path": call.path,
            "query_string": urlencode(request.query).encode(),
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
            "client": ("127.0.0.1", 0),
        }
        received: asyncio.Queue[Any] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": request.body})
        # With room for one, a stream goes no faster than its reader.
        sent: asyncio.Queue[Any] = asyncio.Queue(1)

        async def run() -> None:
            try:
                await self.app(scope, received.get, sent.put)
                await sent.put(Error("the hook gave no whole reply", 500))
            except Exception as error:
                await sent.put(error)

        async def next_message() -> Any:
            if isinstance(message := await sent.get(), Exception):
                raise message
            return message

        async def pieces(message: Any) -> AsyncIterator[bytes]:
            yield message.get("body", b"")
            while message.get("more_body"):
                yield (message := await next_message()).get("body", b"")

        running = asyncio.create_task(run())
        if own := asyncio.current_task():
            own.add_done_callback(lambda _: running.cancel())
        start, first = await next_message(), await next_message()
        names = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in start["headers"]
        }
        body: Any = pieces(first)
        if "content-length" in names:
            body = b"".join([piece async for piece in body])
        # Starlette raises a hook's exception only after a reply that does not name it.
        if start["status"] == 500 and body == b"Internal Server Error":
            await next_message()
        return Response(body, names.get("content-type"), start["status"], names)

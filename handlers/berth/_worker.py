"""A worker process: loads one model's code, and answers the server's batches."""

import gc
import importlib
import json
import logging
import os
import site
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import Error, Request, Response, _tensors
from ._dialect import Dialect, Setup
from ._frames import Channel, Frame, die_with
from ._removed import warn_of_removed
from ._replies import Replies

# Begins a line that holds one log record, with its level and all of its own lines.
RECORD_MARK = "\x1e"
# The state of each open session, by its id.
sessions: dict[str, dict[str, Any]] = {}


class ToServer(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return RECORD_MARK + json.dumps([record.levelno, super().format(record)])


def take_descriptors() -> Channel:
    """The server gives its socket as standard input, and a lifeline as standard output."""
    channel, lifeline = Channel(os.dup(0)), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    die_with(lifeline)
    return channel


def set_up_logging() -> None:
    # berth's own logger stands apart, since a library may silence the root.
    for logger in logging.getLogger(), logging.getLogger("berth"):
        (handler := logging.StreamHandler()).setFormatter(ToServer())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    logging.captureWarnings(True)
    # It announces every accelerator that is not installed.
    logging.getLogger("ts.torch_handler.base_handler").setLevel(logging.ERROR)


def explain(error: BaseException) -> str:
    """One line, with the last place in code that is neither berth's nor a library's."""
    if isinstance(error, Error):
        return error.message
    logging.getLogger("berth").warning("the handler could not be loaded", exc_info=error)
    frames = traceback.extract_tb(error.__traceback__)
    foreign = ("<", sys.base_prefix + "/lib", str(Path(__file__).parent))
    own = [
        each
        for each in frames
        if not each.filename.startswith(foreign) and "-packages" not in each.filename
    ]
    place = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def report_failure(channel: Channel, error: BaseException) -> None:
    channel.send({"error": explain(error), "lacks_package": isinstance(error, ImportError)})


def answer(dialect: Dialect, frame: Frame, replies: Replies) -> None:
    plain = {}
    for index, entry in enumerate(frame.header["requests"]):
        route = entry.get("route")
        request = Request(
            frame.take(entry["size"]),
            entry["headers"],
            entry.get("query", {}),
            entry["id"],
            route == "record",
            sessions.setdefault(entry["session"], {}) if "session" in entry else None,
        )
        # Taken first, so that a tensor that fails leaves none of its bytes to the next request.
        tensors = Frame({}, frame.take(sum(spec["size"] for spec in entry.get("tensors", ()))))
        if route in (None, "record"):
            plain[index] = request
            continue
        try:
            if route == "v1":
                replies.add(index, Response({"predictions": dialect.predict(request)}))
            elif route == "forward":
                replies.add_tensors(index, *dialect.forward(entry["tensors"], tensors))  # type: ignore[attr-defined]
            elif route == "step":
                spec, data = _tensors.write("", dialect.step(entry["parameters"]))  # type: ignore[attr-defined]
                replies.add_tensors(index, [spec], [data])
            else:
                inputs = [(spec["name"], _tensors.read(spec, tensors)) for spec in entry["tensors"]]
                outputs = [
                    _tensors.write(*each)
                    for each in dialect.infer(request, inputs, entry["parameters"])
                ]
                replies.add_tensors(
                    index, [spec for spec, _ in outputs], [data for _, data in outputs]
                )
        except Exception as error:
            replies.fail(index, error)
        replies.flush()
    if plain:
        dialect.handle(plain, replies)
    replies.finish()


def serve(channel: Channel) -> None:
    setup = Setup(**channel.receive().header)
    if setup.is_first and setup.dialect not in ("pipeline", "tabular"):
        warn_of_removed(Path(setup.folder))
    try:
        module: Any = importlib.import_module(f"berth._dialects.{setup.dialect}")
        dialect: Dialect = module.load(setup)
    except (Exception, SystemExit) as error:
        return report_failure(channel, error)
    # Otherwise each full collection walks through all of torch and the model.
    gc.freeze()
    channel.send(dialect.facts())
    while True:
        frame = channel.receive()
        for ended in frame.header.get("ended", ()):
            sessions.pop(ended, None)
        # Anything else cancels a stream that has ended meanwhile.
        if "requests" in frame.header:
            answer(dialect, frame, Replies(channel, frame.header["batch"]))


def main(serve: Callable[[Channel], None] = serve) -> None:
    channel = take_descriptors()
    set_up_logging()
    # Installed requirements may have .pth files.
    for folder in list(sys.path):
        if folder in os.environ["PYTHONPATH"].split(os.pathsep) and any(
            Path(folder).glob("*.dist-info")
        ):
            site.addsitedir(folder)
    status = 1
    try:
        serve(channel)
    except (EOFError, ConnectionError):
        status = 0
    except BaseException:
        logging.getLogger("berth").exception("the worker ends")
    # Threads that a handler has started would hold up a plain exit.
    os._exit(status)

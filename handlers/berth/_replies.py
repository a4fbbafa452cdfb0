"""Gives each request of a batch its one answer, whole or as a stream."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from . import Error, Response, _metrics
from ._frames import Channel
from ._values import JSON, as_bytes

log = logging.getLogger("berth")
SENT_ALONE = 1 << 20


def as_error(error: BaseException) -> Error:
    """Each toolkit has its own exception with a status. Any other's traceback goes to the log."""
    if isinstance(error, Error):
        return error
    status = getattr(error, "error_code", None) or getattr(error, "status_code", None)
    if isinstance(status, int) and 400 <= status < 600 and hasattr(error, "message"):
        return Error(str(error.message), status)
    log.error("the handler raised an exception", exc_info=error)
    name = type(error).__name__
    if name in ("MemoryError", "OutOfMemoryError"):
        return Error("the handler ran out of memory", 507)
    return Error(f"{name}: {error}", 415 if name == "UnsupportedFormatError" else 500)


class Replies:
    """Requests are known by their place in the batch."""

    def __init__(self, channel: Channel, batch: int) -> None:
        self._channel, self._batch = channel, batch
        self._entries: list[dict[str, Any]] = []
        self._parts: list[bytes] = []
        self._streams: dict[int, Iterator[Any]] = {}
        self.begun: set[int] = set()

    def add(self, index: int, outcome: Any) -> None:
        """A Response, an exception, or a Response's body."""
        try:
            if isinstance(outcome, BaseException):
                raise outcome
            response = outcome if isinstance(outcome, Response) else Response(outcome)
            if isinstance(response.body, Iterator):
                self.write(index, response, _first(response.body), goes_on=True)
                self._streams[index] = response.body
            else:
                self.write(index, response, as_bytes(response.body))
        except Exception as error:
            self.fail(index, error)

    def fail(self, index: int, error: BaseException) -> None:
        known = as_error(error)
        self._entries.append(
            {"index": index, "status": int(known.status), "error": str(known.message)}
        )

    def write(self, index: int, response: Response, body: bytes, goes_on: bool = False) -> None:
        """The response's status and headers count only with its first piece."""
        headers = {str(name).lower(): str(value) for name, value in response.headers.items()}
        if content_type := response.content_type or _usual_type(response.body):
            headers.setdefault("content-type", str(content_type))
        entry = {
            "index": index,
            "status": int(response.status),
            "headers": headers,
            "size": len(body),
        }
        if goes_on:
            entry["goes_on"] = True
            self.begun.add(index)
        # The server takes or refuses a frame whole, so a large reply has its own.
        if is_large := len(body) > SENT_ALONE:
            self.flush()
        self._entries.append(entry)
        self._parts.append(body)
        if is_large:
            self.flush()

    def add_tensors(
        self, index: int, specs: list[dict[str, Any]], parts: list[bytes], layout: Any = None
    ) -> None:
        self._entries.append({"index": index, "status": 200, "tensors": specs, "layout": layout})
        self._parts += parts

    def flush(self) -> None:
        if self._entries:
            measured = {"metrics": _metrics.pending} if _metrics.pending else {}
            self._channel.send({"replies": self._entries, **measured}, self._parts)
            _metrics.pending.clear()
            self._entries, self._parts = [], []

    def finish(self) -> None:
        """The streams take turns, and one whose caller has left is closed."""
        self.flush()
        while self._streams:
            for index in self._cancelled():
                if (stream := self._streams.pop(index, None)) is not None:
                    with contextlib.suppress(Exception):
                        stream.close()  # type: ignore[attr-defined]
                    self.write(index, Response(b""), b"")
            for index, stream in list(self._streams.items()):
                try:
                    self.write(index, Response(b""), _piece(next(stream)), goes_on=True)
                except StopIteration:
                    self.write(index, Response(b""), b"")
                    del self._streams[index]
                except Exception as error:
                    self.fail(index, error)
                    del self._streams[index]
                self.flush()
            self.flush()

    def _cancelled(self) -> Iterator[int]:
        while self._channel.has_frame():
            if (header := self._channel.receive().header)["batch"] == self._batch:
                yield header["cancel"]


def _usual_type(body: Any) -> str | None:
    if isinstance(body, str):
        return "text/plain; charset=utf-8"
    return None if isinstance(body, bytes | bytearray | memoryview | Iterator) else JSON


def _piece(item: Any) -> bytes:
    """A value in a stream is a line of JSON."""
    return as_bytes(item) + (b"\n" if _usual_type(item) == JSON else b"")


def _first(stream: Iterator[Any]) -> bytes:
    """Taken early, so that a stream which fails at once still gets a status."""
    return _piece(next(stream, b""))

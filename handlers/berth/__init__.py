"""What a berth_handler.py works with. docs/handlers.md describes the interface."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

__all__ = ["Error", "Request", "Response"]


class Error(Exception):
    """Raise or return it to fail a request with this message and status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.message, self.status = message, status


@dataclass(slots=True)
class Request:
    body: bytes
    # Their names are in lower case.
    headers: dict[str, str] = field(default_factory=dict)
    query: dict[str, str] = field(default_factory=dict)
    id: str = ""
    # The body is one line of a batch job, and its answer must be one line too.
    is_record: bool = False
    # In a stateful session, it keeps what is put in it until the session ends.
    session: dict[str, Any] | None = None

    @property
    def content_type(self) -> str:
        """Without its parameters, and empty if there is none."""
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    def text(self) -> str:
        try:
            return self.body.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise Error(f"the body is not UTF-8 text, at byte {error.start}") from None

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError) as error:
            raise Error(f"invalid JSON: {error}") from None


@dataclass(slots=True)
class Response:
    # Bytes and text are sent as they are, an iterator's items one by one, and all else as JSON.
    body: bytes | str | Iterator[Any] | Any
    content_type: str | None = None
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)

"""Python's values as bodies."""

import io
import json
from typing import Any

from . import Error, Request

JSON, CSV, NPY = "application/json", "text/csv", "application/x-npy"


def _plain(value: Any) -> Any:
    """Arrays, tensors and NumPy's numbers all have tolist."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return str(value)
    if hasattr(value, "getpixel"):
        import base64

        value.save(buffer := io.BytesIO(), "PNG")
        return base64.b64encode(buffer.getvalue()).decode()
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")


_strict = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain
)


def as_json(value: Any) -> bytes:
    """A number that is not finite becomes null, since JSON has no other way to write it."""
    try:
        return _strict.encode(value).encode()
    except ValueError:
        loose = json.dumps(value, default=_plain)
        return json.dumps(json.loads(loose, parse_constant=lambda _: None)).encode()


def as_bytes(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return value.encode() if isinstance(value, str) else as_json(value)


def as_npy(value: Any) -> bytes:
    import numpy

    try:
        numpy.save(buffer := io.BytesIO(), value, allow_pickle=False)
    except ValueError:
        raise Error(f"this answer is no array; ask for {JSON}", 406) from None
    return buffer.getvalue()


def from_npy(body: bytes) -> Any:
    import numpy

    try:
        return numpy.load(io.BytesIO(body), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise Error(f"invalid npy: {error}") from None


def choose(accept: str, offered: list[str]) -> str:
    """The first type in Accept that is on offer."""
    for entry in accept.split(","):
        if (name := entry.partition(";")[0].strip().lower()) in offered:
            return name
        if name in ("*/*", "application/*", "application/jsonlines"):
            return offered[0]
    raise Error(f"Accept allows no type that this answer can have; use {', '.join(offered)}", 406)


def form_fields(request: Request) -> dict[str, tuple[str, bytes]] | None:
    """Each field's content type and bytes, if the body is a form."""
    if request.content_type == "application/x-www-form-urlencoded":
        from urllib.parse import unquote_plus, unquote_to_bytes

        pairs = [pair.partition(b"=") for pair in request.body.split(b"&") if pair]
        # It is also the type that curl gives to anything.
        if not pairs or not all(sign and name[:1] not in b"[{" for name, sign, _ in pairs):
            return None
        return {
            unquote_plus(name.decode(errors="replace")): (
                "",
                unquote_to_bytes(value.replace(b"+", b" ")),
            )
            for name, _, value in pairs
        }
    if request.content_type != "multipart/form-data":
        return None
    from email.parser import BytesHeaderParser

    parse = BytesHeaderParser().parsebytes
    boundary = parse(b"Content-Type: " + request.headers["content-type"].encode()).get_boundary()
    *parts, end = (b"\r\n" + request.body).split(f"\r\n--{boundary}".encode())
    if not parts or not end.startswith(b"--"):
        raise Error("the multipart body cannot be read: it has no closing boundary")
    fields = {}
    for part in parts[1:]:
        head, _, content = part.partition(b"\r\n\r\n")
        headers = parse(head.lstrip())
        name = headers.get_param("name", "", "content-disposition")
        fields[str(name)] = (headers.get("content-type", ""), content)
    return fields

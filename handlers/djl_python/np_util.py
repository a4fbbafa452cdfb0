"""DJL's NDList: a count, then each array's name, type, shape and bytes, with big-endian sizes."""

import io
import struct
from typing import Any

MAGIC, VERSION = "NDAR", 3


def _text(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


def to_nd_list(np_list: Any) -> bytearray:
    arrays = np_list if isinstance(np_list, list) else [np_list]
    encoded = bytearray(struct.pack(">i", len(arrays)))
    for array in arrays:
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        encoded += _text(MAGIC) + struct.pack(">ib", VERSION, 0)
        encoded += _text("default") + _text(array.dtype.name.upper())
        encoded += struct.pack(f">i{array.ndim}qi", array.ndim, *array.shape, array.ndim)
        encoded += ("?" * array.ndim).encode("utf-16-be")
        encoded += b"<" + struct.pack(">i", len(data)) + data
    return encoded


def from_nd_list(encoded: bytes) -> list[Any]:
    import numpy

    stream = io.BytesIO(encoded)
    if encoded.startswith(b"PK"):
        return list(numpy.load(stream).values())

    def number(code: str) -> int:
        return int(struct.unpack(f">{code}", stream.read(struct.calcsize(f">{code}")))[0])

    def text() -> str:
        return stream.read(number("h")).decode()

    arrays = []
    for _ in range(number("i")):
        if (text(), number("i")) != (MAGIC, VERSION):
            raise ValueError(f"this is not an NDList of version {VERSION}")
        if number("b"):
            text()
        text()
        dtype = text().lower()
        shape = [number("q") for _ in range(number("i"))]
        stream.read(2 * number("i"))
        order = stream.read(1).decode()
        data = stream.read(number("i"))
        arrays.append(
            numpy.frombuffer(data, order + numpy.dtype(dtype).str[1:]).reshape(shape).astype(dtype)
        )
    return arrays

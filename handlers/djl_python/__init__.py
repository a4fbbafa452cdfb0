"""The classes that a DJL handler imports. DJL ships its own inside its server, and not on PyPI."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from berth._values import as_bytes, as_json

from .np_util import from_nd_list, to_nd_list

__all__ = ["Input", "Output", "PairList"]


class PairList:
    def __init__(self) -> None:
        self._pairs: list[tuple[Any, Any]] = []

    def add(self, key: str | None = None, value: Any = None) -> None:
        self._pairs.append((key, value))

    def size(self) -> int:
        return len(self._pairs)

    def is_empty(self) -> bool:
        return not self._pairs

    def get(self, key: str) -> Any:
        return next((value for own, value in self._pairs if own == key), None)

    def key_at(self, index: int) -> Any:
        return self._pairs[index][0]

    def value_at(self, index: int) -> Any:
        return self._pairs[index][1]

    def get_keys(self) -> list[Any]:
        return [key for key, _ in self._pairs]

    def get_values(self) -> list[Any]:
        return [value for _, value in self._pairs]


class Input:
    def __init__(self) -> None:
        self.properties: dict[str, Any] = {}
        self.content = PairList()

    @staticmethod
    def prefix(index: int) -> str:
        """What the keys of one request in a batch start with."""
        return f"batch_{index:03}_"

    def is_empty(self) -> bool:
        return self.content.is_empty()

    def is_batch(self) -> bool:
        return "batch_size" in self.properties

    def get_batch_size(self) -> int:
        return int(self.properties.get("batch_size", 1))

    def get_batches(self) -> list["Input"]:
        if not self.is_batch():
            return [self]
        return [self._part(self.prefix(index)) for index in range(self.get_batch_size())]

    def _part(self, prefix: str) -> "Input":
        part = Input()
        for key, value in self.properties.items():
            if key.startswith(prefix):
                part.properties[key.removeprefix(prefix)] = value
        for key, value in zip(self.content.get_keys(), self.content.get_values(), strict=True):
            if key.startswith(prefix):
                part.content.add(key.removeprefix(prefix), value)
        return part

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def get_property(self, key: str) -> Any:
        # The model's options come first, so that no header can pass for one.
        same = (value for name, value in self.properties.items() if name.lower() == key.lower())
        return next(same, None)

    def get_content(self) -> PairList:
        return self.content

    def contains_key(self, key: str) -> bool:
        return key in self.content.get_keys()

    def get_data(self, key: str | None = None) -> Any:
        readers: dict[str, Callable[[str | None], Any]] = {
            "application/json": self.get_as_json,
            "text/": self.get_as_string,
            "image/": self.get_as_image,
            "tensor/npz": self.get_as_npz,
            "tensor/ndlist": self.get_as_numpy,
        }
        given = self.get_property("content-type") or ""
        return next(
            (read for start, read in readers.items() if given.startswith(start)), self.get_as_bytes
        )(key)

    def get_as_bytes(self, key: str | None = None) -> Any:
        if self.is_empty():
            return None
        if self.contains_key(key or "data"):
            return self.content.get(key or "data")
        if key:
            raise KeyError(f"the request has no {key}")
        return self.content.value_at(0)

    def get_as_string(self, key: str | None = None) -> str:
        return str(self.get_as_bytes(key), "utf-8")

    def get_as_json(self, key: str | None = None) -> Any:
        return json.loads(self.get_as_bytes(key))

    def get_as_csv(self, key: str | None = None) -> list[dict[str, str]]:
        return list(csv.DictReader(io.StringIO(self.get_as_string(key))))

    def get_as_image(self, key: str | None = None) -> Any:
        from PIL import Image

        return Image.open(io.BytesIO(self.get_as_bytes(key)))

    def get_as_numpy(self, key: str | None = None) -> list[Any]:
        return from_nd_list(self.get_as_bytes(key))

    def get_as_npz(self, key: str | None = None) -> list[Any]:
        import numpy

        return list(numpy.load(io.BytesIO(self.get_as_bytes(key))).values())


class Output:
    def __init__(self, code: int = 200, message: str = "OK") -> None:
        self.code, self.message, self.content = code, message, PairList()
        self.properties: dict[str, Any] = {}
        self.stream: Iterator[Any] | None = None

    def set_code(self, code: int) -> "Output":
        self.code = code
        return self

    def set_message(self, message: str) -> "Output":
        self.message = message
        return self

    def error(self, error: str, code: int = 424, message: str = "prediction failure") -> "Output":
        self.set_code(code).set_message(message)
        return self.add_as_json({"code": code, "message": message, "error": error})

    def add_property(self, key: str, val: Any) -> "Output":
        self.properties[key] = val
        return self

    def add(self, value: Any, key: str | None = None, batch_index: int | None = None) -> "Output":
        if not isinstance(value, str | bytes | bytearray):
            return self.add_as_json(value, key, batch_index)
        if batch_index is not None:
            key = Input.prefix(batch_index) + (key or "data")
        self.content.add(key, as_bytes(value))
        return self

    def add_as_json(
        self, val: Any, key: str | None = None, batch_index: int | None = None
    ) -> "Output":
        if not any(name.lower() == "content-type" for name in self.properties):
            self.add_property("content-type", "application/json")
        return self.add(as_json(val), key, batch_index)

    def add_as_numpy(
        self, np_list: Any, key: str | None = None, batch_index: int | None = None
    ) -> "Output":
        return self.add(to_nd_list(np_list), key, batch_index)

    def add_as_npz(
        self, np_list: Iterable[Any], key: str | None = None, batch_index: int | None = None
    ) -> "Output":
        import numpy

        numpy.savez(buffer := io.BytesIO(), *np_list)
        return self.add(buffer.getvalue(), key, batch_index)

    def add_stream_content(
        self,
        stream_content: Iterable[Any],
        output_formatter: Callable[[Any], Any] | None = lambda item: {"outputs": item},
    ) -> "Output":
        self.stream = (
            map(output_formatter, stream_content) if output_formatter else iter(stream_content)
        )
        return self

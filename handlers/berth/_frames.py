"""The socket to the server. A frame is two lengths, a JSON header and its parts' bytes."""

import fcntl
import json
import os
import select
import signal
import socket
import struct
from collections.abc import Sequence
from typing import Any

LENGTHS = struct.Struct("<IQ")
# Below this, one write costs less than a write for each part.
JOINED_UP_TO = 1 << 16


class Frame:
    def __init__(self, header: dict[str, Any], payload: bytes) -> None:
        self.header, self._payload, self._taken = header, payload, 0

    def take(self, size: int) -> bytes:
        """The next part."""
        start, self._taken = self._taken, self._taken + size
        return self._payload[start : self._taken]

    def rest(self) -> bytes:
        return self.take(len(self._payload))


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)

    def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            if not (piece := self._socket.recv(size, socket.MSG_WAITALL)):
                raise EOFError
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def receive(self) -> Frame:
        header, payload = LENGTHS.unpack(self._read(LENGTHS.size))
        return Frame(json.loads(self._read(header)), self._read(payload))

    def has_frame(self) -> bool:
        return bool(select.select([self._socket], [], [], 0)[0])

    def send(self, header: dict[str, Any], parts: Sequence[bytes] = ()) -> None:
        text, size = json.dumps(header).encode(), sum(map(len, parts))
        pieces = [LENGTHS.pack(len(text), size) + text, *parts]
        for piece in [b"".join(pieces)] if size < JOINED_UP_TO else pieces:
            self._socket.sendall(piece)


def die_with(lifeline: int) -> None:
    """When the server's end closes, the kernel kills this whole group, whatever it is busy with."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

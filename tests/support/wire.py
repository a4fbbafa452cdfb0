"""HTTP by hand, for clients that must be very fast or very rude."""

import asyncio
import socket
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes


def head(path, length, headers=None, method="POST"):
    lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    start = f"{method} {path} HTTP/1.1\r\nHost: berth\r\nContent-Length: {length}\r\n"
    return f"{start}{lines}\r\n".encode()


def connect(server):
    host, port = server.address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def invoke(server, body):
    """Sends a request and reads nothing. Closing the socket that it returns hangs up."""
    link = connect(server)
    link.sendall(head("/invocations", len(body), {"Content-Type": "application/json"}) + body)
    return link


class Link:
    """One connection, which opens again when the server has closed it."""

    def __init__(self, server):
        self.address, self.reader, self.writer = server.address.split(":"), None, None

    async def send(self, path, body=b"", headers=None, method="POST"):
        if not self.writer:
            self.reader, self.writer = await asyncio.open_connection(*self.address)
        try:
            self.writer.write(head(path, len(body), headers, method) + body)
            reply = await self.receive()
        except BaseException:
            self.close()
            raise
        if reply.headers.get("connection") == "close":
            self.close()
        return reply

    async def receive(self):
        status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
        headers, body = dict(line.split(": ", 1) for line in lines), bytearray()
        if "content-length" in headers:
            body = await self.reader.readexactly(int(headers["content-length"]))
        else:
            while size := int(await self.reader.readuntil(b"\r\n"), 16):
                body += (await self.reader.readexactly(size + 2))[:-2]
            await self.reader.readexactly(2)
        return Reply(int(status.split()[1]), headers, bytes(body))

    def close(self):
        if self.writer:
            self.writer.close()
        self.writer = None

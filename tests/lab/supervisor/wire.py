"""Just enough HTTP/1.1 to route requests while passing their bytes on untouched."""

import asyncio
import json
from contextlib import suppress
from http import HTTPStatus

import h11

CHUNK = 256 * 1024
MAX_HEAD = 1 << 20  # As in Go. An exec carries its whole command in the URL.


class Request:
    """One request on a connection. `raw` holds every byte read and not yet passed on."""

    def __init__(self, reader, early=b""):
        self._reader, self.raw = reader, early
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        if early:
            self._parser.receive_data(early)

    async def read_head(self):
        head = await self._next_event()
        self.method, self.target = head.method.decode(), head.target.decode()
        self.path = self.target.partition("?")[0]
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return self

    async def pass_on(self, writer=None):
        """Send the whole request to `writer`, and return what was read beyond its end."""
        while not isinstance(await self._next_event(), h11.EndOfMessage):
            if writer:
                unparsed = len(self._parser.trailing_data[0])
                writer.write(self.raw[: len(self.raw) - unparsed])
                self.raw = self.raw[len(self.raw) - unparsed :]
                await writer.drain()
        beyond = self._parser.trailing_data[0]
        if writer:
            writer.write(self.raw[: len(self.raw) - len(beyond)])
        return beyond

    async def _next_event(self):
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            if not (data := await self._reader.read(CHUNK)):
                raise ConnectionResetError
            self.raw += data
            self._parser.receive_data(data)
        return event


def answer(writer, status, body):
    text = isinstance(body, str)
    data = (body if text else json.dumps(body)).encode()
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"Content-Type: {'text/plain' if text else 'application/json'}\r\n"
        f"Content-Length: {len(data)}\r\nConnection: close\r\n\r\n"
    )
    writer.write(head.encode() + data)


def refuse(writer, status, message):
    reason = HTTPStatus(status).phrase.replace(" ", "")
    body = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure"}
    answer(writer, status, body | {"message": message, "reason": reason, "code": status})


def keep_last_bytes(writer):
    """At a socket's end, uvloop drops what a paused TLS connection has read ahead."""
    writer.transport.set_read_buffer_limits(high=1, low=0)


async def copy(reader, writer):
    """Like k3s's relay, which has no half-close: the end of one direction ends the other."""
    # uvloop raises RuntimeError for a write to a closed transport.
    with suppress(OSError, RuntimeError):
        while data := await reader.read(CHUNK):
            writer.write(data)
            await writer.drain()
    writer.close()


async def splice(one, other):
    await asyncio.gather(copy(one[0], other[1]), copy(other[0], one[1]))

"""Reads one HTTP/1.1 response from a connection's bytes. Nothing here touches a socket."""

import re
import zlib
from typing import NamedTuple

from vk.kube.chunks import Chunks

MAX_HEAD = 256 << 10  # An API server sends up to about 4 KiB of warnings, and a proxy its cookies.
MAX_PIECE = 64 << 10  # The most to decompress at once, as gzip can expand a thousandfold.

_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([1-5]\d\d)[ \r]")
_USED_HEADERS = re.compile(
    rb"\r\n(content-length|transfer-encoding|content-encoding|connection|retry-after):([^\r]*)"
)
_GZIP = 16 + zlib.MAX_WBITS


class NotHttp(OSError):
    """The peer's bytes break the rules of HTTP."""


class Head(NamedTuple):
    """The status, and those few headers that vk uses, with names and values in lower case."""

    status: int
    headers: dict[bytes, bytes]
    keep_alive: bool


def parse_head(data: bytes) -> tuple[Head, bytes] | None:
    """Return the final response's head and the bytes after it, or None if more must be read."""
    start = 0
    while (end := data.find(b"\r\n\r\n", start)) >= 0:
        if not (line := _STATUS_LINE.match(data, start)):
            raise NotHttp("its answer is not HTTP")
        if (status := int(line[2])) >= 200:
            headers = _used_headers(data[start:end])
            keep_alive = line[1] == b"1" and b"close" not in headers.get(b"connection", b"")
            return Head(status, headers, keep_alive), data[end + 4 :]
        start = end + 4
    if len(data) > MAX_HEAD or not b"HTTP/".startswith(data[:5]):
        raise NotHttp("its answer is not HTTP")
    return None


def _used_headers(head: bytes) -> dict[bytes, bytes]:
    """Return the headers that vk uses. Different values of one name are joined with commas."""
    headers: dict[bytes, bytes] = {}
    for name, value in _USED_HEADERS.findall(head.lower()):
        value = value.strip()
        if headers.setdefault(name, value) != value:
            headers[name] += b"," + value
    return headers


class Body:
    """Takes the framing and the compression off a response's body. Raises NotHttp."""

    def __init__(self, head: Head) -> None:
        self._chunks: Chunks | None = None
        self._left: int | None = None  # Of its Content-Length. Below 0 if more has arrived.
        if head.status in (204, 304):
            self._left = 0
        elif (framing := head.headers.get(b"transfer-encoding")) is not None:
            if framing != b"chunked":
                raise NotHttp("its answer has an unknown Transfer-Encoding")
            self._chunks = Chunks()
        elif (length := head.headers.get(b"content-length")) is not None:
            if not length.isdigit() or len(length) > 18:
                raise NotHttp("its answer has an invalid Content-Length")
            self._left = int(length)
        is_gzipped = head.headers.get(b"content-encoding") == b"gzip"
        self._gzip = zlib.decompressobj(_GZIP) if is_gzipped else None
        self._compressed = b""
        self.ended = self._left == 0  # Whether the body's last byte has arrived.

    @property
    def ended_exactly(self) -> bool:
        """Whether the body has ended by its own framing, and nothing has followed it."""
        return self._chunks.ended_exactly if self._chunks else self._left == 0

    def unpack(self, data: bytes) -> bytes:
        """Return the content in the connection's next bytes.

        Some may be kept back, so call this with b"" until it returns nothing.
        """
        if not data and not self._gzip:
            return data
        try:
            if self._chunks:
                data = self._chunks.unpack(data)
                self.ended = self._chunks.ended
            elif self._left is not None:
                data, self._left = data[: max(self._left, 0)], self._left - len(data)
                self.ended = self._left <= 0
            return self._decompress(data) if self._gzip else data
        except (ValueError, zlib.error):
            raise NotHttp("its answer is damaged") from None

    def connection_closed(self) -> None:
        """End a body that has no framing. Raises ConnectionError for any other."""
        if self._chunks or self._left is not None:
            raise ConnectionError("the connection was closed before the answer's end")
        self.ended = True

    def _decompress(self, data: bytes) -> bytes:
        """Return up to MAX_PIECE bytes of content, and keep the rest of `data` for later."""
        assert self._gzip
        while True:
            content = self._gzip.decompress(self._compressed + data, MAX_PIECE)
            self._compressed, data = self._gzip.unconsumed_tail, b""
            if self._gzip.eof:  # A watch may be a series of gzip streams.
                self._compressed = self._gzip.unused_data
                self._gzip = zlib.decompressobj(_GZIP)
            if content or not self._compressed:
                return content

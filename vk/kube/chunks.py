"""Decodes a chunked HTTP body. h11 is too slow for a log, which has one chunk for each line."""

import re

MAX_SIZE_LINE = 4096  # As in Go.
_SIZE_LINE = re.compile(rb"\r\n([0-9a-fA-F]{1,16})(?:;[^\r\n]*)?\r\n")


class Chunks:
    def __init__(self) -> None:
        self.ended = False
        self._left = 0  # Bytes still to come of the current chunk.
        self._rest = b"\r\n"  # Later size lines follow a CRLF, so the first is given one too.

    @property
    def ended_exactly(self) -> bool:
        """Whether the body has ended, with no trailer, and nothing has followed it."""
        return self.ended and self._rest == b"\r\n"

    def unpack(self, data: bytes) -> bytes:
        """Return the content in the body's next bytes. Raises ValueError if malformed."""
        data, at, left, pieces = self._rest + data, 0, self._left, []
        while at < len(data) and not self.ended:
            if not left:
                if not (line := _SIZE_LINE.match(data, at)):
                    if len(data) - at > MAX_SIZE_LINE or data.find(b"\n", at + 2) >= 0:
                        raise ValueError("a chunk does not begin with its size")
                    break
                at, left = line.end(), int(line[1], 16)
                self.ended = not left
            pieces.append(piece := data[at : at + left])
            at += len(piece)
            left -= len(piece)
        self._rest, self._left = data[at:], left
        return b"".join(pieces)

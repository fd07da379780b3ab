"""Reading lists and watches in bounded memory, whatever the objects' sizes."""

import asyncio
from collections.abc import AsyncGenerator

from vk.kube.connections import Response

__all__ = ["MAX_OBJECT", "Reader", "TooLarge"]

SMALL = 128 << 10  # Most pages and events are smaller, and never wait for a slot.
LARGE_AT_ONCE = 8
MAX_OBJECT = 32 << 20  # The server accepts 3 MiB, which JSON escapes can make six times as long.


class TooLarge(Exception):
    """The page or event passed its limit, and the rest was not read."""


class Reader:
    """Reads response bodies, only a few large ones at once. The others wait in their sockets."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(LARGE_AT_ONCE)

    async def whole(self, stream: Response, limit: int) -> bytes:
        """Read the whole body. Raises TooLarge if it has more than `limit` bytes."""
        return b"".join(await self._gather(stream, [], limit, until_newline=False))

    async def lines(self, stream: Response) -> AsyncGenerator[bytes, None]:
        """Yield each complete line. Raises TooLarge for a line of more than MAX_OBJECT bytes."""
        chunks: list[bytes] = []
        while True:
            chunks = await self._gather(stream, chunks, MAX_OBJECT, until_newline=True)
            lines = b"".join(chunks).split(b"\n")
            chunks = [lines.pop()]
            if not lines:
                return
            lines.reverse()
            while lines:
                yield lines.pop()  # Popped, so that an idle watch does not keep it in memory.

    async def _gather(
        self, stream: Response, chunks: list[bytes], limit: int, *, until_newline: bool
    ) -> list[bytes]:
        """Append to `chunks` up to the end or a newline. Past SMALL bytes, wait for a slot."""
        size, has_slot = sum(map(len, chunks)), False
        try:
            while chunk := await stream.read_some():
                chunks.append(chunk)
                size += len(chunk)
                if size > limit:
                    raise TooLarge
                if until_newline and b"\n" in chunk:
                    break
                if size > SMALL and not has_slot:
                    has_slot = await self._slots.acquire()
        finally:
            if has_slot:
                self._slots.release()
        return chunks

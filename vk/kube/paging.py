"""Lists objects in pages of bounded size, skipping any object that cannot be read."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping

from vk.errors import PeeringRole
from vk.kube.bodies import MAX_OBJECT, TooLarge
from vk.kube.errors import ApiError, IncompleteList, Unreadable
from vk.kube.resources import Json

FIRST_PAGE_SIZE = 64  # Small, since the objects' size is not known yet.
PAGE_SIZE = 250  # Decoding one page must not stall the streams for long.
PAGE_BYTES = 4 << 20  # A larger page is dropped, and asked for again with fewer objects.
PAGE_TIMEOUT = 70.0  # The server gives up on a list after 60 s.
SHRINK = 4
PAGES_AT_ONCE = 16
SLOW_PAGE = 2.0  # A page that takes longer gives up its slot, so that it holds up no other list.

_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"


def next_size(size: int, length: int, page_bytes: int = PAGE_BYTES) -> int:
    """Return how many objects to ask for next, after `size` of them took `length` bytes."""
    fitting = size * (page_bytes * 3 // 4) // max(length, 1)
    return max(1, min(fitting, size * SHRINK, PAGE_SIZE))


class Pager:
    """Fetches one cluster's lists. `read` is `Api.read`."""

    def __init__(
        self, role: PeeringRole, read: Callable[..., Awaitable[bytes]], page_bytes: int = PAGE_BYTES
    ) -> None:
        self._role = role
        self._read = read
        self._page_bytes = page_bytes
        self._slots = asyncio.Semaphore(PAGES_AT_ONCE)

    async def pages(
        self, path: str, params: Mapping[str, str], decode: Callable[[bytes], Json]
    ) -> AsyncGenerator[Json, None]:
        """Yield pages of the readable objects, then raise IncompleteList if there were others."""
        query, size = dict(params), FIRST_PAGE_SIZE
        unreadable: list[str] = []
        while True:
            query["limit"] = str(size)
            limit = self._page_bytes if size > 1 else MAX_OBJECT
            if found := await self._page(path, query, limit, decode):
                page, size = found[0], next_size(size, found[1], self._page_bytes)
            elif size > 1:
                size = max(1, size // SHRINK)
                continue
            else:
                page = await self._skip_one(path, query, decode, unreadable)
            page.setdefault("items", [])  # Kubernetes 1.30 leaves it out of some empty lists.
            token = page["metadata"].get("continue")
            yield page
            del page, found  # Otherwise it stays in memory while the next page is awaited.
            if not token:
                break
            query["continue"] = token
        if unreadable:
            raise IncompleteList(self._role, path, unreadable)

    async def _page(
        self, path: str, query: Json, limit: int, decode: Callable[[bytes], Json]
    ) -> tuple[Json, int] | None:
        """Fetch a page and its size in bytes. Return None if a smaller page may do better."""
        try:
            async with self._slot():
                data = await self._read(
                    "GET", path, params=query, timeout=PAGE_TIMEOUT, max_bytes=limit
                )
            return decode(data), len(data)
        except (TooLarge, Unreadable):
            return None
        except ApiError as error:
            if error.status == 500 and "json" in error.message.lower():
                return None  # The server could not encode one of the objects.
            raise

    async def _skip_one(
        self, path: str, query: Json, decode: Callable[[bytes], Json], unreadable: list[str]
    ) -> Json:
        """Add the next object's name to `unreadable`, and return an empty page in its place.

        The server can still print the object as a row of `kubectl get`, which has no namespace.
        """
        params, headers = query | {"includeObject": "None"}, {"Accept": _TABLE}
        table = decode(
            await self._read("GET", path, params=params, headers=headers, timeout=PAGE_TIMEOUT)
        )
        for row in table["rows"] or []:
            cells = zip(table["columnDefinitions"], row["cells"], strict=True)
            names = (cell for column, cell in cells if column["format"] == "name")
            unreadable += [name.removesuffix(" (default)") for name in names]  # A StorageClass's.
        return {"metadata": table["metadata"], "items": []}

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """Hold one of the PAGES_AT_ONCE slots until the block ends, or for SLOW_PAGE seconds."""
        await self._slots.acquire()
        with contextlib.ExitStack() as slot:  # Closing it a second time does nothing.
            slot.callback(self._slots.release)
            slot.callback(asyncio.get_running_loop().call_later(SLOW_PAGE, slot.close).cancel)
            yield

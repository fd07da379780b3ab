"""Making many requests in parallel, but few enough at a time to spare the API server."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 16


async def each(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Run `work` on each item, and return the results in order.

    The first failure is raised, and cancels the rest.
    """
    waiting = enumerate(items)
    results: dict[int, R] = {}

    async def worker() -> None:
        for index, item in waiting:
            results[index] = await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(AT_ONCE):
                group.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [results[index] for index in range(len(results))]

"""The options in force in a running process, which can change without a restart."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from vk.peering.config import Options
from vk.peering.dynamic import Listing
from vk.peering.ranges import Block

log = logging.getLogger(__name__)


class LiveOptions:
    """A peering's options and namespaces. Read them anew at each use, or `listen` for changes."""

    def __init__(self, options: Options, namespaces: Mapping[str, str], version: str = "") -> None:
        self.options = options
        # Consumer namespace to provider namespace. This dict is changed in place, so a `Peering`
        # that is given it stays current.
        self.namespaces = dict(namespaces)
        self.named = dict(namespaces)  # The same, without those that a label offloads.
        self.counterparts = Listing()  # Those of the labelled namespaces.
        self.blocks: list[Block] = []  # With --pod-ips: where the consumer sees the copies.
        self.version = version  # Identifies the release's options that are in force.
        self._listeners: list[Callable[[], None]] = []
        self._changed = asyncio.Event()

    def listen(self, listener: Callable[[], None]) -> None:
        """Call `listener()` after each change."""
        self._listeners.append(listener)

    def update(
        self,
        options: Options,
        namespaces: Mapping[str, str],
        version: str = "",
        counterparts: Listing | None = None,
    ) -> None:
        """Put new options and namespaces in force, and call each listener."""
        self.options, self.version = options, version
        self.named.clear()
        self.named.update(namespaces)
        self.counterparts = (counterparts if options.dynamic_namespaces else None) or Listing()
        taken, labelled = set(namespaces.values()), self.counterparts.mapping()
        self.namespaces.clear()
        self.namespaces.update(pair for pair in labelled.items() if pair[1] not in taken)
        self.namespaces.update(namespaces)
        self._notify()

    def set_blocks(self, blocks: list[Block] | None) -> None:
        """Put new blocks in force, and call each listener. With None, the last ones stay."""
        if blocks:
            self.blocks = blocks
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        for listener in self._listeners:
            try:
                listener()
            except Exception:  # The other parts must still hear of the change.
                log.exception("cannot apply the new options")

    async def while_dynamic(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work()` whenever the options have --dynamic-namespaces, until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                while not self.options.dynamic_namespaces:
                    await self._changed.wait()
                running = group.create_task(work())
                while self.options.dynamic_namespaces:
                    await self._changed.wait()
                running.cancel()
                await asyncio.wait([running])

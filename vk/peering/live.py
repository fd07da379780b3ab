"""The options in force in a running process, which can change without a restart."""

import logging
from collections.abc import Callable, Mapping

from vk.peering.config import Options

log = logging.getLogger(__name__)


class LiveOptions:
    """A peering's options and namespaces. Read them anew at each use, or `listen` for changes."""

    def __init__(self, options: Options, namespaces: Mapping[str, str], version: str = "") -> None:
        self.options = options
        # Consumer namespace to provider namespace. This dict is changed in place, so a `Peering`
        # that is given it stays current.
        self.namespaces = dict(namespaces)
        self.version = version  # Identifies the release's options that are in force.
        self._listeners: list[Callable[[], None]] = []

    def listen(self, listener: Callable[[], None]) -> None:
        """Call `listener()` after each change."""
        self._listeners.append(listener)

    def update(self, options: Options, namespaces: Mapping[str, str], version: str = "") -> None:
        """Put new options and namespaces in force, and call each listener."""
        self.options, self.version = options, version
        self.namespaces.clear()
        self.namespaces.update(namespaces)
        for listener in self._listeners:
            try:
                listener()
            except Exception:  # The other parts must still hear of the change.
                log.exception("cannot apply the new options")

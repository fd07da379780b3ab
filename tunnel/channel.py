"""What the streams of a session share: the link, and turns at writing to it."""

from collections.abc import Callable

from tunnel import message
from tunnel.link import WebSocketLink
from tunnel.message import Bytes, Type

CHUNK = 128 << 10  # The most in one Data message. At twice this, page faults double the CPU cost.


class Channel:
    def __init__(self, link: WebSocketLink) -> None:
        self.link = link
        self.scratch = memoryview(bytearray(CHUNK))
        """For reading from a socket; valid until control returns to the event loop."""
        self._waiting: dict[Callable[[], None], None] = {}  # An ordered set.
        self._waiting_for_pong: dict[Callable[[], None], None] = {}
        self._pongs_seen = 0
        self._last_id = 0

    def send(self, conn_id: int, type: Type, payload: Bytes = b"") -> None:
        self._last_id += 1
        self.link.send(message.encode(self._last_id, conn_id, type, payload))

    def send_error(self, conn_id: int, text: str) -> None:
        self.send(conn_id, Type.ERROR, text.encode(errors="replace")[: message.MAX_TEXT])

    def wait_turn(self, callback: Callable[[], None]) -> None:
        """Call back once the link has room and those who asked earlier have had their turn."""
        self._waiting[callback] = None

    def wait_pong(self, callback: Callable[[], None]) -> None:
        self._waiting_for_pong[callback] = None

    def forget(self, callback: Callable[[], None]) -> None:
        self._waiting.pop(callback, None)
        self._waiting_for_pong.pop(callback, None)

    def on_batch_end(self) -> None:
        """Call back after a pong, once the messages that came with it have been handled."""
        if self._pongs_seen != self.link.pongs_received:
            self._pongs_seen = self.link.pongs_received
            waiting, self._waiting_for_pong = self._waiting_for_pong, {}
            for callback in waiting:
                callback()

    def give_turns(self) -> None:
        while self._waiting and self.link.writable:
            callback = next(iter(self._waiting))
            del self._waiting[callback]
            callback()

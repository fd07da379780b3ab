"""One tunnelled connection: flow control and closing.

Go keeps a single pause flag for both directions of a connection, which shapes everything here:

- Its Pause stops its own writer too, and its Resume does not wake that. Only ours does.
- Our Resume erases its Pause, even one that is still on its way, and its own Resume never comes.
- Reading our Data erases our Pause, and a writer that has not yet stopped carries on. So output is
  held back during a pause and released in batches. It cannot simply be left unread, since a
  program like `cat` takes no input until its output has been taken.
- While our Pause stands it cannot pause us, so now and then we lift it for one message.

Held output goes in portions, each once the peer has read the last. Sent all at once it would outrun
the peer's Pause, and could overflow the peer's buffer.
"""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable

from tunnel.channel import CHUNK, Channel
from tunnel.endpoint import Endpoint
from tunnel.limits import Limits
from tunnel.message import EOF, Bytes, Type

log = logging.getLogger(__name__)

TICK = 0.1  # Seconds between checks of a stream that is pausing its peer, or draining.
STALL = 1.0  # A reader that takes nothing for this long may be waiting for its output to be taken.
SMALLEST_WINDOW = 64 << 10


def window(limits: Limits) -> int:
    """The backlog past which the peer is paused. It shrinks as the budget's first quarter fills.

    The rest of the budget is for what is still on its way when a Pause is sent.
    """
    full = limits.stream_buffer // 16
    if limits.budget is None:
        return full
    room = limits.budget.size // 4 - limits.budget.used
    return min(full, max(room // 16, SMALLEST_WINDOW))


class Stream:
    def __init__(
        self, conn_id: int, channel: Channel, limits: Limits, on_closed: Callable[["Stream"], None]
    ) -> None:
        self.conn_id = conn_id
        self._channel = channel
        self._limits = limits
        self._on_closed = on_closed
        self._release_below = limits.stream_buffer // 4

        self._local = Endpoint(self._pump, self.deliver)
        self._local_end: str | None = None  # Why the socket has no more output.
        self._held: deque[bytearray] = deque()  # Output held back while we pause the peer.
        self._held_size = 0
        self._in_kernel = 0  # As last measured.
        self._releasing = False  # The held output is being sent.
        self._portion = 0  # How much of it has gone since the last wait for the peer.
        self._portion_ping: int | None = None  # The ping that followed a full portion.

        self._pausing = False  # We have asked the peer to stop.
        self._paused = False  # The peer has asked us to.
        self._pause_stands = False  # No Resume has passed since our Pause, so Go cannot pause us.
        self._fresh_data = False
        self._resume_ping = 0  # The ping that followed our last Resume.

        self._timer: asyncio.TimerHandle | None = None
        self._progress = (0, 0)
        self._stalled_for = 0.0
        self._drain_timeout = limits.drain_timeout
        self.dialing: asyncio.Task[None] | None = None
        self.ended = False
        """Nothing more passes through the tunnel, though the local reader may have more to come."""
        self._closed = False
        if limits.budget is not None:
            limits.budget.add(self)

    def attach(self, sock: socket.socket) -> None:
        if self._closed:
            sock.close()
            return
        self._local.attach(sock)
        self._local.watch_reads(True)
        self.deliver()

    def on_data(self, data: Bytes) -> None:
        """Take data from the peer. `deliver` must follow, once for any number of these."""
        self._local.append(data)
        self._fresh_data = True
        if self._local.backlog > self._limits.stream_buffer:
            self._local.flush()
        if self._local.backlog > self._limits.stream_buffer:
            reason = f"stream buffer limit of {self._limits.stream_buffer} bytes exceeded"
            log.warning("ending tunnel stream %d, whose reader is stuck: %s", self.conn_id, reason)
            self.fail(reason)

    def on_pause(self) -> None:
        # A Pause that arrives before the pong to our last Resume's ping was sent before the peer
        # read that Resume. The Resume has erased it, so it is ignored.
        if self._channel.link.pongs_received >= self._resume_ping:
            self._paused = True

    def on_resume(self) -> None:
        if self._paused and not self._pausing:
            self._send_resume()  # To wake the peer's writer.
        self._paused = False
        self._pause_stands = False
        self._pump()

    def on_end(self) -> None:
        """The peer has closed: hand over what it sent first, then close too."""
        if self.ended:
            return
        self.ended = True
        self._drop_held()
        if self._local.socket is None and not self._local.backlog:
            self.close()
            return
        self._stalled_for = 0.0
        self._start_ticking()
        self._local.watch_reads(True)
        self.deliver()

    def fail(self, reason: str) -> None:
        """Close, and tell the peer why."""
        if not self.ended:
            self.ended = True
            self._channel.send_error(self.conn_id, reason)
        self.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = self.ended = True
        if self._timer is not None:
            self._timer.cancel()
        if self.dialing is not None:
            self.dialing.cancel()
        self._channel.forget(self._pump)
        self._drop_held()
        self._local.close()
        if self._limits.budget is not None:
            self._limits.budget.remove(self)
        self._on_closed(self)

    def measure(self) -> int:
        self._in_kernel = self._local.in_kernel()
        return self._size()

    def evict(self) -> None:
        self.fail("all streams together hold too much that nobody reads")

    def _size(self) -> int:
        return self._local.backlog + self._held_size + self._in_kernel

    def _drop_held(self) -> None:
        self._held.clear()
        self._held_size = 0

    def deliver(self) -> None:
        """Move the peer's data to the local socket, and pause or resume the peer to suit."""
        self._local.flush()
        if self._limits.budget is not None:
            self._limits.budget.update(self, self._size())
        backlog, pause_above = self._local.backlog, window(self._limits)
        fresh_data, self._fresh_data = self._fresh_data, False
        if self.ended:
            if not backlog:
                self._local.write_eof()
                if self._local_end is not None:
                    self.close()
        elif backlog > pause_above:
            if fresh_data:  # Repeat the Pause while data comes, as our Data may have erased it.
                self._pausing = True
                self._start_ticking()
                if not self._pause_stands:
                    self._channel.link.write_before_reading()
                self._send_pause()
        elif self._pausing and backlog <= pause_above // 4:
            self._pausing = False
            self._send_resume()
            self._pump()

    def _send_pause(self) -> None:
        self._pause_stands = True
        self._channel.send(self.conn_id, Type.PAUSE)

    def _send_resume(self) -> None:
        self._paused = False
        self._pause_stands = False
        self._channel.send(self.conn_id, Type.RESUME)
        self._channel.link.ping()
        self._resume_ping = self._channel.link.pings_sent

    def _pump(self) -> None:
        """Move local output one step towards the peer."""
        if self.ended:
            self._discard_output()
        elif self._paused:
            self._local.watch_reads(False)
        elif self._pausing and not self._releasing:
            self._hold_output()
        elif not self._channel.link.writable:
            self._wait_turn()
        elif self._held:
            self._send_held()
        elif self._local_end is None and (data := self._read()):
            self._channel.send(self.conn_id, Type.DATA, data)
        if self._local_end is not None and not self._held and not self.ended:
            self.fail(self._local_end)

    def _wait_turn(self) -> None:
        self._local.watch_reads(False)
        self._channel.wait_turn(self._pump)

    def _read(self) -> memoryview | None:
        if self._local.socket is None:
            return None
        scratch = self._channel.scratch
        try:
            size = self._local.socket.recv_into(scratch)
            if not size:
                self._local_end = EOF
        except BlockingIOError:
            size = 0
        except OSError as error:
            size, self._local_end = 0, str(error)
        self._local.watch_reads(self._local_end is None)
        return scratch[:size]

    def _hold_output(self) -> None:
        if self._held_size >= 8 * window(self._limits) or self._local_end is not None:
            self._local.watch_reads(False)
        elif data := self._read():
            self._held_size += len(data)
            if self._held and len(self._held[-1]) + len(data) <= CHUNK:
                self._held[-1] += data
            else:
                self._held.append(bytearray(data))

    def _send_held(self) -> None:
        while self._held and self._channel.link.writable:
            lift_pause = False
            if self._portion >= self._limits.stream_buffer // 16:
                if not self._peer_has_read_portion():
                    self._local.watch_reads(False)
                    self._channel.wait_pong(self._pump)
                    return
                self._portion, self._portion_ping = 0, None
                lift_pause = self._pause_stands
            data = self._held.popleft()
            self._held_size -= len(data)
            self._portion += len(data)
            if lift_pause:
                self._send_resume()
            self._channel.send(self.conn_id, Type.DATA, data)
            if lift_pause:
                self._send_pause()
        if self._held:
            self._wait_turn()
        else:
            self._releasing = False
            self._local.watch_reads(True)

    def _peer_has_read_portion(self) -> bool:
        """The first call sends a ping, whose pong will tell."""
        link = self._channel.link
        if self._portion_ping is None:
            link.ping()
            self._portion_ping = link.pings_sent
        return link.pongs_received >= self._portion_ping

    def _discard_output(self) -> None:
        """Unread output would block a program like `cat`, and make closing reset the socket."""
        if self._read():
            self._drain_timeout = min(self._drain_timeout, self._limits.unheard_timeout)
        if self._local_end is not None and not self._local.backlog:
            self.close()

    def _start_ticking(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.deliver()  # A socket has room long before it is reported as writable.
        if self._closed or not (self.ended or self._pausing):
            return
        self._start_ticking()
        undelivered = self._local.undelivered()
        before, self._progress = self._progress, (self._local.written, undelivered)
        moved = self._progress[0] > before[0] or undelivered < before[1]
        self._stalled_for = 0.0 if moved else self._stalled_for + TICK
        if not self.ended:
            self._consider_release()
        elif not undelivered:
            self.close()
        elif self._stalled_for >= self._drain_timeout:
            log.warning("closing tunnel stream %d, whose last bytes nobody reads", self.conn_id)
            self.close()

    def _consider_release(self) -> None:
        if not self._held or self._paused or self._releasing:
            return
        if self._local.backlog < self._release_below or self._stalled_for >= STALL:
            self._stalled_for = 0.0
            self._releasing = True
            self._pump()

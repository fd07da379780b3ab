"""Fuzz a link's frames, and the relay behind them: `python -m tests.gateway.link.fuzz_frames`.

The flags are libFuzzer's. An input is a row of reads from the wire, each led by its length in one
byte. After an empty read, the event loop gets a turn.
"""

import asyncio
import logging
import socket
import sys

import atheris

with atheris.instrument_imports(include=["vk.gateway"]):
    from vk.link import Links, links
    from vk.link.relay import Refused, Relay, budget, limits

# All within an input's reach.
links.MAX_STREAMS, limits.MAX_CONNECTIONS, limits.MAX_FLOWS, budget.MAX_HELD = 6, 2, 2, 100


class Wire:
    unsent = b""

    def attach(self, received, drained, lost):
        self.received, self.lost = received, lost

    def send(self, data):
        pass

    def close(self):
        pass


class Errors(logging.Handler):
    """The gateway survives its own exceptions by logging them, which must not hide them here."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.lines = []

    def emit(self, record):
        self.lines.append(self.format(record))


def split(data):
    while data:
        yield data[1 : 1 + data[0]]
        data = data[1 + data[0] :]


async def check_link(gateway, shared, reads):
    wire = Wire()
    running = asyncio.create_task(gateway._run_link(wire, None, dialled=False))
    await asyncio.sleep(0)
    (link,) = gateway._links
    for data in reads:
        if link.ended:
            break
        wire.received(memoryview(data))
        if not data:
            shared.poller.poll()
            await asyncio.sleep(0)
        assert len(link.session.streams) <= links.MAX_STREAMS
        assert len(shared.connections) <= limits.MAX_CONNECTIONS
        assert len(shared.flows) <= limits.MAX_FLOWS
        assert 0 <= shared.budget.held <= budget.MAX_HELD
    wire.lost(ConnectionError())
    await running
    assert not (shared.connections or shared.flows or shared.deadlines or shared.budget.held)
    assert not (gateway.up or link.session.streams or shared.poller._watchers)
    assert len(asyncio.all_tasks()) == 1


def main():
    logging.basicConfig(handlers=[errors := Errors()])
    loop = asyncio.new_event_loop()
    servers = {"TCP": socket.create_server(("127.0.0.1", 0), backlog=8)}
    servers["UDP"] = socket.socket(type=socket.SOCK_DGRAM)
    servers["UDP"].bind(("127.0.0.1", 0))
    servers["TCP"].setblocking(False)

    def resolve(target, protocol, client):
        if target != "a":
            raise Refused("NotInTable")
        return [servers[protocol].getsockname()] * 2

    gateway = Links("fuzzed")
    shared = Relay(gateway, lambda source, target: None, resolve)._shared

    def check(data):
        loop.run_until_complete(check_link(gateway, shared, split(data)))
        assert not errors.lines, errors.lines
        try:
            while True:
                servers["TCP"].accept()[0].close()
        except BlockingIOError:
            pass

    atheris.Setup(sys.argv, check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

"""Our yamux session against the hashicorp library's, in both roles."""

import asyncio
import contextlib
import random
import socket
import subprocess
from pathlib import Path

import pytest

from tests.gateway.link.support import until
from tests.lab import tools
from vk.link.yamux import Session

SOURCE = Path(__file__).with_name("yamux_peer")
SIZE = 1_000_003  # Several windows.

pytestmark = pytest.mark.parametrize("client", [True, False], ids=["we_dial", "go_dials"])


@pytest.fixture(scope="module")
def program():
    def build(folder):
        tools.say("building the Go peer on yamux")
        command = [tools.go(), "build", "-buildvcs=false", "-o", folder / "peer", "."]
        subprocess.run(command, cwd=SOURCE, env=tools.go_environment(), check=True)

    recipe = [tools.GO_TOOLCHAIN, *(path.read_bytes() for path in sorted(SOURCE.iterdir()))]
    try:
        return tools.cached("yamux", recipe, build) / "peer"
    except tools.LabError as error:
        pytest.skip(f"the link was NOT checked against the Go library: {error}")


class Talker:
    """Writes `outgoing` and then its end. Without `outgoing`, it echoes."""

    def __init__(self, outgoing=None):
        self.echoes = outgoing is None
        self.outgoing, self.incoming = bytearray(outgoing or b""), bytearray()
        self.end = None

    def data_received(self, data):
        (self.outgoing if self.echoes else self.incoming).extend(data)
        self.stream.grant(len(data))
        self.turn_came()

    def eof_received(self):
        self.end = "eof"
        self.turn_came()

    def reset_received(self):
        self.end = "reset"

    def turn_came(self):
        if piece := bytes(self.outgoing[: self.stream.write_limit()]):
            del self.outgoing[: len(piece)]
            self.stream.write(piece)
        if self.outgoing:
            self.stream.wait_for_turn()
        elif self.end or not self.echoes:
            self.stream.write_eof()


class Ours(asyncio.Protocol):
    def __init__(self, client, refuses):
        self.refuses, self.pongs = refuses, []
        self.session = Session(
            client=client, accept=self.accept, wake=self.wake, pong=self.pongs.append
        )

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.session.receive(memoryview(data))

    def wake(self):
        asyncio.get_running_loop().call_soon(self.flush)

    def flush(self):
        self.transport.write(self.session.take())
        if self.session.waiting:
            self.wake()

    def accept(self, stream):
        if self.refuses:
            stream.reset()
        else:
            stream.handler = Talker()
            stream.handler.stream = stream
            stream.acknowledge()

    def open(self, outgoing=None):
        talker = Talker(outgoing)
        talker.stream = self.session.open(talker)
        talker.turn_came()
        return talker

    async def go_says(self, command=None):
        if command:
            self.go.stdin.write(f"{command}\n".encode())
        async with asyncio.timeout(60):
            return (await self.go.stdout.readline()).decode().strip()


@contextlib.asynccontextmanager
async def linked(program, client, *, go_opens=0, refuses=False):
    here, there = socket.socketpair()
    ours = Ours(client, refuses)
    with there:
        arguments = there.fileno(), "server" if client else "client", go_opens, SIZE
        ours.go = await asyncio.create_subprocess_exec(
            program,
            *map(str, arguments),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[there.fileno()],
        )
    await asyncio.get_running_loop().connect_accepted_socket(lambda: ours, here)
    try:
        yield ours
    finally:
        ours.transport.abort()
        with contextlib.suppress(ProcessLookupError):
            ours.go.kill()
        await ours.go.wait()


async def test_streams_opened_both_ways_at_once_echo_and_half_close(program, client):
    async with linked(program, client, go_opens=10) as ours:
        sent = [random.Random(size).randbytes(size) for size in (0, 1, *range(SIZE, SIZE + 8))]
        talkers = [ours.open(data) for data in sent]
        assert await ours.go_says() == "done"
        await until(lambda: not ours.session.streams)
        assert [(each.end, each.incoming) for each in talkers] == [("eof", data) for data in sent]


async def test_go_sees_a_refusal_and_a_reset_as_resets(program, client):
    async with linked(program, client, go_opens=1, refuses=True) as ours:
        assert await ours.go_says() == "error: connection reset"
        assert await ours.go_says() == "done"
        stream = ours.open().stream
        await until(lambda: stream.acknowledged)
        stream.reset()
        assert await ours.go_says() == "error: connection reset"


async def test_pings_are_answered_both_ways(program, client):
    async with linked(program, client) as ours:
        assert await ours.go_says() == "done"  # Only after its own ping.
        ours.session.ping(0xDEADBEEF)
        await until(lambda: ours.pongs == [0xDEADBEEF])


async def test_go_away_stops_new_streams_both_ways(program, client):
    async with linked(program, client) as ours:
        assert await ours.go_says() == "done"
        ours.go.stdin.write(b"leave\n")
        await until(lambda: ours.session.going_away)
        late = ours.open(b"too late")
        await until(lambda: late.end == "reset")
        ours.session.go_away()
        ours.session.ping(1)
        await until(lambda: ours.pongs)
        assert await ours.go_says("open") == "open: remote end is not accepting connections"

"""No pod or namespace takes all of a relay or a link, and what fails does so alone."""

import asyncio
import contextlib
import socket

import pytest

from tests.gateway.link.support import HOST, KEYS, datagram, refusals, talks, until
from tests.gateway.link.test_budget import Holder
from tests.gateway.link.test_tcp import is_reset
from tests.gateway.link.test_yamux import Bulk, Client, Recorder
from tests.ports import free_port
from vk.link import links, yamux
from vk.link.relay import admission, budget, limits, tcp
from vk.runtime import poller, process

UDP = socket.SOCK_DGRAM
GREEDY, QUIET = ("greedy", "shop", "a"), ("quiet", "shop", "a")
DIRECTIONS = pytest.mark.parametrize("order", [1, -1], ids=["from the dialler", "to the dialler"])
ENDS = pytest.mark.parametrize("end", [0, 1], ids=["client's end", "server's end"])


def by_address(source, target):
    """The client at 127.0.N.P is the pod P of the namespace N."""
    return "/".join(source.split(".")[2:])


@DIRECTIONS
@ENDS
@pytest.mark.parametrize(("pods", "share", "other"), [(1, 25, "127.0.1.9"), (8, 31, "127.0.2.1")])
async def test_a_greedy_client_leaves_connections(world, pair, order, end, pods, share, other):
    near, far = gateways = pair[::order]
    near.admit, listener = by_address, world.listener()
    port, before = near.forward(far, listener.getsockname()), refusals("TooManyConnections")
    gateways[end].relay._shared.limits = limits.Limits(100, 50, 50)
    for number in range(64):
        await world.connect(port, source=f"127.0.1.{1 + number % pods}")
    await until(lambda: refusals("TooManyConnections") == before + 64 - share)
    for _ in range(share):
        await world.accept(listener)
    await talks(await world.connect(port, source=other), await world.accept(listener))


@DIRECTIONS
@ENDS
async def test_a_namespace_with_many_pods_leaves_flows(world, pair, order, end):
    near, far = gateways = pair[::order]
    near.admit, server = by_address, world.socket(UDP)
    address = HOST, near.forward(far, server.getsockname(), protocol="UDP")
    gateways[end].relay._shared.limits = limits.Limits(100, 50, 50)
    before = refusals("TooManyFlows")
    for number in range(1, 65):
        world.socket(UDP, f"127.0.1.{number}").sendto(b"greedy", address)
    await until(lambda: refusals("TooManyFlows") == before + 32)
    world.socket(UDP, "127.0.2.1").sendto(b"quiet", address)
    assert b"quiet" in [(await datagram(server))[0] for _ in range(33)]


async def test_an_older_gateways_nameless_clients_are_divided_by_their_target(world, pair):
    near, far = pair
    near.admit = lambda source, target: ""
    listeners = {name: world.listener() for name in ("shop/db", "blog/db")}
    ports = {name: free_port() for name in listeners}
    far.targets = {name: [each.getsockname()] for name, each in listeners.items()}
    near.relay.set_listeners({("TCP", port): name for name, port in ports.items()})
    far.relay._shared.limits = limits.Limits(100, 50, 50)
    before = refusals("TooManyConnections")
    for _ in range(50):
        await world.connect(ports["shop/db"])
    await until(lambda: refusals("TooManyConnections") == before + 25)
    await talks(await world.connect(ports["blog/db"]), await world.accept(listeners["blog/db"]))


async def test_strangers_with_many_addresses_do_not_keep_a_new_pod_out(world, pair, monkeypatch):
    monkeypatch.setattr(admission, "MAX_WAITING", 8)
    monkeypatch.setattr(admission, "ADMISSION_TIMEOUT", 600)
    near, far = pair
    known, listener, before = {}, world.listener(), refusals("TooManyWaiting")
    near.admit = lambda source, target: known.get(source)
    port = near.forward(far, listener.getsockname())
    for number in range(16):
        await world.connect(port, source=f"127.0.1.{1 + number % 4}")
    new = await world.connect(port, source="127.0.2.1")
    for number in range(16):
        await world.connect(port, source=f"127.0.1.{1 + number % 4}")
    await until(lambda: refusals("TooManyWaiting") == before + 25)
    known["127.0.2.1"] = "shop/new"
    await talks(new, await world.accept(listener))


def test_the_relays_limits_leave_streams_for_the_gateways_own_messages():
    assert limits.MAX_CONNECTIONS + limits.MAX_FLOWS < links.MAX_STREAMS - 1000


@pytest.mark.parametrize("descriptors", [1024, 4096, 20_000, 65_536])
@pytest.mark.parametrize("listeners", [0, 500, 12_768])
def test_the_limits_fit_the_descriptors_that_the_process_has(descriptors, listeners):
    found = limits.within(descriptors, listeners)
    assert min(found) > 0
    assert min(listeners, found.listeners) + found.connections + found.flows <= descriptors - 512
    assert descriptors < 65_536 or found[1:] == (limits.MAX_CONNECTIONS, limits.MAX_FLOWS)


async def test_one_namespaces_listeners_leave_descriptors_for_anothers(world, monkeypatch, caplog):
    monkeypatch.setattr(process, "allow_many_files", lambda: 28)  # Ten of them are for listeners.
    relay = world.gateway("near", KEYS[0]).relay
    wanted = {("TCP", free_port()): "greedy/db" for _ in range(12)}
    relay.set_listeners(wanted | {("TCP", port := free_port()): "quiet/db"})
    assert len(relay._listeners) == 9
    assert ("TCP", port) in relay._listeners
    assert "nofile" in caplog.text


def test_many_small_backlogs_do_not_get_another_namespaces_large_one_reset():
    held, quiet = budget.Budget(), Holder(*QUIET)
    held.hold(quiet, budget.LARGEST_WINDOW)
    greedy = [Holder("greedy", "shop", str(pod)) for pod in range(1000)]
    for holder in greedy:
        held.hold(holder, yamux.INITIAL_WINDOW)
    assert not quiet.evicted
    assert held.held == budget.MAX_HELD


def test_one_namespaces_windows_leave_a_large_one_for_another():
    windows = budget.Budget()
    assert windows.reserve(Holder(*GREEDY), budget.LARGEST_WINDOW, 0.0) == budget.LARGEST_WINDOW
    for pod in range(1000):
        windows.reserve(Holder("greedy", str(pod % 9), str(pod)), budget.LARGEST_WINDOW, 0.0)
    assert windows.reserve(Holder(*QUIET), budget.LARGEST_WINDOW, 0.0) > 800 << 10


def bulk(session, tenant):
    handler = Bulk()
    handler.stream = session.open(handler, tenant)
    handler.stream.send_window = 1 << 30
    handler.stream.wait_for_turn()
    return handler


def test_one_stream_gets_as_many_turns_on_the_link_as_another_namespaces_hundred():
    session = Client()
    greedy = [bulk(session, ("greedy", "shop", str(pod))) for pod in range(100)]
    quiet = bulk(session, QUIET)
    for _ in range(20):
        session.take()
    assert len(quiet.events) == sum(len(each.events) for each in greedy) == 10


def test_writes_out_of_turn_stop_until_the_wire_is_empty_and_leave_room_for_others():
    session = Client()
    greedy = [session.open(Recorder(), ("greedy", "shop", str(pod))) for pod in range(200)]
    quiet, written = session.open(Recorder(), QUIET), 0
    for stream in greedy:
        session.take(unsent=1)  # The wire keeps up, but is never quite empty.
        written += (size := stream.write_limit())
        stream.write(bytes(size))
    assert 0 < written < yamux.OUT_OF_TURN
    assert not any(stream.write_limit() for stream in greedy)
    assert quiet.write_limit() >= yamux.SMALL_WRITE
    session.take()
    assert greedy[0].write_limit() == yamux.TURN


def test_a_flood_of_new_streams_on_a_full_link_is_refused_for_its_sender_alone():
    session = Client()
    session.take(unsent=1)
    opened = 0
    while session.may_open(GREEDY) and opened < 10_000:
        session.open(Recorder(), GREEDY, bytes(100))
        opened += 1
    assert 2000 < opened < 2500
    assert session.may_open(QUIET)
    assert session.open(Recorder(), QUIET).write_limit()


async def test_a_quiet_socket_is_served_before_most_of_a_busy_namespaces(monkeypatch):
    served, clock = [], [0.0]
    monkeypatch.setattr(poller, "perf_counter", lambda: clock[0])

    class Watcher:
        def __init__(self, tenant):
            self.tenant = tenant

        def ready(self, events):
            served.append(self.tenant)
            clock[0] += poller.TURN_SECONDS

    with contextlib.ExitStack() as stack:
        sockets = stack.enter_context(contextlib.closing(poller.Poller()))
        for tenant in [*(("greedy", "shop", str(pod)) for pod in range(100)), QUIET, GREEDY]:
            last = stack.enter_context(socket.socket(type=UDP))
            sockets.add(last, Watcher(tenant), writes=True)
        sockets.poll()
        assert QUIET in served
        assert len(served) < 12  # Then the loop's other work has its turn.
        sockets.discard(last)
        await until(lambda: not sockets._left_over)
    assert len(served) == 101


async def test_data_is_whole_when_every_socket_must_wait_its_turn(world, pair, monkeypatch):
    clock = iter(range(1 << 30))
    monkeypatch.setattr(poller, "perf_counter", lambda: next(clock) * poller.SLICE * 0.6)
    connections, data = [await world.connection(*pair) for _ in range(10)], bytes(range(256)) * 2000

    async def send(end):
        await end.send(data)
        end.sock.shutdown(socket.SHUT_WR)

    ends = [end for both in connections for end in both]
    done = await asyncio.gather(*(end.read() for end in ends), *map(send, ends))
    assert done[: len(ends)] == [data] * len(ends)


@pytest.mark.parametrize(
    "method", ["start_connecting", "data_received", "eof_received", "turn_came", "ready"]
)
async def test_a_connection_that_meets_a_bug_is_reset_alone(
    world, pair, monkeypatch, caplog, method
):
    near, far = pair
    other, works = await world.connection(near, far), getattr(tcp.Connection, method)

    def broken(self, *arguments):
        if self.tenant[0] == "doomed":
            raise RuntimeError("a bug")
        works(self, *arguments)

    monkeypatch.setattr(tcp.Connection, method, broken)
    near.admit = lambda source, target: "doomed/pod"
    client = await world.connect(near.forward(far, world.listener().getsockname()))
    with contextlib.suppress(OSError):
        await client.send(bytes(8 << 20 if method == "turn_came" else 1))
        client.sock.shutdown(socket.SHUT_WR)
    await until(lambda: "a bug" in caplog.text)
    await until(lambda: near.relay.connections == far.relay.connections == 1)
    await talks(*other)
    caplog.clear()


@pytest.mark.parametrize("address", [("a\0b", 1), (None, 1)], ids=["a null", "no text"])
async def test_an_impossible_second_address_fails_one_connection(
    world, pair, monkeypatch, caplog, address
):
    monkeypatch.setattr(tcp, "NEXT_ADDRESS_TIMEOUT", 0.05)
    near, far = pair
    silent = world.listener(backlog=0)
    await world.connect(silent.getsockname()[1])  # With its queue full, it drops further SYNs.
    await is_reset(await world.connect(near.forward(far, silent.getsockname(), address)))
    await talks(*await world.connection(near, far))
    caplog.clear()

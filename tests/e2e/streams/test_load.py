"""Many streams, big streams and the limits. CI runs each small, and `make soak` at full size."""

import hashlib
import http.client
import random
import resource
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.e2e.streams.calls import WEBSOCKET
from tests.lab import wait_for
from tests.lab.waiting import PATIENCE
from vk.kubelet.port import MAX_UNAUTHORIZED
from vk.kubelet.streams import MAX_STREAMS

MIB = 1 << 20
RESET = struct.pack("ii", 1, 0)


def sizes(small, full):
    return pytest.mark.parametrize("size", [small, pytest.param(full, marks=pytest.mark.soak)])


@pytest.fixture(scope="module")
def busy(peering):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    peering.run_pod("busy", "echo up")
    wait_for(lambda: peering.kubectl("logs", "busy"))
    return "busy"


@pytest.fixture
def ask(peering, consumer, admin, busy):
    """`ask("log?follow=true")` starts that request to the consumer's API server."""
    context = consumer.server_ca.client_context(admin)

    def ask(subresource, **headers):
        server = consumer.servers[0].url.removeprefix("https://")
        connection = http.client.HTTPSConnection(server, context=context, timeout=PATIENCE)
        path = f"/api/v1/namespaces/{peering.namespace}/pods/{busy}/{subresource}"
        connection.request("GET", path, headers=headers)
        return connection

    return ask


def memory(peering):
    return peering.metric("process_resident_memory_bytes") / MIB


@pytest.mark.soak
@sizes(50, 500)
def test_many_followers_each_get_every_line(peering, ask, size):
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(ask("log?follow=true"))) for _ in range(size)]
        logs = [connection.getresponse() for connection in connections]
        assert peering.metric("vk_streams_open") == size
        line = f"to all {size}\n".encode()
        peering.kubectl("exec", "busy", "--", "sh", "-c", f"echo to all {size} > /proc/1/fd/1")
        assert sum(line in iter(log.readline, b"") for log in logs) == size


@pytest.mark.soak
@sizes(100, 1000)
def test_abandoned_streams_leave_nothing_behind(peering, ask, size):
    def abandon(count):
        for _ in range(count // 20):
            logs = [ask("log?follow=true") for _ in range(10)]
            shells = [ask("exec?command=true&stdout=1&stdin=1", **WEBSOCKET) for _ in range(5)]
            forwards = [ask("portforward?ports=1", **WEBSOCKET) for _ in range(5)]
            for index, connection in enumerate(logs + shells + forwards):
                if index % 5:  # The others leave before the answer.
                    assert connection.sock.recv(12) in (b"HTTP/1.1 200", b"HTTP/1.1 101")
                if index % 2:
                    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET)
                connection.close()

    def held():
        return peering.metric("vk_tasks"), peering.metric("process_open_fds")

    wait_for(lambda: peering.metric("vk_streams_open") == 0)
    tasks, files = held()
    abandon(40)  # The first streams grow the heap, which is no leak.
    before = memory(peering)
    abandon(size)
    # A request to either cluster may be under way, on a connection of its own.
    assert wait_for(lambda: (now := held())[0] <= tasks + 2 and now[1] <= files + 4)
    assert peering.metric("vk_streams_open") == 0
    assert memory(peering) < before + 10


@pytest.mark.soak
@sizes(48, 1024)
def test_an_echo_with_a_slow_reader_is_whole_and_memory_stays_bounded(peering, busy, size):
    block = random.Random(size).randbytes(MIB)
    sent, received, peak = hashlib.sha256(), hashlib.sha256(), 0
    before = memory(peering)

    def send():
        for index in range(size):
            data = block[index:] + block[:index]
            sent.update(data)
            cat.stdin.write(data)
        cat.stdin.flush()  # Input stays open: a runtime drops output that is unread at exit.

    command = ("exec", "-i", "-n", peering.namespace, busy, "--", "cat")
    with ThreadPoolExecutor() as pool, peering.consumer.start_kubectl(*command) as cat:
        sending = pool.submit(send)
        for index in range(size):
            received.update(cat.stdout.read(MIB))
            if index % 16 == 0:
                time.sleep(3 if index == 0 else 0.3)  # This is the slow reader.
                peak = max(peak, memory(peering))
        sending.result()
    assert received.hexdigest() == sent.hexdigest()
    assert peak < before + 64


@pytest.mark.soak
def test_strangers_who_say_nothing_push_out_only_each_other(peering, kubelet, admin, busy):
    log = kubelet(admin).ask(f"/containerLogs/{peering.namespace}/{busy}/main?follow=true")
    with ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(("127.0.0.1", peering.port), PATIENCE))
            for _ in range(MAX_UNAUTHORIZED + 1)
        ]
        assert kubelet(admin).ask("/healthz").status == 200
        peering.kubectl("exec", busy, "--", "sh", "-c", "echo still here > /proc/1/fd/1")
        assert b"still here\n" in iter(log.readline, b"")
        assert silent[0].recv(1) == b""
        assert silent[-1].recv(1) == b""  # At the handshake's deadline.


@pytest.mark.soak
def test_a_stream_past_the_limit_is_refused_and_the_others_carry_on(peering, kubelet, admin, busy):
    wait_for(lambda: peering.metric("vk_streams_open") == 0)
    # Not followed logs: a kubelet spends one of the machine's few inotify instances on each.
    path = f"/attach/{peering.namespace}/{busy}/main?output=1"
    attached = [kubelet(admin).ask(path, **WEBSOCKET) for _ in range(MAX_STREAMS)]
    refused = kubelet(admin).ask(path, **WEBSOCKET)
    assert refused.status == 429 and b"limit of 2000 streams" in refused.read()
    script = ("sh", "-c", "echo on > /proc/1/fd/1")
    peering.provider.kubectl("exec", "-n", peering.remote_namespace, busy, "--", *script)
    assert {each.fp.readline()[-3:] for each in attached} == {b"on\n"}

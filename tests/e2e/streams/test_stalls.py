"""Streams whose data nobody reads. They wait or are refused, and memory stays bounded."""

import http.client
import resource
import socket
from contextlib import ExitStack, closing
from urllib.parse import urlencode

import pytest
from websockets.frames import Frame, Opcode

from tests.e2e.streams.calls import WEBSOCKET, Kubelet, flood
from tests.lab import Peering, holds, wait_for
from tests.lab.waiting import PATIENCE
from tunnel.sockets import reset_on_close
from vk.kubelet.admission import REFUSE_ABOVE
from vk.kubelet.streams import LAST_INPUT_SECONDS
from vk.runtime.stream_memory import BUDGET

MIB = 1 << 20
STDIN = Frame(Opcode.BINARY, bytes(32 << 10)).serialize(mask=True)  # Its channel is 0.
DEAF = {"container": {"stdin": True}}  # The container has an input, and never reads it.


@pytest.fixture(scope="module")
def deaf(peering):
    peering.run_pod("deaf", "echo up", **DEAF)
    wait_for(lambda: peering.kubectl("logs", "deaf"))


def attach(peering, admin, way, extra=""):
    """An open stream to the deaf pod's input, as a connection to close."""
    if way == "port":
        connection = Kubelet(peering, admin, ("127.0.0.1", peering.port))
        path = f"/attach/{peering.namespace}/deaf/main?input=1&output=1{extra}"
    else:
        server = peering.consumer.servers[0].url.removeprefix("https://")
        context = peering.consumer.server_ca.client_context(admin)
        connection = http.client.HTTPSConnection(server, context=context, timeout=PATIENCE)
        path = f"/api/v1/namespaces/{peering.namespace}/pods/deaf/attach?stdin=1&stdout=1"
    connection.request("GET", path, headers=WEBSOCKET)
    assert connection.sock.recv(4096).startswith(b"HTTP/1.1 101")
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
    return closing(connection)


def memory(peering):
    return peering.metric("process_resident_memory_bytes") / MIB


def settled(peering, at_least):
    """The MiB that streams hold, once what was on its way to vk has arrived."""
    held = peering.metric("vk_streams_buffered_bytes") / MIB
    assert held >= at_least
    holds(lambda: peering.metric("vk_streams_buffered_bytes") / MIB <= held + 1, 5)
    return held


@pytest.mark.soak
def test_stalled_uploads_wait_are_counted_and_go_when_their_client_does(peering, admin, deaf):
    before = memory(peering)
    with ExitStack() as stack:
        socks = [stack.enter_context(attach(peering, admin, "port")).sock for _ in range(3)]
        assert max(flood(socks, STDIN, 512 * MIB)) < 512 * MIB
        wait_for(lambda: peering.metric("vk_streams_buffered_bytes") > 0)
        assert memory(peering) < before + 8
        assert peering.kubectl("exec", "-i", "deaf", "--", "cat", input="hello") == "hello"
        assert peering.metric("vk_streams_evicted") == 0
        for sock in socks:
            reset_on_close(sock)
    wait_for(lambda: peering.metric("vk_streams_open") == 0)
    wait_for(lambda: peering.metric("vk_streams_buffered_bytes") == 0)


@pytest.mark.soak
def test_a_killed_clients_stalled_upload_is_released_once_the_container_writes(
    peering, kubelet, admin, deaf
):
    script = "while echo working; do sleep 0.2; done"
    query = urlencode({"command": ["sh", "-c", script], "input": 1, "output": 1}, doseq=True)
    connection = kubelet(admin)
    connection.request("GET", f"/exec/{peering.namespace}/deaf/main?{query}", headers=WEBSOCKET)
    assert connection.sock.recv(12) == b"HTTP/1.1 101"
    flood([connection.sock], STDIN, 512 * MIB)
    assert peering.metric("vk_streams_open") == 1
    connection.close()
    wait_for(lambda: peering.metric("vk_streams_open") == 0, timeout=LAST_INPUT_SECONDS - 1)


@pytest.mark.soak
def test_when_memory_is_short_kubectl_is_told_why_and_other_streams_still_open(
    peering, consumer, admin, deaf
):
    upload = ("exec", "-i", "-n", peering.namespace, "deaf", "--", "true")
    padding = f"&padding={'x' * 1_000_000}"  # The quickest way to make a stream costly.
    with ExitStack() as stack:
        while peering.metric("vk_streams_buffered_bytes") <= BUDGET.size * REFUSE_ABOVE:
            stack.enter_context(attach(peering, admin, "port", padding))
        refusal = wait_for(lambda: consumer.try_kubectl(*upload).stderr)
        assert "short of memory for streams" in refusal and peering.namespace in refusal
        assert peering.kubectl("logs", "deaf") == "up\n"
        assert peering.kubectl("exec", "deaf", "--", "echo", "fine") == "fine\n"
    wait_for(lambda: consumer.try_kubectl(*upload).returncode == 0)


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("way", "count"), [("tunnel", 300), ("port", 2000)])
def test_memory_holds_when_every_upload_stalls_at_once(new_lab, way, count):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with new_lab() as lab, Peering(lab) as peering, ExitStack() as stack:
        admin = lab.consumer.client_ca.issue("someone", ["system:masters"])
        peering.run_pod("deaf", **DEAF)
        before = memory(peering)
        socks = [stack.enter_context(attach(peering, admin, way)).sock for _ in range(count)]
        idle = memory(peering)
        # Frozen, the provider takes little, and so the streams stall after less traffic.
        with lab.provider.servers[0].frozen():
            flood(socks, STDIN, (2400 * MIB) // count)
            buffered = wait_for(lambda: settled(peering, at_least=count * 0.1), timeout=300)
            stalled = memory(peering)
            evicted = peering.metric("vk_streams_evicted")
        print(f"{count} streams, MiB: {before=:.0f} {idle=:.0f} {stalled=:.0f} {buffered=:.0f}")
        print(f"{evicted=:.0f}")
        assert stalled < 600 and buffered <= BUDGET.size / MIB
        assert way == "port" or evicted == 0

"""What becomes of a held packet, by the gateway's answers."""

import socket
from types import SimpleNamespace

import pytest

from vk.router import holds
from vk.router.protocol import Answer, Attempt, NodeClients
from vk.router.queue import MAX_HELD, attempt_in
from vk.router.rules import Layout, Marks

MARKS = Marks.of_queue(7)
# The consumer's pods at their own addresses, and the provider's as the consumer sees them.
LAYOUT = Layout(
    {"250.1.0.0/16": "10.42.0.0/16"},
    {"10.42.0.0/16": "250.1.0.0/16", "250.2.0.0/16": "10.44.0.0/16"},
)
CLIENTS = frozenset({"10.44.0.5", "10.44.0.6"})
OTHER = "10.44.0.99"


def attempt(address, source="10.44.0.5", port=80):
    return Attempt(source, address, port, "TCP")


class Router:
    def __init__(self):
        self.asked, self.released, self.has_gateway = [], {}, True
        self._queue = SimpleNamespace(number=7, release=self.released.__setitem__)
        self.holds = holds.Holds(self._queue, self._ask)
        self.holds.layout = LAYOUT
        self.holds.set_clients(NodeClients(CLIENTS))

    def _ask(self, asked):
        self.asked += [asked] * self.has_gateway
        return self.has_gateway

    def hold(self, packet, held):
        self._queue.read = lambda: [(packet, held)]
        self.holds.take()


@pytest.fixture
def router():
    return Router()


def test_packets_wait_for_one_answer_which_then_serves_until_a_connection_fails(router):
    to_pod = attempt("10.42.0.9")
    router.hold(1, to_pod)
    router.hold(2, attempt("250.1.0.9"))
    assert (router.asked, router.released) == ([to_pod], {})
    router.holds.answered(Answer(to_pod, True, 60))
    router.hold(3, to_pod)
    assert router.released == dict.fromkeys([1, 2, 3], MARKS.allow)
    router.holds.forget(to_pod)
    router.hold(4, to_pod)
    assert router.asked == [to_pod] * 2 and 4 not in router.released


def test_an_answer_serves_no_other_client_or_port(router):
    router.holds.answered(Answer(attempt("10.42.0.9"), True, 60))
    router.hold(1, attempt("10.42.0.9", source="10.44.0.6"))
    router.hold(2, attempt("10.42.0.9", port=81))
    assert not router.released


def test_a_strangers_packet_passes_unchanged_and_the_gateway_is_not_asked(router):
    router.hold(1, attempt("10.42.0.9", OTHER))
    assert (router.asked, router.released) == ([], {1: None})


def test_a_starting_pods_packet_waits_for_its_address_to_be_reported(router):
    router.holds.set_clients(NodeClients(CLIENTS, starting=True))
    router.hold(1, attempt("10.42.0.9", OTHER))
    router.holds.settle_unknown()
    assert (router.asked, router.released) == ([], {})
    router.holds.set_clients(NodeClients(CLIENTS | {OTHER}))
    assert router.asked == [attempt("10.42.0.9", OTHER)]


def test_a_pod_that_never_starts_delays_a_stranger_only_once(router, monkeypatch):
    monkeypatch.setattr(holds, "UNKNOWN_WAIT", -1)
    router.holds.set_clients(NodeClients(CLIENTS, starting=True))
    router.hold(1, attempt("10.42.0.9", OTHER))
    router.holds.settle_unknown()
    router.hold(2, attempt("10.42.0.8", OTHER))
    assert router.released == {1: None, 2: None}


def test_a_pod_that_gets_a_strangers_address_is_served(router):
    router.hold(1, attempt("10.42.0.9", OTHER))
    router.holds.set_clients(NodeClients(frozenset({OTHER})))
    router.hold(2, attempt("10.42.0.9", OTHER))
    assert router.asked == [attempt("10.42.0.9", OTHER)]


def test_a_pod_that_dials_itself_is_marked_for_masquerading(router):
    for packet, address in enumerate(["250.2.0.5", "250.2.0.6"]):
        router.hold(packet, attempt(address))
        router.holds.answered(Answer(attempt(address), True))
    assert router.released == {0: MARKS.hairpin, 1: MARKS.allow}


def test_no_packet_waits_for_a_gateway_that_has_gone(router):
    router.hold(1, attempt("10.42.0.9"))
    router.hold(2, attempt("250.1.0.8"))
    router.has_gateway = False
    router.holds.gateway_changed()
    router.hold(3, attempt("250.1.0.7"))
    assert router.released == dict.fromkeys([1, 2, 3], MARKS.refuse)


def test_a_scan_leaves_room_for_other_clients(router):
    for port in range(MAX_HELD):
        router.hold(port, attempt("10.42.0.9", port=port))
    assert router.released and set(router.released.values()) == {MARKS.refuse}
    router.hold("other", attempt("10.42.0.9", source="10.44.0.6"))
    assert "other" not in router.released


def test_an_attempt_is_read_from_a_packet_with_options_and_not_from_a_cut_one():
    ends = socket.inet_aton("10.0.0.1") + socket.inet_aton("10.0.0.2")
    packet = bytes([0x46, *[0] * 8, socket.IPPROTO_UDP, 0, 0]) + ends + bytes(4) + b"\1\1\0\x35"
    assert attempt_in(packet) == Attempt("10.0.0.1", "10.0.0.2", 53, "UDP")
    assert not any(attempt_in(packet[:size]) for size in range(len(packet)))

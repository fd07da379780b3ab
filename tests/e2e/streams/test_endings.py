"""When one end of a stream goes away, the other is released."""

import http.client
import ssl

import pytest

from tests.lab import holds, wait_for


@pytest.mark.parametrize(
    "command", [("logs", "-f", "quiet"), ("exec", "-i", "quiet", "--", "sh", "-c", "echo up; cat")]
)
def test_a_silent_stream_is_released_when_its_client_dies(peering, consumer, command):
    peering.run_pod("quiet", "echo up")
    with consumer.start_kubectl("-n", peering.namespace, *command) as kubectl:
        assert kubectl.stdout.readline() == b"up\n"
        assert peering.metric("vk_streams_open") == 1
    assert wait_for(lambda: peering.metric("vk_streams_open") == 0)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_follower_that_floods_its_connection_is_cut_off(peering, kubelet, admin, at_once):
    peering.run_pod("quiet", "echo up")
    connection = kubelet(admin)
    connection.request("GET", f"/containerLogs/{peering.namespace}/quiet/main?follow=true")
    assert at_once or connection.getresponse().readline() == b"up\n"
    with pytest.raises((ConnectionError, ssl.SSLError)):
        connection.sock.sendall(bytes(64 << 20))
    assert wait_for(lambda: peering.metric("vk_streams_open") == 0)


def test_streams_end_with_their_pod(peering, consumer):
    peering.run_pod("brief", "echo up")
    start = ("-n", peering.namespace)
    with (
        consumer.start_kubectl(*start, "logs", "-f", "brief") as logs,
        consumer.start_kubectl(
            *start, "exec", "brief", "--", "sh", "-c", "echo up; sleep 999"
        ) as sh,
    ):
        assert [logs.stdout.readline(), sh.stdout.readline()] == [b"up\n"] * 2
        consumer.delete("pod", "brief", peering.namespace)
        assert (logs.wait(90), sh.wait(90)) == (0, 137)


def test_a_log_that_breaks_off_does_not_end_as_if_complete(lab, peering, kubelet, admin):
    peering.run_pod("cut", "echo up")
    wait_for(lambda: peering.kubectl("logs", "cut"))
    log = kubelet(admin).ask(f"/containerLogs/{peering.namespace}/cut/main?follow=true")
    assert log.readline() == b"up\n"
    with lab.cut(lab.workstation, lab.provider), pytest.raises(http.client.IncompleteRead):
        log.read()


def test_a_reader_that_stalls_until_the_provider_has_finished_loses_nothing(peering, consumer):
    script = "yes $(head -c 999 /dev/zero | tr '\\0' x) | head -n 8000; echo end"
    peering.run_pod("wordy", script)
    wait_for(lambda: peering.kubectl("logs", "wordy", "--tail=1") == "end\n")
    with consumer.start_kubectl("logs", "-n", peering.namespace, "wordy") as kubectl:
        first = kubectl.stdout.readline()
        holds(lambda: kubectl.poll() is None, 5)
        assert first + kubectl.stdout.read() == (b"x" * 999 + b"\n") * 8000 + b"end\n"


@pytest.mark.soak
def test_a_stream_may_be_silent_for_longer_than_every_deadline(peering, consumer):
    peering.run_pod("patient")
    command = ("exec", "-n", peering.namespace, "patient", "--", "sh", "-c", "sleep 330; echo late")
    assert consumer.kubectl(*command, timeout=400) == "late\n"

"""Logs and streams of an offloaded pod, with kubectl and the official client, on each distro."""

import fcntl
import hashlib
import os
import pty
import random
import re
import select
import signal
import struct
import termios
import urllib.request

import pytest
from kubernetes import client
from kubernetes.stream import portforward, stream

from tests.lab import own, wait_for
from tests.lab.manifests import condition
from tests.lab.waiting import PATIENCE

WEB = "mkdir -p /tmp/www; echo served > /tmp/www/index.html; httpd -p 8080 -h /tmp/www; echo hello"


@pytest.fixture(
    scope="module", params=["own"] if own.requested() else ["k3s", "rke2", "kubernetes"]
)
def lab(request, new_lab, lab):
    if own.requested() or lab.options.distro == request.param:
        yield lab
    else:
        with new_lab(distro=request.param) as other:
            yield other


@pytest.fixture(scope="module")
def web(peering):
    peering.run_pod("web", WEB)
    wait_for(lambda: peering.kubectl("logs", "web"))
    return "web"


@pytest.fixture(params=["websocket", "spdy"])
def protocol(request):
    """The environment that makes kubectl speak it."""
    names = ("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS")
    return dict.fromkeys(names, str(request.param == "websocket").lower())


@pytest.fixture
def official(consumer):
    with consumer.client() as api:
        yield client.CoreV1Api(api)


def test_the_node_is_ready_and_takes_only_pods_that_ask_for_it(peering, consumer):
    node = consumer.get("node", peering.name)
    assert node["spec"]["providerID"] == f"vk://{peering.name}"
    assert node["spec"]["taints"] == [
        {"key": "vk/virtual-node", "value": peering.name, "effect": "NoSchedule"}
    ]
    wait_for(
        lambda: condition(consumer.get("node", peering.name), "TunnelsReady")["status"] == "True"
    )
    version = consumer.request("GET", "/version")["gitVersion"]
    assert node["status"]["nodeInfo"]["kubeletVersion"] == version
    assert consumer.get("lease", peering.name, "kube-node-lease")["spec"]["renewTime"]


def test_kubectl_logs_come_from_the_pod_on_the_provider(peering, provider, web):
    assert provider.get("pod", web, peering.remote_namespace)["status"]["phase"] == "Running"
    assert peering.kubectl("logs", web) == "hello\n"


def test_exec_keeps_its_two_outputs_apart_and_returns_the_exit_code(peering, web, protocol):
    command = ["sh", "-c", 'echo "out $1$2"; echo err >&2; exit 7', "-", "a&b=é", ""]
    done = peering.consumer.try_kubectl(
        "exec", "-n", peering.namespace, web, "--", *command, env=protocol
    )
    assert (done.returncode, done.stdout) == (7, "out a&b=é\n")
    assert done.stderr.startswith("err\n")


def test_exec_passes_on_input_and_its_end(peering, web, protocol):
    data = random.Random(1).randbytes(3 << 20)
    answer = peering.kubectl("exec", "-i", web, "--", "sha256sum", input=data, env=protocol)
    assert answer.split()[0].decode() == hashlib.sha256(data).hexdigest()


def test_a_terminal_follows_its_window(peering, consumer, web, protocol):
    ours, theirs = pty.openpty()
    shown = bytearray()

    def sees(rows, columns, kubectl):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        kubectl.send_signal(signal.SIGWINCH)
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return f"{rows} {columns}\r".encode() in shown

    command = [
        "-n",
        peering.namespace,
        web,
        "--",
        "sh",
        "-c",
        "while sleep 0.1; do stty size; done",
    ]
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with consumer.start_kubectl("exec", "-it", *command, env=protocol, **terminal) as kubectl:
        assert wait_for(lambda: sees(24, 80, kubectl))
        assert wait_for(lambda: sees(50, 132, kubectl))
    os.close(ours)
    os.close(theirs)


def test_attach_talks_to_the_containers_own_process(peering, consumer, protocol):
    name = f"echo-{protocol['KUBECTL_REMOTE_COMMAND_WEBSOCKETS']}"
    peering.run_pod(name, "while read x; do echo got $x; done", container={"stdin": True})
    with consumer.start_kubectl("attach", "-qi", "-n", peering.namespace, name, env=protocol) as it:
        it.stdin.write(b"this\n")
        it.stdin.flush()
        assert it.stdout.readline() == b"got this\n"


def test_cp_brings_back_what_it_took(peering, web, protocol, tmp_path):
    (tmp_path / "there").write_bytes(data := random.Random(2).randbytes(1 << 20))
    peering.kubectl("cp", tmp_path / "there", f"{web}:/tmp/file", env=protocol)
    peering.kubectl("cp", f"{web}:/tmp/file", tmp_path / "back", env=protocol)
    assert (tmp_path / "back").read_bytes() == data


def test_port_forward_reaches_the_pods_port(peering, consumer, web, protocol):
    arguments = ("port-forward", "-n", peering.namespace, web, ":8080")
    with consumer.start_kubectl(*arguments, env=protocol) as kubectl:
        port = re.search(rb":(\d+) ->", kubectl.stdout.readline())[1].decode()
        for _ in range(2):
            with urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=PATIENCE) as page:
                assert page.read() == b"served\n"


def test_the_official_client_reads_logs(peering, official, web):
    log = official.read_namespaced_pod_log(web, peering.namespace, _preload_content=False)
    assert log.read() == b"hello\n"


@pytest.mark.parametrize("offer", ["v4.channel.k8s.io", "v5.channel.k8s.io,v4.channel.k8s.io"])
def test_the_official_client_runs_commands(peering, official, web, offer):
    # Version 4 reaches the kubelet as a WebSocket; from 1.30 the API server turns 5 into SPDY.
    official.api_client.set_default_header("sec-websocket-protocol", offer)
    shell = stream(
        official.connect_get_namespaced_pod_exec,
        web,
        peering.namespace,
        command=["sh", "-c", "read x; echo got $x; exit 3"],
        stdin=True,
        stdout=True,
        _preload_content=False,
    )
    shell.write_stdin("this\n")
    shell.run_forever(PATIENCE)  # Its readline misses a line that arrives with the close.
    assert shell.read_stdout() == "got this\n"
    assert shell.returncode == 3


def test_the_official_client_forwards_a_port(peering, official, web):
    call = official.connect_get_namespaced_pod_portforward
    with portforward(call, web, peering.namespace, ports="8080").socket(8080).makefile("rwb") as it:
        it.write(b"GET / HTTP/1.0\r\n\r\n")
        it.flush()
        assert it.read().endswith(b"\r\n\r\nserved\n")

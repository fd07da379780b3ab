"""`vk run`: enrolment, restarts, and what it says when it cannot start."""

import socket

import pytest

from tests.lab import Peering, unique, wait_for
from tests.lab.manifests import condition, resource
from tests.lab.options import ROOT
from tests.lab.pki import write_kubeconfig


@pytest.fixture
def refusal(lab, tmp_path):
    """Runs `vk run`, expects it to fail with one message, and returns that."""

    def refusal(*flags, name="refused"):
        fixed = ("--remote-context", "provider", "--port", "0", "--state-dir", tmp_path / "state")
        done = lab.run("vk", "run", name, *fixed, *flags, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1, done.stderr
        assert not lab.provider.list("namespace", labels=f"vk/peering={name.lower()}")
        return done.stderr

    return refusal


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--kubeconfig", "/missing"], "no kubeconfig for the consumer at /missing"),
        (["--remote-kubeconfig", ROOT / "pyproject.toml"], "pyproject.toml is not a kubeconfig"),
        (["--context", "nope"], "has no context 'nope'. Choose one with --context: consumer"),
        (["--remote-context", "consumer"], "are the same cluster"),
        (["--offload", "a=b=c"], "'b=c' is not a valid provider namespace"),
        (["--node-ip", "here"], "--node-ip 'here' is not an IP address"),
        (["--supervisor", "http://x"], "is not an https address"),
        (["--supervisor-tls-name", ".x"], "is not a host name"),
        (["--node-label", "node-role.kubernetes.io/edge="], "does not let a node give itself"),
        (["--remote-runtime-class", "absent"], "the provider has no RuntimeClass absent"),
        (["--remote-node-selector", "pool=none"], "no node of the provider has the labels pool="),
        (["--offload", "vk-refused"], "where vk keeps keys"),
        (["--dial-from", "provider"], "needs an agent there"),
        (["--dynamic-namespaces", "2"], "--dynamic-namespaces needs an agent in the provider"),
        (["--state-dir", "/dev/null/state"], "cannot read the state folder /dev/null/state"),
    ],
)
def test_a_wrong_option_gives_one_clear_message(refusal, flags, says):
    assert says in refusal(*flags)


def test_a_name_that_is_invalid_or_taken_is_refused(refusal, consumer):
    assert "not a valid peering name" in refusal(name="Edge_1")
    assert "belongs to another node" in refusal(name=consumer.node.name)
    name = unique("gvisor")
    consumer.apply(resource("node.k8s.io/v1", "RuntimeClass", name, handler="runsc"))
    assert "that vk did not make" in refusal(name=name)


def test_the_namespace_of_the_state_secret_cannot_be_offloaded(lab):
    flags = ("--remote-context=provider", "--port=0", "--state-secret=default/keys")
    assert "where vk keeps keys" in lab.run("vk", "run", "refused", *flags, check=False).stderr


def test_a_port_in_use_is_named(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = refusal("--bind", "127.0.0.1", "--port", taken.getsockname()[1])
    assert "address already in use. Give another --port." in said


@pytest.mark.parametrize("role", ["consumer", "provider"])
def test_a_cluster_that_cannot_be_used_gives_one_clear_message(lab, refusal, tmp_path, role):
    cluster = getattr(lab, role)
    flag = "--remote-kubeconfig" if role == "provider" else "--kubeconfig"

    def said(url=cluster.servers[0].url, ca=cluster.server_ca, who=cluster.admin):
        return refusal(flag, write_kubeconfig(tmp_path / "config", {role: (url, ca, who)}))

    closed = f"https://127.0.0.1:{lab.free_port()}"
    assert f"cannot reach the {role} at {closed}: connection refused" in said(url=closed)
    assert "its certificate is not trusted" in said(ca=lab.stranger_ca)
    rejected = said(who="wrong-token")
    assert "rejects these credentials" in rejected and "wrong-token" not in rejected
    assert f"the {role}'s user lacks permission to " in said(who=cluster.token("default"))


def test_a_restart_leaves_the_providers_pods_as_they_were(peer, provider):
    peering = peer()
    peering.run_pod("steady", "echo once")
    before = provider.wait_ready("pod", "steady", peering.remote_namespace)
    keys = (peering.state_dir / "client.pem").read_bytes()
    assert peering.stop() == 0
    peering.start()
    peering.restart(kill=True)
    peering.run_pod("later")  # By now the new process has gone over every pod.
    assert provider.get("pod", "steady", peering.remote_namespace) == before
    assert peering.kubectl("logs", "steady") == "once\n"
    assert (peering.state_dir / "client.pem").read_bytes() == keys
    assert {path.stat().st_mode & 0o777 for path in peering.state_dir.iterdir()} == {0o600}
    assert "WARNING" not in peering.log()


def test_an_enrolled_node_needs_no_admin_for_the_consumer(peer):
    peering = peer()
    peering.flags += ["--kubeconfig", "/missing"]
    peering.restart()
    peering.run_pod("alone", "echo alone")
    assert wait_for(lambda: peering.kubectl("logs", "alone")) == "alone\n"


@pytest.mark.soak
def test_after_enrolment_every_request_is_the_nodes(new_lab):
    with new_lab(audit=True) as lab, Peering(lab) as peering:
        peering.restart()
        peering.run_pod("watched")
        peering.kubectl("exec", "watched", "--", "true")
        events = [
            e for e in lab.consumer.audit_events() if e.get("userAgent", "").startswith("vk/")
        ]
    events.sort(key=lambda event: event["requestReceivedTimestamp"])
    users = [event["user"]["username"] for event in events]
    node = f"system:node:{peering.name}"
    assert set(users[users.index(node) :]) == {node}


def test_a_namespace_with_pods_cannot_be_taken_away(lab, peer):
    peering = peer()
    peering.run_pod("busy")
    peering.stop()
    command = [
        f"{word}=elsewhere" if word == peering.namespace else word for word in peering.command
    ]
    done = lab.run(*command, check=False)
    assert done.returncode == 1 and "has offloaded pods: busy" in done.stderr


def test_given_supervisors_and_a_tls_name_replace_discovery(peer, consumer):
    server = consumer.servers[0]
    if not server.supervisor_port:
        pytest.skip("plain Kubernetes has no tunnel")
    address = f"{consumer.vip}:{server.supervisor_port}"
    peering = peer("--supervisor", address, "--supervisor-tls-name", "kubernetes")
    wait_for(lambda: f"to {address} is up" in peering.log())
    assert f"to {server.ip}:" not in peering.log()
    peering.flags[-1] = "not-its-name"
    peering.restart(wait=False)
    assert wait_for(lambda: "not valid for 'not-its-name'" in peering.log())


@pytest.mark.soak
def test_the_distro_flag_overrides_what_the_cluster_says(peer, consumer):
    peering = peer()
    peering.flags += ["--distro", "kubernetes"]
    peering.restart(wait=False)
    assert wait_for(
        lambda: (
            condition(consumer.get("node", peering.name), "TunnelsReady")["reason"] == "NotNeeded"
        )
    )

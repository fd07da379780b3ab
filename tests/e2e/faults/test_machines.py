"""Faults of a cluster's own machines, which no other test could share a lab with."""

from pathlib import Path

import pytest

from tests.e2e.faults.scene import echoes, open_stream, plant_client_certificate, stored
from tests.lab import Lab, wait_for
from tests.lab.pki import Authority, write_kubeconfig

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def lab(new_lab):
    # As k3s the stand-in checks API clients itself, and knows only the first CA of a bundle.
    with new_lab(distro="rke2", servers=1) as lab:
        yield lab


def restarts(pod):
    return pod["status"]["containerStatuses"][0]["restartCount"]


def test_pods_start_again_after_a_power_cut_at_the_provider_with_the_consumer_away(scene):
    site = scene.start()
    site.finish_busy_job()
    site.wait_for_job("busy")
    with scene.lab.cut(site.machine, scene.consumer):
        scene.provider.node.restart()
        wait_for(lambda: restarts(site.copies()["steady"]))
        assert not restarts(site.pods()["steady"])
    wait_for(lambda: restarts(site.pods()["steady"]))
    site.check()


@pytest.mark.parametrize("role", ["consumer", "provider"])
def test_the_only_server_of_a_cluster_can_be_killed(scene, role):
    site, (server,) = scene.start(), getattr(scene, role).servers
    server.restart()
    with scene.timed(f"the {role}'s only server is back: logs work"):
        site.wait_for_logs()
    site.check()


def test_logs_from_a_frozen_provider_fail_with_the_reason(scene):
    site, (server,) = scene.start(), scene.provider.servers
    logs = "kubectl", "--context=consumer", "-n", site.namespace, "logs", "steady"
    with server.frozen(), scene.timed("the provider frozen: logs fail"):
        failed = scene.lab.run(*logs, check=False)
    assert failed.returncode and "cannot reach the provider" in failed.stderr
    site.check()


def respawn(cluster, part, signers=None):
    """Restart the controllers or the scheduler. `signers` maps old CAs to those that take over."""
    name = f"{cluster.name}-{part}"
    command = Path(f"/proc/{cluster.sandbox.pid(name)}/cmdline").read_text().split("\0")[:-1]
    for old, new in (signers or {}).items():
        command = [
            word.replace(str(old.cert), str(new.cert)).replace(str(old.key), str(new.key))
            if word.startswith("--cluster-signing")
            else word
            for word in command
        ]
    cluster.sandbox.end(name)
    cluster.sandbox.spawn(name, f"{cluster.name}-etcd", *command)


def test_a_new_certificate_that_the_consumer_rejects_does_not_replace_one_that_works(scene):
    consumer, site = scene.consumer, scene.start()
    stranger = Authority.at(consumer.folder / "pki/stranger").create()
    site.stop()
    plant_client_certificate(site, 600)
    old = stored(site, "client")
    respawn(consumer, "controllers", {consumer.client_ca: stranger})
    site.start()
    wait_for(lambda: "rejects a certificate that it has just signed" in site.log())
    assert stored(site, "client") == old
    site.check()
    respawn(consumer, "controllers", {stranger: consumer.client_ca})
    wait_for(lambda: stored(site, "client") != old)
    site.check()


def test_rotated_cas_are_picked_up(scene):
    """The last test here, since the consumer's own node is not told."""
    lab, consumer, site = scene.lab, scene.consumer, scene.start()
    (server,) = consumer.servers
    old = {"serving": consumer.server_ca, "client": consumer.client_ca}
    new = {kind: Authority.at(consumer.folder / f"pki/next-{kind}").create() for kind in old}

    def signed_by_new(kind):
        return stored(site, kind).issuer == new[kind].certificate().subject

    # First both are trusted.
    for kind, authority in old.items():
        authority.cert.write_bytes(authority.cert.read_bytes() + new[kind].cert.read_bytes())
    server.restart()
    site.wait_for_logs()
    stream = open_stream(scene, site)
    with scene.timed("new CAs sign: both certificates are from them"):
        respawn(consumer, "controllers", {old[kind]: new[kind] for kind in old})
        wait_for(lambda: all(map(signed_by_new, old)), timeout=240)
    assert echoes(stream)
    wait_for(lambda: new["serving"].cert.read_text() in (site.state_dir / "ca.crt").read_text())

    # Then the old ones go, and every other party gets new keys.
    for kind, authority in old.items():
        authority.cert.write_bytes(new[kind].cert.read_bytes())
        authority.key.write_bytes(new[kind].key.read_bytes())
    admin = consumer.client_ca.issue("system:admin", ["system:masters"])
    admin.cert.replace(consumer.admin.cert)
    admin.key.replace(consumer.admin.key)
    consumer.write_kubeconfig(consumer.folder / "kubeconfig", "lab:tests")
    write_kubeconfig(server.kubeconfig, {server.name: (server.url, old["serving"], consumer.admin)})
    for name, user in (("controllers", "controller-manager"), ("scheduler", "scheduler")):
        consumer.write_kubeconfig(consumer.folder / f"{name}.kubeconfig", f"system:kube-{user}")
    site.consumer = consumer = Lab.attach(lab.folder).consumer
    consumer.servers[0].restart()
    respawn(consumer, "controllers")
    respawn(consumer, "scheduler")
    site.check()

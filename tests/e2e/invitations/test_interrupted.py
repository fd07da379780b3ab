"""`vk invite`, `vk revoke` and `vk unpeer` are killed again and again, and then finish."""

import pytest

from tests.e2e.invitations.support import ByHelm, Invited
from tests.e2e.peering.support import PEER_SECONDS, refusal
from tests.e2e.volumes.support import Disks
from tests.lab import wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


def finish_despite_kills(lab, command, *milestones, env=None):
    """Kill the command at each milestone, and start it again. The last run must succeed."""
    for reached in (*milestones, lambda: False):
        with lab.popen("vk", *command, env=env) as process:
            wait_for(
                lambda process=process, reached=reached: process.poll() is not None or reached(),
                timeout=PEER_SECONDS,
                interval=0.02,
            )
            process.kill()
            assert process.wait() in (0, -9)
        if process.returncode == 0:
            return


def gone(cluster, kind, name, namespace=None):
    return lambda: not cluster.find(kind, name, namespace)


def test_a_guest_is_invited_unpeers_and_is_revoked(lab, consumer, provider):
    with Invited(lab, "--volumes") as edge:
        admin, guest, account = edge.only("provider"), edge.only("consumer"), f"vk-{edge.guest}"
        flags = [f"--offload={edge.namespace}", f"--image={edge.image}", f"--values={edge.values}"]
        finish_despite_kills(
            lab,
            ["invite", edge.guest, *flags, "--volumes", f"--output={edge.file}"],
            lambda: provider.list("secret", edge.release, labels="owner=helm"),
            lambda: provider.find("serviceaccount", f"{account}-invitation", edge.release),
            env=admin,
        )
        edge.peer()
        disks = Disks(edge)
        (claim,) = disks.fill("data")
        edge.run_pod("hello")

        finish_despite_kills(
            lab,
            ["unpeer", edge.name, "--drain"],
            gone(consumer, "deployment", f"vk-{edge.name}", edge.home),
            gone(provider, "serviceaccount", account, edge.release),
            gone(consumer, "clusterrole", f"vk:{edge.name}"),
            env=guest,
        )
        assert "there is no peering" in refusal(edge.unpeer(check=False))
        assert edge.listed()[edge.guest]["state"] == "Ended"

        finish_despite_kills(
            lab,
            ["revoke", edge.guest],
            gone(provider, "serviceaccount", f"{account}-agent", edge.release),
            lambda: not provider.list("secret", edge.release, labels="owner=helm"),
            lambda: not provider.list("clusterrole", labels=f"vk/peering={edge.guest}"),
            env=admin,
        )
        assert disks.theirs() == {claim}
        (volume,) = [each for each in edge.traces() if each.startswith("consumer")]
        assert "persistentvolume " in volume
        edge.name = edge.guest
        kept = f"namespace {edge.remote_namespace}", f"persistentvolumeclaim {claim}"
        wait_for(lambda: edge.traces() == [f"provider {each}" for each in kept])


def test_a_peering_made_by_helm_alone_is_removed(lab, consumer, provider):
    with ByHelm(lab) as edge:
        there = edge.homes["provider"]
        edge.install("provider")
        edge.install("consumer")
        edge.copy(edge.offered())
        edge.run_pod("hello")
        finish_despite_kills(
            lab,
            ["unpeer", edge.name, *edge.clusters, "--force"],
            gone(provider, "deployment", f"vk-{edge.name}-agent", there),
            lambda: not provider.list("secret", there, labels="owner=helm"),
            lambda: not provider.list("role", there),
            lambda: not consumer.list("secret", edge.home, labels="owner=helm"),
        )
        assert not provider.list("secret", there) and not consumer.list("secret", edge.home)
        consumer.delete("namespace", edge.home)
        provider.delete("namespace", there)
        wait_for(lambda: edge.traces() == [])

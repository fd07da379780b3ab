"""A vk that ran in the provider, with `--run-on provider`, moves to the consumer."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.charted import Charted
from tests.e2e.peering.support import Installed, refusal
from tests.e2e.upgrade.support import (
    EveryFeature,
    Workloads,
    as_released,
    every_feature,
    upgrade_by_vk_peer,
)
from tests.lab import wait_for
from tests.lab.manifests import resource
from tests.lab.pki import write_json

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]


def peer_in_provider(edge, release, *flags):
    with as_released(edge, release):
        supervisor = f"--supervisor={edge.consumer.servers[0].ip}:6443"
        edge.peer("--run-on=provider", "--yes", supervisor, *flags)
    assert edge.provider.find("secret", f"vk-{edge.name}-keys", edge.homes["provider"])


def check_it_has_moved(edge, workloads):
    home = edge.homes["provider"]
    assert not edge.provider.find("secret", f"vk-{edge.name}-keys", home)
    wait_for(lambda: not edge.provider.list("pod", home, labels="app.kubernetes.io/component=node"))
    workloads.check_all_follows()
    workloads.check_rights_were_handed_over()
    workloads.check_it_is_as_a_new_peering()


def test_one_command_moves_it_and_deletes_its_key_there(lab, release):
    with lab.firewall(lab.consumer, lab.provider), Installed(lab, **LIGHT) as edge:
        peer_in_provider(edge, release, *every_feature(edge))
        workloads = EveryFeature(edge)
        said = refusal(edge.peer("--run-on=provider", "--yes", check=False))
        assert "--dial-from provider" in said

        upgrade_by_vk_peer(edge)

        check_it_has_moved(edge, workloads)
        lasting = "type=kubernetes.io/service-account-token"
        wait_for(lambda: not edge.consumer.list("secret", edge.home, fields=lasting))


def test_the_same_command_can_let_the_consumer_dial(lab, release):
    only_there = {"kubernetes.io/hostname": lab.provider.node.name}
    with Installed(lab, nodeSelector=only_there, **LIGHT) as edge:
        peer_in_provider(edge, release)
        workloads = Workloads(edge)

        upgrade_by_vk_peer(edge, "--dial-from=consumer")

        check_it_has_moved(edge, workloads)


def test_the_changelogs_steps_move_it_with_helm_alone(lab, release):
    with lab.firewall(lab.consumer, lab.provider), Charted(lab, 3) as edge:
        keys, join = f"vk-{edge.name}-keys", f"vk-{edge.name}-join"
        values = {"name": edge.name, "offload": [edge.namespace], "consumerId": edge.consumer_id}
        values |= {"server": lab.consumer.servers[0].url, **LIGHT}

        def install(side, chart, **more):
            write_json(edge.values, values | more)
            given = f"--values={edge.values}", f"--set=side={side}", "--create-namespace"
            edge.helm(side, "upgrade", "--install", "link", chart, *given, "--wait")

        def copy_to_provider(secret):
            data = wait_for(lambda: edge.consumer.get("secret", secret, edge.home)["data"])
            edge.provider.apply(resource("v1", "Secret", secret, edge.home, data=data))

        earlier = {"runOn": "provider", "image": release.load_image(lab)}
        for namespace in (edge.home, edge.remote_namespace):
            edge.provider.create_namespace(namespace)
        install("consumer", release.chart, **earlier)
        copy_to_provider(keys)
        install("provider", release.chart, **earlier)
        workloads, shared_key = Workloads(edge), edge.keys()["client.pem"]

        edge.consumer.delete("secret", keys, edge.home)
        for side in ("consumer", "provider"):
            install(side, "charts/vk", dialFrom="provider", image=edge.image)
        edge.provider.delete("secret", keys, edge.home)
        copy_to_provider(join)

        check_it_has_moved(edge, workloads)
        assert edge.keys()["client.pem"] != shared_key

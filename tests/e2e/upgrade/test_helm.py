"""`helm upgrade` of both releases does all that `vk peer` does."""

import json

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import PEER_SECONDS, Installed
from tests.e2e.upgrade.support import EveryFeature, as_released, every_feature, upgrade_by_vk_peer
from tests.install.rendering import CHART
from tests.lab import tools

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]


@pytest.mark.parametrize(
    ("major", "order"),
    [(3, ("provider", "consumer")), (4, ("consumer", "provider"))],
    ids=["helm-3-provider-first", "helm-4-consumer-first"],
)
def test_either_may_come_first_and_a_rollback_to_that_revision_works(lab, release, major, order):
    with Installed(lab, replicas=1, lingerSeconds=0, webhook={"replicas": 1}) as edge:

        def helm(side, *arguments):
            place = f"--kube-context={side}", f"--namespace={edge.homes[side]}"
            return lab.run(str(tools.helm(major)), *place, *arguments, timeout=PEER_SECONDS).stdout

        def upgrade(side, value):
            flags = "--reuse-values", f"--set={value}", "--wait"
            helm(side, "upgrade", edge.name, str(CHART), *flags)

        with as_released(edge, release):
            edge.peer(*every_feature(edge))
        workloads = EveryFeature(edge)

        for side in order:
            upgrade(side, f"image={edge.image}")
            assert "failed" not in workloads.answers()
            workloads.check_nothing_restarted()

        workloads.check_all_follows()
        workloads.check_no_earlier_right_is_left(edge.name, edge.homes["provider"])
        for side in order:
            bindings = getattr(lab, side).list("clusterrolebinding")
            assert not [each for each in bindings if ":handover" in each["metadata"]["name"]]

        for side in order:
            upgrade(side, "nodeLabels.later=yes")
            assert "handover" not in helm(side, "get", "hooks", edge.name)
            helm(side, "rollback", edge.name, "--wait")
        workloads.check_all_follows()
        workloads.check_it_is_as_a_new_peering()
        assert "later" not in edge.consumer.get("node", edge.name)["metadata"]["labels"]


def test_a_rollback_to_the_release_restarts_no_pod(lab, release):
    with Installed(lab, **LIGHT, webhook={"replicas": 1}) as edge:
        with as_released(edge, release):
            edge.peer(*every_feature(edge))
        workloads, places = EveryFeature(edge), {}
        for side, home in edge.homes.items():
            place = f"--kube-context={side}", f"--namespace={home}"
            status = lab.run("helm", *place, "status", edge.name, "--output=json").stdout
            places[place] = str(json.loads(status)["version"])
        upgrade_by_vk_peer(edge)
        workloads.check_no_earlier_right_is_left(edge.name, edge.homes["provider"])

        for place, revision in reversed(places.items()):
            lab.run("helm", *place, "rollback", edge.name, revision, timeout=PEER_SECONDS)
        lab.run(release.command, "peer", edge.name, "--reuse-values", timeout=PEER_SECONDS)

        # The gateways' slices go with the controllers' RoleBindings, and are made again.
        workloads.before = {k: v for k, v in workloads.before.items() if k[0] != "slice"}
        workloads.check_all_follows()

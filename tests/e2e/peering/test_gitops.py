"""The chart as Argo CD uses it: rendered with no cluster, and applied with pruning."""

import pytest

from tests.e2e.peering.charted import Charted, check_every_feature
from tests.e2e.peering.gitops import Application
from tests.lab.pki import write_json

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("major", [3, 4])
def test_syncs_give_every_feature_and_a_later_one_disturbs_nothing(lab, major, namespace):
    with Charted(lab, major) as edge:
        values = edge.every_feature() | {"name": edge.name}
        write_json(edge.values, values)
        applications = [Application(edge, side) for side in ("consumer", "provider")]
        for each in applications:
            each.sync()
        edge.copy_join()
        check_every_feature(edge)

        before = edge.own_pods(), edge.copy_uid("web"), edge.keys()["client.pem"]
        write_json(edge.values, values | {"offload": [edge.namespace, namespace], "place": {}})
        for each in applications:
            each.sync()
        edge.run_pod("added", namespace=namespace)
        assert not edge.consumer.find("mutatingwebhookconfiguration", f"vk-{edge.name}")
        assert (edge.own_pods(), edge.copy_uid("web"), edge.keys()["client.pem"]) == before
        edge.check_streams("web")
        lab.run("vk", "doctor", edge.name, *edge.clusters)

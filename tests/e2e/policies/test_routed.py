"""NetworkPolicies where pods of the two clusters reach each other without a gateway."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import Installed
from tests.e2e.policies import test_enforced
from tests.e2e.policies.scene import Scene

pytestmark = test_enforced.pytestmark


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(policies=True, routed=True) as lab:
        # The lab's nodes would hide a pod's address from the other cluster's policies.
        for near, far in ((lab.consumer, lab.provider), (lab.provider, lab.consumer)):
            rule = f"insert rule inet lab leaving ip daddr {far.pod_ranges[4]} return"
            for node in near.nodes:
                near.sandbox.shell(f"ip netns exec {node.name} nft {rule}")
        yield lab


class TestRouted(test_enforced.Generated):
    blocks = ("0.0.0.0/0",)

    @pytest.fixture(scope="class")
    @classmethod
    def scene(cls, lab):
        with lab.inside(), Installed(lab, "--network", "--routed-pod-network", **LIGHT) as edge:
            scene = Scene(edge)
            edge.peer(f"--expose={scene.namespaces['home']}", offload=scene.offloaded)
            scene.start_pods().find_routes()
            yield scene

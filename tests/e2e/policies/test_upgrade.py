"""A guest of the release, and its provider, come to apply policies that were there all along."""

import json

import pytest

from tests.e2e.invitations.support import Invited
from tests.e2e.policies.scene import DB, PROGRAM, WEB, Scene
from tests.e2e.upgrade.support import as_released
from tests.lab import wait_for
from tests.lab.manifests import condition
from tests.lab.release import Release
from tests.policies.support import policy

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2400)]


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(policies=True) as lab:
        yield lab


@pytest.mark.parametrize("first", ["guest", "provider"])
def test_allowed_traffic_never_stops_and_other_traffic_ends_once_both_have_upgraded(
    lab, tmp_path, first
):
    with Invited(lab, "--network") as edge:
        scene = Scene(edge)
        shop, park = scene.offloaded
        terms = "--network", f"--offload={park}"
        with as_released(edge, Release(tmp_path)):
            edge.invite(*terms)
            edge.peer(f"--expose={scene.namespaces['home']}", offload=scene.offloaded)
        scene.start_pods().find_routes()
        rule = {
            "from": [{"podSelector": {"matchLabels": WEB}}],
            "ports": [{"port": "http", "protocol": "TCP"}],
        }
        policies = [policy("db", shop, podSelector={"matchLabels": DB}, ingress=[rule])]
        scene.set_policies(policies)

        def upgrade_guest():
            edge.as_guest("peer", edge.name, "--reuse-values", f"--image={edge.image}")

        def why_held():
            return condition(scene.consumer.get("pod", "far-new", shop), "vk/Offloaded")

        # One server is selected by the policy, and the other has only the terms' allowance.
        targets = [(scene.routes["far-web", each], "TCP", 8000) for each in ("far-db", "far-park")]
        place = "--namespace", edge.remote_namespace, "exec", "--stdin", "far-web"
        with scene.provider.start_kubectl(
            *place, "--", *PROGRAM, "load", json.dumps(targets)
        ) as load:
            if first == "guest":
                upgrade_guest()
                scene.create("far-new", "shop", DB)
                wait_for(lambda: "must be upgraded" in why_held().get("message", ""))
                scene.create("far-open", "shop", {})
                scene.consumer.wait_ready("pod", "far-open", shop)
                edge.invite(*terms)
            else:
                edge.invite(*terms)
                scene.create("far-new", "shop", DB)
                upgrade_guest()
            scene.consumer.wait_ready("pod", "far-new", shop)
            scene.holds(policies, timeout=90)
            assert json.loads(load.communicate(timeout=60)[0]).keys() == {"far-db", "far-park"}

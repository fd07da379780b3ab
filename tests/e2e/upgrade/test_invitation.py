"""A guest and its provider upgrade at different times."""

import pytest

from tests.e2e.invitations.support import Invited
from tests.e2e.invitations.test_failures import refusing
from tests.e2e.peering.support import refusal
from tests.e2e.upgrade.support import EveryFeature, Workloads, as_released, every_feature
from tests.e2e.volumes.support import Disks, claim, using
from tests.lab import wait_for
from tests.lab.manifests import pod, resource

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]
TERMS = ("--network", "--volumes", "--quota=requests.cpu=4")
CONFIG_MAPS = 260  # More than the default allows.


@pytest.mark.parametrize("order", [("provider", "guest"), ("guest", "provider")], ids="-".join)
def test_either_may_come_first_and_all_works_in_between(lab, release, order):
    with Invited(lab) as edge:
        with as_released(edge, release):
            edge.invite(*TERMS)
            edge.peer(*every_feature(edge))
        workloads = EveryFeature(edge)

        for side in order:
            if side == "provider":
                edge.invite(*TERMS)
            else:
                edge.as_guest("peer", edge.name, "--reuse-values", f"--image={edge.image}")
            workloads.check_all_follows()

        workloads.check_no_earlier_right_is_left(edge.guest, edge.release)
        workloads.check_it_is_as_a_new_peering()
        quota = edge.provider.get("resourcequota", f"vk-{edge.guest}", edge.remote_namespace)
        assert quota["spec"]["hard"]["requests.cpu"] == "4"


def test_an_upgrade_that_fails_leaves_the_guest_working_and_can_be_run_again(lab, release):
    with Invited(lab) as edge:
        with as_released(edge, release):
            edge.invite("--quota=requests.cpu=4")
            edge.peer()
        workloads = Workloads(edge)

        not_the_agent = "!request.userInfo.username.endsWith('-agent')"
        with refusing(edge, "resourcequotas", "UPDATE", not_the_agent):
            said = refusal(edge.invite("--quota=requests.cpu=4", check=False))
        assert "not today" in said and "Not all could be put back" not in said
        workloads.check_all_follows()

        edge.invite("--quota=requests.cpu=4")
        workloads.check_all_follows()
        workloads.check_no_right_lapsed()


def test_a_file_of_the_release_can_be_accepted(lab, release):
    with Invited(lab) as edge:
        with as_released(edge, release):
            edge.invite()
        edge.peer()
        edge.run_pod("hello", "echo hello")
        edge.check_streams("hello")


def test_a_guest_keeps_its_shared_claims_and_is_limited_above_what_it_uses(lab, provider, release):
    """In the release, guests had no default limits."""
    with Invited(lab, "--volumes") as edge, Invited(lab) as waiting:
        there, disks = edge.remote_namespace, Disks(edge)
        with as_released(edge, release), as_released(waiting, release):
            edge.invite("--volumes")
            edge.peer()
            waiting.invite()
        waiting.peer("--dry-run")

        (recovered,) = disks.fill("recovered")
        provider.patch("pvc", recovered, {"metadata": {"labels": {"vk/shared": "true"}}}, there)
        for name in ("written", "unused"):
            provider.create(claim(name, metadata={"labels": {"vk/shared": "true"}}), there)
        disks.ask("writer", metadata={"annotations": {"vk/remote-claim": "written"}})
        edge.consumer.wait_ready("pod", "writer", edge.namespace)
        tolerant = {"annotations": {"vk/tolerations": "gpu"}}
        edge.run_pod("tolerant", metadata=tolerant)
        for number in range(CONFIG_MAPS):
            provider.create(resource("v1", "ConfigMap", f"c{number}"), there)
        copies = [edge.copy_uid(name) for name in ("writer", "tolerant")]

        def shared():
            found = provider.list("pvc", there, labels="vk/shared")
            return {e["metadata"]["name"]: e["metadata"]["labels"]["vk/shared"] for e in found}

        said = edge.invite("--volumes").stderr
        assert shared() == {recovered: "read-write", "written": "read-write", "unused": "true"}
        assert f"{there}/written vk/shared=read-write" in said and f"{there}/{recovered}" in said
        assert f"{there}/unused is read-only from now on" in said
        assert "add     --quota=count/pods=500" in said
        assert f"{there}/tolerant would need --allow toleration=gpu" in said
        quota = provider.get("resourcequota", f"vk-{edge.guest}", there)["status"]
        hard, used = (int(quota[each]["count/configmaps"]) for each in ("hard", "used"))
        assert hard > used > CONFIG_MAPS and f"count/configmaps={hard} in {there}" in said

        # All that the earlier vk writes for ordinary work is still admitted.
        web = {"app": "web"}
        budget = {"selector": {"matchLabels": web}, "maxUnavailable": 1}
        edge.consumer.apply(
            resource("v1", "Service", "web", spec={"selector": web, "ports": [{"port": 80}]}),
            resource("policy/v1", "PodDisruptionBudget", "web", spec=budget),
            claim("new", edge.name),
            pod("web", metadata={"labels": web}, runtimeClassName=edge.name, **using("new")),
            pod("once", "true", idle=False, runtimeClassName=edge.name),
            namespace=edge.namespace,
        )
        edge.consumer.wait_ready("pod", "web", edge.namespace)
        edge.consumer.wait_phase("once", "Succeeded", edge.namespace)
        wait_for(
            lambda: provider.get("service", "web", there) and provider.get("pdb", "web", there)
        )
        assert [edge.copy_uid(name) for name in ("writer", "tolerant")] == copies

        provider.patch("pvc", "written", {"metadata": {"labels": {"vk/shared": "true"}}}, there)
        assert "changes no option" in edge.invite("--volumes").stderr
        assert shared()["written"] == "true"
        waiting.invite()
        waiting.peer()

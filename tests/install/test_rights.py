"""Every copy of vk's rights equals the declaration in vk/install/grants.py."""

import pytest

from tests.install.rendering import essence, render
from vk.install import grants
from vk.node.objects import runtime_class


@pytest.mark.parametrize("autonomy", [False, True])
@pytest.mark.parametrize("approve", [False, True])
def test_the_consumers_release_grants_exactly_what_vk_run_grants_itself(autonomy, approve):
    given = {"runOn": "provider", "enrol": {"enabled": False}}
    rendered = render(**given, autonomy=autonomy, approveServing=approve)
    wanted = grants.consumer_grants(
        "edge", ["default", "ci"], autonomy=autonomy, approve_serving=approve
    )
    assert essence(rendered) == essence([runtime_class("edge"), *wanted])


def test_the_providers_release_grants_exactly_what_vk_run_asks_for():
    roles = render("Role", "ClusterRole", side="provider")
    assert {role["metadata"].get("namespace"): role["rules"] for role in roles} == {
        None: grants.PROVIDER_CLUSTER_RULES,
        "default-edge": grants.PROVIDER_NAMESPACE_RULES,
        "builds": grants.PROVIDER_NAMESPACE_RULES,
    }

"""After `vk revoke` nothing of the guest runs or remains, whatever state its namespaces were in."""

import pytest

from tests.e2e.invitations.support import Invited
from tests.lab import unique, wait_for
from tests.lab.manifests import pod, resource

pytestmark = pytest.mark.timeout(900)
RIGHTS_AND_POLICIES = (
    *("role", "rolebinding", "clusterrole", "clusterrolebinding", "serviceaccount"),
    *("resourcequota", "limitrange", "networkpolicy"),
    *("validatingadmissionpolicy", "validatingadmissionpolicybinding"),
)
HELD = {"finalizers": ["example.com/never"]}


def remains(edge):
    return [
        f"{kind} {each['metadata']['name']}"
        for kind in RIGHTS_AND_POLICIES
        for each in edge.provider.list(kind, labels=f"vk/peering={edge.guest}")
    ]


def test_pods_stop_and_rights_go_from_namespaces_in_every_state(lab, provider, request):
    with Invited(lab) as edge:
        states = {name: unique(name) for name in ("existing", "relabelled", "ending", "missing")}
        existing, relabelled, ending, missing = states.values()
        for name in (existing, relabelled):
            request.addfinalizer(lambda name=name: provider.delete("namespace", name))
        provider.create_namespace(existing)
        level = {"pod-security.kubernetes.io/enforce": "baseline"}
        provider.patch("namespace", existing, {"metadata": {"labels": level}})
        edge.invite("--volumes", *(f"--offload={ns}={remote}" for ns, remote in states.items()))

        # The admin makes these, as a guest could before it had today's limits.
        own, like_vk = edge.remote_namespace, {"app.kubernetes.io/name": "vk"}
        provider.create(pod("providers"), existing)
        provider.create(pod("marked", metadata={"labels": edge.labels | like_vk}), existing)
        for name in (own, relabelled, ending):
            stubborn = pod("bare", metadata=HELD, terminationGracePeriodSeconds=10**7)
            wait_for(lambda name=name, stubborn=stubborn: provider.create(stubborn, name))
        service = resource("v1", "Service", "bare", spec={"ports": [{"port": 80}]})
        provider.create(service | {"metadata": {"name": "bare", **HELD}}, own)
        for name in (own, relabelled, ending):
            provider.wait_ready("pod", "bare", name)
        unlabelled = dict.fromkeys((*edge.labels, "vk/created"))
        provider.patch("namespace", relabelled, {"metadata": {"labels": unlabelled}})
        for name in (ending, missing, edge.release):
            provider.delete("namespace", name)
        provider.wait_gone("namespace", edge.release)

        assert f"{existing}/providers" in edge.as_admin("revoke", edge.guest, "--force").stdout
        pods = [e for name in (own, *states.values()) for e in provider.list("pod", name)]
        assert [(e["metadata"]["name"], e["status"]["phase"]) for e in pods] == [
            ("providers", "Running")
        ]
        assert remains(edge) == []
        for name in (own, ending):
            provider.wait_gone("namespace", name)

        def is_unlisted():  # The agent may have made `missing` again, which then takes a while too.
            entry = edge.listed().get(edge.guest)
            assert not entry, entry
            return True

        wait_for(is_unlisted)


@pytest.mark.soak
def test_a_guest_with_no_namespace_left_can_still_be_revoked(lab, provider):
    with Invited(lab) as edge:
        edge.invite()
        for name in (edge.remote_namespace, edge.release):
            provider.delete("namespace", name)
        for name in (edge.remote_namespace, edge.release):
            provider.wait_gone("namespace", name)
        assert remains(edge) and edge.listed()[edge.guest]["state"] == "Ended"
        edge.as_admin("revoke", edge.guest)
        assert remains(edge) == []

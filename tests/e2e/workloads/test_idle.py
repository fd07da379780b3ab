"""A namespace with no pods is not watched, and still nothing is left behind in it."""

import pytest

from tests.e2e.workloads.support import Side, secret, sides_of
from tests.lab import wait_for
from tests.lab.manifests import resource


def watches(provider):
    """Of Secrets in single namespaces, which vk has one of for each namespace in use."""
    lines = provider.request("GET", "/metrics").splitlines()
    wanted = ("apiserver_longrunning_requests{", 'resource="secrets"', 'scope="namespace"')
    return sum(float(line.split()[-1]) for line in lines if all(each in line for each in wanted))


@pytest.mark.soak
def test_idle_namespaces_are_not_watched_and_still_follow(lab, peer, provider, namespace):
    before = watches(provider)
    peering = peer("--offload", namespace)
    virtual, remote = sides_of(peering)
    idle, idle_remote = Side(lab.consumer, namespace), Side(provider, f"{namespace}-{peering.name}")
    for side in (virtual, idle):
        side.apply(resource("v1", "Service", "web", spec={"ports": [{"port": 80}]}))
    virtual.apply(secret("key", key="1"))
    virtual.start(
        "once", "true", idle=False, container={"envFrom": [{"secretRef": {"name": "key"}}]}
    )
    virtual.phase("once", "Succeeded")
    address = remote.get("web", "service")["spec"]["clusterIP"]

    wait_for(lambda: "finalizers" not in remote.get("once")["metadata"])
    peering.stop()
    virtual.delete("once")
    remote.delete("once")
    remote.gone("once")
    peering.start()
    remote.gone("key", "secret")
    wait_for(lambda: watches(provider) <= before)
    assert remote.get("web", "service")["spec"]["clusterIP"] == address
    assert not idle_remote.find("web", "service")

    virtual.delete("web", "service")
    remote.gone("web", "service")

"""The released gateways' slices, of which some get other names, under steady requests."""

from collections import Counter

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.network.ingress import NUMERIC
from tests.e2e.network.scene import HTTP, service, web_pod
from tests.e2e.peering.support import Installed, names
from tests.e2e.upgrade.support import as_released, upgrade_by_vk_peer
from tests.lab import ingress_nginx, pod, wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

SERVICES = {"plain": [HTTP], "numeric": NUMERIC, "long".ljust(63, "g"): [HTTP]}
REQUESTS = f"""
trap 'exit 0' TERM
while sleep 0.1; do
    for name in {" ".join(SERVICES)}; do timeout 10 wget -qO- $name 2>&1 || echo failed; done
done
"""


def test_no_request_fails_while_the_slices_get_their_new_form(lab, release):
    with Installed(lab, **LIGHT) as edge:
        with as_released(edge, release):
            edge.peer("--network")
        consumer, here, servers = edge.consumer, edge.namespace, {"a", "b"}
        consumer.apply(
            *(web_pod(name, {"app": "web"}, runtimeClassName=edge.name) for name in servers),
            *(service(name, {"app": "web"}, *ports) for name, ports in SERVICES.items()),
            pod("client", REQUESTS, idle=False),
            namespace=here,
        )

        def answers():
            return consumer.kubectl("--namespace", here, "logs", "client").splitlines()

        def ingress_nginx_has_each_pod_once():
            slices = consumer.list("endpointslice", here)
            found = (consumer.get("service", name, here) for name in SERVICES)
            return all(len(ingress_nginx.upstreams(each, "http", slices)) == 2 for each in found)

        before = len(wait_for(lambda: set((seen := answers())[-30:]) == servers and seen))
        old = names(consumer.list("endpointslice", here))
        upgrade_by_vk_peer(edge, *edge.clusters)
        wait_for(ingress_nginx_has_each_pod_once)
        # Those of `numeric` and of the long name.
        wait_for(lambda: len(old - names(consumer.list("endpointslice", here))) == 4)
        after = len(answers())
        seen = wait_for(lambda: len(seen := answers()) > after + 30 and Counter(seen[before:]))
        print(f"{seen.total()} requests during the upgrade")
        assert seen.keys() == servers, seen

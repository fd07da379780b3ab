"""Each kind of consumer, of which the provider reaches one address and one port."""

import asyncio
from contextlib import ExitStack

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.private import credentials
from tests.e2e.private.support import all_features, check_features, private, reaches
from tests.lab import wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2400)]  # metrics-server may need building.


@pytest.mark.parametrize(("distro", "servers"), [("k3s", 1), ("rke2", 3), ("kubernetes", 1)])
def test_everything_works_through_one_address(new_lab, tmp_path, distro, servers):
    with new_lab(distro=distro, servers=servers) as lab, ExitStack() as stack:
        consumer = lab.consumer
        lab.provider.start_metrics_server()
        consumer.start_metrics_server()
        for server in consumer.servers:
            stack.enter_context(lab.cut(lab.provider, server.host))
        stack.enter_context(lab.firewall(lab.provider, consumer, port=9345))
        edge = stack.enter_context(private(lab, **LIGHT))
        edge.peer(*all_features(edge), f"--server=https://{consumer.vip}:6443")

        check_features(edge, tmp_path)
        for server in consumer.servers:
            assert server.kubectl("logs", "-n", edge.namespace, "far") == "hello\n"
        wait_for(lambda: edge.kubectl("top", "pod", "far", "--no-headers").startswith("far"))
        wait_for(lambda: consumer.kubectl("top", "node", edge.name))
        if servers > 1:  # The address moves to another server.
            consumer.servers[0].kill()
            try:
                logs = "logs", "-n", edge.namespace, "far"
                wait_for(lambda: consumer.servers[1].kubectl(*logs) == "hello\n")
            finally:
                consumer.servers[0].start()
            wait_for(lambda: reaches(edge, "near", "far"))
        credentials.check_no_lasting_token_can_be_made(edge)
        asyncio.run(credentials.check_link(edge))

"""Other kinds of consumer, of which the provider reaches one address and one port."""

from contextlib import ExitStack

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.private.support import all_features, check_features, private, reaches
from tests.lab import wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.mark.parametrize(("distro", "servers"), [("rke2", 3), ("kubernetes", 1)])
def test_everything_works_through_one_address(new_lab, tmp_path, distro, servers):
    with new_lab(distro=distro, servers=servers) as lab, ExitStack() as stack:
        consumer = lab.consumer
        for server in consumer.servers:
            stack.enter_context(lab.cut(lab.provider, server.host))
        stack.enter_context(lab.firewall(lab.provider, consumer, port=9345))
        edge = stack.enter_context(private(lab, **LIGHT))
        edge.peer(*all_features(edge), f"--server=https://{consumer.vip}:6443")

        check_features(edge, tmp_path)
        for server in consumer.servers:
            assert server.kubectl("logs", "-n", edge.namespace, "far") == "hello\n"
        if servers > 1:  # The address moves to another server.
            consumer.servers[0].kill()
            try:
                logs = "logs", "-n", edge.namespace, "far"
                wait_for(lambda: consumer.servers[1].kubectl(*logs) == "hello\n")
            finally:
                consumer.servers[0].start()
            wait_for(lambda: reaches(edge, "near", "far"))


@pytest.mark.timeout(2400)  # metrics-server may have to be built first.
def test_top_shows_an_offloaded_pod(new_lab):
    with new_lab() as lab, private(lab, **LIGHT) as edge:
        lab.provider.start_metrics_server()
        lab.consumer.start_metrics_server()
        edge.peer("--dial-from=provider")
        edge.run_pod("busy", "while :; do sleep 0.05; done &")
        top = wait_for(lambda: edge.kubectl("top", "pod", "--no-headers"), timeout=150)
        assert top.startswith("busy")

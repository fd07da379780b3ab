from contextlib import contextmanager

import pytest

from tests.e2e.peering.support import Reused

LOG_LINES = 40


@pytest.fixture(scope="module")
def reused(new_scene):
    """Each file has a fixture `new_scene`, which gives a function that makes its Scene."""

    @contextmanager
    def started():
        with new_scene() as scene:
            yield scene.start()

    with Reused(started) as reused:
        yield reused


@pytest.fixture
def net(reused):
    return reused.get()


@pytest.fixture(params=["near", "far"])
def client(request):
    """The pod that opens the connection: one in the consumer, or one in the provider."""
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (net := item.funcargs.get("net")):
        for side, home in net.homes.items():
            selector = f"--selector=vk/gateway={net.name}"
            logs = getattr(net, side).try_kubectl(
                "logs", f"--namespace={home}", selector, "--prefix", f"--tail={LOG_LINES}"
            )
            report.sections.append((f"the {side}'s gateways", logs.stdout + logs.stderr))
    return report

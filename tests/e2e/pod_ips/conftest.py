import pytest

from tests.e2e.network.conftest import LOG_LINES, client, net, reused

__all__ = ["client", "net", "reused"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (scene := item.funcargs.get("net")):
        for side, home in scene.homes.items():
            selector = "--selector=app.kubernetes.io/component in (gateway,router)"
            logs = getattr(scene, side).try_kubectl(
                "logs", f"--namespace={home}", selector, "--prefix", f"--tail={LOG_LINES}"
            )
            report.sections.append((f"the {side}'s gateways and routers", logs.stdout))
    return report

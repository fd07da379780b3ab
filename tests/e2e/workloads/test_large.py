"""Large Secrets cost vk little memory, at a start and while it polls."""

import base64
from pathlib import Path

import pytest

from tests.e2e.workloads.support import mounted, sides_of
from tests.lab import wait_for
from tests.lab.manifests import resource

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

SECRETS = 250  # Of 1 MB each.


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(audit=True) as lab:
        yield lab


def peak_mib(peering):
    lines = Path(f"/proc/{peering.process.pid}/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith("VmHWM")).split()[1]) >> 10


def test_many_large_secrets_fit_the_charts_limit_through_a_restart(peer, consumer):
    virtual, remote = sides_of(peering := peer())
    data = base64.b64encode(bytes(1_000_000)).decode()
    names = [f"large-{number}" for number in range(SECRETS)]
    for name in names:
        consumer.create(resource("v1", "Secret", name, virtual.namespace, data={name: data}))
    volume = {"projected": {"sources": [{"secret": {"name": name}} for name in names]}}
    nowhere = {"annotations": {"vk/node-selector": "no=where"}}  # To spare the lab's kubelet.
    virtual.start("large", metadata=nowhere, **mounted(v=volume))
    wait_for(lambda: remote.get("large"), timeout=600)
    assert remote.get(names[-1], "secret")["data"] == {names[-1]: data}
    peaks = [peak_mib(peering)]

    peering.restart()
    virtual.start("small")
    virtual.ready("small")

    def polls():
        return sum(names[-1] in event["requestURI"] for event in consumer.audit_events())

    before = polls()
    wait_for(lambda: polls() >= before + 3, timeout=300, interval=5)
    print("peak MiB:", peaks := [*peaks, peak_mib(peering)])
    assert max(peaks) < 300

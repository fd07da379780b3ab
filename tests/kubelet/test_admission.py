from contextlib import ExitStack
from unittest.mock import Mock

import h11
import pytest

import tunnel
from tunnel.limits import MIB
from vk.kubelet import routes
from vk.kubelet.admission import Admission
from vk.kubelet.routes import Refusal

UPLOAD = "/exec/busy/pod/main?input=1"


@pytest.fixture
def budget(monkeypatch):
    monkeypatch.setattr(tunnel.budget, "STALLED_AFTER", -1)
    return tunnel.Budget(10 * MIB)


@pytest.fixture
async def admit(budget):
    admission = Admission(5, budget)

    def admit(target):
        request = h11.Request(method="GET", target=target, headers=[("Host", "node")])
        call = routes.parse(request.method, request.target).pod_call()
        return stack.enter_context(admission.admit(call, request, Mock()))

    with ExitStack() as stack:
        yield admit
    assert budget.used == 0


async def test_idle_streams_are_admitted_up_to_their_limit(admit):
    for _ in range(5):
        admit(UPLOAD)
    with pytest.raises(Refusal, match="limit of 5 streams"):
        admit(UPLOAD)


async def test_stalled_streams_keep_out_only_their_like_and_only_when_memory_is_short(
    admit, budget
):
    budget.update(admit(UPLOAD), 4 * MIB)
    second = admit(UPLOAD)
    budget.update(second, 2 * MIB)
    for target in (UPLOAD, "/portForward/busy/other"):
        with pytest.raises(Refusal, match="2 like this one in the namespace busy") as raised:
            admit(target)
        assert raised.value.status == 429
    admit("/containerLogs/busy/pod/main")
    admit("/exec/quiet/pod/main?input=1")
    budget.update(second, 0)
    admit(UPLOAD)


async def test_a_long_command_line_counts(admit):
    admit(f"{UPLOAD}&command={'x' * MIB}")
    with pytest.raises(Refusal, match="short of memory"):
        admit(UPLOAD)


async def test_past_the_budget_both_connections_of_the_worst_stream_are_cut(admit, budget):
    large, small = admit(UPLOAD), admit(UPLOAD)
    large.provider = Mock()
    budget.update(large, 9 * MIB)
    budget.update(small, 2 * MIB)
    assert large.client.transport.abort.called and large.provider.transport.abort.called
    assert not small.client.transport.abort.called

from contextlib import ExitStack, closing

import pytest

from tests.e2e.streams.calls import Kubelet


@pytest.fixture
def kubelet(peering):
    """`kubelet(pair)` connects with that client certificate or none, by default to vk's port."""
    with ExitStack() as stack:
        yield lambda pair=None, address=("127.0.0.1", peering.port): stack.enter_context(
            closing(Kubelet(peering, pair, address))
        )


@pytest.fixture
def admin(consumer):
    return consumer.client_ca.issue("someone", ["system:masters"])

import pytest

from tests.e2e.workloads.support import Side, sides_of
from tests.lab import unique


@pytest.fixture(scope="module")
def virtual(peering):
    return sides_of(peering)[0]


@pytest.fixture(scope="module")
def remote(peering):
    """Where the copies are."""
    return sides_of(peering)[1]


@pytest.fixture(scope="module")
def real(lab):
    name = lab.consumer.create_namespace(unique("real"))
    yield Side(lab.consumer, name)
    lab.consumer.delete("namespace", name)


@pytest.fixture(params=["real", "virtual"])
def side(request, real, virtual):
    """A test that takes this must pass alike on both nodes."""
    return real if request.param == "real" else virtual

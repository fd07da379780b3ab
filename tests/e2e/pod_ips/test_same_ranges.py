"""--pod-ips in the shared lab, where both clusters use the same address ranges."""

import pytest

from tests.e2e.network import services
from tests.e2e.pod_ips import harm, reach
from tests.e2e.pod_ips.scene import Scene

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def new_scene(lab):
    return lambda: Scene(lab)


class TestReach(reach.Reach, reach.Protocols, reach.Guards):
    pass


@pytest.mark.soak
class TestServices(services.Endpoints):
    pass


@pytest.mark.soak
class TestChanges(reach.Changes, harm.Faults):
    pass


class TestKilling(harm.Killing):
    pass


@pytest.mark.soak
class TestSwitching(harm.Switching):
    pass

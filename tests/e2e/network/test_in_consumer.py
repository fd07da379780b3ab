"""vk in the consumer, in the shared lab, where both clusters use the same address ranges."""

import pytest

from tests.e2e.network import (
    changes,
    details,
    faults,
    guards,
    ingress,
    names,
    protocols,
    services,
    tenants,
)
from tests.e2e.network.scene import Scene

pytestmark = pytest.mark.timeout(900)  # The first may have to build the images.


@pytest.fixture(scope="module")
def new_scene(lab):
    return lambda: Scene(lab)


class TestServices(services.Reach, services.Endpoints, services.NoRoutes):
    pass


class TestIngress(ingress.Controllers):
    pass


@pytest.mark.soak
class TestIngressUnderLoad(ingress.UnderLoad):
    pass


class TestDetails(details.LikeAService, details.FirstConnection):
    pass


class TestNames(names.Names, names.Resolvers):
    pass


class TestProtocols(protocols.Protocols, protocols.Applications):
    pass


class TestGuards(guards.Strangers, guards.Policies):
    pass


class TestTenants(tenants.OddObjects, tenants.Nameserver):
    pass


class TestChanges(changes.Namespaces, changes.Credentials):
    pass


@pytest.mark.soak
class TestSlowChanges(changes.Healing):
    pass


class TestFaults(faults.Health, faults.Faults):
    pass


@pytest.mark.soak
class TestSlowFaults(faults.SlowFaults, guards.Rotation, tenants.SlowNameserver):
    pass


class TestEnding(faults.Ending):
    pass

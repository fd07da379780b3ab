"""Two real Kubernetes clusters in network namespaces. See docs/lab.md."""

from tests.lab.api import Api, ApiError, CommandFailed
from tests.lab.lab import Lab
from tests.lab.manifests import pod, unique
from tests.lab.options import DISTROS, LabError, Options
from tests.lab.peering import Peering
from tests.lab.waiting import holds, wait_for

__all__ = [
    "DISTROS",
    "Api",
    "ApiError",
    "CommandFailed",
    "Lab",
    "LabError",
    "Options",
    "Peering",
    "holds",
    "pod",
    "unique",
    "wait_for",
]

"""Services and names across the clusters, as a user sees them.

Installing a peering is slow, so each `test_` file installs one and runs on it the classes of tests
that the other modules hold.
"""

import pytest

_MODULES = (
    "changes",
    "details",
    "faults",
    "guards",
    "ingress",
    "names",
    "protocols",
    "services",
    "tenants",
)

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in _MODULES))

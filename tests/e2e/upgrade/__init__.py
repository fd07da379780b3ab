"""Upgrading a peering that an earlier vk made, while it has pods.

The tests check that nothing restarts, that changes still reach the provider, that no right lapses
in between, and that no earlier right or token is left. tests/lab/release.py names the commits.
"""

import pytest

pytest.register_assert_rewrite(f"{__name__}.support")

"""Upgrading a peering that an earlier vk made, while it has pods."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.support")

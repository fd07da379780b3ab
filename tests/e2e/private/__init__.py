import pytest

pytest.register_assert_rewrite(f"{__name__}.credentials", f"{__name__}.support")

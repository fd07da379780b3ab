from tests.tunnel.conftest import leaves_nothing, pytest_asyncio_loop_factories

__all__ = ["leaves_nothing", "pytest_asyncio_loop_factories"]

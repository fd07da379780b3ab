import pytest

from tests.lab.release import FIRST_COMMIT, Release


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("first"), FIRST_COMMIT)

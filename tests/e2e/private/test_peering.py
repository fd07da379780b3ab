"""Every feature with a private provider, and what the provider's credentials are worth."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.private import credentials
from tests.e2e.private.support import all_features, check_features, private
from tests.lab import wait_for

pytestmark = pytest.mark.timeout(900)  # It may have to build the image.


def test_vk_peer_finds_the_direction_and_everything_works_on_narrow_credentials(lab, tmp_path):
    with private(lab, **LIGHT) as edge:
        done = edge.peer(*all_features(edge))
        assert "--dial-from provider" in done.stdout + done.stderr

        check_features(edge, tmp_path)
        credentials.check_credentials(edge)

        edge.unpeer("--force", "--delete-volumes")
        wait_for(lambda: edge.traces() == [], "the last namespace to go")

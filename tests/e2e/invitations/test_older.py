"""Today's guest of a provider that has no agent, and gives lasting tokens."""

import pytest

from tests.e2e.invitations.support import Invited, refusal_of
from tests.e2e.peering.support import refusal
from tests.lab import unique, wait_for
from tests.lab.release import Release
from vk.kube import tokens

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]


def test_a_lasting_token_serves_until_the_provider_upgrades_and_is_then_deleted(lab, tmp_path):
    release = Release(tmp_path)
    with Invited(lab) as edge:
        edge.program = release.command
        edge.invite()
        edge.program = "vk"
        assert edge.listed()[edge.guest]["state"] == "Open"
        edge.peer()
        edge.run_pod("hello", "echo hello")
        assert "used already" in refusal(edge.peer(name=unique("second"), check=False))
        assert not tokens.claims(edge.its_token()).expires
        lasting, copy = edge.with_its_token(), edge.copy_uid("hello")

        assert "needs no new file" in edge.invite().stdout
        wait_for(lambda: tokens.claims(edge.its_token()).expires)
        listed = edge.listed()[edge.guest]
        assert (listed["state"], listed["node"]) == ("Accepted", edge.name)
        wait_for(
            lambda: "Unauthorized" in refusal_of(lasting.request, "GET", "/version"), timeout=180
        )
        edge.check_streams("hello")
        assert edge.copy_uid("hello") == copy
        edge.unpeer("--force")
        assert edge.listed()[edge.guest]["state"] == "Ended"

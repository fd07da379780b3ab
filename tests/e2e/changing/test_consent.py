"""The consumer's admin, and never an invitation, chooses the namespaces that are offloaded."""

import pytest

from tests.e2e.changing.support import on_terminal
from tests.e2e.invitations.support import Invited

pytestmark = pytest.mark.soak


def test_a_script_must_name_them_a_person_is_asked_and_a_later_file_adds_none(lab):
    with Invited(lab) as guest:
        given = [f"--invitation={guest.file}", f"--image={guest.image}", f"--values={guest.values}"]
        accept = ["peer", guest.name, *given]
        guest.invite()
        for flags in ([], ["--yes"]):
            refused = guest.as_guest(*accept, *flags, check=False)
            assert refused.returncode and "Name each with --offload" in refused.stderr
        assert on_terminal(lab, "vk", *accept, "--yes", answer="y")[0] != 0
        status, shown = on_terminal(lab, "vk", *accept, answer="n")
        assert status != 0 and f"  {guest.namespace}\r\n" in shown
        assert guest.listed()[guest.guest]["state"] == "Open"
        assert on_terminal(lab, "vk", *accept, answer="y")[0] == 0

        guest.invite("--offload=kube-system", "--reissue")
        said = guest.as_guest(*accept)
        assert guest.namespace in said.stdout and "kube-system" not in said.stdout + said.stderr

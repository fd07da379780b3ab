"""An invitation's file and terms, and what the provider's chart makes for a guest."""

import dataclasses
import json
import stat
from functools import partial

import pytest
from msgspec.structs import replace

from tests.install.rendering import render
from vk.copies.stopping import grace_within
from vk.errors import VkError
from vk.install import guest, handout, invitation, revoke
from vk.install.invitation import Invitation, Terms
from vk.peering.config import Options
from vk.peering.names import FINALIZER, Peering, guest_id

TOKEN = "secret.token.text"
SERVER = "https://192.0.2.1:6443"
MADE = Invitation("acme", "2030-01-01T00:00:00Z", SERVER, "PEM\n", None, TOKEN, "secret.status")
to_text = partial(handout.to_text, invitation.KIND)
writing = partial(handout.writing, invitation.KIND, flag="--output")
TEXT = to_text(MADE)
TERMS = Terms({"ci": "ci-acme"}, network=True, volumes=False)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "acme.json"


def test_the_stored_names_and_format_stay():
    assert guest_id("acme") == "fbace438-f339-564b-b069-c1310bc31992"
    assert json.loads(TEXT) == {
        "kind": "VkInvitation",
        "format": 2,
        "guest": "acme",
        "expires": "2030-01-01T00:00:00Z",
        "server": "https://192.0.2.1:6443",
        "ca": "PEM\n",
        "tlsName": None,
        "token": TOKEN,
        "statusToken": "secret.status",
        "checksum": "2b10b7262f622e62",
    }


def test_a_guests_labels_in_the_provider_do_not_depend_on_its_own_names():
    labels = Peering("cloud", "consumer-1", {}, guest="acme").labels
    assert labels == {"vk/peering": "acme", "vk/consumer": guest_id("acme")}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), sort_keys=True).encode(),
    ],
    ids=["clean", "windows", "utf-16", "reformatted"],
)
def test_a_file_as_people_pass_it_on_reads_the_same(file, data):
    file.write_bytes(data)
    assert invitation.read(file) == MADE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is damaged"),
        (TEXT[:-20], "is damaged: it is cut short"),
        (TEXT.replace("token.text", "token.next"), "is damaged"),
        (TEXT.replace("2030", "2040"), "is damaged: it differs from what `vk invite` wrote"),
        ("[" * 100_000, "is damaged"),
        ('{"kind": "Config"}', "not an invitation"),
        (" " * (2 << 20), "over 1 MiB"),
        (to_text(replace(MADE, guest="../x")), "not a valid guest name"),
        (to_text(replace(MADE, expires="soon")), "is damaged"),
        (to_text(replace(MADE, token=7)), "is damaged"),
        (to_text(replace(MADE, token="secret\r\nHost: x")), "is damaged"),
        (to_text(replace(MADE, token="secret" * 9999)), "is damaged"),
        (to_text(replace(MADE, status_token="secret\n")), "is damaged"),
        (handout.to_text(dataclasses.replace(invitation.KIND, formats=(3,)), MADE), "a newer vk"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_refused_without_showing_its_token(file, text, message):
    file.write_text(text)
    with pytest.raises(VkError, match=message) as raised:
        invitation.read(file)
    assert "secret" not in str(raised.value)


def test_the_file_is_private_and_replaces_nothing_but_an_invitation(file):
    file.write_text(TEXT)
    file.chmod(0o644)
    with writing(file) as write:
        write(replace(MADE, guest="other"))
    assert (invitation.read(file).guest, stat.S_IMODE(file.stat().st_mode)) == ("other", 0o600)
    file.write_text("kind: Config")
    for path, message in ((file, "is not an invitation"), (file / "below", "cannot write")):
        with pytest.raises(VkError, match=message), writing(path):
            pytest.fail("the provider would have been changed")
    assert (file.read_text(), list(file.parent.iterdir())) == ("kind: Config", [file])


@pytest.mark.parametrize("earlier", [TEXT, None])
def test_a_failure_after_the_file_is_written_leaves_the_earlier_one(file, earlier):
    if earlier:
        file.write_text(earlier)
    with pytest.raises(KeyboardInterrupt), writing(file) as write:
        write(replace(MADE, guest="other"))
        raise KeyboardInterrupt
    assert [each.read_text() for each in file.parent.iterdir()] == [earlier] * bool(earlier)


@pytest.mark.parametrize(
    ("mapped", "options", "message"),
    [
        ({"ops": "ops-acme"}, {}, "allows --offload ci=ci-acme, and no other"),
        ({"ci": "elsewhere"}, {}, "allows --offload ci=ci-acme, and no other"),
        ({}, {"volumes": True}, "does not allow --volumes"),
        ({}, {"pod_security": "privileged"}, "a guest cannot"),
        ({}, {"dial_from": "provider"}, "a guest cannot"),
    ],
)
def test_a_guest_is_told_what_its_invitation_does_not_allow(mapped, options, message):
    guest.check(TERMS, TERMS.namespaces, Options(network=True))
    with pytest.raises(VkError, match=message):
        guest.check(TERMS, mapped, Options(**options))


def test_a_result_that_the_consumer_lacks_stops_a_revocation_as_a_running_pod_does():
    def pod(name, phase, *finalizers):
        metadata = {"namespace": "ci", "name": name, "finalizers": finalizers}
        return {"metadata": metadata, "status": {"phase": phase}}

    pods = [pod("a", "Running"), pod("b", "Succeeded"), pod("c", "Succeeded", FINALIZER)]
    assert revoke.at_stake(pods) == ["ci/a", "ci/c"]


@pytest.mark.parametrize(("asked", "given"), [(0, 1), (30, 30), (10**9, 60)])
def test_a_revoked_guests_pod_gets_a_short_grace_period(asked, given):
    pod = {"spec": {"terminationGracePeriodSeconds": asked}}
    assert grace_within(pod, revoke.LONGEST_GRACE) == given


@pytest.mark.parametrize("enabled", [True, False])
def test_the_providers_release_holds_no_secret_that_a_rollback_could_bring_back(enabled):
    assert not render("Secret", side="provider", network=True, invitation={"enabled": enabled})

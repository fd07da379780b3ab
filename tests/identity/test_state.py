import json
import os
import warnings

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.lab.pki import Authority
from vk.errors import VkError
from vk.identity import state
from vk.identity.certificate import Certificate, check_bundle
from vk.identity.store import Folder

# Format 1, as released. Every later version must read it.
RECORD = {
    "format": 1,
    "name": "edge",
    "consumer_id": "uid-1",
    "server": "https://192.0.2.1:6443",
    "tls_name": None,
    "proxy_url": None,
    "terms": {"namespaces": {"default": "default-edge"}},
}


@pytest.fixture
def ca(tmp_path):
    return Authority.at(tmp_path / "pki/ca").create()


def pem(ca, user="system:node:edge", **options):
    pair = ca.issue(user, ["system:nodes"], **options)
    return pair.cert.read_bytes() + pair.key.read_bytes()


@pytest.fixture
def folder(tmp_path, ca):
    folder = tmp_path / "state"
    folder.mkdir()
    (folder / "peering.json").write_text(json.dumps(RECORD))
    (folder / "ca.crt").write_bytes(ca.cert.read_bytes())
    (folder / "client.pem").write_bytes(pem(ca))
    return folder


async def test_format_1_opens_and_is_saved_again_for_its_owner_only(folder, tmp_path):
    copy = tmp_path / "new/state"
    await state.save(Folder(copy), await state.load(Folder(folder), "edge"))
    assert json.loads((copy / "peering.json").read_text()) == RECORD
    modes = {path.name: path.stat().st_mode & 0o777 for path in (copy, *copy.iterdir())}
    assert modes == {"state": 0o700, "peering.json": 0o600, "ca.crt": 0o600, "client.pem": 0o600}


async def test_a_write_that_fails_leaves_the_old_file_whole(folder, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(VkError, match="No space left"):
        await Folder(folder).write({"client.pem": b"half"})
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


async def test_an_enrolment_that_did_not_finish_counts_as_none(folder):
    (folder / "peering.json").unlink()
    assert await state.load(Folder(folder), "edge") is None


@pytest.mark.parametrize(
    ("file", "content", "says"),
    [
        ("peering.json", lambda ca: b"[1", "peering.json in .* is damaged"),
        ("peering.json", lambda ca: b'{"format": 1}', "peering.json in .* is damaged"),
        ("peering.json", lambda ca: b"[" * 100_000, "peering.json in .* is damaged"),
        ("ca.crt", lambda ca: ca.cert.read_bytes() * 4000, "ca.crt in .* damaged"),
        ("ca.crt", lambda ca: b"", "ca.crt in .* damaged"),
        ("client.pem", lambda ca: pem(ca)[:-60], "client.pem in .* damaged"),
        ("client.pem", lambda ca: ca.cert.read_bytes() + pem(ca), "client.pem in .* damaged"),
        ("client.pem", lambda ca: pem(ca, "system:node:other"), "client.pem in .* damaged"),
        ("client.pem", lambda ca: pem(ca, seconds=-60), "expired at 20"),
    ],
)
async def test_damaged_state_gives_the_command_that_repairs_it(folder, ca, file, content, says):
    (folder / file).write_bytes(content(ca))
    with pytest.raises(state.Repairable, match=f"{says}.*`vk enrol edge --state-dir {folder}`"):
        await state.load(Folder(folder), "edge")


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("/dev/zero")])
async def test_an_endless_state_file_counts_as_damaged_and_can_be_replaced(folder, make):
    good = await state.load(Folder(folder), "edge")
    (folder / "client.pem").unlink()
    make(folder / "client.pem")
    with pytest.raises(state.Repairable, match=r"client\.pem in .* damaged"):
        await state.load(Folder(folder), "edge")
    await state.save(Folder(folder), good)
    assert (await state.load(Folder(folder), "edge")).client.pem == good.client.pem


@pytest.mark.parametrize(
    ("change", "says"), [({"format": 2}, "newer vk"), ({"name": "core"}, "keys of 'core'")]
)
async def test_state_that_is_not_ours_is_never_called_damaged(folder, change, says):
    (folder / "peering.json").write_text(json.dumps(RECORD | change))
    with pytest.raises(VkError, match=says) as raised:
        await state.load(Folder(folder), "edge")
    assert not isinstance(raised.value, state.Repairable)


@pytest.mark.parametrize(("seconds_left", "due"), [(3600, False), (600, True)])
def test_renewal_is_due_in_the_last_third_of_a_certificates_life(ca, seconds_left, due):
    assert Certificate(pem(ca, seconds=seconds_left)).due is due  # Each is an hour old.


@pytest.mark.filterwarnings("error")
def test_a_ca_with_serial_number_zero_as_k3s_makes_them_is_read_in_silence(ca):
    old = ca.certificate()
    zero = x509.CertificateBuilder(
        old.subject,
        old.subject,
        old.public_key(),
        0,
        old.not_valid_before_utc.replace(tzinfo=None),
        old.not_valid_after_utc.replace(tzinfo=None),
    )
    with warnings.catch_warnings(action="ignore"):
        key = serialization.load_pem_private_key(ca.key.read_bytes(), None)
        bundle = zero.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    assert check_bundle(bundle) == bundle
    assert Certificate(pem(ca)).is_from_newest(bundle)

"""What a released vk stored, sent and printed is read whole, and written again byte for byte.

The files in formats/ are from a guest's peering in the lab, made by commit 74cb304 with --network
and --volumes. Only the invitation's token and checksum were replaced. report-every-field.json and
report-hook.json hold made-up states, in the form that vk wrote before it used msgspec. Do not
update any of them to make a test pass.
"""

import base64
import json
import zlib
from pathlib import Path

import msgspec
import pytest

from vk.cli import output
from vk.diagnose.findings import Diagnosis
from vk.diagnose.status import PeeringStatus
from vk.gateway.directory import pack, unpack, unpack_directory
from vk.gateway.ports import PortTable
from vk.identity import state
from vk.identity.store import Folder
from vk.install import invitation
from vk.install.guests import Guest
from vk.peering.report import (
    DaemonReport,
    DnsSettings,
    GatewayStatus,
    HookReport,
    ProbeStep,
    read_report,
)

SAMPLES = Path(__file__).parent / "formats"


def sample(name):
    return (SAMPLES / name).read_text()


CONFIG_MAPS = json.loads(sample("config-maps.json"))


def inflated(packed):
    """Versions of zlib compress the same text differently."""
    return zlib.decompress(base64.b64decode(packed))


def test_an_invitation_of_format_1_is_read_and_shows_no_token():
    found = invitation.read(SAMPLES / "invitation.json")
    assert (found.guest, found.status_token) == ("acme-6cb5bc", None)
    assert found.token == "not.a.token" and found.token not in repr(found)


def test_an_invitations_terms_are_read():
    terms = msgspec.json.decode(CONFIG_MAPS["invitation"]["terms"], type=invitation.Terms)
    assert terms == invitation.Terms({"test-689b6a": "test-689b6a-acme-6cb5bc"}, True, True)


async def test_an_enrolment_keeps_its_form_and_shows_no_proxys_password():
    record = await state.load_record(Folder(SAMPLES), "edge-f09eab")
    written = json.dumps({"format": 1, **msgspec.to_builtins(record)}, indent=2)
    assert f"{written}\n" == sample("peering.json")
    assert "secret" not in repr(msgspec.structs.replace(record, proxy_url="http://me:secret@p"))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (DaemonReport, "report.json"),
        (DaemonReport, "report-every-field.json"),
        (HookReport, "report-hook.json"),
    ],
)
def test_a_report_keeps_its_form(kind, name):
    report = read_report(kind, {"metadata": {"annotations": {"vk/report": sample(name)}}})
    in_use = sample(name).replace('"finalizers":false,', "")  # Only the released CLI waited for it.
    assert json.dumps(msgspec.to_builtins(report), separators=(",", ":")) == in_use


def test_the_directory_keeps_its_form():
    stored = dict(CONFIG_MAPS["directory"])
    packed = stored.pop("directory")
    directory, flaws = unpack_directory(packed)
    assert not flaws and directory.services[0].endpoints[0].carried[0].port == 6443
    assert inflated(pack(directory)) == inflated(packed)
    assert msgspec.to_builtins(msgspec.convert(stored, DnsSettings)) == stored


def test_the_table_of_ports_keeps_its_form():
    packed = CONFIG_MAPS["gateway"]["ports"]
    assert inflated(pack(unpack(PortTable, packed))) == inflated(packed)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(GatewayStatus, "gateway-status.json"), (dict[str, list[ProbeStep]], "gateway-probe.json")],
)
def test_a_gateways_answers_keep_their_form(kind, name):
    found = msgspec.json.decode(sample(name), type=kind)
    assert json.dumps(msgspec.to_builtins(found)) == sample(name)


@pytest.mark.parametrize("style", ["json", "yaml"])
@pytest.mark.parametrize(
    ("command", "kind"), [("status", PeeringStatus), ("doctor", Diagnosis), ("invitations", Guest)]
)
def test_a_command_prints_the_same_text(capsys, command, kind, style):
    ((key, items),) = json.loads(sample(f"{command}.json")).items()
    output.document(msgspec.convert(items, list[kind]), style, key)
    assert capsys.readouterr().out == sample(f"{command}.{style}")


def test_status_leaves_out_the_features_that_are_off_and_keeps_its_other_nulls(capsys):
    (wanted,) = json.loads(sample("status.json"))["peerings"]
    del wanted["network"], wanted["volumes"]
    wanted |= dict.fromkeys(["providerReachable", "version", "namespaces", "options", "runOn"])
    output.document([msgspec.convert(wanted, PeeringStatus)], "json")
    assert json.loads(capsys.readouterr().out) == {"peerings": [wanted]}

"""What `vk status` and `vk version` make of a node's report."""

import dataclasses
import json
import re
import subprocess

import click
import pytest
from click.testing import CliRunner

from tests.diagnose.test_diagnosis import virtual_node
from tests.test_config import parse
from vk import __version__
from vk.cli import options, vk
from vk.cli.status import _show
from vk.diagnose import status, versions
from vk.diagnose.installation import Installation
from vk.diagnose.snapshot import Hook, Snapshot
from vk.kube.quantity import readable
from vk.peering import config
from vk.peering.report import DaemonReport, HookReport, RelayReport


@pytest.mark.parametrize(
    ("resource", "stored", "shown"),
    [
        ("memory", "32718412Ki", "31.2Gi"),
        ("memory", "2Gi", "2Gi"),
        ("memory", "1536Mi", "1.5Gi"),
        ("memory", "1048575Ki", "1Gi"),
        ("memory", "500M", "500M"),
        ("memory", "0", "0"),
        ("memory", "1e99", "8Ei"),
        ("ephemeral-storage", "243057045234", "226.4Gi"),
        ("hugepages-2Mi", "512Mi", "512Mi"),
        ("cpu", "6500m", "6.5"),
        ("cpu", "1001m", "1.001"),
        ("cpu", "250m", "250m"),
        ("cpu", "0", "0"),
        ("pods", "10k", "10000"),
    ],
)
def test_an_amount_is_shown_as_people_write_it(resource, stored, shown):
    assert readable(resource, stored) == shown


def test_the_options_in_the_table_pass_through_a_shell_into_vk_peer(capsys):
    given = parse(
        *("--cpu=8", "--resource=nvidia.com/gpu=2", "--no-approve-serving", "--place=ci=always"),
        *("--remote-node-selector=a=1,b=", "--remote-toleration=gpu", "--node-label=rack=7"),
        *("--server=https://[fd00::1]:6443", "--supervisor=https://[fd00::2]:9345"),
    )
    flags = config.to_flags(config.Options(**given, linger=10, log_level="debug"))
    report = DaemonReport("1", namespaces={"ci": "builds"}, options=list(flags.values()))
    virtual = virtual_node(report=report)
    assert "--linger=10" in status.flags(virtual)  # Which only `vk run` takes.
    installed = dataclasses.replace(virtual, installation=Installation("consumer", "edge", "home"))
    _show(status.describe(Snapshot([], [], [], [virtual])), {"edge": status.flags(installed)})

    (shown,) = re.findall("--offload.*", capsys.readouterr().out)
    pasted = ["bash", "-O", "failglob", "-c", f"printf '%s\\n' {shown}"]
    words = subprocess.check_output(pasted, text=True).splitlines()
    peer = options.offload(options.peering(for_run=False)(lambda **found: found))
    read = click.command()(peer).main(words, standalone_mode=False)
    assert read == {"offload": ("ci=builds",), "given": given}


def test_versions_are_those_of_vk_and_its_agent_or_of_the_hook():
    hook = Hook({}, True, HookReport("3"))
    nodes = [
        virtual_node(report=DaemonReport("2", agent_version="1")),
        virtual_node(report=DaemonReport("2"), live=False),
        dataclasses.replace(virtual_node(report=RelayReport()), lease=hook.lease),
    ]
    found = versions.describe(Snapshot([], [], [Hook({}, True, HookReport("4")), hook], nodes))
    shown = [(each.running, each.consumer, each.provider) for each in found]
    assert shown == [(True, "2", "1"), (False, "2", None), (True, "3", None)]


def test_version_needs_no_kubeconfig_unless_one_is_named(tmp_path):
    runner = CliRunner(env={"KUBECONFIG": str(tmp_path / "none"), "KUBERNETES_SERVICE_HOST": None})
    assert runner.invoke(vk, ["version"]).output == f"vk {__version__}\n"
    printed = runner.invoke(vk, ["version", "--client", "--context=x", "-o", "json"]).output
    assert json.loads(printed) == {"client": __version__, "peerings": []}
    assert "no kubeconfig" in str(runner.invoke(vk, ["version", "--context=x"]).exception)

import json
import logging
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from tests.lab.options import ROOT
from vk import __version__, logs
from vk.cli import vk


def commands(group, path=()):
    for name in group.commands:
        _, command, _ = group.resolve_command(click.Context(group), [name])
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield (*path, name)


@pytest.mark.parametrize("command", list(commands(vk)), ids=" ".join)
def test_every_command_shows_an_example(command):
    assert f"  vk {' '.join(command)}" in CliRunner().invoke(vk, [*command, "--help"]).output


def test_the_version_is_the_packages():
    assert CliRunner().invoke(vk, ["--version"]).output == f"vk {__version__}\n"


def test_a_shell_can_complete_options():
    words = {"_VK_COMPLETE": "bash_complete", "COMP_WORDS": "vk run e --offl", "COMP_CWORD": "3"}
    assert CliRunner().invoke(vk, env=words, prog_name="vk").output == "plain,--offload\n"


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("vk.cli", {"vk.peering.config", "msgspec"}),
        (
            ", ".join(f"vk.cli.{name}" for name in vk.commands),
            {"aiohttp", "cryptography", "kubernetes", "rich", "yaml"},
        ),
        ("vk.install.run", {"kubernetes", "rich"}),
    ],
    ids=["vk --help", "a command's --help", "vk run"],
)
def test_heavy_packages_load_only_when_they_are_needed(module, heavy):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not heavy.intersection(loaded)


def test_json_logs_are_one_object_a_line():
    code = "from vk import logs; import logging; logs.configure('json'); "
    code += "logging.getLogger('vk.x').info('two\\nlines')"
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).stderr
    (line,) = map(json.loads, output.splitlines())
    assert (line["level"], line["message"]) == ("info", "two\nlines")


def test_a_lasting_fault_is_said_once_and_so_is_its_end(caplog):
    caplog.set_level(logging.INFO)
    faults = logs.FaultLog(logging.getLogger("test"))
    for _ in range(3):
        faults.report("503")
        faults.report("504")
    for _ in range(3):
        faults.clear("up")
    assert caplog.messages == ["503", "504", "up"]

"""Each of the chart's processes imports only what it uses, as every replica pays for the rest."""

import importlib.util
import subprocess
import sys

import pytest

from tests.lab.options import ROOT

# Starts the command as the chart does, up to the moment at which its event loop would run.
LOADED = """
import asyncio, sys, uvloop
from vk.__main__ import main
asyncio.run = uvloop.run = lambda serving: serving.close()
try:
    main()
finally:
    print(*sys.modules)
"""
NEVER = {"kubernetes", "rich", "vk.install", "vk.diagnose", "vk.liqo", "bz2", "lzma"}
NEVER |= {"aiohttp", "python_socks"}
NEVER |= {"cryptography", "yaml"}  # Some options need them later, and a replica asks a child.
OF_THE_NODE = {"websockets", "vk.pods", "vk.reflect", "vk.kubelet", "vk.webhook"}
UNUSED = {
    "node edge": {"click", "dns", "vk.agent", "vk.gateway", "vk.link"},
    "router edge --side=consumer --namespace=vk --node=one --addresses=192.0.2.7": {
        *OF_THE_NODE,
        *("dns", "vk.gateway", "vk.link", "vk.kube.api"),
    },
    "agent edge": {*OF_THE_NODE, "click", "dns", "vk.gateway", "vk.link"},
    "gateway edge --side=consumer": {
        *OF_THE_NODE,
        "click",
        "dns",
        "vk.agent",
        "vk.gateway.provider",
    },
    "gateway edge --side=provider": {*OF_THE_NODE, "click", "vk.agent", "vk.gateway.consumer"},
}


@pytest.mark.parametrize("command", UNUSED)
def test_a_process_starts_without_what_only_other_processes_or_options_need(command):
    run = [sys.executable, "-c", LOADED, *command.split()]
    loaded = set(subprocess.check_output(run, cwd=ROOT, text=True).split())
    assert any(name.startswith("vk.daemon.") for name in loaded)
    assert sorted(loaded & (NEVER | UNUSED[command])) == []


@pytest.mark.parametrize(
    ("command", "status"),
    [("node --help", 0), ("agent --help", 0), ("node", 1), ("gateway edge --side=up", 1)],
)
def test_a_pods_command_says_how_the_chart_runs_it_if_given_anything_else(command, status):
    run = [sys.executable, "-m", "vk", *command.split()]
    done = subprocess.run(run, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status
    assert "is for the chart's pods" in (done.stderr if status else done.stdout)


SOURCE = '''
"""The module."""
import dataclasses, functools

@dataclasses.dataclass
class Point:
    x: int = 1

def checked(number: int) -> int:
    """Return it."""
    assert number > 0
    return number

@functools.singledispatch
def kind(value): return "any"

@kind.register
def _(value: int): return "whole"
'''


@pytest.mark.parametrize(("folder", "has_help"), [("vk/pods", False), ("vk/cli", True)])
def test_the_images_bytecode_drops_only_signatures_types_and_unread_docstrings(
    tmp_path, folder, has_help
):
    (path := tmp_path / folder / "sample.py").parent.mkdir(parents=True)
    path.write_text(SOURCE)
    subprocess.run([sys.executable, ROOT / "image/compile.py", tmp_path], check=True)
    spec = importlib.util.spec_from_file_location("sample", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    assert module.checked.__annotations__ == {} and bool(module.checked.__doc__) == has_help
    assert (module.Point(2).x, module.kind(1), module.kind("")) == (2, "whole", "any")
    with pytest.raises(AssertionError):
        module.checked(0)

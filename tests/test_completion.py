"""Completion in real shells, with clusters that do not answer."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.lab import host, shells, tools
from tests.lab.options import ROOT, Options
from tests.lab.pki import write_json
from tests.lab.workstation import write_command
from vk.cli.completion import rejoin
from vk.kube.connections import CONNECT_TIMEOUT

EKS = "arn:aws:eks:eu-west-1:1234:cluster/shop"
PLUGIN = "echo $$ >plugin.pid; echo Password: >&2; exec sleep 60"
LINES = {
    "vk vers": "vk version",
    "vk status --wat": "vk status --watch",
    "vk status --context si": "vk status --context silent",
    "vk status --context=si": "vk status --context=silent",
    "vk status --context arn:aws:e": f"vk status --context {EKS}",
    "vk peer a --remote-context=arn:": f"vk peer a --remote-context={EKS}",
    "vk status --kubeconfig oth": "vk status --kubeconfig other.json",
    "vk status --kubeconfig=other.json --context el": (
        "vk status --kubeconfig=other.json --context elsewhere"
    ),
    "vk status --context silent ed": "vk status --context silent ed",
}


def kubeconfig(path, port, users):
    cluster = {"server": f"https://127.0.0.1:{port}"}
    config = {
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": name, "user": user} for name, user in users.items()],
        "contexts": [{"name": name, "context": {"cluster": "it", "user": name}} for name in users],
    }
    return write_json(path, config)


@pytest.fixture
def environment(tmp_path):
    """With vk on PATH, and contexts whose server accepts connections and never answers."""
    (tmp_path / "bin").mkdir()
    write_command(tmp_path / "bin/vk", ROOT)
    write_command(tmp_path / "bin/kubectl-vk", ROOT)
    write_command(tmp_path / "bin/kubectl_complete-vk", ROOT, "complete_for_kubectl")
    (tmp_path / "damaged").write_text("contexts: [")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        users = {"silent": {}, EKS: {}, "asks": {"exec": {"command": "sh", "args": ["-c", PLUGIN]}}}
        kubeconfig(tmp_path / "other.json", port, {"elsewhere": {}})
        yield {
            "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
            "KUBECONFIG": str(kubeconfig(tmp_path / "config", port, users)),
        }


@pytest.mark.parametrize(
    "name", ["bash", *(pytest.param(each, marks=pytest.mark.soak) for each in ("zsh", "fish"))]
)
def test_tab_completes_commands_flags_contexts_and_files(name, environment, tmp_path):
    if not host.which(name):
        host.apt_install(name)
    with shells.shell(name, environment, tmp_path) as tab:
        assert {line: " ".join(tab(line)) for line in LINES} == LINES


@pytest.mark.parametrize(
    "flag", ["--context=silent", "--context=asks", "--context=absent", "--kubeconfig=damaged"]
)
def test_a_cluster_that_is_away_costs_a_moment_and_prints_nothing(flag, environment, tmp_path):
    began = time.monotonic()
    command = ["kubectl_complete-vk", "status", flag, ""]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, ":4\n", "")
    assert time.monotonic() - began < CONNECT_TIMEOUT
    if (started := tmp_path / "plugin.pid").exists():
        assert not Path("/proc", started.read_text().strip()).exists()


def test_kubectl_completes_its_plugin(environment):
    kubectl = tools.kubernetes(Options().kube) / "kubectl"

    def offered(*words):
        command = [kubectl, "__complete", "vk", *words]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    assert offered("sta") == "status\n:4\n"
    assert offered("status", "--wa") == "--watch\n:4\n"
    assert offered("peer", "a", "--remote-context", "si") == "silent\n:4\n"
    assert offered("peer", "a", "--remote-context=si") == "silent\n:4\n"
    assert offered("peer", "a", "--remote-kubeconfig", "") == ":0\n"


def test_the_pieces_that_bash_makes_of_a_word_are_joined_again():
    pieces = ["status", "--context", "=", "a", "::", "b", "--kubeconfig", "="]
    assert rejoin(pieces) == ["status", "--context=a::b", "--kubeconfig="]

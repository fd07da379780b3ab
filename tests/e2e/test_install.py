"""vk does its job from an install, with the checkout out of reach."""

import os
import subprocess
import sys

import pytest

from tests.lab import Peering, netns, wait_for
from tests.lab.options import ROOT


def run(*command):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with netns.outside():
        return subprocess.run(command, env=clean, check=True, stdout=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "venv", folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_an_installed_vk_does_the_main_job_with_no_helm(lab, environment, source, tmp_path):
    pip = (environment / "bin/pip", "--quiet")
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # By way of the sdist.
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "uninstall", "--yes", "vk-kubelet")
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", package)
    path = {"PATH": f"{environment}/bin:{lab.environment()['PATH']}", "PYTHONPATH": ""}

    with Peering(lab, env=path | {"PATH": f"{environment}/bin"}) as peering:
        with open(f"/proc/{peering.process.pid}/cmdline") as command:
            assert f"{environment}/bin/vk" in command.read()
        peering.run_pod("installed", "echo hello")
        assert wait_for(lambda: peering.kubectl("logs", "installed")) == "hello\n"
        assert peering.kubectl("exec", "installed", "--", "echo", "there") == "there\n"
    assert lab.run("kubectl", "vk", "--version", env=path).stdout.startswith("vk ")

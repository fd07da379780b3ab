"""Where a user would sit: runs commands against two clusters, the lab's or anybody's."""

import os
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

from tests import ports
from tests.lab import tools
from tests.lab.api import Api, CommandFailed
from tests.lab.options import ROOT
from tests.lab.waiting import PATIENCE


class Process(subprocess.Popen):
    """Killed on leaving its `with` block, so that a failed test does not hang on it."""

    def __exit__(self, *error):
        self.kill()
        try:
            super().__exit__(*error)
        except BrokenPipeError:  # Input that it never read.
            self.wait()


class Workstation:
    folder: Path
    kubeconfig: Path
    consumer: Api
    provider: Api

    def inside(self, host=None):
        return nullcontext()

    def environment(self):
        """What commands run with: `vk`, `kubectl` and `helm` on PATH, and KUBECONFIG."""
        folders = [str(self.folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        return os.environ | {
            "PATH": os.pathsep.join(folders),
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.folder / "kubectl-cache"),  # Or it would be ~/.kube.
            "XDG_STATE_HOME": str(self.folder / "state"),
        }

    def popen(self, *command, host=None, env=None, cwd=ROOT, **keywords):
        """Start a command. `env` adds to the environment; other keywords are Popen's."""
        with self.inside(host):
            environment = self.environment() | (env or {})
            return Process(list(map(str, command)), env=environment, cwd=cwd, **keywords)

    def run(self, *command, input=None, check=True, timeout=PATIENCE, text=None, **keywords):
        """Run a command to its end and capture its output, as text unless `input` is bytes."""
        __tracebackhide__ = True
        text = not isinstance(input, bytes) if text is None else text
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self.popen(*command, text=text, **streams | keywords) as process:
            output = process.communicate(input, timeout)
        done = subprocess.CompletedProcess(process.args, process.returncode, *output)
        if check and done.returncode:
            raise CommandFailed(done)
        return done

    def free_port(self):
        with self.inside():
            return ports.free_port()

    def install_commands(self, version):
        folder = self.folder / "bin"
        folder.mkdir()
        (folder / "kubectl").symlink_to(tools.kubernetes(version) / "kubectl")
        (folder / "helm").symlink_to(tools.helm())
        # This checkout's vk, whichever one the Python environment holds.
        for name in ("vk", "kubectl-vk"):
            write_command(folder / name, ROOT)
        write_command(folder / "kubectl_complete-vk", ROOT, "complete_for_kubectl")


def write_command(path, source, function="main"):
    """Write a script that runs the vk in the folder `source`, with this Python's packages."""
    code = f"import sys; sys.path[0] = {str(source)!r}; sys.argv[0] = {path.name!r}; "
    code += f"from vk.cli import {function}; sys.exit({function}())"
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n')
    path.chmod(0o755)
    return path

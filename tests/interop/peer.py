"""Builds and runs the Go program in peer/."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.lab import tools

SOURCE = Path(__file__).with_name("peer")
# The library's versions, and the module file for each. k3s and RKE2 shipped v0.4.1.
VERSIONS = {"v0.6.2": "go.mod", "v0.4.1": "v0.4.1.mod"}


class NoGo(Exception):
    pass


def build(version="v0.6.2"):
    """The program's path in the lab's cache. Raises NoGo if Go or its modules cannot be had."""

    def compile_into(folder):
        tools.say(f"building the Go peer on remotedialer {version}")
        modfile = f"-modfile={VERSIONS[version]}"
        options = {"cwd": SOURCE, "env": tools.go_environment(), "text": True}
        try:
            go = tools.go()
        except tools.LabError as error:
            raise NoGo(str(error)) from None
        fetch = subprocess.run([go, "mod", "download", modfile], capture_output=True, **options)
        if fetch.returncode:
            raise NoGo(fetch.stderr.strip())
        command = [go, "build", modfile, "-buildvcs=false", "-o", folder, "."]
        subprocess.run(command, check=True, **options)

    recipe = [tools.GO_TOOLCHAIN, *(path.read_bytes() for path in sorted(SOURCE.iterdir()))]
    return tools.cached(f"remotedialer-{version}", recipe, compile_into) / "peer"


@contextmanager
def running(*command, **options):
    """A program that prints a line when ready. Yields the process and the words of that line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            words = process.stdout.readline().split()
            if not words:
                raise RuntimeError(f"{command} exited with {process.wait()} before it was ready")
            yield process, words
        finally:
            process.kill()

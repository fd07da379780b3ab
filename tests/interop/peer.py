"""Builds and runs the Go program in peer/."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.lab import tools

SOURCE = Path(__file__).with_name("peer")


class NoGo(Exception):
    pass


def build():
    """The program's path in the lab's cache. Raises NoGo if Go or its modules cannot be had."""

    def compile_into(folder):
        tools.say("building the Go remotedialer peer")
        options = {"cwd": SOURCE, "env": tools.go_environment(), "text": True}
        try:
            go = tools.go()
        except tools.LabError as error:
            raise NoGo(str(error)) from None
        fetch = subprocess.run([go, "mod", "download"], capture_output=True, **options)
        if fetch.returncode:
            raise NoGo(fetch.stderr.strip())
        subprocess.run([go, "build", "-buildvcs=false", "-o", folder, "."], check=True, **options)

    recipe = [tools.GO_TOOLCHAIN, *(path.read_bytes() for path in sorted(SOURCE.iterdir()))]
    return tools.cached("remotedialer-peer", recipe, compile_into) / "peer"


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

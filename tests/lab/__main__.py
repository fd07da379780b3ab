"""What make runs: `python -m tests.lab lab|demo|emulate COMMAND|root PYTHON_ARGUMENTS`."""

import ctypes
import os
import signal
import sys
import time

from tests.lab import demo, emulator, host, own, tools
from tests.lab.lab import Lab
from tests.lab.options import LabError, Options

SELF = [sys.executable, "-m", "tests.lab"]
PR_SET_PDEATHSIG = 1
SHELL_PROMPT = r"(vk lab) \W \$ "


def run_lab(mode):
    options = Options.choose()
    if sys.platform == "linux":
        tools.fetch(options)
    host.become_root([*SELF, mode])
    if reason := host.obstacle():
        raise LabError(f"{reason}.\n{host.WHY_ROOT}")
    if "MAKELEVEL" in os.environ:  # Do not outlive a make that is killed.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    tools.say(f"starting two Kubernetes {options.kube} clusters (DISTRO={options.distro})")
    began = time.monotonic()
    with Lab() as lab:
        tools.say(f"ready after {time.monotonic() - began:.0f} s; logs are in {lab.folder}/logs")
        if mode == "demo":
            demo.show(lab)
        status = visit(lab, mode)
        tools.say("taking the lab down")
    return status


def visit(lab, mode):
    if command := os.environ.get("RUN"):
        # Or a make that the command starts would run it again.
        for name in ("RUN", "MAKEFLAGS", "MAKELEVEL"):
            os.environ.pop(name, None)
        status = lab.popen("bash", "-c", command).wait()
        return status if status >= 0 else 128 - status
    if sys.stdin.isatty():
        tools.say("kubectl, helm and vk work in this shell, with contexts consumer and provider")
        tools.say("leave the shell to take the lab down")
        lab.popen("bash", "--norc", env={"PS1": SHELL_PROMPT, "HISTFILE": ""}).wait()
    elif mode == "lab":
        tools.say("no terminal and no RUN='command', so there is nothing to do")
    return 0


def run_as_root(arguments):
    """Run Python with these arguments: as root if that can be had, and otherwise as we are."""
    if not own.requested():
        if sys.platform == "linux":
            tools.fetch(Options.choose())
        uncached = ["-p", "no:cacheprovider"] if arguments[:2] == ["-m", "pytest"] else []
        host.become_root([sys.executable, *arguments, *uncached])
    os.execv(sys.executable, [sys.executable, *arguments])


def main(mode="", *arguments):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if mode == "root":
            return run_as_root(list(arguments))
        if mode == "emulate":
            return emulator.run(arguments)
        return run_lab(mode) if mode in ("lab", "demo") else __doc__
    except (LabError, AssertionError) as error:
        return "\n".join([f"error: {error}", *getattr(error, "__notes__", [])])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Running vk on a terminal, and the values of a peering with few pods."""

import os
import pty
import select
from contextlib import suppress

from tests.e2e.peering.support import PEER_SECONDS

LIGHT = {"replicas": 1, "lingerSeconds": 0, "gateway": {"replicas": 1}}


def on_terminal(lab, *command, answer, meanwhile=lambda: None):
    """The exit status and all that was shown. At a question, `meanwhile()` runs before `answer`."""
    ours, theirs = pty.openpty()
    shown, streams = b"", dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with (
        lab.popen(*command, env={"TERM": "xterm"}, **streams) as process,
        open(ours, "r+b", 0) as screen,
    ):
        os.close(theirs)
        with suppress(OSError):  # Reading fails once the command has ended.
            while select.select([screen], [], [], PEER_SECONDS)[0]:
                shown += screen.read(4096)
                if shown.endswith(b"[y/N]: "):
                    meanwhile()
                    screen.write(f"{answer}\n".encode())
        return process.wait(PEER_SECONDS), shown.decode()

"""Running vk on a terminal, and an installed peering with a light webhook."""

import os
import pty
import select
from contextlib import suppress

from tests.e2e.peering.support import PEER_SECONDS

LIGHT = {"replicas": 1, "lingerSeconds": 0, "webhook": {"replicas": 1}, "gateway": {"replicas": 1}}


def on_terminal(lab, *command, answer):
    """The exit status and all that was shown. `answer` is typed at the first question."""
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
                    screen.write(f"{answer}\n".encode())
        return process.wait(PEER_SECONDS), shown.decode()

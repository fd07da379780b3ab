"""Presses Tab in a real shell, on a terminal."""

import os
import pty
import re
import select
import shlex
import subprocess
from contextlib import contextmanager

from tests.lab.waiting import wait_for

START = {
    "bash": ("bash --norc --noprofile -i", "source <(vk completion bash)"),
    "zsh": (
        "zsh --no-rcs --interactive",
        "bindkey -e; autoload compinit; compinit -uD; source <(vk completion zsh)",
    ),
    "fish": ("fish --no-config --private --interactive", "vk completion fish | source"),
}
LINE_START = "\x01"  # Ctrl-A.
PRINT = "printf '<<%s>>'"  # Put before a line, it prints the words instead of running them.


@contextmanager
def shell(name, environment, home, setup="true"):
    """Yield a function that types a line, presses Tab, and returns the words of the line then."""
    program, load = START[name]
    ours, theirs = pty.openpty()
    kept = {key: value for key, value in environment.items() if not key.startswith("XDG_")}
    kept |= {"HOME": str(home), "TERM": "xterm"}
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = ["setsid", "--ctty", *shlex.split(program)]

    def run(keys):
        """Type a line whose output ends in <<end>>, and return all that the terminal showed."""
        shown = bytearray()

        def finished():
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 4096))
            assert b"<<end>>" in shown, shown
            return shown.decode(errors="replace")

        os.write(ours, f"{keys}\r".encode())
        return wait_for(finished, f"{name} to run {keys!r}", interval=0.02)

    def tab(line):
        shown = run(f"{line}\t end{LINE_START}{PRINT} ")
        assert not re.search("Traceback|error|Warning", shown), shown
        return re.findall(r"<<([^<%]*?)>>", shown)[:-1]

    with subprocess.Popen(command, env=kept, cwd=home, **terminal) as process:
        try:
            run(f"{load}; {setup}; {PRINT} end")
            yield tab
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)

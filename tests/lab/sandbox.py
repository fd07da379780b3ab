"""A lab's folder and processes. All state is in the folder, so any process can take control."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.lab import host, keeper, netns
from tests.lab.options import ROOT, LabError
from tests.lab.waiting import wait_for

PREFIX = "vk-lab-"
# Not TMPDIR: sockets in the folder need a short path.
PARENT = Path("/tmp")
BOOT_SECONDS = 300  # A boot takes about ten, but many times that beside other labs.


class Sandbox:
    def __init__(self, folder, janitor=None):
        self.folder = Path(folder)
        self._janitor = janitor

    @classmethod
    def create(cls):
        sweep()
        folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=PARENT))
        (folder / "logs").mkdir()
        with netns.outside(), (folder / "logs/keeper.log").open("w") as log:
            janitor = subprocess.Popen(
                [sys.executable, "-I", keeper.__file__, "janitor", folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env={"PATH": host.SYSTEM_PATH, "PYTHONDONTWRITEBYTECODE": "1"},
                start_new_session=True,  # Ctrl-C is for the owner.
            )
        (folder / "janitor.pid").write_text(str(janitor.pid))
        return cls(folder, janitor)

    def wait_until_open(self):
        wait_for(lambda: self.running() == {}, "the lab's first process", interval=0.02)

    def close(self):
        self._janitor.stdin.close()
        self._janitor.wait()

    @property
    def init_pid(self):
        return int((self.folder / "init.pid").read_text())

    @property
    def host_network(self):
        return f"/proc/{(self.folder / 'janitor.pid').read_text()}/ns/net"

    def netns(self, name):
        return f"/proc/{self.init_pid}/root/run/netns/{name}"

    def shell(self, script, stdin=""):
        """Run a script among the lab's mounts, in the namespace of its switch."""
        enter = ["nsenter", f"--target={self.init_pid}", "--mount", "--net", "--pid"]
        done = subprocess.run(
            [*enter, "sh", "-ec", script],
            input=stdin,
            capture_output=True,
            text=True,
            env={"PATH": host.SYSTEM_PATH},
        )
        if done.returncode:
            raise LabError(f"{done.stderr.strip()}\nwhile running:\n{script}\n{stdin}")
        return done.stdout

    def spawn(self, name, on, *command):
        """Start a daemon on the lab's host `on`, with its output in logs/NAME.log."""
        command = ["nsenter", f"--net=/run/netns/{on}", *map(str, command)]
        self._ask(name=name, command=command)

    def send(self, name, number):
        self._ask(name=name, signal=number)

    def end(self, *names, number=signal.SIGKILL):
        for name in names:
            self.send(name, number)
        wait_for(lambda: not self.running().keys() & names, f"{names} to end", interval=0.02)

    def running(self):
        """The daemons' names, with their process ids inside the lab."""
        return self._ask()

    def pid(self, name):
        """A daemon's process id as the host sees it, for /proc."""
        wanted = str(self.running()[name])
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
                if int(fields["PPid"]) == self.init_pid and fields["NSpid"].split()[-1] == wanted:
                    return int(status.parent.name)
        raise LabError(f"{name} is not running")

    def wait_for(self, condition, what, *needed):
        """Wait for part of a boot, but give up at once if a daemon that it needs has ended."""

        def check():
            if not self.folder.exists():
                raise LabError("the lab was stopped")
            for name in set(needed) - self.running().keys():
                raise LabError(f"{name} ended while the lab waited for {what}:\n{self.tail(name)}")
            return condition()

        return wait_for(check, what, timeout=BOOT_SECONDS)

    def log(self, name):
        return (self.folder / "logs" / f"{name}.log").read_text(errors="replace")

    def tail(self, name, lines=20):
        return "\n".join(line[:400] for line in self.log(name).splitlines()[-lines:])

    def _ask(self, **request):
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(60)
            peer.connect(str(self.folder / "init.sock"))
            peer.sendall(json.dumps(request).encode() + b"\n")
            with peer.makefile() as answer:
                return json.load(answer)


def sweep():
    """Remove the files and empty cgroups of labs whose janitor was itself killed."""
    for lock in PARENT.glob(f"{PREFIX}*/lock"):
        with suppress(OSError):
            if lock.parent.lstat().st_uid == os.geteuid():
                with lock.open() as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    keeper.remove(lock.parent)

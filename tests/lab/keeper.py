"""The two processes that make sure a lab leaves nothing behind. Run as a script.

`init` is process 1 of the lab's PID, mount and network namespaces, and starts every daemon: when
it ends, the kernel ends them all and drops their mounts. `janitor` stays outside, waits for the
lab's owner to close its end of a pipe (as dying does), then ends `init` and removes the rest.
"""

import fcntl
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

RELEASE_SECONDS = 10  # A cgroup stays busy for a moment after its last process has gone.


def janitor(folder):
    owner = os.getppid()
    lock = (folder / "lock.new").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    (folder / "lock.new").rename(folder / "lock")  # So that no sweep sees it unlocked.
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount", "--net"]
    child = subprocess.Popen([*unshare, sys.executable, "-I", __file__, "init", folder], stdin=-1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        sys.stdin.read()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if child.poll() is None:  # Once init has ended, its PID may be another's.
        with suppress(OSError):
            end_visitors(folder, owner)
    child.stdin.close()
    child.wait()
    remove(folder)


def end_visitors(folder, owner):
    """Kill what the owner left running on the lab's network, which would keep it alive."""
    pid = (folder / "init.pid").read_text()
    namespaces = {path.stat().st_ino for path in Path(f"/proc/{pid}/root/run/netns").iterdir()}
    for _ in range(3):  # One may fork while we look.
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if int(process.name) != owner and (process / "ns/net").stat().st_ino in namespaces:
                    os.kill(int(process.name), signal.SIGKILL)


def remove(folder):
    with suppress(FileNotFoundError):
        for cgroup in (folder / "cgroups").read_text().splitlines():
            remove_cgroup(cgroup)
    shutil.rmtree(folder, ignore_errors=True)


def remove_cgroup(path):
    deadline = time.monotonic() + RELEASE_SECONDS
    while True:
        for group, _, _ in os.walk(path, topdown=False):
            with suppress(OSError):
                os.rmdir(group)
        if not os.path.exists(path) or time.monotonic() > deadline:
            return
        time.sleep(0.05)


def init(folder):
    host_pid = os.readlink("/proc/self")  # /proc is still the host's.
    (folder / "data").mkdir()
    for kind, path in (("proc", "/proc"), ("tmpfs", "/run"), ("tmpfs", folder / "data")):
        subprocess.run(["mount", "-t", kind, kind, path], check=True)
    (folder / "init.pid").write_text(host_pid)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(folder / "init.sock"))
    listener.listen()
    running = {}
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with suppress(OSError, ValueError), listener.accept()[0] as peer, peer.makefile() as lines:
            running = reap(running)
            obey(json.loads(lines.readline()), running, folder)
            peer.sendall(json.dumps(running).encode())


def reap(running):
    ended = set()
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.add(pid)
    return {name: pid for name, pid in running.items() if pid not in ended}


def obey(request, running, folder):
    name = request.get("name")
    if "command" in request:
        append = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        files = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, folder / "logs" / f"{name}.log", append, 0o600),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        command = request["command"]
        running[name] = os.posix_spawnp(
            command[0], command, os.environ, file_actions=files, setsigdef=[signal.SIGPIPE]
        )
    elif "signal" in request and name in running:
        os.kill(running[name], request["signal"])


if __name__ == "__main__":
    {"janitor": janitor, "init": init}[sys.argv[1]](Path(sys.argv[2]))

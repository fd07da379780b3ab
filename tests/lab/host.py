"""What the lab needs of the machine: Linux, root and a few of Debian's packages."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab import netns, tools
from tests.lab.options import LabError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CNI_FOLDERS = ("/usr/lib/cni", "/opt/cni/bin", "/usr/libexec/cni")
PROGRAMS = {
    "containerd": "containerd",
    "runc": "runc",
    "ip": "iproute2",
    "iptables": "iptables",
    "nft": "nftables",
}
WHY_ROOT = (
    "The lab needs root to make network namespaces, run two kubelets with real containers, and\n"
    "install missing packages with apt. It changes neither this machine's network nor ~/.kube."
)


def which(program):
    return shutil.which(program, path=SYSTEM_PATH)


def cni_folder():
    return next((folder for folder in CNI_FOLDERS if Path(folder, "ptp").exists()), None)


def static_busybox():
    path = which("busybox")
    linked = path and subprocess.run(["ldd", path], capture_output=True).returncode == 0
    return None if linked else path


def obstacle():
    """Why this process cannot start a lab, or None."""
    if sys.platform != "linux":
        return "the lab needs Linux"
    if os.geteuid() != 0:
        return "the lab needs root"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "the lab needs to make namespaces, which root may not do here (in a container?)"
    return None


def become_root(command):
    """Explain, then replace this process by `command` under sudo. Returns if sudo is no help."""
    if os.geteuid() == 0 or sys.platform != "linux" or not shutil.which("sudo"):
        return
    print(f"\n{WHY_ROOT}\nUsing sudo for that.\n", file=sys.stderr, flush=True)
    ask = [] if sys.stdin.isatty() else ["--non-interactive"]
    if subprocess.run(["sudo", *ask, "true"]).returncode:
        return
    # The environment goes through a file: it may hold tokens, and command lines are public.
    kept = os.environ | {tools.CACHE_VARIABLE: str(tools.cache()), "PYTHONDONTWRITEBYTECODE": "1"}
    kept.pop("HOME", None)  # Or root's programs would leave their files in the user's.
    with tempfile.NamedTemporaryFile("w", prefix="vk-environment-", delete=False) as file:
        file.write("\0".join(f"{name}={value}" for name, value in kept.items()))
    restore = (
        "import os, sys; _, file, *command = sys.argv; text = open(file).read(); os.remove(file); "
        "os.environ.update(pair.split('=', 1) for pair in text.split(chr(0))); "
        "os.execv(command[0], command)"
    )
    os.execvp("sudo", ["sudo", sys.executable, "-c", restore, file.name, *command])


def install_packages(*extra):
    """Install what is missing and no more: a machine with Docker has its own containerd.

    `extra` names further programs, each of which comes in the package of the same name.
    """
    programs = PROGRAMS | {name: name for name in extra}
    if not _missing(programs):
        return
    with open("/run/lock/vk-lab-apt", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if missing := _missing(programs):
            apt_install(*missing)


def _missing(programs):
    missing = [package for program, package in programs.items() if not which(program)]
    missing += [] if cni_folder() else ["containernetworking-plugins"]
    return missing + ([] if static_busybox() else ["busybox-static"])


def apt_install(*packages):
    """Install packages without starting their services, now or at the next boot."""
    names = " ".join(packages)
    if not which("apt-get"):
        raise LabError(f"there is no apt here. Install your system's equivalents of: {names}")
    tools.say(f"installing {names} with apt")
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive", "PATH": SYSTEM_PATH}
    apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    with netns.outside():
        subprocess.run([*apt, "update"], env=environment)  # A stale list may still do.
        install = [*apt, "install", "--yes", "--no-install-recommends", *packages]
        failed = subprocess.run(install, env=environment, stdout=sys.stderr).returncode
    if "containerd" in packages and which("systemctl"):
        # Debian starts a service as it installs it. This one was not here before, so is ours.
        now = ["--now"] if Path("/run/systemd/system").exists() else []
        subprocess.run([which("systemctl"), "disable", "--quiet", *now, "containerd"])
    if failed:
        raise LabError(f"apt could not install {names}; its message is above.")

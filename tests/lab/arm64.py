"""The Dockerfile, built for arm64 and run under qemu-user.

The build registers qemu in a user namespace of its own, which takes Linux 6.7, and leaves the
machine's own binfmt_misc alone.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab import host, image, tools
from tests.lab.options import ROOT, LabError

BASE = "localhost/vk-base:arm64"
# An ELF header for aarch64, and which of its bytes count.
MAGIC = r"\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00"
MASK = r"\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff"


def command():
    """The path of a script that runs the image's `vk`."""
    return tools.cached("arm64", image.source_digest(), _build) / "vk"


def _qemu():
    def unpack(folder):
        # It is not installed, as that would register it for the whole machine.
        image.run("apt-get", "-qq", "update")
        image.run(
            "apt-get",
            "-qq",
            "-oAPT::Sandbox::User=root",
            "download",
            "qemu-user-static",
            cwd=folder,
        )
        image.run("dpkg-deb", "--extract", *folder.glob("*.deb"), folder)

    return tools.cached("qemu", "static", unpack) / "usr/bin/qemu-aarch64-static"


def _base():
    def unpack(folder):
        root = folder / "root"
        wanted = ("--arch=arm64", "--variant=minbase", "--include=python3-venv")
        image.run("debootstrap", "--foreign", *wanted, "bookworm", root)
        packages = sorted((root / "var/cache/apt/archives").glob("*.deb"))
        for package in packages:  # Python needs none of their scripts.
            unpacked = 'dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink -C "$1"'
            image.run("sh", "-c", unpacked, package, root)
        # debootstrap leaves devices, which a user namespace cannot copy, and a link for /proc.
        image.run("rm", "-r", root / "dev", root / "proc", root / "var/cache/apt")

    return tools.cached("arm64-base", "bookworm", unpack) / "root"


def _build(folder):
    image.install_tools()
    qemu, base = _qemu(), _base()
    tools.say("building the image for arm64, which takes about ten minutes")
    inner = [sys.executable, "-m", "tests.lab.arm64", qemu, base, folder]
    wait = ["unshare", "--user", "--mount", "sh", "-c", 'echo; read -r _; exec "$@"', "sh", *inner]
    with subprocess.Popen(wait, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as process:
        process.stdout.readline()
        for kind in ("uid", "gid"):
            Path(f"/proc/{process.pid}/{kind}_map").write_text("0 0 65536")
        process.communicate(b"\n")
    if process.returncode:
        raise LabError("could not build the image for arm64; the message is above.")
    root, python = folder / "root", "/opt/vk/bin/python"
    run = f'exec {qemu} -L {root} -0 {python} {root}/usr/bin/python3 -I /opt/vk/bin/vk "$@"'
    (folder / "vk").write_text(f"#!/bin/sh\n{run}\n")
    (folder / "vk").chmod(0o755)


def _build_in_namespace(qemu, base, folder):
    image.run("mount", "-t", "binfmt_misc", "none", "/proc/sys/fs/binfmt_misc")
    Path("/proc/sys/fs/binfmt_misc/register").write_text(f":arm64:M::{MAGIC}:{MASK}:{qemu}:F")
    with tempfile.TemporaryDirectory(dir=folder) as store, tempfile.NamedTemporaryFile("w") as pip:

        def buildah(*arguments):
            places = ("--root", f"{store}/root", "--runroot", f"{store}/run")
            return image.run("buildah", "--storage-driver=vfs", *places, *arguments).splitlines()[
                -1:
            ]

        (container,) = buildah("from", "scratch")
        buildah("add", container, base, "/")
        buildah("config", "--arch=arm64", "--env", f"PATH={host.SYSTEM_PATH}", container)
        buildah("commit", "--quiet", container, BASE)
        buildah(
            *("bud", "--platform=linux/arm64", "--isolation=chroot", "--pull-never"),
            *(f"--build-arg=BASE={BASE}", *image.pip_mounts(pip), "--tag=localhost/vk:arm64", ROOT),
        )
        (built,) = buildah("from", "--platform=linux/arm64", "--pull-never", "localhost/vk:arm64")
        os.rename(*buildah("mount", built), f"{folder}/root")


if __name__ == "__main__":
    _build_in_namespace(*sys.argv[1:])

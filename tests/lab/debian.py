"""A root file system of packages from this machine's apt sources, unpacked and not installed."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

from tests.lab import host, image
from tests.lab.options import LabError

# Dependencies that only Debian's scripts or PostgreSQL's JIT use: half of the download.
SPARE_PACKAGES = (
    *("libllvm*", "libz3*", "*perl*", "locales", "libc-l10n", "postgresql*-common"),
    *("dpkg", "debconf", "passwd", "adduser", "libpam-*", "iproute2", "tar", "usrmerge"),
)
SPARE_FILES = (
    *image.SPARE,
    *("usr/lib/postgresql/*/lib/bitcode", "usr/lib/*/gconv", "usr/share/postgresql/*/man"),
)
MERGED = ("bin", "sbin", "lib", "lib64")  # Links into /usr.
FILES = {
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/host.conf": "multi on\n",
}


def make_root(work, packages, files):
    """Fill and return `work`/root. busybox supplies the commands that no package has."""
    root = work / "root"
    unpack(_download(work, packages), root)
    for name in ("root", "run", "tmp", "var/lib/nginx", "var/log/nginx"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "tmp").chmod(0o1777)
    for name, text in (FILES | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755 if text.startswith("#!") else 0o644)
    program = shutil.copy(host.static_busybox(), root / "usr/bin/busybox")
    for applet in image.run(program, "--list").split():
        if not os.path.lexists(link := root / "usr/bin" / applet):
            link.symlink_to("busybox")
    return root


def pack(root):
    """The folder as an image's layer."""
    layer = root.with_suffix(".tar")
    image.run("tar", "--create", "--file", layer, "--directory", root, ".")
    return layer


def _download(work, packages):
    """The packages, with all that they would bring to a machine that has none."""
    if not host.which("apt-get"):
        raise LabError("this image is made of Debian's or Ubuntu's packages, and there is no apt.")
    subprocess.run([host.which("apt-get"), "-qq", "update"])  # A stale list may still do.
    settings = {
        "Dir::State::status": os.devnull,
        "Dir::Cache": work,
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "APT::Install-Recommends": "false",
        "APT::Sandbox::User": "root",  # apt's own user cannot write to the lab's cache.
    }
    apt = ["apt-get", "-qq", *(f"--option={key}={value}" for key, value in settings.items())]
    plan = image.run(*apt, "install", "--simulate", *packages).splitlines()
    needed = [line.split()[1] for line in plan if line.startswith("Inst ")]
    spare = {name for name in needed if any(fnmatch(name, each) for each in SPARE_PACKAGES)}
    image.run(*apt, "download", *(set(needed) - spare | set(packages)), cwd=work)
    return sorted(work.glob("*.deb"))


def unpack(packages, root):
    for name in MERGED:
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")

    def decompress(package):
        with package.with_suffix(".data").open("wb") as data:
            subprocess.run(["dpkg-deb", "--fsys-tarfile", package], stdout=data, check=True)
        return data.name

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for data in pool.map(decompress, packages):
            image.run("tar", "--extract", "--keep-directory-symlink", "-f", data, "-C", root)
    for pattern in SPARE_FILES:
        for spare in root.glob(pattern):
            shutil.rmtree(spare)

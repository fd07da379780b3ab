"""The image `app:lab`, of real programs. A test that needs it calls `load(lab)`.

It has nginx, redis-server, redis-cli, PostgreSQL with psql, `python` with the redis module, dig,
curl, glibc's getent and hostname, a shell, and busybox for the rest. They come from this
machine's apt sources, and are unpacked into the image and not installed.

PostgreSQL refuses to run as root. Give the container `securityContext: {runAsUser: 999}`, which is
the user `postgres`, and the command `["start-postgres"]`. That makes a database in $PGDATA unless
one is there, and serves it on port 5432 to anyone, with no password:

    psql --host=db --username=postgres --command='select 1'

$PGDATA is /tmp/postgres. To keep the data, set it to a new folder inside a writable volume.
"""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from tests.lab import busybox, host, image, tools
from tests.lab.options import LabError

IMAGE = "app:lab"
POSTGRES_UID = 999
PACKAGES = (
    *("nginx", "redis-server", "postgresql", "python3", "python3-redis"),
    *("bind9-dnsutils", "curl", "libc-bin", "hostname"),
    "dash",  # busybox's shell would run its own `hostname`.
)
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
# Otherwise every Python pod would spend seconds compiling these.
WARM_UP = "import asyncio, concurrent.futures.thread, http.server, json, redis, ssl, urllib.request"

FILES = {
    "etc/passwd": (
        "root:x:0:0::/root:/bin/sh\n"
        f"postgres:x:{POSTGRES_UID}:{POSTGRES_UID}::/tmp:/bin/sh\n"
        "nobody:x:65534:65534::/:/bin/false\n"
    ),
    "etc/group": f"root:x:0:\npostgres:x:{POSTGRES_UID}:\nnogroup:x:65534:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/host.conf": "multi on\n",
    "usr/bin/start-postgres": """#!/bin/sh -e
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    initdb --username=postgres --auth=trust --encoding=UTF8 --no-locale --no-sync
    echo 'host all all all trust' >>"$PGDATA/pg_hba.conf"
fi
exec postgres -c listen_addresses='*' -c unix_socket_directories=/tmp -c jit=off "$@"
""",
}


def load(lab):
    """Give both nodes the image, and return its name."""
    image.load_once(lab, archive())
    return IMAGE


def archive():
    """A tar in `docker save` form."""
    recipe = (platform.freedesktop_os_release(), Path(__file__).read_text())
    return tools.cached("apps", recipe, _build) / "apps.tar"


def _build(folder):
    if not host.which("apt-get"):
        raise LabError(
            f"{IMAGE} is made of Debian's or Ubuntu's packages, and there is no apt here."
        )
    tools.say(f"building {IMAGE}")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        work, root = Path(scratch), Path(scratch, "root")
        _unpack(_download(work), root)
        _complete(root)
        image.run("tar", "--create", "--file", work / "layer.tar", "--directory", root, ".")
        [postgres] = root.glob("usr/lib/postgresql/*/bin")
        path = f"{host.SYSTEM_PATH}:/{postgres.relative_to(root)}"
        _save(work, [f"PATH={path}", "PGDATA=/tmp/postgres", "PGHOST=/tmp"], folder / "apps.tar")


def _download(work):
    """The packages, with all that they would bring to a machine that has none."""
    subprocess.run([host.which("apt-get"), "-qq", "update"])  # A stale list may still do.
    settings = {
        "Dir::State::status": os.devnull,
        "Dir::Cache": work,
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "APT::Install-Recommends": "false",
        "APT::Sandbox::User": "root",  # apt's own user cannot write to the lab's cache.
    }
    apt = ["apt-get", "-qq", *(f"--option={key}={value}" for key, value in settings.items())]
    plan = image.run(*apt, "install", "--simulate", *PACKAGES).splitlines()
    needed = [line.split()[1] for line in plan if line.startswith("Inst ")]
    wanted = [name for name in needed if not any(fnmatch(name, each) for each in SPARE_PACKAGES)]
    image.run(*apt, "download", *wanted, cwd=work)
    return sorted(work.glob("*.deb"))


def _unpack(packages, root):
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


def _complete(root):
    """Do what the packages' scripts and a base system would."""
    for name in ("root", "run", "tmp", "var/lib/nginx", "var/log/nginx"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "tmp").chmod(0o1777)
    for name, text in FILES.items():
        (root / name).write_text(text)
        (root / name).chmod(0o755 if text.startswith("#!") else 0o644)
    (root / "usr/bin/python").symlink_to("python3")
    program = shutil.copy(host.static_busybox(), root / "usr/bin/busybox")
    for applet in image.run(program, "--list").split():
        if not os.path.lexists(link := root / "usr/bin" / applet):
            link.symlink_to("busybox")
    image.run("chroot", root, "/bin/env", "-i", "/bin/python", "-c", WARM_UP)


def _save(work, environment, tar):
    with (work / "layer.tar").open("rb") as layer:
        digest = hashlib.file_digest(layer, "sha256").hexdigest()
    config = {
        "architecture": busybox.ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {"Env": environment, "Cmd": ["sh"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    (work / "config.json").write_text(json.dumps(config))
    (work / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(tar, "w") as saved:
        for name in ("layer.tar", "config.json", "manifest.json"):
            saved.add(work / name, name)

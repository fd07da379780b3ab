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

import platform
import tempfile
from pathlib import Path

from tests.lab import archives, debian, host, image, tools

IMAGE = "app:lab"
POSTGRES_UID = 999
PACKAGES = (
    *("nginx", "redis-server", "postgresql", "python3", "python3-redis"),
    *("bind9-dnsutils", "curl", "libc-bin", "hostname"),
    "dash",  # busybox's shell would run its own `hostname`.
)
# Otherwise every Python pod would spend seconds compiling these.
WARM_UP = "import asyncio, concurrent.futures.thread, http.server, json, redis, ssl, urllib.request"

FILES = {
    "etc/passwd": (
        "root:x:0:0::/root:/bin/sh\n"
        f"postgres:x:{POSTGRES_UID}:{POSTGRES_UID}::/tmp:/bin/sh\n"
        "nobody:x:65534:65534::/:/bin/false\n"
    ),
    "etc/group": f"root:x:0:\npostgres:x:{POSTGRES_UID}:\nnogroup:x:65534:\n",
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
    sources = (Path(file).read_text() for file in (__file__, debian.__file__))
    recipe = (platform.freedesktop_os_release(), *sources)
    return tools.cached("apps", recipe, _build) / "apps.tar"


def _build(folder):
    tools.say(f"building {IMAGE}")
    with tempfile.TemporaryDirectory(dir=folder) as work:
        root = debian.make_root(Path(work), PACKAGES, FILES)
        (root / "usr/bin/python").symlink_to("python3")
        image.run("chroot", root, "/bin/env", "-i", "/bin/python", "-c", WARM_UP)
        [postgres] = root.glob("usr/lib/postgresql/*/bin")
        path = f"{host.SYSTEM_PATH}:/{postgres.relative_to(root)}"
        config = {"Env": [f"PATH={path}", "PGDATA=/tmp/postgres", "PGHOST=/tmp"], "Cmd": ["sh"]}
        archives.save(folder / "apps.tar", {IMAGE: ([debian.pack(root)], config)})

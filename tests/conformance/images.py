"""Stand-ins for the images that the specs name, as the lab has no registry.

agnhost and nonewprivs are upstream's own programs. nginx also plays httpd, and `sleep` plays pause.
"""

import platform
import shutil
import tarfile
import tempfile
from pathlib import Path

from tests.lab import archives, debian, host, image, tools

PACKAGES = ("bash", "nginx", "curl", "bind9-dnsutils", "netcat-openbsd", "iproute2", "libc-bin")
# busybox's shell drops variables with names such as data-1, and prefers its own commands to PATH.
LINKS = {"sh": "bash", "nc": "nc.openbsd"}
FILES = {
    "etc/passwd": (
        "root:x:0:0::/root:/bin/sh\n"
        "user-defined-in-image:x:1000:1000::/:/bin/sh\n"
        "nobody:x:65534:65534::/:/bin/false\n"
    ),
    "etc/group": (
        "root:x:0:\n"
        "user-defined-in-image:x:1000:\n"
        "group-defined-in-image:x:50000:user-defined-in-image\n"
        "nobody:x:65534:\n"
    ),
    "etc/nginx/nginx.conf": """
        daemon off; master_process off; user root; pid /tmp/nginx.pid; error_log stderr;
        events {}
        http { access_log off; server { listen 80; root /usr/local/apache2/htdocs; } }
    """,
    "usr/local/apache2/htdocs/index.html": "<html><body><h1>It works!</h1></body></html>\n",
    # A container's first process ignores SIGTERM unless it traps it.
    "pause": "#!/bin/sh\ntrap 'exit 0' TERM INT\nsleep 2147483647 & wait\n",
}
WEB_SERVER = {"Entrypoint": ["/agnhost"], "Cmd": ["test-webserver"]}
# By the last part of the image's name.
CONFIGS = {
    "agnhost": {"Entrypoint": ["/agnhost"], "Cmd": ["pause"]},
    "busybox": {"Cmd": ["sh"]},
    "httpd": {"Cmd": ["nginx"]},
    "jessie-dnsutils": {"Cmd": ["bash"]},
    "kitten": WEB_SERVER,
    "nautilus": WEB_SERVER,
    "nginx": {"Cmd": ["nginx"]},
    "nonewprivs": {"Cmd": ["nnp"]},
    "nonroot": {"Cmd": ["sh"], "User": "1234"},
    "pause": {"Entrypoint": ["/pause"], "User": "65535:65535"},
}
WITH_PAGES = ("kitten", "nautilus")


def archive(programs):
    """A tar in `docker save` form. `programs` is what `programs.build` returned."""
    sources = (Path(file).read_text() for file in (__file__, debian.__file__))
    recipe = (platform.freedesktop_os_release(), programs.name, *sources)
    folder = tools.cached("conformance-images", recipe, lambda folder: _build(folder, programs))
    return folder / "conformance.tar"


def _build(folder, programs):
    tools.say("building stand-ins for the suite's images")
    with tempfile.TemporaryDirectory(dir=folder) as work:
        base = debian.pack(_root(Path(work), programs))
        own = {
            name: debian.pack(shutil.copytree(programs / "files" / name / "html", Path(work, name)))
            for name in WITH_PAGES
        }
        own["busybox"] = _busybox_shell(Path(work, "shell.tar"))
        images = {}
        for tag in image.run(programs / "e2e.test", "--list-images").split():
            name = tag.rpartition("/")[2].partition(":")[0]
            if name in CONFIGS:
                # The label gives each its own ID, as specs that change an image compare them.
                config = {"Env": [f"PATH={host.SYSTEM_PATH}"], "Labels": {"stands-for": tag}}
                images[tag] = [base, *filter(None, [own.get(name)])], config | CONFIGS[name]
        archives.save(folder / "conformance.tar", images)


def _busybox_shell(layer):
    """One spec expects the wording of busybox's /bin/sh. The `sh` on PATH stays bash."""
    with tarfile.open(layer, "w") as tar:
        archives.add(tar, "usr/bin/sh", type=tarfile.SYMTYPE, linkname="busybox")
        archives.add(tar, "usr/local/bin/sh", type=tarfile.SYMTYPE, linkname="/usr/bin/bash")
    return layer


def _root(work, programs):
    root = debian.make_root(work, PACKAGES, FILES)
    for name, target in LINKS.items():
        (root / "usr/bin" / name).unlink()
        (root / "usr/bin" / name).symlink_to(target)
    shutil.copy(programs / "agnhost", root)
    (root / "agnhost-2").symlink_to("agnhost")
    (root / "uploads").mkdir()
    for file in (programs / "files/agnhost/porter").glob("localhost.*"):
        shutil.copy(file, root)
    Path(shutil.copy(programs / "nonewprivs", root / "usr/bin/nnp")).chmod(0o6755)
    return root

"""The Dockerfile, built with buildah on a base from debootstrap, so with no registry.

The base has conda-forge's Python where the default base has its own. Both are of one version and
built with PGO and LTO, and neither comes with bytecode.

`make image` runs this file. A test that needs the image calls `load(lab)`.
"""

import ast
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab import host, netns, tools
from tests.lab.options import ROOT, LabError

IMAGE = "vk:lab"
PYTHON = re.search(r"BASE=python:([\d.]+)", (ROOT / "Dockerfile").read_text())[1]
BASE = f"localhost/vk-base:bookworm-python{PYTHON}"
# Of conda-forge's Python: the libraries that vk and pip load, and the modules that neither does.
LIBRARIES = ("bz2", "crypto", "expat", "ffi", "lzma", "mpdec", "ssl", "uuid", "z", "zstd")
UNUSED = ("__pycache__", "site-packages", "config-3*", "idlelib", "*tkinter*", "test", "_test*")
SPARE = ("usr/share/doc", "usr/share/locale", "usr/share/man", "var/cache/apt", "var/lib/apt")
WANTED = "wanted"  # Left by `make image`. Without it, labs save the time of loading the image.


def archive():
    """This checkout's newest image, once `make image` has been run in it."""
    folder = _folder()
    return next(folder.glob("*.tar"), None) if (folder / WANTED).exists() else None


def load(lab):
    """Give both nodes an image of the source as it is now, and return its name."""
    load_once(lab, build())
    return IMAGE


def load_once(lab, tar):
    if not (loaded := lab.folder / f"image-{tar.stem}").exists():
        lab.load_image(tar)
        loaded.touch()


def build():
    """A tar of the image, built again only if the source has changed."""
    tar = _folder() / f"{source_digest()}.tar"
    if not tar.exists():
        build_from(ROOT, IMAGE, tar)
    return tar


def build_from(source, image, tar):
    """Build the Dockerfile in `source` into `tar`, which replaces any other tar in its folder."""
    with (tools.cache() / ".image.lock").open("w") as lock, netns.outside():
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tar.exists():
            install_tools()
            _ensure_base()
            tar.parent.mkdir(exist_ok=True)
            _build(source, image, tar)
            # Under sudo the archive stays its user's. Only root can read buildah's store.
            run("chown", "-R", f"--reference={tools.cache()}", tar.parent, lock.name)


def install_tools():
    packages = {"buildah": "buildah", "debootstrap": "debootstrap", "strip": "binutils"}
    if missing := [package for program, package in packages.items() if not host.which(program)]:
        host.apt_install(*missing)


def _folder():
    return tools.cache() / f"image-{hashlib.sha256(bytes(ROOT)).hexdigest()[:8]}"


def source_digest():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    digest = hashlib.sha256()
    for name in ["Dockerfile", *(line[1:] for line in lines if line.startswith("!"))]:
        for path in sorted([ROOT / name, *(ROOT / name).rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(bytes(path) + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]


def run(*command, cwd=None):
    """What the command printed. Raises LabError."""
    environment = os.environ | {"PATH": host.SYSTEM_PATH}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise LabError(f"{command[0]} failed:\n{done.stdout[-4000:]}")
    return done.stdout.strip()


def _buildah(*arguments):
    store = tools.cache() / "buildah"
    return run("buildah", "--root", store / "root", "--runroot", store / "run", *arguments)


def _ensure_base():
    if BASE in _buildah("images", "--format", "{{.Name}}:{{.Tag}}"):
        return
    tools.say("making a base image with debootstrap, which takes a minute the first time")
    container = _buildah("from", "scratch").splitlines()[-1]
    try:
        root = Path(_buildah("mount", container).splitlines()[-1])
        # In namespaces of its own, so that an interrupted run leaves nothing mounted.
        debootstrap = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "debootstrap")
        run(*debootstrap, "--variant=minbase", "--include=ca-certificates", "bookworm", root)
        _add_python(root / "usr/local")
        for name in SPARE:
            shutil.rmtree(root / name, ignore_errors=True)
        # conda-forge's OpenSSL would look for the system's CAs in the lab's cache.
        settings = f"--env=PATH={host.SYSTEM_PATH}", "--env=SSL_CERT_DIR=/etc/ssl/certs"
        _buildah("config", *settings, container)
        _buildah("commit", "--quiet", container, BASE)
    finally:
        _buildah("rm", container)


def python():
    """The interpreter that the image has, outside it."""
    with_gil = f"*_cp{PYTHON.replace('.', '')}"
    return tools.conda("image-python", f"python {PYTHON}.* {with_gil}") / "python3"


def _add_python(prefix):
    """Copy the interpreter to `prefix`, without the debug symbols that every lab would unpack."""
    source, stdlib = python().parents[1], f"lib/python{PYTHON}"
    shutil.copy(python(), prefix / "bin/python3")
    shutil.copytree(source / stdlib, prefix / stdlib, ignore=shutil.ignore_patterns(*UNUSED))
    for name in LIBRARIES:
        for library in source.glob(f"lib/lib{name}.so.*"):
            shutil.copy(library, prefix / "lib", follow_symlinks=False)
    run("strip", prefix / "bin/python3", *(prefix / stdlib).glob("lib-dynload/*.so"))


def _build(source, image, tar):
    tools.say(f"building {image}")
    name = f"localhost/{tar.parent.name}"
    with tempfile.NamedTemporaryFile("w") as settings:
        _buildah(
            *("bud", "--layers", "--isolation=chroot", "--pull-never", f"--build-arg=BASE={BASE}"),
            *(*pip_mounts(settings), "--tag", name, source),
        )
    draft = tar.with_suffix(".new")
    draft.unlink(missing_ok=True)
    _buildah("push", "--quiet", name, f"docker-archive:{draft}:{image}")
    for old in tar.parent.glob("*.tar"):
        old.unlink()
    draft.rename(tar)


def pip_mounts(file):
    """Lends the build this machine's package index and CA bundle. Neither stays in the image."""
    listed = subprocess.run(
        [sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True
    )
    mounts, settings = [f"--volume={file.name}:/etc/pip.conf:ro"], {}
    for line in listed.stdout.splitlines()[::-1]:  # The environment's come first, and win.
        key, _, value = line.partition("=")
        if (key := key.rpartition(".")[2]) in ("cert", "index-url", "proxy", "trusted-host"):
            settings[key] = ast.literal_eval(value)
    if "cert" in settings:
        mounts.append(f"--volume={settings['cert']}:/run/pip.crt:ro")
        settings["cert"] = "/run/pip.crt"
    file.write("[global]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items()))
    file.flush()
    return mounts


def main():
    host.become_root([sys.executable, "-m", "tests.lab.image"])
    try:
        if reason := host.obstacle():
            raise LabError(reason)
        tar = build()
    except LabError as error:
        return f"error: {error}"
    (tar.parent / WANTED).touch()
    tools.say(f"labs started from now on hold {IMAGE}; its archive is {tar}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""The images that every node starts with, made from the machine's static busybox."""

import subprocess
import tarfile
from pathlib import Path

from tests.lab import archives, host, tools
from tests.lab.manifests import LAB_IMAGE

SANDBOX_IMAGE = "pause:lab"


def archive():
    """A tar in `docker save` form."""
    program = Path(host.static_busybox())
    recipe = (program.stat().st_mtime, Path(__file__).read_text())
    return tools.cached("busybox", recipe, lambda folder: _build(folder, program)) / "images.tar"


def _build(folder, program):
    layer = folder / "layer.tar"
    _write_layer(layer, program)
    commands = {LAB_IMAGE: ["sh"], SANDBOX_IMAGE: ["sleep", "2147483647"]}
    images = {tag: ([layer], {"Env": ["PATH=/bin"], "Cmd": run}) for tag, run in commands.items()}
    archives.save(folder / "images.tar", images)


def _write_layer(layer, program):
    applets = subprocess.check_output([program, "--list"], text=True).split()
    with tarfile.open(layer, "w") as tar:
        for name in ("bin", "etc", "root", "var", "tmp"):
            archives.add(tar, name, type=tarfile.DIRTYPE, mode=0o1777 if name == "tmp" else 0o755)
        archives.add(tar, "bin/busybox", program.read_bytes(), mode=0o755)
        archives.add(
            tar, "etc/passwd", b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
        )
        archives.add(tar, "etc/group", b"root:x:0:\nnobody:x:65534:\n")
        for applet in sorted(set(applets) - {"busybox"}):
            archives.add(tar, f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")

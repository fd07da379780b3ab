"""The images that every node starts with, made from the machine's static busybox."""

import hashlib
import io
import json
import platform
import subprocess
import tarfile
from pathlib import Path

from tests.lab import host, tools
from tests.lab.manifests import LAB_IMAGE

SANDBOX_IMAGE = "pause:lab"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def archive():
    """A tar in `docker save` form."""
    program = Path(host.static_busybox())
    recipe = (program.stat().st_mtime, Path(__file__).read_text())
    return tools.cached("busybox", recipe, lambda folder: _build(folder, program)) / "images.tar"


def _build(folder, program):
    layer = _layer(program)
    files, manifest = {"layer.tar": layer}, []
    for tag, command in ((LAB_IMAGE, ["sh"]), (SANDBOX_IMAGE, ["sleep", "2147483647"])):
        config = {
            "architecture": ARCHITECTURES.get(platform.machine(), platform.machine()),
            "os": "linux",
            "config": {"Env": ["PATH=/bin"], "Cmd": command},
            "rootfs": {
                "type": "layers",
                "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"],
            },
        }
        name = f"{command[0]}.json"
        files[name] = json.dumps(config).encode()
        manifest.append({"Config": name, "RepoTags": [tag], "Layers": ["layer.tar"]})
    files["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(folder / "images.tar", "w") as tar:
        for name, content in files.items():
            _add(tar, name, content)


def _layer(program):
    applets = subprocess.check_output([program, "--list"], text=True).split()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name in ("bin", "etc", "root", "var", "tmp"):
            _add(tar, name, type=tarfile.DIRTYPE, mode=0o1777 if name == "tmp" else 0o755)
        _add(tar, "bin/busybox", program.read_bytes(), mode=0o755)
        _add(tar, "etc/passwd", b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
        _add(tar, "etc/group", b"root:x:0:\nnobody:x:65534:\n")
        for applet in sorted(set(applets) - {"busybox"}):
            _add(tar, f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
    return buffer.getvalue()


def _add(tar, name, content=b"", **fields):
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for field, value in fields.items():
        setattr(entry, field, value)
    tar.addfile(entry, io.BytesIO(content))

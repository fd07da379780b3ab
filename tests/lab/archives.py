"""Container images as tars in `docker save` form, which containerd imports."""

import hashlib
import io
import json
import platform
import tarfile

ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def save(archive, images):
    """`images` has each tag's layers, which are tar files, and its config, such as `Cmd`."""
    names = {layer: _digest(layer) for layers, _ in images.values() for layer in layers}
    manifest = []
    with tarfile.open(archive, "w") as tar:
        for layer, name in names.items():
            tar.add(layer, name)
        for number, (tag, (layers, config)) in enumerate(images.items()):
            own = [names[layer] for layer in layers]
            description = {
                "architecture": ARCHITECTURES.get(platform.machine(), platform.machine()),
                "os": "linux",
                "config": config,
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{name}" for name in own]},
            }
            add(tar, f"{number}.json", json.dumps(description).encode())
            manifest.append({"Config": f"{number}.json", "RepoTags": [tag], "Layers": own})
        add(tar, "manifest.json", json.dumps(manifest).encode())


def add(tar, name, content=b"", **fields):
    """Add a file, or with `type` another kind of entry. `fields` are those of a TarInfo."""
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for field, value in fields.items():
        setattr(entry, field, value)
    tar.addfile(entry, io.BytesIO(content))


def _digest(file):
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()

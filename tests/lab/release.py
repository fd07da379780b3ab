"""An earlier vk, taken from git's history, for tests of an upgrade and for the benchmark."""

import shutil
import subprocess

from tests.lab import image, tools
from tests.lab.options import ROOT, LabError
from tests.lab.workstation import write_command

COMMIT = "74cb304"
FIRST_COMMIT = "17e3fe6"  # The first release. What it stored must still open.
# Built with today's dependencies, the release's image shares most layers with today's.
# It lacks only the kubernetes package, which the release imports for credential plugins alone.
BUILD_FILES = (
    "Dockerfile",
    "pyproject.toml",
    "constraints.txt",
    ".dockerignore",
    "image/compile.py",
)
# The Dockerfile gets these as well, for the packages that only the releases import.
EXTRA_STAGE = """
FROM dependencies AS earlier
RUN /opt/tools/bin/pip --python /opt/vk/bin/python install --quiet --no-cache-dir --root /earlier \\
    --constraint /constraints.txt aiohttp aiohttp-socks
"""
EXTRA_COPY = "COPY --from=earlier /earlier/opt/vk /opt/vk\n"
# The releases keep their keys in memory with this function, which conda's Python lacks.
MEMFD_CREATE = """
import os
if not hasattr(os, "memfd_create"):
    import ctypes
    os.memfd_create = lambda name: ctypes.CDLL(None).memfd_create(name.encode(), 1)
"""


class Release:
    """The release's source, unpacked in `folder`, with its `command` and its `chart`."""

    def __init__(self, folder, commit=COMMIT):
        self.commit = commit
        self.source = folder / "source"
        self.source.mkdir()
        subprocess.run(["tar", "-x", "-C", self.source], input=_archive(commit), check=True)
        with (self.source / "vk/__init__.py").open("a") as package:
            package.write(MEMFD_CREATE)
        self.chart = self.source / "charts/vk"
        self.command = write_command(folder / "vk", self.source)

    def load_image(self, lab):
        """Give both nodes the release's image, and return its name."""
        name, tag = f"{self.commit}.tar", f"vk:{self.commit}"

        def build(folder):
            for file in BUILD_FILES:
                (self.source / file).parent.mkdir(exist_ok=True)
                shutil.copy2(ROOT / file, self.source / file)
            _adapt_build_files(self.source)
            image.build_from(self.source, tag, folder / name)

        recipe = [tag, MEMFD_CREATE, EXTRA_STAGE, *((ROOT / f).read_text() for f in BUILD_FILES)]
        image.load_once(lab, tools.cached("released-image", recipe, build) / name)
        return tag


def _adapt_build_files(source):
    """Give today's build files a release's further packages, and its entry point."""
    dockerfile, project = source / "Dockerfile", source / "pyproject.toml"
    stages, keyword, last = dockerfile.read_text().rpartition("\nFROM ")
    dockerfile.write_text(stages + EXTRA_STAGE + keyword + last + EXTRA_COPY)
    project.write_text(project.read_text().replace("vk.__main__:main", "vk.cli:main"))


def _archive(commit):
    # The tests run as root, and git distrusts a checkout that belongs to another user.
    command = ["git", "-c", f"safe.directory={ROOT}", "archive", "--end-of-options", commit]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    if done.returncode:
        raise LabError(
            f"git cannot find the commit {commit}: {done.stderr.decode().strip()}. "
            "In a shallow clone, run `git fetch --unshallow`."
        )
    return done.stdout

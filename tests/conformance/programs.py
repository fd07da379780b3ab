"""The suite's Go programs, built once into the lab's cache."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.lab import tools
from tests.lab.options import LabError

SOURCE = Path(__file__).with_name("suite")
# Optimising Kubernetes' own packages would take longer than it saves.
FLAGS = ("-gcflags=all=-dwarf=false", "-gcflags=k8s.io/...=-dwarf=false -N -l", "-ldflags=-s -w")
PROGRAMS = (
    "github.com/onsi/ginkgo/v2/ginkgo",
    "k8s.io/kubernetes/test/images/agnhost",
    "k8s.io/kubernetes/test/images/nonewprivs",
)
IMAGE_FILES = ("agnhost/porter", "kitten/html", "nautilus/html")


def build():
    """The folder with `e2e.test`, the PROGRAMS, and under `files` the IMAGE_FILES."""
    recipe = [FLAGS, PROGRAMS, IMAGE_FILES, *map(Path.read_text, sorted(SOURCE.iterdir()))]
    return tools.cached("conformance", recipe, _build)


def _build(folder):
    tools.say("building Kubernetes' e2e suite, which takes five to ten minutes the first time")
    _go("test", "-c", "-vet=off", *FLAGS, "-o", folder / "e2e.test", ".")
    _go("build", "-buildvcs=false", *FLAGS, "-o", f"{folder}/", *PROGRAMS)
    kubernetes = Path(_go("list", "-m", "-f", "{{.Dir}}", "k8s.io/kubernetes").strip())
    for name in IMAGE_FILES:
        (copies := folder / "files" / name).mkdir(parents=True)
        for file in (kubernetes / "test/images" / name).iterdir():
            shutil.copyfile(file, copies / file.name)


def _go(*arguments):
    environment = os.environ | {"CGO_ENABLED": "0", "GOGC": "400"}
    command = [tools.go(), *arguments]
    done = subprocess.run(command, cwd=SOURCE, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise LabError("could not build Kubernetes' e2e suite; Go's message is above.")
    return done.stdout

"""The programs that the lab runs, fetched once into a cache that all of a user's labs share."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.lab import netns
from tests.lab.options import ROOT, LabError

CACHE_VARIABLE = "VK_LAB_CACHE"
GO_TOOLCHAIN = "go1.27.3"
HELM = {3: "kubernetes-helm 3.*", 4: "kubernetes-helm 4.*"}
METRICS_SERVER = "sigs.k8s.io/metrics-server/cmd/metrics-server@v0.8.1"
LOCAL_PATH_PROVISIONER = "github.com/rancher/local-path-provisioner@v0.0.37"


def say(message):
    print(f"lab: {message}", file=sys.stderr, flush=True)


def cache():
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get(CACHE_VARIABLE) or base / "vk-lab").absolute()
    path.mkdir(parents=True, exist_ok=True)
    return path


def before_fetch(name):
    """Called when a tool is not in the cache. `make unit` replaces it, to skip the test."""


def cached(name, recipe, build):
    """The folder that `build(folder)` fills, once for each `recipe` however many labs ask."""
    folder = cache() / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    done = folder / ".done"
    if done.exists():
        return folder
    before_fetch(name)
    lock = cache() / f".{folder.name}.lock"
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)  # What an interrupted build left.
            folder.mkdir()
            with netns.outside():
                build(folder)
            done.touch()
            if os.geteuid() == 0:  # Under sudo the cache stays its user's.
                subprocess.run(["chown", "-hR", f"--reference={cache()}", folder, lock], check=True)
    return folder


def conda(name, *specs):
    """The bin folder of an environment with these conda-forge packages."""
    return cached(name, specs, lambda folder: fetch_packages(folder, *specs)) / "bin"


def fetch_packages(folder, *specs):
    """Make the folder an environment with these conda-forge packages."""
    say(f"fetching {', '.join(specs)} from conda-forge")
    # In a process of its own, as rattler's threads would outlive the call.
    code = "import sys; from tests.lab.tools import install; install(*sys.argv[1:])"
    if subprocess.run([sys.executable, "-c", code, folder, *specs], cwd=ROOT).returncode:
        raise LabError(f"could not fetch {', '.join(specs)}. Check the network and try again.")


def install(folder, *specs):
    """Install the packages, and end this process."""
    import rattler

    async def solve_and_install():
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(records, folder, show_progress=sys.stderr.isatty())

    try:
        asyncio.run(solve_and_install())
    except Exception as error:  # rattler's errors share no base class.
        say(error)
        os._exit(1)
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down in order.


def kubernetes(version):
    """The folder with that minor version's servers, kubelet, kube-proxy and kubectl."""
    parts = ("server", "node", "client")
    return conda(f"kubernetes-{version}", *(f"kubernetes-{part} {version}.*" for part in parts))


def etcd():
    return conda("etcd", "etcd 3.4.*") / "etcd"


def coredns():
    return conda("coredns", "coredns 1.8.*") / "coredns"


def helm(major=4):
    return conda(f"helm-{major}", HELM[major]) / "helm"


def prometheus():
    return conda("prometheus", "prometheus 2.34.*") / "prometheus"


def newest_python():
    return conda("python", "python >=3.13") / "python3"


def go():
    """The machine's Go, or else conda-forge's. Run it with `go_environment()`."""
    return Path(shutil.which("go") or conda("go", "go-nocgo >=1.24") / "go")


def go_environment():
    return os.environ | {"GOTOOLCHAIN": GO_TOOLCHAIN, "CGO_ENABLED": "0"}


def metrics_server():
    return _go_install("metrics-server", METRICS_SERVER)


def local_path_provisioner():
    return _go_install("local-path-provisioner", LOCAL_PATH_PROVISIONER)


def _go_install(name, package):
    def build(folder):
        say(f"building {name}, which takes several minutes the first time")
        environment = go_environment() | {"GOBIN": str(folder)}
        if subprocess.run([go(), "install", package], env=environment).returncode:
            raise LabError(f"could not build {package}; Go's message is above.")

    return cached(name, package, build) / name


def kine():
    return _go_build("kine")


def enforcer():
    return _go_build("enforcer")


def _go_build(name):
    """Build the program whose source is in the folder of that name, beside this file."""
    source = Path(__file__).with_name(name)

    def build(folder):
        say(f"building {name}, which takes several minutes the first time")
        command = [go(), "build", "-buildvcs=false", "-o", folder / name, "."]
        if subprocess.run(command, cwd=source, env=go_environment()).returncode:
            raise LabError(f"could not build {name}; Go's message is above.")

    return cached(name, [file.read_text() for file in sorted(source.iterdir())], build) / name


def fetch(options):
    """Everything that a lab with these options starts with. Needs no root."""
    for version in {options.kube, options.provider_kube or options.kube}:
        kubernetes(version)
    kine() if options.datastore == "kine" else etcd()
    if options.policies:
        enforcer()
    coredns()
    helm()

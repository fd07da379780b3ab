"""Real Dask, PyTorch and JupyterHub in one conda environment, which pods mount from the machine.

As an image it would take 2 GB of memory on every node. The pods run `app:lab` and mount the
environment as a `hostPath`, so their peering needs `--pod-security=privileged`.
"""

import subprocess

from tests.lab import apps, host, tools
from tests.lab.options import LabError

PACKAGES = (
    *("python 3.13.*", "pip", "pytorch-cpu 2.14.*"),
    *("distributed 2026.8.*", "pandas", "pyarrow"),
    *("jupyterhub-base 5.4.*", "configurable-http-proxy 5.2.*", "jupyter_server 2.*"),
)
KUBESPAWNER = "jupyterhub-kubespawner==7.1.*"  # conda-forge lacks it.
QUIETLY = ("--quiet", "--root-user-action=ignore")
# The mount is read-only, so otherwise every pod would compile these anew.
WARM_UP = (
    "import torch.distributed.run, dask.dataframe, distributed.cli.dask_worker, "
    "distributed.cli.dask_scheduler, jupyterhub.app, jupyterhub.singleuser, "
    "jupyter_server.serverapp, kubespawner"
)


def programs():
    """The environment's `bin` folder."""
    return tools.cached("environment", (PACKAGES, KUBESPAWNER, WARM_UP), _build) / "bin"


def _build(folder):
    tools.fetch_packages(folder, *PACKAGES)
    python = [folder / "bin/python", "-I"]
    for arguments in (["-m", "pip", "install", *QUIETLY, KUBESPAWNER], ["-c", WARM_UP]):
        if subprocess.run([*python, *arguments]).returncode:
            raise LabError(f"could not finish {folder}; Python's message is above.")


def mount(programs):
    """The volume and the container's fields that put the `bin` folder `programs` first on PATH."""
    path = str(programs.parent)
    volume = {"name": "programs", "hostPath": {"path": path, "type": "Directory"}}
    return volume, {
        "image": apps.IMAGE,
        "env": [{"name": "PATH", "value": f"{programs}:{host.SYSTEM_PATH}"}],
        "volumeMounts": [{"name": "programs", "mountPath": path, "readOnly": True}],
    }

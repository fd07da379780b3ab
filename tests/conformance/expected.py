"""The specs that are expected to fail, from `expected.yaml`."""

import subprocess
from pathlib import Path

import yaml

from tests.lab.options import LabError

FILE = Path(__file__).with_name("expected.yaml")


def failures(setup, names):
    """The cause of each failure in that setup, by the spec's name. `names` are of all specs."""
    causes = {}
    for group in yaml.safe_load(FILE.read_text()):
        if unknown := set(group["specs"]) - set(names):
            raise LabError(f"{FILE.name} lists a spec that the suite lacks: {min(unknown)}")
        device = group.get("unless the kernel has")
        if setup in group["setups"] and not (device and _kernel_has(device)):
            causes |= dict.fromkeys(group["specs"], group["cause"])
    return causes


def _kernel_has(device):
    command = ["unshare", "--net", "ip", "link", "add", "trial", "type", device]
    return subprocess.run(command, capture_output=True).returncode == 0

"""What can differ between two labs."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DISTROS = ("k3s", "rke2", "kubernetes")
DATASTORES = ("etcd", "kine")
KUBE_VERSIONS = ("1.30", "1.31", "1.32", "1.33", "1.34")
MAX_SERVERS = 9  # An apiserver takes about 300 MB.


class LabError(Exception):
    """The lab cannot do what was asked. The message is written for the user."""


@dataclass(frozen=True)
class Options:
    """docs/lab.md describes each field."""

    distro: str = "k3s"
    servers: int = 1
    kube: str = KUBE_VERSIONS[-1]
    provider_kube: str | None = None
    ipv6: bool = False
    egress: bool = True
    certificate_seconds: int | None = None
    provider_pod_security: str | None = None
    audit: bool = False
    datastore: str = "etcd"
    progress_notify: bool = False
    routed: bool = False
    host_ports: bool = False

    def __post_init__(self):
        _one_of("DISTRO", self.distro, DISTROS)
        _one_of("DATASTORE", self.datastore, DATASTORES)
        _one_of("KUBE", self.kube, KUBE_VERSIONS)
        _one_of("PROVIDER_KUBE", self.provider_kube or self.kube, KUBE_VERSIONS)
        if self.servers not in range(1, MAX_SERVERS + 1):
            raise LabError(f"SERVERS is {self.servers!r}. Give a number from 1 to {MAX_SERVERS}.")

    @classmethod
    def choose(cls, **given):
        """The defaults, then make's variables, then what the caller gave."""
        names = ("distro", "servers", "kube", "provider_kube", "datastore")
        chosen = {name: value for name in names if (value := os.environ.get(name.upper()))}
        if chosen.get("servers", "").isdecimal():
            chosen["servers"] = int(chosen["servers"])
        return cls(**chosen | given)


def _one_of(variable, value, choices):
    if value not in choices:
        raise LabError(f"{variable} is {value!r}. Give one of: {', '.join(choices)}.")

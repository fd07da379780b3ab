"""What can differ between two labs."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VARIABLES = (
    *("DISTRO", "KUBE", "PROVIDER_KUBE", "DATASTORE"),
    *("SERVERS", "NODES", "POLICIES", "RANGES"),
)
DISTROS = ("k3s", "rke2", "kubernetes")
DATASTORES = ("etcd", "kine")
KUBE_VERSIONS = ("1.30", "1.31", "1.32", "1.33", "1.34")
RANGES = ("same", "apart")
MAX_SERVERS = 9  # An apiserver takes about 300 MB.
MAX_NODES = 4  # Each has a kubelet, a containerd and its own copy of every image, in memory.
SWITCH = {"0": False, "1": True}


class LabError(Exception):
    """The lab cannot do what was asked. The message is written for the user."""


@dataclass(frozen=True)
class Options:
    """The keywords of `new_lab`. docs/lab.md describes those that are also make's VARIABLES."""

    distro: str = "k3s"
    servers: int = 1
    nodes: int = 1
    policies: bool = False
    ranges: str = "same"
    kube: str = KUBE_VERSIONS[-1]
    provider_kube: str | None = None
    ipv6: bool = False  # Dual-stack clusters, whose servers, Services and workstation prefer IPv6.
    egress: bool = True  # False is the egress mode `disabled`: the apiserver dials nodes directly.
    certificate_seconds: int | None = None  # The longest life of a certificate from the CSR API.
    provider_pod_security: str | None = None  # The provider's default Pod Security level.
    audit: bool = False  # `cluster.audit_events()` then lists the API requests.
    datastore: str = "etcd"
    # etcd reports its revision every second. Otherwise a watch with no resourceVersion can time
    # out, as the lab's etcd 3.4.16 cannot be asked for it.
    progress_notify: bool = False
    routed: bool = False  # Each cluster's pods have their own range, with routes between the two.
    host_ports: bool = False  # The nodes open pods' host ports.
    proxy_mode: str = "iptables"  # kube-proxy's, or else `nftables`.

    def __post_init__(self):
        _one_of("DISTRO", self.distro, DISTROS)
        _one_of("DATASTORE", self.datastore, DATASTORES)
        _one_of("KUBE", self.kube, KUBE_VERSIONS)
        _one_of("PROVIDER_KUBE", self.provider_kube or self.kube, KUBE_VERSIONS)
        _one_of("RANGES", self.ranges, RANGES)
        _count("SERVERS", self.servers, MAX_SERVERS)
        _count("NODES", self.nodes, MAX_NODES)
        if not isinstance(self.policies, bool):
            raise LabError(f"POLICIES is {self.policies!r}. Give 1 or 0.")

    @classmethod
    def choose(cls, **given):
        """The defaults, then make's variables, then what the caller gave."""
        chosen = {name.lower(): value for name in VARIABLES if (value := os.environ.get(name))}
        for name in ("servers", "nodes"):
            if chosen.get(name, "").isdecimal():
                chosen[name] = int(chosen[name])
        if chosen.get("policies") in SWITCH:
            chosen["policies"] = SWITCH[chosen["policies"]]
        return cls(**chosen | given)


def _count(variable, value, most):
    if value not in range(1, most + 1):
        raise LabError(f"{variable} is {value!r}. Give a number from 1 to {most}.")


def _one_of(variable, value, choices):
    if value not in choices:
        raise LabError(f"{variable} is {value!r}. Give one of: {', '.join(choices)}.")

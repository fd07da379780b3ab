"""Reads the resolv.conf that a kubelet gave the gateway's pod."""

import ipaddress
import itertools
from dataclasses import dataclass
from pathlib import Path

from vk.errors import VkError


@dataclass(frozen=True)
class ResolvConf:
    nameservers: tuple[str, ...]
    domain: str  # The cluster domain.


def read_resolv_conf(path: str = "/etc/resolv.conf") -> ResolvConf:
    """Read the nameservers and the cluster domain that a kubelet gave this pod.

    Raises VkError if the file is unreadable, or lacks either.
    """
    advice = "The gateway must run in a pod with dnsPolicy ClusterFirst, in a cluster with DNS."
    try:
        text = Path(path).read_text(errors="replace")
    except OSError as error:
        raise VkError(f"cannot read {path}: {error.strerror}. {advice}") from None
    nameservers: list[str] = []
    search: list[str] = []
    for line in text.splitlines():
        match line.split():
            case ["nameserver", address, *_] if _is_address(address):
                nameservers.append(address)
            case ["search", *names]:
                search = [name.lower().rstrip(".") for name in names]
    if not nameservers:
        raise VkError(f"{path} names no nameserver. {advice}")
    # A kubelet writes NAMESPACE.svc.DOMAIN, svc.DOMAIN and DOMAIN. The namespace may be `svc` too.
    for first, second in itertools.pairwise(search):
        if second.startswith("svc.") and first.partition(".")[2] == second:
            return ResolvConf(tuple(nameservers), second.removeprefix("svc."))
    for name in search:
        if name.startswith("svc."):
            return ResolvConf(tuple(nameservers), name.removeprefix("svc."))
    raise VkError(f"the search path in {path} has no entry svc.DOMAIN. {advice}")


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True

"""Parsers for the text of flags and chart values. Each raises VkError for invalid text.

`--help` loads this module, so it imports nothing that is slow to load.
"""

import ipaddress
import re
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from vk.errors import VkError
from vk.inputs import limits
from vk.kube import quantity
from vk.peering import names, placement

HTTPS_PORT = 443
MAX_FURTHER_CLASS = limits.MAX_DNS_NAME - names.MAX_NAME - len("-")

RESOURCE_FLAGS = {
    "cpu": ("CORES", "CPU to offer. Default: what is free."),
    "memory": ("BYTES", "Memory to offer, such as 16Gi."),
    "pods": ("N", "Number of pods to offer."),
}


def parse_url(text: str, source: str) -> str:
    from vk.kube.dial import check_url

    return check_url(text, source)


def parse_ip(text: str, source: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip().strip("[]")))
    except ValueError:
        raise VkError(f"{source} {text!r} is not an IP address. Write it like 192.0.2.7.") from None


def parse_tls_name(text: str, source: str) -> str:
    from vk.kube.tls import check_name

    return text and check_name(text, source)


def parse_storage_classes(items: Sequence[str], source: str) -> tuple[str, ...]:
    """Check the names of the provider's classes. An empty first one stands for its default."""
    for item in items:
        placement.parse_class(item, source, "StorageClass")
    further = dict.fromkeys(items[1:])
    if "" in further:
        raise VkError(f"only the first class of {source} may be empty. Name the others.")
    if too_long := next((each for each in further if len(each) > MAX_FURTHER_CLASS), None):
        raise VkError(
            f"{too_long} in {source} is too long to become part of a class NAME-CLASS: at most "
            f"{MAX_FURTHER_CLASS} characters. Give it first."
        )
    return (items[0], *further) if any(items) else ()


def parse_pod_api_server(text: str, source: str) -> str:
    host_and_port(text)
    return text


def host_and_port(address: str) -> tuple[str, int]:
    """Split the address of --pod-api-server into a host and a port.

    Raises VkError if it has more than that, as in-cluster clients are given only those two.
    """
    try:
        url = urlsplit(address if "://" in address else f"https://{address}")
        extras = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
        host = url.hostname or ""
        if url.scheme == "https" and re.fullmatch(r"[-\w.:]+", host) and not extras:
            return host, url.port or HTTPS_PORT
    except ValueError:
        pass
    raise VkError(
        "--pod-api-server takes https://HOST[:PORT], with no user or path: "
        "in-cluster clients are given only a host and a port."
    )


def parse_resources(items: Iterable[str], source: str) -> dict[str, str]:
    """Parse NAME=AMOUNT items, such as nvidia.com/gpu=2, into the capacity to offer."""
    resources: dict[str, str] = {}
    for item in items:
        name, equals, amount = item.partition("=")
        known = name in (*RESOURCE_FLAGS, "ephemeral-storage") or name.startswith("hugepages-")
        if not (equals and re.fullmatch(placement.QUALIFIED_NAME, name) and (known or "/" in name)):
            raise VkError(
                f"{source} {item!r} does not name a resource and an amount. "
                "Write it like nvidia.com/gpu=2 or ephemeral-storage=50Gi."
            )
        _check_amount(name, amount, source if source == f"--{name}" else f"{source} {name}")
        if resources.setdefault(name, amount) != amount:
            raise VkError(f"{name} is given as both {resources[name]} and {amount}. Keep one.")
    return resources


def _check_amount(name: str, text: str, source: str) -> None:
    counted = name == "pods" or "/" in name
    example = "8 or 500m" if name == "cpu" else "8" if counted else "512Mi or 16Gi"
    try:
        amount = quantity.parse(text) * (quantity.MILLI if name == "cpu" else 1)
    except ValueError:
        amount = None
    # A size such as 512m is a fraction of a byte. Whoever writes that means 512M.
    fraction = amount is not None and amount.denominator > 1 and (counted or text.endswith("m"))
    if amount is None or fraction or amount > quantity.LARGEST:
        raise VkError(f"{text!r} is not a valid amount for {source}. Write it like {example}.")

"""A peering's options, each declared once, as a field of `Options`.

The flags of `vk run` and `vk peer` are built from these fields. So are the chart's values, its
schema and the arguments that it passes: after a change, run `python -m vk.install.chart_files`.
`--help` loads this module, so it imports nothing that is slow to load.
"""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, get_args
from urllib.parse import urlsplit

from vk import names
from vk.errors import VkError
from vk.kube.resources import Json
from vk.network import parse_expose, parse_link_address
from vk.node import labels, placement, quantity
from vk.node.placement import Placement
from vk.option_kinds import Choice, Labels, List, Map, Number, Option, Switch, Text, Tolerations

HTTPS_PORT = 443
MIN_LIFETIME = 600  # The least that the CSR API grants.
MAX_LIFETIME = 2**31 - 1

_RESOURCE_FLAGS = {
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


def _parse_tls_name(text: str, source: str) -> str:
    from vk.kube.tls import check_name

    return text and check_name(text, source)


def _parse_storage_class(text: str, source: str) -> str | None:
    return placement.parse_class(text, source, "StorageClass")


def _parse_pod_api_server(text: str, source: str) -> str:
    host_and_port(text)
    return text


def host_and_port(address: str) -> tuple[str, int]:
    """Raises VkError unless `address` fits the variables that in-cluster clients read."""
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


def _parse_resources(items: Iterable[str], source: str) -> dict[str, str]:
    resources: dict[str, str] = {}
    for item in items:
        name, equals, amount = item.partition("=")
        known = name in (*_RESOURCE_FLAGS, "ephemeral-storage") or name.startswith("hugepages-")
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


@dataclass(frozen=True, kw_only=True)
class Options:
    """All that a user chooses about a peering, apart from its name and its namespaces."""

    pod_security: Annotated[
        str | None,
        Choice(
            "--pod-security",
            None,
            "The level of provider namespaces that vk makes. Default: baseline, or the "
            "provider's own default if that is stricter.",
            choices=("privileged", "baseline", "restricted"),
        ),
    ] = None
    server: Annotated[
        str | None,
        Text(
            "--server",
            "server",
            "Where vk reaches the consumer's API, if not at the kubeconfig's address.",
            metavar="URL",
            parse=parse_url,
            chart_help="Where vk reaches the consumer's API. Needed with runOn: provider.",
        ),
    ] = None
    node_ip: Annotated[
        str | None,
        Text(
            "--node-ip",
            "nodeIp",
            "The Node's address, which must lead to vk. Default: vk finds one, if it needs any.",
            metavar="IP",
            parse=parse_ip,
            pattern=r"^\[?[0-9a-fA-F:.]*\]?$",
        ),
    ] = None
    service_ip: Annotated[
        str | None,
        Text(
            "--service-ip",
            None,
            "The Node's address on k3s and RKE2 only: a ClusterIP that leads to vk.",
            metavar="IP",
            parse=parse_ip,
            run_only=True,
        ),
    ] = None
    node_labels: Annotated[
        Mapping[str, str],
        Labels(
            "--node-label",
            "nodeLabels",
            "A label for the Node, such as its zone. Repeatable.",
            metavar="KEY=VALUE",
            parse=labels.parse,
            chart_help="Labels for the Node, such as {topology.kubernetes.io/zone: home}.",
            value_schema={
                "type": "string",
                "pattern": "^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$",
            },
        ),
    ] = field(default_factory=dict)
    distro: Annotated[
        str | None,
        Choice(
            "--distro",
            "distro",
            "What the consumer runs. Default: read from its version.",
            choices=names.DISTROS,
            case_sensitive=False,
        ),
    ] = None
    supervisors: Annotated[
        tuple[str, ...],
        List(
            "--supervisor",
            "supervisors",
            "A server's supervisor, instead of the discovered ones. Give it once for each server.",
            metavar="HOST:PORT",
            parse=lambda items, source: tuple(parse_url(item, source) for item in items),
        ),
    ] = ()
    supervisor_tls_name: Annotated[
        str | None,
        Text(
            "--supervisor-tls-name",
            "supervisorTlsName",
            "The name to expect in the supervisors' certificates, instead of their addresses.",
            metavar="NAME",
            parse=_parse_tls_name,
        ),
    ] = None
    capacity: Annotated[
        Mapping[str, str],  # An amount here replaces what the provider has free.
        Map(
            "--resource",
            "capacity",
            "Another resource to offer, such as nvidia.com/gpu=2. Repeatable.",
            metavar="NAME=VALUE",
            parse=_parse_resources,
            value_schema={"type": ["string", "number"]},
            key_flags=_RESOURCE_FLAGS,
            chart_help="What to offer, such as {cpu: 8, nvidia.com/gpu: 2}. Default: what is free.",
        ),
    ] = field(default_factory=dict)
    remote_node_selector: Annotated[
        Mapping[str, str],
        Labels(
            "--remote-node-selector",
            "remote.nodeSelector",
            "Use only the provider's nodes with this label. Repeatable.",
            metavar="KEY=VALUE",
            parse=placement.parse_selector,
        ),
    ] = field(default_factory=dict)
    remote_tolerations: Annotated[
        tuple[Json, ...],
        Tolerations(
            "--remote-toleration",
            "remote.tolerations",
            "Also use the provider's nodes with this taint. Repeatable.",
            metavar="KEY[=VALUE][:EFFECT]",
            parse=placement.parse_tolerations,
            chart_help="For offloaded pods, such as [{key: gpu, operator: Exists}].",
        ),
    ] = ()
    remote_runtime_class: Annotated[
        str | None,
        Text(
            "--remote-runtime-class",
            "remote.runtimeClass",
            "The provider's RuntimeClass for pods that name none.",
            metavar="NAME",
            parse=placement.parse_runtime_class,
        ),
    ] = None
    network: Annotated[
        bool,
        Switch(
            "--network",
            "network",
            "Carry Services and DNS between the clusters, through a gateway in each.",
        ),
    ] = False
    expose: Annotated[
        tuple[str, ...],
        List(
            "--expose",
            "expose",
            "With --network, also let offloaded pods reach these Services. Repeatable.",
            metavar="NS[/SERVICE]",
            parse=parse_expose,
        ),
    ] = ()
    link_address: Annotated[
        str | None,
        Text(
            "--link-address",
            "linkAddress",
            "With --network, dial the other cluster's gateway here, not through its API server.",
            metavar="HOST:PORT",
            parse=parse_link_address,
        ),
    ] = None
    volumes: Annotated[
        bool,
        Switch(
            "--volumes",
            "volumes",
            "Add a StorageClass with the peering's name, whose claims are made in the provider.",
        ),
    ] = False
    remote_storage_class: Annotated[
        str | None,
        Text(
            "--remote-storage-class",
            "remote.storageClass",
            "With --volumes, the provider's StorageClass for new claims. Default: its default.",
            metavar="CLASS",
            parse=_parse_storage_class,
        ),
    ] = None
    routed_pod_network: Annotated[
        bool,
        Switch(
            "--routed-pod-network",
            "routedPodNetwork",
            "The consumer can reach the provider's pod IPs, so report them.",
        ),
    ] = False
    pod_api_server: Annotated[
        str | None,
        Text(
            "--pod-api-server",
            "podApiServer",
            "The consumer's API server as offloaded pods reach it. Default: as vk does.",
            metavar="URL",
            parse=_parse_pod_api_server,
        ),
    ] = None
    autonomy: Annotated[
        bool,
        Switch(
            "--autonomy", "autonomy", "Keep pods bound to the node through an outage of any length."
        ),
    ] = False
    approve_serving: Annotated[
        bool,
        Switch(
            "--approve-serving",
            "approveServing",
            "Approve the node's own serving certificates (default), or leave that to the cluster.",
        ),
    ] = True
    certificate_lifetime: Annotated[
        int,
        Number(
            "--certificate-lifetime",
            "certificateLifetime",
            "How long each certificate lasts. Default: 30 days.",
            metavar="SECONDS",
            minimum=MIN_LIFETIME,
            maximum=MAX_LIFETIME,
            chart_help="How long each certificate lasts, in seconds.",
        ),
    ] = names.CERTIFICATE_LIFETIME
    linger: Annotated[
        int,
        Number(
            "--linger",
            "lingerSeconds",
            "When stopped, go on serving for this long while another replica takes over.",
            metavar="SECONDS",
            minimum=0,
            maximum=300,
            run_only=True,
            chart_default=10,
        ),
    ] = 0
    log_format: Annotated[
        str,
        Choice(
            "--log-format",
            "logFormat",
            "The format of vk's log. Default: text.",
            choices=("text", "json"),
            run_only=True,
        ),
    ] = "text"
    log_level: Annotated[
        str,
        Choice(
            "--log-level",
            "logLevel",
            "The least severity that is logged. Default: info.",
            choices=("debug", "info", "warning"),
            run_only=True,
        ),
    ] = "info"

    def __post_init__(self) -> None:
        if not self.network and (self.expose or self.link_address):
            flag = "--expose" if self.expose else "--link-address"
            raise VkError(f"{flag} has no use without the gateways. Add --network.")
        if self.remote_storage_class and not self.volumes:
            raise VkError("--remote-storage-class has no use without --volumes. Give both.")

    @property
    def placement(self) -> Placement:
        return Placement(
            self.remote_node_selector, self.remote_tolerations, self.remote_runtime_class
        )


DEFAULTS = Options()
# Each field's declaration, by the field's name.
DECLARED: dict[str, Option] = {each.name: get_args(each.type)[1] for each in fields(Options)}


def to_values(given: Mapping[str, Any]) -> Json:
    """The chart's values for these fields of `Options`."""
    values: Json = {}
    for name, value in given.items():
        if (path := DECLARED[name].path) and value not in (None, (), {}):
            *parents, key = path.split(".")
            parent = values
            for each in parents:
                parent = parent.setdefault(each, {})
            parent[key] = list(value) if isinstance(value, tuple) else value
    return values


def from_values(values: Json) -> dict[str, Any]:
    """The fields of `Options` that the chart's values set. Raises VkError."""
    found = {}
    for name, option in DECLARED.items():
        if option.path and (value := _value_at(values, option.path)) not in (None, ""):
            found[name] = option.parse(option.arguments(value), option.path)
    return found


def _value_at(values: Json, path: str) -> Any:
    parent_path, _, key = path.rpartition(".")
    parent = _value_at(values, parent_path) if parent_path else values
    if not isinstance(parent, dict | None):
        raise VkError(f"{parent_path} in --values must be `key: value` pairs. Correct it.")
    return (parent or {}).get(key)

"""A peering's options, each declared once, as a field of `Options`.

The flags of `vk run` and `vk peer` are built from these fields. So are the chart's values, its
schema and the arguments that it passes: after a change, run `python -m vk.install.chart_files`.
`--help` loads this module, so it imports nothing that is slow to load.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, get_args

import msgspec

from vk.errors import VkError
from vk.inputs import limits
from vk.kube.resources import Json
from vk.peering import labels, names, option_parsers
from vk.peering.network import parse_expose, parse_link_address
from vk.peering.option_kinds import (
    Choice,
    Labels,
    List,
    Map,
    Number,
    Option,
    Switch,
    Text,
    Tolerations,
)
from vk.peering.option_parsers import parse_ip, parse_url
from vk.peering.placement import (
    Place,
    Placement,
    parse_places,
    parse_runtime_class,
    parse_selector,
    parse_tolerations,
)
from vk.peering.terms import Terms

MIN_LIFETIME = 600  # The least that the CSR API grants.
MAX_LIFETIME = 2**31 - 1
MAX_IP = 64  # An IPv6 address has 45 characters at most, without brackets and a zone.


@dataclass(frozen=True, kw_only=True)
class Options:
    """All that a user chooses about a peering, apart from its name and its namespaces."""

    pod_security: Annotated[
        str | None,
        Choice(
            "--pod-security",
            "podSecurity",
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
            max_length=limits.MAX_URL,
            chart_help="The consumer's API, as the provider reaches it with dialFrom: provider.",
        ),
    ] = None
    remote_server: Annotated[
        str | None,
        Text(
            "--remote-server",
            "remoteServer",
            "Where vk reaches the provider's API, if not at the kubeconfig's address.",
            metavar="URL",
            parse=parse_url,
            max_length=limits.MAX_URL,
        ),
    ] = None
    dial_from: Annotated[
        str,
        Choice(
            "--dial-from",
            "dialFrom",
            "The cluster that dials the other's API server. Default: the one that can.",
            choices=("consumer", "provider"),
        ),
    ] = "consumer"
    node_ip: Annotated[
        str | None,
        Text(
            "--node-ip",
            "nodeIp",
            "The Node's address, which must lead to vk. Default: vk finds one, if it needs any.",
            metavar="IP",
            parse=parse_ip,
            max_length=MAX_IP,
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
            max_length=MAX_IP,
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
            max_items=limits.MAX_ENTRIES,
            value_schema=limits.text(
                limits.MAX_LABEL, "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$"
            ),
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
            max_items=limits.MAX_ENTRIES,
            max_length=limits.MAX_URL,
        ),
    ] = ()
    supervisor_tls_name: Annotated[
        str | None,
        Text(
            "--supervisor-tls-name",
            "supervisorTlsName",
            "The name to expect in the supervisors' certificates, instead of their addresses.",
            metavar="NAME",
            parse=option_parsers.parse_tls_name,
            max_length=limits.MAX_DNS_NAME,
        ),
    ] = None
    capacity: Annotated[
        Mapping[str, str],  # An amount here replaces what the provider has free.
        Map(
            "--resource",
            "capacity",
            "Another resource to offer, such as nvidia.com/gpu=2. Repeatable.",
            metavar="NAME=VALUE",
            parse=option_parsers.parse_resources,
            max_items=limits.MAX_ENTRIES,
            value_schema=limits.AMOUNT,
            key_schemas={"cpu": limits.COUNT, "pods": limits.COUNT},
            key_flags=option_parsers.RESOURCE_FLAGS,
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
            parse=parse_selector,
            max_items=limits.MAX_ENTRIES,
            value_schema=limits.text(limits.MAX_LABEL),
        ),
    ] = field(default_factory=dict)
    remote_tolerations: Annotated[
        tuple[Json, ...],
        Tolerations(
            "--remote-toleration",
            "remote.tolerations",
            "Also use the provider's nodes with this taint. Repeatable.",
            metavar="KEY[=VALUE][:EFFECT]",
            parse=parse_tolerations,
            max_items=limits.MAX_ENTRIES,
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
            parse=parse_runtime_class,
            max_length=limits.MAX_DNS_NAME,
        ),
    ] = None
    place: Annotated[
        Mapping[str, str],
        Map(
            "--place",
            "place",
            "Send a namespace's new pods to the node: `always`, or on `overflow`. Repeatable.",
            metavar="NS=MODE",
            parse=parse_places,
            max_items=limits.MAX_NAMESPACES,
            max_length=limits.MAX_LABEL,
            value_schema={"enum": [each.value for each in Place]},
            chart_help="Send namespaces' new pods to the node: {shop: overflow, ci: always}.",
        ),
    ] = field(default_factory=dict)
    guest: Annotated[
        str | None,
        Text(
            "--guest",
            "guest",
            "The name that the provider has invited. `vk peer --invitation` sets it.",
            metavar="GUEST",
            parse=names.check_guest,
            max_length=names.MAX_NAME,
            run_only=True,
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
            max_items=limits.MAX_NAMESPACES,
            max_length=2 * limits.MAX_LABEL + 1,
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
            max_length=limits.MAX_DNS_NAME + len(":65535"),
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
            parse=option_parsers.parse_storage_class,
            max_length=limits.MAX_DNS_NAME,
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
            parse=option_parsers.parse_pod_api_server,
            max_length=limits.MAX_URL,
        ),
    ] = None
    autonomy: Annotated[
        bool,
        Switch(
            "--autonomy",
            "autonomy",
            "Keep every offloaded pod bound through an outage of any length, not only those that "
            "can run nowhere else.",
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
    consumer_id: str | None = None
    invitation: Terms = Terms()  # noqa: RUF009

    def __post_init__(self) -> None:
        if not self.network and (self.expose or self.link_address):
            flag = "--expose" if self.expose else "--link-address"
            raise VkError(f"{flag} has no use without the gateways. Add --network.")
        if self.remote_storage_class and not self.volumes:
            raise VkError("--remote-storage-class has no use without --volumes. Give both.")

    def placed(self, *modes: Place) -> list[str]:
        """Return the namespaces to which --place gives one of these modes."""
        return [namespace for namespace, mode in self.place.items() if mode in modes]

    @property
    def placement(self) -> Placement:
        return Placement(
            self.remote_node_selector, self.remote_tolerations, self.remote_runtime_class
        )


DEFAULTS = Options()
# Each field's declaration, by the field's name.
DECLARED: dict[str, Option] = {each.name: get_args(each.type)[1] for each in fields(Options)[:-2]}


def to_flags(options: Options) -> dict[str, str]:
    """Return the flags for the options that differ from their defaults.

    Each flag is stored under a key that stays the same when the option's value changes.
    """
    flags: dict[str, str] = {}
    for name, option in DECLARED.items():
        if (value := getattr(options, name)) != getattr(DEFAULTS, name):
            flags |= option.flags(value)
    return flags


def to_values(given: Mapping[str, Any]) -> Json:
    """Convert fields of `Options` into the chart's values."""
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
    """Convert the chart's values into fields of `Options`. Raises VkError for a bad value."""
    found: dict[str, Any] = {}
    if values.get("consumerId"):
        found["consumer_id"] = values["consumerId"]
    if values.get("invitation"):
        found["invitation"] = msgspec.convert(values["invitation"], Terms)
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

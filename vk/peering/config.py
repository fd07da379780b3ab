"""A peering's options, each declared once, as a field of `Options`.

The flags of `vk run` and `vk peer` are built from these fields. So are the chart's values, its
schema and the reference page: after a change, run `python -m tests.generated`.
`--help` loads this module, so it imports nothing that is slow to load.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, get_args

from msgspec import Meta, Struct, json, structs

from vk.errors import VkError
from vk.inputs import limits
from vk.kube.resources import Json
from vk.peering import labels, names, option_parsers
from vk.peering.network import parse_expose, parse_link_address
from vk.peering.option import SAFE_TEXT, Option, exactly, one_of, text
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
MAX_LINGER = 300  # Seconds. A rollout takes this long for each replica.
MAX_IP = 64  # An IPv6 address has 45 characters at most, without brackets and a zone.
NEEDING_NETWORK = ("expose", "link_address", "pod_ips")  # Fields of `Options`.

FEW = Meta(max_length=limits.MAX_ENTRIES)
PER_NAMESPACE = Meta(max_length=limits.MAX_NAMESPACES)
Url = Annotated[str, text(limits.MAX_URL)]
Name = Annotated[str, text(limits.MAX_DNS_NAME)]
Ip = Annotated[str, text(MAX_IP, r"^\[?[0-9a-fA-F:.]*\]?$")]
_Key = Annotated[str, text(limits.MAX_KEY, None)]
_LabelValue = Annotated[
    str, text(limits.MAX_LABEL, "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$")
]
Labels = Annotated[Mapping[_Key, _LabelValue], FEW]
Amounts = Annotated[
    Mapping[_Key, Annotated[str, exactly(limits.AMOUNT)]],
    FEW,
    Meta(extra_json_schema={"properties": {"cpu": limits.COUNT, "pods": limits.COUNT}}),
]
_Namespace = Annotated[str, text(limits.MAX_LABEL, None)]
_Mode = Annotated[str, exactly({"enum": [each.value for each in Place]})]
Places = Annotated[Mapping[_Namespace, _Mode], PER_NAMESPACE]
Exposed = Annotated[tuple[Annotated[str, text(2 * limits.MAX_LABEL + 1)], ...], PER_NAMESPACE]
_TOLERATION = limits.record(
    {
        "key": limits.text(limits.MAX_KEY),
        "operator": {"enum": ["Equal", "Exists"]},
        "value": limits.text(limits.MAX_LABEL),
        "effect": {"enum": ["NoSchedule", "PreferNoSchedule", "NoExecute"]},
    }
) | {"required": ["key"]}
Tolerations = Annotated[tuple[Annotated[Json, exactly(_TOLERATION)], ...], FEW]
_NAME = limits.text(limits.MAX_DNS_NAME, SAFE_TEXT)
_NAMES = limits.items(limits.MAX_ENTRIES, _NAME)
_ONE_OR_MORE = {"type": ["string", "array"], "description": limits.describe(_NAMES)}
OneOrMoreNames = Annotated[tuple[str, ...], exactly(_NAME | _NAMES | _ONE_OR_MORE)]


class Options(Struct, frozen=True, kw_only=True):
    """All that a user chooses about a peering, apart from its name and its namespaces."""

    pod_security: Annotated[
        Annotated[str, one_of("privileged", "baseline", "restricted")] | None,
        Option(
            "--pod-security",
            "podSecurity",
            "The level of provider namespaces that vk makes. Default: baseline, or the "
            "provider's own default if that is stricter.",
            live=True,
        ),
    ] = None
    server: Annotated[
        Url | None,
        Option(
            "--server",
            "server",
            "Where vk reaches the consumer's API, if not at the kubeconfig's address.",
            metavar="URL",
            parse=parse_url,
            chart_help="The consumer's API, as the provider reaches it with dialFrom: provider.",
            in_provider=True,
        ),
    ] = None
    remote_server: Annotated[
        Url | None,
        Option(
            "--remote-server",
            "remoteServer",
            "Where vk reaches the provider's API, if not at the kubeconfig's address.",
            metavar="URL",
            parse=parse_url,
            in_provider=True,
        ),
    ] = None
    dial_from: Annotated[
        Annotated[str, one_of("consumer", "provider")],
        Option(
            "--dial-from",
            "dialFrom",
            "The cluster that dials the other's API server. Default: the one that can.",
            chart_help="The cluster that dials the other's API server: consumer or provider.",
            in_provider=True,
        ),
    ] = "consumer"
    node_ip: Annotated[
        Ip | None,
        Option(
            "--node-ip",
            "nodeIp",
            "The Node's address, which must lead to vk. Default: vk finds one, if it needs any.",
            metavar="IP",
            parse=parse_ip,
        ),
    ] = None
    service_ip: Annotated[
        Ip | None,
        Option(
            "--service-ip",
            None,
            "The Node's address on k3s and RKE2 only: a ClusterIP that leads to vk.",
            metavar="IP",
            parse=parse_ip,
            run_only=True,
        ),
    ] = None
    node_labels: Annotated[
        Labels,
        Option(
            "--node-label",
            "nodeLabels",
            "A label for the Node, such as its zone. Repeatable.",
            metavar="KEY=VALUE",
            parse=labels.parse,
            chart_help="Labels for the Node, such as {topology.kubernetes.io/zone: home}.",
            commas=True,
            live=True,
        ),
    ] = {}
    distro: Annotated[
        Annotated[str, one_of(*names.DISTROS)] | None,
        Option("--distro", "distro", "What the consumer runs. Default: read from its version."),
    ] = None
    supervisors: Annotated[
        Annotated[tuple[Url, ...], FEW],
        Option(
            "--supervisor",
            "supervisors",
            "A server's supervisor, instead of the discovered ones. Give it once for each server.",
            metavar="HOST:PORT",
            parse=lambda items, source: tuple(parse_url(item, source) for item in items),
        ),
    ] = ()
    supervisor_tls_name: Annotated[
        Name | None,
        Option(
            "--supervisor-tls-name",
            "supervisorTlsName",
            "The name to expect in the supervisors' certificates, instead of their addresses.",
            metavar="NAME",
            parse=option_parsers.parse_tls_name,
        ),
    ] = None
    capacity: Annotated[
        Amounts,
        Option(
            "--resource",
            "capacity",
            "Another resource to offer, such as nvidia.com/gpu=2. Repeatable.",
            metavar="NAME=VALUE",
            parse=option_parsers.parse_resources,
            key_flags=option_parsers.RESOURCE_FLAGS,
            chart_help="What to offer, such as {cpu: 8, nvidia.com/gpu: 2}. Default: what is free.",
            live=True,
        ),
    ] = {}
    remote_node_selector: Annotated[
        Labels,
        Option(
            "--remote-node-selector",
            "remote.nodeSelector",
            "Use only the provider's nodes with this label. Repeatable.",
            metavar="KEY=VALUE",
            parse=parse_selector,
            commas=True,
            live=True,
        ),
    ] = {}
    remote_tolerations: Annotated[
        Tolerations,
        Option(
            "--remote-toleration",
            "remote.tolerations",
            "Also use the provider's nodes with this taint. Repeatable.",
            metavar="KEY[=VALUE][:EFFECT]",
            parse=parse_tolerations,
            chart_help="For offloaded pods, such as [{key: gpu, operator: Exists}].",
            commas=True,
            live=True,
        ),
    ] = ()
    remote_runtime_class: Annotated[
        Name | None,
        Option(
            "--remote-runtime-class",
            "remote.runtimeClass",
            "The provider's RuntimeClass for pods that name none.",
            metavar="NAME",
            parse=parse_runtime_class,
            live=True,
        ),
    ] = None
    place: Annotated[
        Places,
        Option(
            "--place",
            "place",
            "Send a namespace's new pods to the node: `always`, or on `overflow`. Repeatable.",
            metavar="NS=MODE",
            parse=parse_places,
            chart_help="Send namespaces' new pods to the node: {shop: overflow, ci: always}.",
            live=True,
        ),
    ] = {}
    dynamic_namespaces: Annotated[
        Annotated[int, Meta(ge=0, le=limits.MAX_NAMESPACES)],
        Option(
            "--dynamic-namespaces",
            "dynamicNamespaces",
            "Also offload up to N namespaces that have the label "
            "offload.vk/NAME=manual|overflow|always.",
            metavar="N",
            live=True,
        ),
    ] = 0
    guest: Annotated[
        Annotated[str, text(names.MAX_NAME)] | None,
        Option(
            "--guest",
            "guest",
            "The name that the provider has invited. `vk peer --invitation` sets it.",
            metavar="GUEST",
            parse=names.check_guest,
            run_only=True,
        ),
    ] = None
    network: Annotated[
        bool,
        Option(
            "--network",
            "network",
            "Carry Services and DNS between the clusters, through a gateway in each.",
            in_provider=True,
        ),
    ] = False
    expose: Annotated[
        Exposed,
        Option(
            "--expose",
            "expose",
            "With --network, also let offloaded pods reach these Services. Repeatable.",
            metavar="NS[/SERVICE]",
            parse=parse_expose,
            live=True,
        ),
    ] = ()
    link_address: Annotated[
        Annotated[str, text(limits.MAX_DNS_NAME + len(":65535"))] | None,
        Option(
            "--link-address",
            "linkAddress",
            "With --network, dial the other cluster's gateway here, not through its API server.",
            metavar="HOST:PORT",
            parse=parse_link_address,
            in_provider=True,
        ),
    ] = None
    volumes: Annotated[
        bool,
        Option(
            "--volumes",
            "volumes",
            "Add a StorageClass with the peering's name, whose claims are made in the provider.",
            in_provider=True,
        ),
    ] = False
    remote_storage_class: Annotated[
        OneOrMoreNames,
        Option(
            "--remote-storage-class",
            "remote.storageClass",
            "With --volumes, the provider's StorageClass behind the class NAME. Default: its "
            "default. Each further one adds the class NAME-CLASS. Repeatable.",
            metavar="CLASS",
            parse=option_parsers.parse_storage_classes,
            ordered=True,
            live=True,
        ),
    ] = ()
    pod_ips: Annotated[
        bool,
        Option(
            "--pod-ips",
            "podIps",
            "With --network, make pod IPs work across the clusters. Runs a router with NET_ADMIN "
            "on each node.",
            in_provider=True,
        ),
    ] = False
    routed_pod_network: Annotated[
        bool,
        Option(
            "--routed-pod-network",
            "routedPodNetwork",
            "The consumer can reach the provider's pod IPs, so report them.",
            in_provider=True,
        ),
    ] = False
    pod_api_server: Annotated[
        Url | None,
        Option(
            "--pod-api-server",
            "podApiServer",
            "The consumer's API server as offloaded pods reach it. Default: as vk does.",
            metavar="URL",
            parse=option_parsers.parse_pod_api_server,
            live=True,
        ),
    ] = None
    autonomy: Annotated[
        bool,
        Option(
            "--autonomy",
            "autonomy",
            "Keep every offloaded pod bound through an outage of any length, not only those that "
            "can run nowhere else.",
            live=True,
        ),
    ] = False
    approve_serving: Annotated[
        bool,
        Option(
            "--approve-serving",
            "approveServing",
            "Approve the node's own serving certificates (default), or leave that to the cluster.",
        ),
    ] = True
    certificate_lifetime: Annotated[
        Annotated[int, Meta(ge=MIN_LIFETIME, le=MAX_LIFETIME)],
        Option(
            "--certificate-lifetime",
            "certificateLifetime",
            "How long each certificate lasts. Default: 30 days.",
            metavar="SECONDS",
            chart_help="How long each certificate lasts, in seconds.",
            in_provider=True,
        ),
    ] = names.CERTIFICATE_LIFETIME
    linger: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_LINGER)],
        Option(
            "--linger",
            "lingerSeconds",
            "When stopped, go on serving for this long while another replica takes over.",
            metavar="SECONDS",
            run_only=True,
            chart_default=10,
        ),
    ] = 0
    log_format: Annotated[
        Annotated[str, one_of("text", "json")],
        Option(
            "--log-format",
            "logFormat",
            "The format of vk's log. Default: text.",
            run_only=True,
            in_provider=True,
        ),
    ] = "text"
    log_level: Annotated[
        Annotated[str, one_of("debug", "info", "warning")],
        Option(
            "--log-level",
            "logLevel",
            "The least severity that is logged. Default: info.",
            run_only=True,
            in_provider=True,
        ),
    ] = "info"
    consumer_id: Annotated[
        Annotated[str, text(limits.MAX_LABEL, "^[-0-9a-f]*$")] | None,
        Option(
            "",
            "consumerId",
            "What the provider calls this consumer. Default: derived from the name and the "
            "namespace of the provider's release.",
            in_provider=True,
        ),
    ] = None
    invitation: Annotated[
        Terms,
        Option(
            "",
            "invitation",
            "A guest's terms. `vk invite` sets these, on the provider's release.",
            live=True,
        ),
    ] = Terms()

    def __post_init__(self) -> None:
        for name in () if self.network else NEEDING_NETWORK:
            if getattr(self, name):
                flag = DECLARED[name].flag
                raise VkError(f"{flag} has no use without the gateways. Add --network.")
        if self.pod_ips and self.routed_pod_network:
            raise VkError(
                "--pod-ips and --routed-pod-network are two ways to reach pod IPs. Give only one."
            )
        if self.remote_storage_class and not self.volumes:
            raise VkError("--remote-storage-class has no use without --volumes. Give both.")

    def placed(self, *modes: Place) -> list[str]:
        """Return the namespaces to which --place gives one of these modes."""
        return [namespace for namespace, mode in self.place.items() if mode in modes]

    @property
    def needs_webhook(self) -> bool:
        placed = self.placed(Place.ALWAYS, Place.OVERFLOW)
        return bool(placed or self.dynamic_namespaces or self.pod_ips)

    @property
    def placement(self) -> Placement:
        """The node selector, tolerations and RuntimeClass that copies get in the provider."""
        return Placement(
            self.remote_node_selector, self.remote_tolerations, self.remote_runtime_class
        )


def _declared(annotation: Any) -> Option:
    """Return the Option in a field's annotation, with the field's type and constraints."""
    inner, *notes = get_args(annotation)
    constraints = [each for each in notes if isinstance(each, Meta)]
    (option,) = (each for each in notes if isinstance(each, Option))
    return dataclasses.replace(
        option, type=Annotated[inner, *constraints] if constraints else inner
    )


DEFAULTS = Options()
# Each field's declaration, by the field's name.
DECLARED = {name: _declared(annotation) for name, annotation in Options.__annotations__.items()}


def with_live(start: Options, latest: Options) -> Options:
    """Return the options of a running process: `start`, with the live options of `latest`."""
    merged = copy.copy(start)
    # Until the pod is replaced, the mix may be one that `__post_init__` would refuse.
    for name in (name for name, option in DECLARED.items() if option.live):
        structs.force_setattr(merged, name, getattr(latest, name))
    return merged


def to_flags(options: Options) -> dict[str, str]:
    """Return the flags for the options that differ from their defaults.

    Each flag is stored under a key that stays the same when the option's value changes.
    """
    flags: dict[str, str] = {}
    for name, option in DECLARED.items():
        if option.flag and (value := getattr(options, name)) != getattr(DEFAULTS, name):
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
            parent[key] = json.decode(json.encode(value))
    return values


def from_values(values: Json) -> dict[str, Any]:
    """Convert the chart's values into fields of `Options`, and ignore the other values.

    Raises VkError for a bad value.
    """
    return {
        name: option.read(value)
        for name, option in DECLARED.items()
        if option.path and (value := _value_at(values, option.path)) not in (None, "")
    }


def _value_at(values: Json, path: str) -> Any:
    parent_path, _, key = path.rpartition(".")
    parent = _value_at(values, parent_path) if parent_path else values
    if not isinstance(parent, dict | None):
        raise VkError(f"{parent_path} in --values must be `key: value` pairs. Correct it.")
    return (parent or {}).get(key)

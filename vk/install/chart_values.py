"""The values of both charts, with their forms and limits.

After a change, run `python -m vk.install.chart_files`. The defaults are in each values.yaml.
"""

from dataclasses import dataclass

from vk.inputs import limits
from vk.inputs.limits import (
    MAX_DNS_NAME,
    MAX_ENTRIES,
    MAX_LABEL,
    Schema,
    items,
    pairs,
    record,
    text,
    whole,
)
from vk.peering import config, layout
from vk.peering.names import MAX_NAME
from vk.peering.option_kinds import SAFE_TEXT, Choice

MAX_REPLICAS = 100  # Two are usual. Only one works at a time, apart from the webhook's.
MAX_GATEWAY_REPLICAS = 15  # A gateway holds 16 links, and a rollout adds one replica.
MAX_VARIABLE = 128 << 10  # Linux starts no program with a longer one.
MAX_LISTED = 1000  # Of variables, hosts or NetworkPolicy peers, which scripts may generate.
DAY = 24 * 3600

_SWITCH: Schema = {"type": "boolean"}
_SIDE: Schema = {"enum": ["consumer", "provider"]}
_NAME = text(MAX_DNS_NAME)
_REPLICAS = whole(0, MAX_REPLICAS)


def _untyped(schema: Schema) -> Schema:
    """Limits for a field of a Kubernetes object, whose form is left to the API server."""
    return limits.only_limits(schema) | {"description": limits.describe(schema)}


def _or_null(schema: Schema) -> Schema:
    """null is how a user takes one of the chart's defaults away."""
    types = schema["type"]
    return schema | {"type": [*([types] if isinstance(types, str) else types), "null"]}


_AMOUNTS = _or_null(pairs(MAX_ENTRIES, _or_null(limits.AMOUNT)))
_AMOUNTS["properties"] = {"cpu": _or_null(limits.COUNT)}
_RESOURCES = record({"requests": _AMOUNTS, "limits": _AMOUNTS}, others=True)
_TOLERATION = {
    "key": text(limits.MAX_KEY),
    "value": text(MAX_LABEL),
    "operator": text(MAX_LABEL),
    "effect": text(MAX_LABEL),
}
_VARIABLE = {"name": _NAME, "value": text(MAX_VARIABLE)}
_MONITORING = record({"enabled": _SWITCH, "labels": limits.LABELS})
_PEERS = items(MAX_LISTED, {"type": "object", **limits.FREE})


def _objects(most: int, fields: dict[str, Schema], *required: str) -> Schema:
    """A list of Kubernetes' own objects."""
    each = record({name: _untyped(schema) for name, schema in fields.items()}, others=True)
    return items(most, each | ({"required": list(required)} if required else {}))


# What both charts let a user set on their pods.
_POD: dict[str, Schema] = {
    "global": {"type": "object", **limits.FREE},
    "image": limits.IMAGE,
    "imagePullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    "imagePullSecrets": items(MAX_ENTRIES, record({"name": _NAME}) | {"required": ["name"]}),
    "replicas": _REPLICAS,
    "resources": _RESOURCES,
    "nodeSelector": limits.LABELS,
    "tolerations": _objects(MAX_ENTRIES, _TOLERATION),
    "priorityClassName": _NAME,
    "podAnnotations": pairs(MAX_ENTRIES, text(limits.MAX_ANNOTATIONS)),
    "podLabels": limits.LABELS,
    "env": _objects(MAX_LISTED, _VARIABLE, "name"),
}

_TERM = text(400, "^[A-Za-z0-9][-A-Za-z0-9_./=:]*$")  # The longest is a taint.
_TERMS = items(MAX_ENTRIES, _TERM)
_CIDR = text(43, "^[0-9a-f:.]+/[0-9]{1,3}$")
_DESTINATION = record({"cidr": _CIDR, "port": whole(1, 65535)}) | {"required": ["cidr"]}
_GRANTED = "tolerations priorityClasses runtimeClasses schedulers finalizers storageClasses volumes"
_ALLOW = dict.fromkeys([*_GRANTED.split(), "namespaces"], _TERMS) | {
    "egress": items(MAX_ENTRIES, _DESTINATION),
    "gracePeriodSeconds": whole(1, 30 * DAY),
    "ephemeralStorage": limits.AMOUNT | {"type": "string"},
}
_INVITATION = record(
    {
        "enabled": _SWITCH,
        "providerId": text(MAX_LABEL),
        "quota": limits.QUOTA,
        "namespaceQuota": pairs(limits.MAX_NAMESPACES, limits.QUOTA, MAX_LABEL),
        "existingNamespaces": items(limits.MAX_NAMESPACES, _TERM),
        "allow": record(_ALLOW),
        "denyEgress": items(MAX_ENTRIES, _CIDR),
        "provider": record(
            {"ranges": items(MAX_LISTED, _CIDR), "dns": _TERMS, "defaultStorageClasses": _TERMS}
        ),
    }
)

_PEERING: dict[str, Schema] = {
    "side": _SIDE,
    "runOn": _SIDE,
    "name": text(MAX_NAME, "^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$"),
    "offload": limits.OFFLOAD | {"minItems": 1},
    "consumerId": text(MAX_LABEL, "^[-0-9a-f]*$"),
    "enrol": record({"enabled": _SWITCH, "timeoutSeconds": whole(1, DAY)}),
    "handover": _SWITCH,
    "proxy": record(
        {
            "url": text(limits.MAX_URL, SAFE_TEXT),
            "noProxy": items(MAX_LISTED, text(MAX_DNS_NAME + len(":65535"), SAFE_TEXT)),
        }
    ),
    "gateway": record({"replicas": whole(0, MAX_GATEWAY_REPLICAS), "resources": _RESOURCES}),
    "agent": record({"resources": _RESOURCES}),
    "webhook": {"type": "object", **limits.FREE},
    "invitation": _INVITATION,
    "serviceMonitor": _MONITORING,
    "prometheusRule": _MONITORING,
    "networkPolicy": record({"enabled": _SWITCH, "kubeletFrom": _PEERS, "metricsFrom": _PEERS}),
}


def _options() -> dict[str, Schema]:
    """The values that are a peering's options, nested as in the chart."""
    values: dict[str, Schema] = {}
    for name, option in config.DECLARED.items():
        if not option.path:
            continue
        schema = option.schema()
        if isinstance(option, Choice) and getattr(config.DEFAULTS, name) is None:
            schema = {"enum": [option.empty(), *option.choices]}
        *parents, key = option.path.split(".")
        fields = values
        for parent in parents:
            fields = fields.setdefault(parent, record({}))["properties"]
        fields[key] = schema
    return values


_OPTIONS = _options()
_SHARED = "certificateLifetime distro supervisors supervisorTlsName logFormat logLevel"
_HOOK = {name: _OPTIONS[name] for name in _SHARED.split()}
_HOOK["selectors"] = limits.SELECTORS | {"minItems": 1}

HOOK_CHART = "vk-liqo"
SCHEMAS = {layout.CHART: record(_POD | _PEERING | _OPTIONS), HOOK_CHART: record(_POD | _HOOK)}


@dataclass(frozen=True)
class Total:
    """A limit on several values together."""

    name: str
    text: str  # A template's expression, whose length is limited.
    most: int


_TOTALS = [
    Total("podAnnotations", "toJson .Values.podAnnotations", limits.MAX_ANNOTATIONS),
    Total("the values", "toJson .Values", limits.MAX_VALUES),
]
_FLAGS = "the flags that the values become"
TOTALS = {
    layout.CHART: [
        *_TOTALS,
    ],
    HOOK_CHART: [
        *_TOTALS,
        Total(_FLAGS, "toJson (list .Values.selectors .Values.supervisors)", limits.MAX_ARGUMENTS),
    ],
}

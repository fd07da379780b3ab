"""The values of both charts: the peering's options, and here those that only the templates read.

After a change, run `python -m tests.generated`. It writes the schemas, vk's values.yaml and the
reference page.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args

from msgspec import Struct, structs, to_builtins

from vk.inputs import limits
from vk.inputs.limits import (
    MAX_DNS_NAME,
    MAX_ENTRIES,
    MAX_LABEL,
    MAX_LISTED,
    Schema,
    items,
    pairs,
    record,
    text,
    whole,
)
from vk.peering import config, layout
from vk.peering.names import MAX_NAME
from vk.peering.option import SAFE_TEXT

HOOK_CHART = "vk-liqo"
MAX_REPLICAS = 100  # Two are usual, and only one of them writes.
MAX_GATEWAY_REPLICAS = 15  # A gateway holds 16 links, and a rollout adds one replica.
MAX_VARIABLE = 128 << 10  # Linux starts no program with a longer one.
DAY = 24 * 3600

_SWITCH: Schema = {"type": "boolean"}
_SIDE: Schema = {"enum": ["consumer", "provider"]}
_NAME = text(MAX_DNS_NAME)
_FREE: Schema = {"type": "object", **limits.FREE}


class Value(NamedTuple):
    path: str  # Such as `gateway.replicas`.
    schema: Schema
    default: Any
    help: str = ""


def _untyped(schema: Schema) -> Schema:
    """Return only the limits of a Kubernetes object's field. The API server checks its form."""
    return limits.only_limits(schema) | {"description": limits.describe(schema)}


def _or_null(schema: Schema) -> Schema:
    """Also allow null, with which a user takes one of the chart's defaults away."""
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
_PEERS = items(MAX_LISTED, _FREE)


def _objects(most: int, fields: dict[str, Schema], *required: str) -> Schema:
    """Return the schema of a list of Kubernetes' own objects."""
    each = record({name: _untyped(schema) for name, schema in fields.items()}, others=True)
    return items(most, each | ({"required": list(required)} if required else {}))


def _resources(cpu: str, memory: str, limit: str) -> Schema:
    return {"requests": {"cpu": cpu, "memory": memory}, "limits": {"memory": limit}}


RELEASE = [
    Value("side", _SIDE, "consumer", "The cluster that this release is for: consumer or provider."),
    Value(
        "name",
        text(MAX_NAME, "^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$"),
        "",
        "The peering's name, and the node's. Default: the release's.",
    ),
    Value(
        "offload",
        limits.OFFLOAD,
        ["default"],
        "Namespaces whose pods may run on the node, as NS "
        "(to the provider's NS-NAME) or NS=REMOTE.",
    ),
    Value(
        "enrol.enabled",
        _SWITCH,
        True,
        "Give the node its keys in a hook Job. `vk peer` does that itself.",
    ),
    Value("enrol.timeoutSeconds", whole(1, DAY), 240, "That Job's time limit."),
    Value(
        "handover",
        _SWITCH,
        True,
        "In an upgrade from a chart with no agent, hand its objects to the controllers in a hook "
        "Job. `vk peer` does that itself. `helm template` renders the Job until this is false.",
    ),
]
# What both charts let a user set on their pods.
PODS = [
    Value("image", limits.IMAGE, "", "vk's image. Only a published chart has a default."),
    Value("imagePullPolicy", {"enum": ["Always", "IfNotPresent", "Never"]}, "IfNotPresent"),
    Value(
        "imagePullSecrets",
        items(MAX_ENTRIES, record({"name": _NAME}) | {"required": ["name"]}),
        [],
        "Such as [{name: registry}].",
    ),
    Value(
        "replicas", whole(0, MAX_REPLICAS), 2, "vk's own pods. All serve streams, and one writes."
    ),
    Value("resources", _RESOURCES, _resources("50m", "96Mi", "1Gi"), "For each of vk's own pods."),
    Value("nodeSelector", limits.LABELS, {}),
    Value("tolerations", _objects(MAX_ENTRIES, _TOLERATION), []),
    Value("priorityClassName", _NAME, ""),
    Value("podAnnotations", pairs(MAX_ENTRIES, text(limits.MAX_ANNOTATIONS)), {}),
    Value("podLabels", limits.LABELS, {}),
    Value("env", _objects(MAX_LISTED, _VARIABLE, "name"), []),
]
# These can name what only one cluster has, so the agent may have its own.
OF_ONE_CLUSTER = ("nodeSelector", "priorityClassName", "env")
OTHERS = [
    Value(
        "proxy.url",
        text(limits.MAX_URL, SAFE_TEXT),
        "",
        "HTTPS_PROXY. One with a password belongs in a Secret: set it through `env`.",
    ),
    Value(
        "proxy.noProxy",
        items(MAX_LISTED, text(MAX_DNS_NAME + len(":65535"), SAFE_TEXT)),
        [],
        "NO_PROXY. List the consumer's servers if they are reached directly.",
    ),
    Value(
        "gateway.replicas",
        whole(0, MAX_GATEWAY_REPLICAS),
        2,
        "The gateways of `network`, on each side.",
    ),
    Value("gateway.resources", _RESOURCES, _resources("50m", "96Mi", "512Mi"), "For each gateway."),
    Value(
        "router.resources",
        _RESOURCES,
        _resources("10m", "32Mi", "512Mi"),
        "For the router of `podIps`, on each node.",
    ),
    Value(
        "agent.resources",
        _RESOURCES,
        _resources("10m", "48Mi", "256Mi"),
        "For the agent, in the provider.",
    ),
    *(
        Value(f"agent.{each.path}", _or_null(each.schema), None, f"Replaces `{each.path}` there.")
        for each in PODS
        if each.path in OF_ONE_CLUSTER
    ),
    Value("serviceMonitor.enabled", _SWITCH, False, "A ServiceMonitor for the metrics."),
    Value("serviceMonitor.labels", limits.LABELS, {}),
    Value("prometheusRule.enabled", _SWITCH, False, "A PrometheusRule with vk's alerts."),
    Value("prometheusRule.labels", limits.LABELS, {}),
    Value(
        "grafanaDashboard.enabled",
        _SWITCH,
        False,
        "A ConfigMap with vk's dashboard, labelled for Grafana's sidecar.",
    ),
    Value("grafanaDashboard.labels", limits.LABELS, {}),
    Value(
        "networkPolicy.enabled", _SWITCH, False, "A NetworkPolicy for the ports of vk's own pods."
    ),
    Value(
        "networkPolicy.kubeletFrom",
        _PEERS,
        [],
        "The peers that may reach the kubelet API, and the link of dialFrom: provider. "
        "An empty list allows all.",
    ),
    Value("networkPolicy.metricsFrom", _PEERS, [], "The same for the metrics."),
]
# These are accepted, and not shown. An earlier chart had the last two, and a release keeps them.
_GLOBAL = Value("global", _FREE, None)
UNLISTED = [_GLOBAL, Value("runOn", _SIDE, None), Value("webhook", _FREE, None)]


def _of_options() -> Iterator[Value]:
    """Yield the chart values that the peering's options declare, with their nested fields."""
    for name, option in config.DECLARED.items():
        if not option.path:
            continue
        schema, default = option.schema, option.chart_default or getattr(config.DEFAULTS, name)
        if default is None and "enum" in schema:
            schema = {"enum": ["", *schema["enum"]]}
        help = option.chart_help or option.help.removesuffix(" Repeatable.")
        yield from _with_fields(Value(option.path, schema, default, help))


def _with_fields(value: Value) -> Iterator[Value]:
    """Yield the value and, if it is a Struct, each field. The Struct then has no default."""
    if not isinstance(value.default, Struct):
        yield value._replace(default="" if value.default is None else to_builtins(value.default))
        return
    yield value._replace(schema=record({}), default=None)
    for field in structs.fields(value.default):
        path, schema = f"{value.path}.{field.encode_name}", value.schema["properties"]
        help = next((each for each in get_args(field.type) if isinstance(each, str)), "")
        default = getattr(value.default, field.name)
        yield from _with_fields(Value(path, schema[field.encode_name], default, help))


def _schema(values: Iterable[Value]) -> Schema:
    """Nest the values' schemas by their paths."""
    root = record({})
    for value in values:
        *parents, key = value.path.split(".")
        fields = root["properties"]
        for parent in parents:
            fields = fields.setdefault(parent, record({}))["properties"]
        fields[key] = value.schema
    return root


OPTIONS = list(_of_options())
_SHARED = "certificateLifetime distro supervisors supervisorTlsName logFormat logLevel"
_HOOK = [each for each in OPTIONS if each.path in _SHARED.split()]
_HOOK.append(Value("selectors", limits.SELECTORS | {"minItems": 1}, None))

SCHEMAS = {
    layout.CHART: _schema([*RELEASE, *PODS, *OTHERS, *OPTIONS, *UNLISTED]),
    HOOK_CHART: _schema([*PODS, *_HOOK, _GLOBAL]),
}

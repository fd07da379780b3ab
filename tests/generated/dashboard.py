"""The Grafana dashboard in charts/vk/dashboard.json."""

import json

from tests.lab.options import ROOT

FILE = ROOT / "charts/vk/dashboard.json"
# A ServiceMonitor names a job after its Service. The chart's alerts select by the same labels.
VK = 'job="$job",namespace="$namespace"'
GATEWAY = 'job="$job-gateway",namespace="$namespace"'
BOTH = 'job=~"$job|$job-gateway",namespace="$namespace"'
SOURCE = {"type": "prometheus", "uid": "$datasource"}
WIDTH = 24  # Of Grafana's grid.
SIZES = {"stat": (4, 4), "timeseries": (8, 7)}
DAY = 86400


def stat(title, query, colours, unit="none", words=None):
    """One present value. `colours` has the colour from each value upwards, and None for below."""
    steps = [{"value": value, "color": colour} for value, colour in colours.items()]
    defaults = {"unit": unit, "thresholds": {"mode": "absolute", "steps": steps}}
    if words:
        texts = {str(value): {"text": text} for value, text in enumerate(words)}
        defaults["mappings"] = [{"type": "value", "options": texts}]
    target = {"refId": "A", "expr": query, "instant": True}
    return _panel("stat", title, defaults, target)


def graph(title, query, legend, unit="short"):
    target = {"refId": "A", "expr": query, "legendFormat": legend}
    return _panel("timeseries", title, {"unit": unit, "min": 0, "noValue": "None"}, target)


def total(title, metric, selector, *labels, unit="short"):
    """A gauge, summed over the replicas."""
    return _summed(title, f"{metric}{{{selector}}}", labels, unit)


def rate(title, metric, selector, *labels, unit="ops"):
    """A counter's rate, summed over the replicas."""
    return _summed(title, f"rate({metric}{{{selector}}}[$__rate_interval])", labels, unit)


def slowest(title, metric, selector, *labels):
    """A histogram's 99th percentile."""
    buckets = f"rate({metric}_bucket{{{selector}}}[$__rate_interval])"
    query = f"histogram_quantile(0.99, sum by ({', '.join(['le', *labels])}) ({buckets}))"
    return graph(f"{title}, 99th percentile", query, _legend(labels) or "all", "s")


def _summed(title, series, labels, unit):
    return graph(title, f"sum by ({', '.join(labels)}) ({series})", _legend(labels), unit)


def _legend(labels):
    return " ".join("{{" + label + "}}" for label in labels)


def _panel(kind, title, defaults, target):
    return {
        "type": kind,
        "title": title,
        "datasource": SOURCE,
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "targets": [target],
    }


NONE_IS_BAD, ANY_IS_BAD = {None: "red", 1: "green"}, {None: "green", 1: "red"}
ROWS = {
    "Health": [
        stat("Replicas that answer", f"sum(up{{{VK}}})", NONE_IS_BAD),
        stat("Leader", f"max(vk_leader{{{VK}}})", NONE_IS_BAD, words=["None", "Elected"]),
        stat(
            "Provider",
            f"max(vk_provider_reachable{{{VK}}})",
            NONE_IS_BAD,
            words=["Unreachable", "Reachable"],
        ),
        stat(
            "Servers without a tunnel",
            f"max(vk_tunnels_wanted{{{VK}}}) - max(vk_tunnels_connected{{{VK}}})"
            f" or 0 * max(vk_leader{{{VK}}})",  # Plain Kubernetes needs no tunnel.
            ANY_IS_BAD,
        ),
        stat("Stale caches", f"max(sum by (instance) (vk_stale_caches{{{VK}}}))", ANY_IS_BAD),
        stat(
            "A certificate expires in",
            f"min(vk_certificate_expiry_timestamp_seconds{{{VK}}}) - time()",
            {None: "red", DAY: "green"},
            unit="s",
        ),
    ],
    "Logs, exec and port-forward": [
        total("Open streams", "vk_streams_open", VK, "kind"),
        rate("New streams", "vk_streams_total", VK, "kind"),
        rate("Failed kubelet API requests", "vk_kubelet_refusals_total", VK, "code"),
    ],
    "Controllers": [
        total("Queue depth", "vk_reconcile_queue_depth", VK, "queue"),
        slowest("Reconcile time", "vk_reconcile_seconds", VK, "queue"),
        rate("Failed reconciles", "vk_reconcile_errors_total", VK, "queue"),
        rate("Failed API requests", "vk_api_errors_total", VK, "cluster", "code"),
        total("Memory", "process_resident_memory_bytes", BOTH, "pod", unit="bytes"),
        rate("CPU, in cores", "process_cpu_seconds_total", BOTH, "pod", unit="short"),
    ],
    "The consumer's gateways, with --network": [
        total("Links", "vk_gateway_links_up", GATEWAY, "pod"),
        rate("Traffic", "vk_gateway_bytes_total", GATEWAY, "direction", unit="Bps"),
        total("Open connections", "vk_gateway_connections_open", GATEWAY, "protocol"),
        rate("Link failures", "vk_gateway_link_failures_total", GATEWAY, "reason"),
        rate("New connections", "vk_gateway_connections_total", GATEWAY, "protocol", "direction"),
        rate("Refused connections", "vk_gateway_refusals_total", GATEWAY, "reason"),
    ],
}
VARIABLES = {
    "namespace": ("Namespace", "label_values(vk_provider_reachable, namespace)"),
    "job": ("Peering", 'label_values(vk_provider_reachable{namespace="$namespace"}, job)'),
}


def _placed():
    """Yield the rows' headings and their panels, each with its place on the grid."""
    top = 0
    for title, panels in ROWS.items():
        yield {"type": "row", "title": title, "gridPos": {"x": 0, "y": top, "w": WIDTH, "h": 1}}
        width, height = SIZES[panels[0]["type"]]
        for number, panel in enumerate(panels):
            line, left = divmod(number * width, WIDTH)
            place = {"x": left, "y": top + 1 + line * height, "w": width, "h": height}
            yield panel | {"gridPos": place}
        top = place["y"] + height


def wanted():
    """The file's text, with a line for each variable and each panel."""
    source = {"type": "datasource", "name": "datasource", "label": "Source", "query": "prometheus"}
    common = {"type": "query", "datasource": SOURCE, "refresh": 2}  # When the time range changes.
    variables = [
        {"name": name, "label": label, "query": query, **common}
        for name, (label, query) in VARIABLES.items()
    ]
    panels = [{"id": number, **panel} for number, panel in enumerate(_placed(), 1)]

    def lines(items):
        return "[\n" + ",\n".join(f"    {json.dumps(each)}" for each in items) + "\n  ]"

    return f"""{{
  "__comment": "Generated by `python -m tests.generated`.",
  "title": "vk", "uid": "vk", "tags": ["vk"], "schemaVersion": 36,
  "time": {{"from": "now-3h", "to": "now"}}, "refresh": "1m",
  "templating": {{"list": {lines([source, *variables])}}},
  "panels": {lines(panels)}
}}
"""

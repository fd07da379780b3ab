"""The chart's dashboard, against a real Prometheus that scrapes a real peering."""

import json
import re
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager

import pytest

from tests.e2e.network.scene import service, web_pod
from tests.e2e.peering.support import Installed
from tests.lab import tools, wait_for
from tests.lab.pki import write_json

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

PORT = 19090
# These have no series until something fails, which it need not here.
FAILURES = {
    "vk_api_errors_total",
    "vk_reconcile_errors_total",
    "vk_gateway_link_failures_total",
    "vk_gateway_refusals_total",
}


def scrape_config(edge):
    """What the Prometheus operator makes of the chart's ServiceMonitor."""
    meta = "__meta_kubernetes_"
    selector = f"app.kubernetes.io/name=vk,vk/peering={edge.name}"
    discovery = {
        "role": "endpoints",
        "kubeconfig_file": str(edge.consumer.folder / "kubeconfig"),
        "namespaces": {"names": [edge.home]},
        "selectors": [{"role": "endpoints", "label": selector}],
    }
    labels = {"job": "service_name", "namespace": "namespace", "pod": "pod_name"}
    rules = [{"action": "keep", "source_labels": [f"{meta}endpoint_port_name"], "regex": "metrics"}]
    rules += [{"target_label": to, "source_labels": [meta + of]} for to, of in labels.items()]
    job = {"job_name": "vk", "kubernetes_sd_configs": [discovery], "relabel_configs": rules}
    return {"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}


@contextmanager
def prometheus(edge, folder):
    """Run Prometheus on the consumer's node, and yield a function that calls its API."""
    lab, node = edge.lab, edge.consumer.node.name
    config = write_json(folder / "prometheus.json", scrape_config(edge))
    flags = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{PORT}"]

    def ask(path, **query):
        url = f"http://127.0.0.1:{PORT}/api/v1/{path}?{urllib.parse.urlencode(query)}"
        with lab.inside(node), urllib.request.urlopen(url, timeout=30) as answer:
            return json.load(answer)["data"]

    with lab.popen(tools.prometheus(), *flags, host=node, cwd=folder, stdin=subprocess.DEVNULL):
        yield ask


def use(edge):
    """Give the metrics something to count: a connection, streams and a request that fails."""
    offloaded = {"runtimeClassName": edge.name}
    pods = web_pod("near", {"pod": "near"}), web_pod("far", {"pod": "far"}, **offloaded)
    edge.consumer.apply(*pods, service("near", {"pod": "near"}), namespace=edge.namespace)
    fetch = ("exec", "far", "--", "timeout", "5", "wget", "-qO-", "http://near")
    assert wait_for(lambda: edge.kubectl(*fetch)) == "near\n"
    assert edge.consumer.try_kubectl("-n", edge.namespace, "logs", "--previous", "far").returncode


def test_every_query_of_the_dashboard_finds_the_peering(lab, tmp_path):
    with Installed(lab, "--network", grafanaDashboard={"enabled": True}) as edge:
        edge.peer()
        (config_map,) = edge.consumer.list("configmap", edge.home, labels="grafana_dashboard=1")
        (dashboard,) = map(json.loads, config_map["data"].values())
        variables = [each for each in dashboard["templating"]["list"] if each["type"] == "query"]
        chosen = {each["name"]: each["current"]["value"] for each in variables}

        def filled(query):
            return re.sub(r"\$(\w+)", lambda m: (chosen | {"__rate_interval": "1m"})[m[1]], query)

        with prometheus(edge, tmp_path) as ask:
            use(edge)

            def answer(panel):
                (target,) = panel["targets"]
                series = ask("query", query=filled(target["expr"]))["result"]
                if not series and (rare := FAILURES & set(re.findall(r"\w+", target["expr"]))):
                    assert ask("metadata", metric=rare.pop()), "no pod has this metric"
                    return None
                assert series, f"{panel['title']} is empty"
                legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
                assert all(each["metric"].keys() == legend for each in series), series
                return sum(float(each["value"][1]) for each in series)

            def healthy():
                shown = {p["title"]: answer(p) for p in dashboard["panels"] if "targets" in p}
                expected = {"Replicas that answer": 2, "Leader": 1, "Provider": 1}
                expected |= {"Servers without a tunnel": 0, "Stale caches": 0}
                assert expected.items() <= shown.items(), shown
                assert shown["Links"] >= 2 and shown["Traffic"] > 0, shown
                assert 29 < shown["A certificate expires in"] / 86400 <= 30
                return shown

            print(wait_for(healthy, "every panel to show a healthy peering", timeout=60))
            for variable in variables:
                match, label = re.fullmatch(
                    r"label_values\((.*), (\w+)\)", variable["query"]
                ).groups()
                offered = ask(f"label/{label}/values", **{"match[]": filled(match)})
                assert offered == [chosen[variable["name"]]]

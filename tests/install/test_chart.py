"""What the chart renders, with real helm and no cluster."""

import json
import re

import pytest
import yaml

from tests.install.rendering import BASE, CHART, essence, render, template
from tests.lab import tools
from tests.lab.options import ROOT
from tests.test_config import parse
from vk import __version__
from vk.cli.run import run
from vk.install import chart_files, helm, values
from vk.peering import config, names

EVERYTHING = {
    each: {"enabled": True} for each in ("serviceMonitor", "prometheusRule", "networkPolicy")
}


def pod_spec(**given):
    return render("Deployment", **given)[0]["spec"]["template"]["spec"]


def parse_run(arguments):
    """What `vk run` makes of the chart's arguments, as a kubelet would pass them."""
    assert arguments[0] == "run"
    expanded = [each.replace("$(VK_EDGE_SERVICE_HOST)", "10.43.0.9") for each in arguments[1:]]
    return run.make_context("run", expanded).params


@pytest.mark.parametrize("run_on", ["consumer", "provider"])
@pytest.mark.parametrize("side", ["consumer", "provider"])
def test_helm_3_and_4_render_alike_and_label_everything(side, run_on):
    given = {"side": side, "runOn": run_on, "server": "https://192.0.2.1", **EVERYTHING}
    objects = render(name="007", **given)
    assert objects == render(name="007", major=3, **given)
    for each in objects:
        labels = each["metadata"]["labels"]
        assert (labels["vk/peering"], labels["app.kubernetes.io/name"]) == ("007", "vk")
        assert labels.get("vk/consumer") == ("0123abcd" if side == "provider" else None)
        assert "data" not in each
    assert not re.search("LoadBalancer|NodePort|host(Path|Port|Network|PID)", str(objects))


def test_no_two_peerings_share_an_object():
    def places(**given):
        return set(essence(render(**given)))

    assert not places() & (places(name="edge-enrol") | places(name="edge-keys"))
    mine, theirs = (places(side="provider", consumerId=uid) for uid in ("aa", "bb"))
    assert {namespace for _, namespace, _ in mine & theirs} == {"home"}


def test_vk_stays_off_virtual_nodes_whatever_it_tolerates():
    workloads = render("Deployment", "Job", tolerations=[{"operator": "Exists"}])
    assert {each["kind"] for each in workloads} == {"Deployment", "Job"}
    for each in workloads:
        affinity = each["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]
        (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        assert {"key": names.NODE_LABEL, "operator": "DoesNotExist"} in term["matchExpressions"]


def test_vk_leaves_a_dead_node_before_its_offloaded_pods_are_evicted():
    seconds = {each["key"]: each["tolerationSeconds"] for each in pod_spec()["tolerations"]}
    assert seconds == {"node.kubernetes.io/not-ready": 30, "node.kubernetes.io/unreachable": 30}


def test_the_flags_of_vk_peer_reach_vk_run_unchanged():
    flags = [
        *("--cpu=500m", "--memory=16Gi", "--resource=nvidia.com/gpu=2", "--autonomy"),
        *("--remote-node-selector=pool=true", "--remote-node-selector=empty="),
        *("--remote-toleration=a", "--remote-toleration=b=", "--remote-toleration=c=d:NoExecute"),
        *("--remote-runtime-class=gvisor", "--routed-pod-network"),
        "--pod-api-server=https://[fd00::1]:6443",
    ]
    given = parse(*flags)
    values = config.to_values(given)
    assert config.from_values(values) == given
    assert given.items() <= parse_run(pod_spec(**values)["containers"][0]["args"]).items()


def test_the_other_values_become_flags_that_vk_run_takes():
    given = {"distro": "rke2", "supervisors": ["192.0.2.1:9345"], "supervisorTlsName": "cp"}
    given |= {"approveServing": False, "certificateLifetime": 2**31 - 1, "logFormat": "json"}
    given |= {"nodeIp": "fd00::9", "nodeLabels": {"example.com/gpu": "007", "empty": ""}}
    given |= {"capacity": {"memory": 17179869184, "cpu": 1.5}}
    wanted = {
        "distro": "rke2",
        "supervisors": ("https://192.0.2.1:9345",),
        "supervisor_tls_name": "cp",
        "approve_serving": False,
        "certificate_lifetime": 2**31 - 1,
        "log_format": "json",
        "node_ip": "fd00::9",
        "node_labels": {"empty": "", "example.com/gpu": "007"},
        "capacity": {"cpu": "1.5", "memory": "17179869184"},
        "offload": ("ci=builds", "default=default-edge"),
        "state_secret": ("home", "vk-edge-keys"),
    }
    assert wanted.items() <= parse_run(pod_spec(**given)["containers"][0]["args"]).items()


def test_the_generated_files_are_up_to_date():
    outdated = [
        str(path) for path, text in chart_files.wanted().items() if path.read_text() != text
    ]
    assert not outdated, "run `python -m vk.install.chart_files`"


# What the chart of the first release renders with every value set.
RELEASED_ARGUMENTS = [
    *("run", "edge", "--metrics-port=9090", "--state-secret=home/vk-edge-keys"),
    *("--remote-kubeconfig=/etc/vk/provider/kubeconfig", "--service-ip=$(VK_EDGE_SERVICE_HOST)"),
    *("--offload=ci=builds", "--offload=default=default-edge", "--certificate-lifetime=2592000"),
    *("--distro=rke2", "--linger=10", "--log-format=text", "--log-level=info"),
    *("--pod-api-server=https://api.test:6443", "--remote-runtime-class=gvisor"),
    *("--server=https://192.0.2.1:6443", "--supervisor-tls-name=cp", "--autonomy"),
    *("--no-approve-serving", "--routed-pod-network", "--supervisor=192.0.2.1:9345"),
    *("--resource=cpu=1.5", "--resource=memory=17179869184", "--remote-node-selector=pool=a"),
    *("--remote-toleration=gpu:NoSchedule", "--remote-toleration=spot="),
]
RELEASED_VALUES = {
    "server": "https://192.0.2.1:6443",
    "approveServing": False,
    "distro": "rke2",
    "supervisors": ["192.0.2.1:9345"],
    "supervisorTlsName": "cp",
    "autonomy": True,
    "routedPodNetwork": True,
    "podApiServer": "https://api.test:6443",
    "capacity": {"cpu": 1.5, "memory": 17179869184},
    "remote": {
        "nodeSelector": {"pool": "a"},
        "tolerations": [
            {"key": "gpu", "operator": "Exists", "effect": "NoSchedule"},
            {"key": "spot"},
        ],
        "runtimeClass": "gvisor",
    },
}


def test_the_released_charts_arguments_mean_what_its_values_mean_now():
    released = parse_run(RELEASED_ARGUMENTS)
    assert config.from_values(RELEASED_VALUES).items() <= released.items()
    assert released == parse_run(pod_spec(**RELEASED_VALUES)["containers"][0]["args"])


def test_pull_secrets_and_the_proxy_reach_the_pods_as_text():
    odd = [{"name": "NOTE", "value": 'a: "b"\n{{ c }}'}]
    proxy = {"url": "http://proxy:3128", "noProxy": ["10.0.0.0/8"]}
    spec = pod_spec(imagePullSecrets=[{"name": "registry"}], proxy=proxy, env=odd)
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["containers"][0]["env"] == [
        {"name": "NO_PROXY", "value": "$(KUBERNETES_SERVICE_HOST),10.0.0.0/8"},
        {"name": "HTTPS_PROXY", "value": "http://proxy:3128"},
        *odd,
    ]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"image": ""}, "image is needed"),
        ({"side": "provider", "consumerId": ""}, "consumerId is needed"),
        ({"side": "provider", "runOn": "provider"}, "server is needed"),
        ({"offload": ["home"]}, "could mount vk's keys"),
        ({"side": "provider", "offload": ["ci=home"]}, "could mount vk's keys"),
        ({"offload": ["a=b", "c=b"]}, "twice"),
        ({"offload": ["a" * 60]}, "longer than 63"),
        ({"offload": ["Default"]}, "offload"),
        ({"name": "a.b"}, "cannot name a peering"),
        ({"replica": 3}, "replica"),
        ({"proxy": {"url": "http://user:password@proxy"}}, "url"),
    ],
    ids=str,
)
def test_values_that_cannot_work_are_refused(given, cause):
    done = template(**given)
    assert done.returncode
    assert cause in done.stderr


def test_no_pod_fixes_its_user_which_openshift_would_refuse():
    for each in render("Deployment", "Job"):
        security = each["spec"]["template"]["spec"]["securityContext"]
        assert security["runAsNonRoot"] and not security.keys() & {"runAsUser", "runAsGroup"}
    assert "\nUSER 65532:65532\n" in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("major", [3, 4])
@pytest.mark.parametrize("escaped", [False, True])
async def test_any_text_in_a_values_file_reaches_the_pods(tmp_path, major, escaped):
    texts = ["\N{ROCKET} é 日本", "y", "1e3", "0o17", 'a: "b"\n\tc\\U0001F680']
    notes = {f"note-{number}": text for number, text in enumerate(texts)}
    file = tmp_path / "values.json"
    file.write_text(json.dumps({"podAnnotations": notes}, ensure_ascii=escaped, indent="\t"))
    program = helm.Helm(str(tools.helm(major)), f"v{major}")
    printed = await program.template("vk", "home", "edge", BASE | values.read([file]))
    (deployment,) = (o for o in yaml.safe_load_all(printed) if o and o["kind"] == "Deployment")
    assert deployment["spec"]["template"]["metadata"]["annotations"] == notes


def test_the_alerts_use_metrics_that_vk_has():
    (rules,) = render("PrometheusRule", **EVERYTHING)
    used = set(re.findall(r"\bvk_\w+", str(rules["spec"])))
    source = "".join(path.read_text() for path in (ROOT / "vk").rglob("*.py"))
    assert used
    assert used <= set(re.findall(r'"(vk_\w+)"', source))


def test_the_chart_has_vks_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__

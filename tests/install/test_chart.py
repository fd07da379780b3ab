"""What the chart renders, with real helm and no cluster."""

import json
import re
import shutil

import pytest
import yaml

from tests.generated import chart
from tests.generated.chart import restorable
from tests.install.rendering import BASE, CHART, essence, render, template
from tests.lab import tools
from tests.lab.options import ROOT
from tests.test_config import parse
from vk import __version__
from vk.diagnose.installation import listed_objects
from vk.install import helm, values
from vk.peering import config, names, terms
from vk.peering.release import read_options
from vk.peering.rights import chart_folder

EVERYTHING = {
    each: {"enabled": True}
    for each in ("serviceMonitor", "prometheusRule", "grafanaDashboard", "networkPolicy")
}


FULL = {"network": True, "volumes": True, "place": {"ci": "always"}, **EVERYTHING}
SIDES = pytest.mark.parametrize("side", ["consumer", "provider"])


def pod_spec(**given):
    return render("Deployment", **given)[0]["spec"]["template"]["spec"]


def options_map(objects):
    (found,) = (each for each in objects if "options.json" in each.get("data", {}))
    return found


def options_read(**given):
    """What vk's pods make of these values."""
    return read_options("edge", options_map(render(**given)))[0]


def pod_templates(**given):
    return [each["spec"]["template"] for each in render("Deployment", **FULL | given)]


@pytest.mark.parametrize("dial_from", ["consumer", "provider"])
@SIDES
def test_helm_3_and_4_render_alike_and_label_everything(side, dial_from):
    given = {"side": side, "dialFrom": dial_from, "server": "https://192.0.2.1", **FULL}
    objects = render(name="007", **given)
    assert objects == render(name="007", major=3, **given)
    for each in objects:
        labels = each["metadata"]["labels"]
        assert (labels["vk/peering"], labels["app.kubernetes.io/name"]) == ("007", "vk")
        assert labels.get("vk/consumer") == ("0123abcd" if side == "provider" else None)
        assert each["kind"] != "Secret" or "data" not in each
    assert not re.search("LoadBalancer|NodePort|host(Path|Port|Network|PID)", str(objects))


def test_no_two_peerings_share_an_object():
    def places(**given):
        return set(essence(render(**given)))

    assert not places() & (places(name="edge-enrol") | places(name="edge-keys"))
    one, other = (places(side="provider", consumerId="", namespace=each) for each in "ab")
    assert not one & other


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


def test_the_flags_of_vk_peer_reach_the_pods_unchanged():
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
    assert options_read(**values) == config.Options(**given, linger=10, consumer_id="0123abcd")


def test_the_other_values_reach_the_pods():
    given = {"distro": "rke2", "supervisors": ["192.0.2.1:9345"], "supervisorTlsName": "cp"}
    given |= {"approveServing": False, "certificateLifetime": 2**31 - 1, "logFormat": "json"}
    given |= {"nodeIp": "fd00::9", "nodeLabels": {"example.com/gpu": "007", "empty": ""}}
    given |= {"capacity": {"memory": 17179869184, "cpu": 1.5}, "podSecurity": "restricted"}
    given |= {"invitation": {"allow": {"egress": [{"cidr": "10.1.0.0/16", "port": 443}]}}}
    egress = (terms.Destination("10.1.0.0/16", 443),)
    assert options_read(**given) == config.Options(
        distro="rke2",
        supervisors=("https://192.0.2.1:9345",),
        supervisor_tls_name="cp",
        approve_serving=False,
        certificate_lifetime=2**31 - 1,
        log_format="json",
        node_ip="fd00::9",
        node_labels={"empty": "", "example.com/gpu": "007"},
        capacity={"cpu": "1.5", "memory": "17179869184"},
        pod_security="restricted",
        invitation=terms.Terms(allow=terms.Allow(egress=egress)),
        linger=10,
        consumer_id="0123abcd",
    )


def test_the_generated_files_are_up_to_date():
    wanted = chart.wanted()
    outdated = [str(path) for path, text in wanted.items() if path.read_text() != text]
    assert not outdated, "run `python -m tests.generated`"


@SIDES
def test_a_live_option_replaces_no_pod_and_any_other_does(side):
    live = {"offload": ["ci", "more"], "place": {"ci": "overflow"}, "expose": ["db"]}
    live |= {"capacity": {"cpu": 2}, "nodeLabels": {"a": "b"}, "autonomy": True}
    live |= {"remote": {"nodeSelector": {"a": "b"}}, "podSecurity": "restricted"}
    before = pod_templates(side=side)
    assert pod_templates(side=side, **live) == before
    after = pod_templates(side=side, logLevel="debug")
    assert all(old != new for old, new in zip(before, after, strict=True))
    assert (pod_templates(side=side, distro="rke2") == before) == (side == "provider")


@SIDES
def test_the_options_hold_nothing_that_may_be_secret(side):
    secret = {"env": [{"name": "A", "value": "hunter2"}], "podAnnotations": {"a": "hunter2"}}
    secret |= {"global": {"a": "hunter2"}, "proxy": {"url": "http://hunter2"}}
    assert "hunter2" not in str(options_map(render(side=side, **secret)))


@SIDES
def test_the_chart_lists_each_of_its_objects_but_the_hooks(side):
    objects = render(side=side, **FULL)
    options = options_map(objects)
    lasting = [o for o in objects if "helm.sh/hook" not in o["metadata"].get("annotations", {})]
    listed = {(each.kind, each.namespace, each.name) for each in listed_objects(options)}
    assert listed == essence(each for each in lasting if each is not options).keys()


@pytest.mark.parametrize("major", [3, 4])
@SIDES
def test_an_upgrade_with_reuse_values_needs_none_of_the_newer_defaults(side, major, tmp_path):
    """helm then takes the earlier chart's values.yaml in place of this one's."""
    shutil.copytree(CHART, tmp_path / "vk")
    earlier = yaml.safe_load((CHART / "values.yaml").read_text())
    for key in ("podSecurity", "remoteServer", "dialFrom", "agent", "handover"):
        del earlier[key]
    earlier["invitation"] = {"enabled": False, "providerId": "", "quota": {}}
    earlier |= {"runOn": "consumer", "webhook": {"replicas": 2, "caBundle": "Q0E="}}
    (tmp_path / "vk/values.yaml").write_text(json.dumps(earlier))
    reused = render(chart=tmp_path / "vk", major=major, side=side, **FULL)
    fresh = render(side=side, **FULL)
    assert essence(reused).keys() == essence(fresh).keys()
    assert read_options("edge", options_map(reused)) == read_options("edge", options_map(fresh))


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
        ({"runOn": "provider"}, "set dialFrom: provider"),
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
    assert notes.items() < deployment["spec"]["template"]["metadata"]["annotations"].items()


def test_the_alerts_use_metrics_that_vk_has():
    (rules,) = render("PrometheusRule", **EVERYTHING)
    used = set(re.findall(r"\bvk_\w+", str(rules["spec"])))
    source = "".join(path.read_text() for path in (ROOT / "vk").rglob("*.py"))
    assert used
    assert used <= set(re.findall(r'"(vk_\w+)"', source))


def test_the_chart_has_vks_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


@pytest.mark.parametrize("major", [3, 4])
@pytest.mark.parametrize("chart", ["vk", "vk-liqo"])
def test_with_helm_alone_a_null_means_the_default_and_a_zero_stays(chart, major):
    def rendered(**given):
        return render(chart=chart_folder(chart), base={"image": "vk:1"} | given, major=major)

    defaults = yaml.safe_load((chart_folder(chart) / "values.yaml").read_text())
    nulls = dict.fromkeys(path for path, _ in restorable(defaults) if "." not in path)
    del nulls["image"]
    on = {}
    if chart == "vk":
        on = {"network": True}
        nulls |= {"gateway": {"replicas": None}, "enrol": None, "proxy": None}
    assert rendered(**nulls | on) == rendered(**on)
    deployments = (each for each in rendered(replicas=0) if each["kind"] == "Deployment")
    assert [each["spec"]["replicas"] for each in deployments] == [0]


@pytest.mark.parametrize("network", [False, True])
@SIDES
def test_the_service_monitor_finds_every_deployment(side, network):
    objects = render(**FULL | {"side": side, "network": network}, apis=["monitoring.coreos.com/v1"])
    (monitor,), services, deployments = (
        [each for each in objects if each["kind"] == kind]
        for kind in ("ServiceMonitor", "Service", "Deployment")
    )
    wanted = monitor["spec"]["selector"]["matchLabels"]
    scraped = [
        each["spec"]["selector"]
        for each in services
        if wanted.items() <= each["metadata"]["labels"].items()
        if any(port["name"] == "metrics" for port in each["spec"]["ports"])
    ]
    for each in deployments:
        labels = each["spec"]["template"]["metadata"]["labels"]
        assert sum(selector.items() <= labels.items() for selector in scraped) == 1, labels


def test_a_provider_with_only_the_agent_needs_no_prometheus_operator():
    assert render("ServiceMonitor", side="provider", **EVERYTHING) == []

"""The chart's gateways, and the options that lead to them."""

import pytest

from tests.install.rendering import render
from vk.cli.handover import handover
from vk.errors import VkError
from vk.install import values
from vk.kube.permissions import rights_in
from vk.peering import network
from vk.peering.config import Options

ON = {"network": True, "server": "https://192.0.2.1", "enrol": {"enabled": False}}
SIDES = pytest.mark.parametrize("side", ["consumer", "provider"])
POOL = {"pool": "a"}
ROLES = ("Role", "ClusterRole")


def rights_of(roles):
    return {(r["metadata"].get("namespace"), each) for r in roles for each in rights_in(r["rules"])}


def named(kind, name, **given):
    return [each for each in render(kind, **ON | given) if each["metadata"]["name"] == name]


def arguments(command, workload):
    name, *rest = workload["spec"]["template"]["spec"]["containers"][0]["args"]
    assert name == command.name
    return command.make_context(name, rest).params


@SIDES
def test_a_change_of_namespaces_or_exposed_services_replaces_no_gateway(side):
    (before,) = named("Deployment", "vk-edge-gateway", side=side)
    (container,) = before["spec"]["template"]["spec"]["containers"]
    assert container["args"] == ["gateway", "edge", f"--side={side}"]
    changed = {"offload": ["shop"], "expose": ["db"]}
    assert named("Deployment", "vk-edge-gateway", side=side, **changed) == [before]
    assert named("Deployment", "vk-edge-gateway", side=side, linkAddress="a:1") != [before]


@SIDES
@pytest.mark.parametrize("dial_from", ["consumer", "provider"])
def test_the_ports_pass_the_default_firewalls_of_gke_and_eks(side, dial_from):
    for deployment in render("Deployment", **ON, side=side, dialFrom=dial_from):
        spec = deployment["spec"]["template"]["spec"]
        ports = {each["name"]: each for each in spec["containers"][0].get("ports", [])}
        for name, port in ports.items():
            if name in ("kubelet", "link", "status"):  # The API server dials these.
                assert port["containerPort"] in (443, 10250)
            else:
                assert port["containerPort"] > 1024 or port == ports["dns"]
        low = any(each["containerPort"] < 1024 for each in ports.values())
        assert ("sysctls" in spec["securityContext"]) == low
    (service,) = named("Service", "vk-edge-gateway", side=side, dialFrom=dial_from)
    udp = [each["targetPort"] for each in service["spec"]["ports"] if each.get("protocol") == "UDP"]
    assert udp == ([network.DNS_PORT_NAME] if side == "provider" else [])


@SIDES
@pytest.mark.parametrize("dial_from", ["consumer", "provider"])
def test_only_the_gateway_that_listens_may_be_proxied_to(side, dial_from):
    rights = rights_of(render(*ROLES, **ON, side=side, dialFrom=dial_from))
    proxied = {r.verb for _, r in rights if r.name == "vk-edge-gateway:link"}
    tokens = {r.verb for _, r in rights if r[2:] == ("serviceaccounts/token", "vk-edge-link")}
    assert (proxied, tokens) == ((set(), set()) if side == dial_from else ({"get"}, {"create"}))


def test_a_direct_link_needs_no_token():
    direct = {"side": "provider", "linkAddress": "a:1"}
    assert named("ServiceAccount", "vk-edge-link", side="provider")
    assert not named("ServiceAccount", "vk-edge-link", **direct)
    (role,) = named("Role", "vk:edge:link-keys", **direct)
    assert {right.resource for _, right in rights_of([role])} == {"secrets"}


@SIDES
def test_the_chart_lets_a_gateway_write_only_at_home_and_read_one_secret(side):
    consumer_id = "0123abcd" if side == "provider" else None
    name = network.gateway_role("edge", consumer_id)
    roles = [each for each in render(*ROLES, **ON, side=side) if each["metadata"]["name"] == name]
    rights = rights_of(roles)
    assert {ns for ns, r in rights if r.verb == "create" and r.resource != "events"} == {"home"}
    assert {(ns, r.name) for ns, r in rights if r.resource == "secrets"} == {
        ("home", "vk-edge-link")
    }

    elsewhere = network.namespace_role("edge", consumer_id)
    assert not named("ClusterRoleBinding", elsewhere, side=side)
    created = {
        r for _, r in rights_of(named("ClusterRole", elsewhere, side=side)) if r.verb == "create"
    }
    assert {right.resource for right in created} - {"events"} == {"endpointslices"}


@SIDES
def test_the_handover_runs_before_an_upgrade_and_has_rights_only_by_name(side):
    (job,) = named("Job", "vk-edge-handover", side=side)
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-upgrade"
    assert arguments(handover, job) == {
        "name": "edge",
        "consumer_id": "0123abcd" if side == "provider" else None,
        "offload": ("ci=builds", "default=default-edge"),
    }
    roles = [each for each in render(*ROLES, side=side) if ":handover" in each["metadata"]["name"]]
    assert len(roles) == 2 and all(right.name for _, right in rights_of(roles))
    assert "vk-edge.handover" not in str(render("ServiceAccount", side=side, handover=False))


@pytest.mark.parametrize("major", [3, 4])
def test_the_pods_in_the_provider_need_not_share_what_names_the_consumers_objects(major):
    variable = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "proxy", "key": "url"}}}
    given = {"nodeSelector": {"pool": "a"}, "priorityClassName": "high", "env": [variable]}
    none = {"nodeSelector": {}, "priorityClassName": "", "env": []}

    def shared(side, **more):
        workloads = render("Deployment", "Job", major=major, side=side, **given, **more)
        specs = [each["spec"]["template"]["spec"] for each in workloads]
        return {
            ("nodeSelector" in s, "priorityClassName" in s, variable in s["containers"][0]["env"])
            for s in specs
        }

    assert shared("provider") == shared("consumer", agent=none) == {(True, True, True)}
    assert shared("provider", agent=none) == {(False, False, False)}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"runOn": "consumer"}, {"nodeSelector": POOL, "agent": {"nodeSelector": {}}}),
        ({"runOn": "provider", "nodeIp": "10.0.0.1"}, {"agent": {"nodeSelector": POOL}}),
        ({"runOn": "provider", "network": True}, {"nodeSelector": POOL, "network": True}),
    ],
)
def test_an_earlier_node_selector_goes_on_applying_only_where_it_did(old, new):
    translated = values.users_own(values.from_before_the_agent(old | {"nodeSelector": POOL}))
    assert translated == new | {"dialFrom": old["runOn"]}


@SIDES
def test_without_the_flag_nothing_of_the_gateways_is_rendered(side):
    names = [each["metadata"]["name"] for each in render(side=side)]
    assert "vk-edge-options" in names
    assert [name for name in names if "gateway" in name or "link" in name] == []


@pytest.mark.parametrize("given", [{"expose": ("a",)}, {"link_address": "a:1"}])
def test_the_networks_options_are_refused_without_it(given):
    with pytest.raises(VkError, match="Add --network"):
        Options(**given)


@pytest.mark.parametrize("text", ["host", ":1", "a:0", "a:70000", "https://a:1", "u@a:1", "::1:8"])
def test_a_link_address_is_a_host_and_a_port(text):
    with pytest.raises(VkError, match="HOST:PORT"):
        network.link_address(text)


@pytest.mark.parametrize("text", ["", "a/", "/b", "a/b/c", "A", "a,b"])
def test_what_is_exposed_is_a_namespace_or_a_service(text):
    with pytest.raises(VkError, match="--expose"):
        network.parse_expose([text], "--expose")

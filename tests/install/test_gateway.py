"""The chart's gateways, and the options that lead to them."""

import pytest

from tests.install.rendering import render, template
from tests.install.test_rights import ROLES, rights_of
from vk.cli.gateway import gateway
from vk.errors import VkError
from vk.install.network import are_a_pair
from vk.peering import network
from vk.peering.config import Options

ON = {"network": True, "server": "https://192.0.2.1", "enrol": {"enabled": False}}
SIDES = pytest.mark.parametrize("side", ["consumer", "provider"])


def arguments(**given):
    deployments = render("Deployment", **ON, **given)
    (found,) = [each for each in deployments if each["metadata"]["name"] == "vk-edge-gateway"]
    command, *rest = found["spec"]["template"]["spec"]["containers"][0]["args"]
    assert command == "gateway"
    return gateway.make_context("gateway", rest).params


@SIDES
@pytest.mark.parametrize("run_on", ["consumer", "provider"])
def test_the_gateway_beside_vk_dials_and_only_the_other_may_be_proxied_to(side, run_on):
    dials, given = side == run_on, {"side": side, "runOn": run_on}
    assert bool(arguments(**given)["remote_kubeconfig"]) is dials
    rights = rights_of(render(*ROLES, **ON, **given))
    proxied = {(r.verb, r.name) for _, r in rights if r.resource == "services/proxy"}
    assert proxied == (set() if dials else {("get", "vk-edge-gateway:link")})


def test_a_direct_link_needs_no_token():
    assert arguments(linkAddress="[fd00::1]:8443")["link_address"] == "[fd00::1]:8443"
    names = [each["metadata"]["name"] for each in render(**ON, side="provider", linkAddress="a:1")]
    assert [name for name in names if "link" in name] == []


@pytest.mark.parametrize(
    ("side", "namespaces"),
    [("consumer", {"home", "default", "ci"}), ("provider", {"home", "default-edge", "builds"})],
)
def test_a_gateway_writes_only_in_the_peerings_namespaces_and_reads_one_secret(side, namespaces):
    name = network.gateway_role("edge", "0123abcd" if side == "provider" else None)
    roles = [each for each in render(*ROLES, **ON, side=side) if each["metadata"]["name"] == name]
    rights = rights_of(roles)
    assert {ns for ns, r in rights if r.verb == "create" and r.resource != "events"} == namespaces
    assert {(ns, r.name) for ns, r in rights if r.resource == "secrets"} == {
        ("home", "vk-edge-link")
    }


@SIDES
def test_without_the_flag_nothing_of_the_gateways_is_rendered(side):
    rendered = template(side=side).stdout
    assert "kind: ClusterRole" in rendered and "gateway" not in rendered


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


def test_keys_are_kept_only_if_each_side_pins_the_other():
    one, other = ({"tls.crt": a, "tls.key": "k", "peer.crt": b} for a, b in ("ab", "ba"))
    assert are_a_pair(one, other)
    assert not are_a_pair(one, other | {"tls.crt": "c"})
    assert not are_a_pair(one, {})

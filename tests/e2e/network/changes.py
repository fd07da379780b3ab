"""The gateways while the options, the namespaces and their own credentials change."""

import json
from contextlib import contextmanager

import pytest

from tests.e2e.invitations.support import refusal_of
from tests.e2e.network.guards import listening_side
from tests.e2e.network.scene import Shell, service, web_pod
from tests.e2e.peering.support import acting_as
from tests.lab import unique, wait_for
from tests.lab.manifests import resource

SIDES = ("consumer", "provider")
HELD = 4  # Connections from each side.


def processes(net):
    """What would differ if a gateway were replaced or restarted."""
    return {
        pod["status"]["containerStatuses"][0]["containerID"]
        for side in SIDES
        for pod in net.gateways(side)
    }


@contextmanager
def undisturbed(net):
    """Check that the block replaces no gateway, and breaks no connection."""
    before = processes(net)
    with net.near.calling("hold", "far", HELD) as a, net.far.calling("hold", "near", HELD) as b:
        yield
        assert (a(), b()) == (HELD, HELD)
    assert processes(net) == before


@contextmanager
def offloading(net, namespace, *flags):
    """Offload one more namespace for the block."""
    try:
        net.peer("--yes", *net.network_flags, *flags, offload=[net.namespace, namespace])
        yield
    finally:
        for each in net.consumer.list("pod", namespace):
            net.consumer.delete("pod", each["metadata"]["name"], namespace)
        wait_for(lambda: not net.consumer.list("pod", namespace))
        net.peer("--yes", *net.network_flags)


def serve(net, namespace, name, **spec):
    """Start a pod with a Service, both of that name."""
    labels = {"pod": name}
    net.consumer.apply(web_pod(name, labels, **spec), service(name, labels), namespace=namespace)
    net.consumer.wait_ready("pod", name, namespace)


def check_both_ways(net, namespace):
    """The namespace has the pods `local` and `remote`."""
    net.near.reaches(f"remote.{namespace}", "remote")
    client = Shell(net.provider, f"{namespace}-{net.name}", "remote")
    wait_for(lambda: client.sh("timeout 5 wget -qO- local") == "local")


def link_token(net):
    return json.loads(net.link_keys(net.dial_from)["kubeconfig"])["users"][0]["user"]["token"]


def is_accepted(net, token):
    cluster = acting_as(getattr(net, listening_side(net)), token=token)
    path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
    return "401" not in refusal_of(cluster.request, "POST", path, {})


class Namespaces:
    def test_a_namespace_and_an_exposed_service_come_and_go_and_cut_nothing(self, net):
        added, private = net.consumer.create_namespace(unique("added")), f"private.{net.other}"
        serve(net, added, "local")  # Its slice is older than the gateway's interest in it.
        try:
            with undisturbed(net):
                with offloading(net, added, f"--expose={net.other}/private"):
                    serve(net, added, "remote", **net.offloaded)
                    net.far.reaches(private, "other")
                    check_both_ways(net, added)
                for name in (private, f"local.{added}"):
                    wait_for(
                        lambda name=name: net.far.rcode(f"{name}.svc.{net.domain}") == "NXDOMAIN"
                    )
                net.far.reaches(f"exposed.{net.other}", "other")
        finally:
            net.consumer.delete("namespace", added)


class Credentials:
    def test_vk_cannot_turn_its_rights_to_the_link_into_other_tokens(self, net):
        side, link = listening_side(net), f"vk-{net.name}-link"
        cluster, home = getattr(net, side), net.homes[side]
        as_vk = acting_as(cluster, token=cluster.token(f"vk-{net.name}", home))

        def ask_for_token(**spec):
            path = cluster.path("serviceaccount", link, home) + "/token"
            return refusal_of(as_vk.request, "POST", path, {"spec": spec})

        bound = {"apiVersion": "v1", "kind": "Secret", "name": link}
        assert ask_for_token(boundObjectRef=bound, expirationSeconds=600) == ""
        assert "30 days" in ask_for_token(boundObjectRef=bound, expirationSeconds=40 * 24 * 3600)
        assert "bound" in ask_for_token(expirationSeconds=600)
        disguise = {"metadata": {"labels": {"owner": "helm"}}}
        # Two policies forbid this, and either may answer.
        assert "helm" in refusal_of(as_vk.patch, "secret", link, disguise, home).lower()

    def test_the_token_that_dials_can_do_nothing_else(self, net):
        side = listening_side(net)
        home, rules = net.homes[side], "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        dialler = acting_as(getattr(net, side), token=link_token(net))
        found = dialler.request("POST", rules, {"spec": {"namespace": home}})["status"]
        assert [each for each in found["resourceRules"] if "self" not in each["resources"][0]] == [
            {
                "verbs": ["get"],
                "apiGroups": [""],
                "resources": ["services/proxy"],
                "resourceNames": [f"vk-{net.name}-gateway:link"],
            }
        ]


class Healing:
    @pytest.mark.parametrize("side", SIDES)
    def test_a_deleted_secret_brings_new_keys_and_restarts_nothing(self, net, side):
        before, key, token = processes(net), net.link_keys(side)["tls.key"], link_token(net)
        getattr(net, side).delete("secret", f"vk-{net.name}-link", net.homes[side])
        wait_for(lambda: net.link_keys(side)["tls.key"] != key and link_token(net) != token)
        net.settle()
        assert processes(net) == before
        if side == listening_side(net):
            wait_for(lambda: not is_accepted(net, token))

    def test_a_token_whose_account_was_made_again_is_replaced(self, net):
        side, token = listening_side(net), link_token(net)
        cluster, place = getattr(net, side), (f"vk-{net.name}-link", net.homes[side])
        account = cluster.get("serviceaccount", *place)
        marks = {key: account["metadata"][key] for key in ("name", "labels", "annotations")}
        with undisturbed(net):
            cluster.delete("serviceaccount", *place)
            cluster.create(
                resource("v1", "ServiceAccount", place[0]) | {"metadata": marks}, place[1]
            )
            wait_for(lambda: link_token(net) != token and is_accepted(net, link_token(net)))

    def test_a_namespace_that_is_missing_or_made_again_needs_no_command(self, net):
        late = unique("late")

        def check():
            wait_for(lambda: net.consumer.get("serviceaccount", "default", late))
            serve(net, late, "local")
            serve(net, late, "remote", **net.offloaded)
            check_both_ways(net, late)

        with undisturbed(net), offloading(net, late):
            for _ in range(2):
                net.consumer.create_namespace(late)
                check()
                net.consumer.delete("namespace", late)
                net.provider.delete("namespace", f"{late}-{net.name}")
                net.consumer.wait_gone("namespace", late, timeout=180)

"""--dynamic-namespaces with an invitation, with Helm alone, and with a private provider."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.doctor import support as doctor
from tests.e2e.invitations.support import ByHelm, Invited
from tests.e2e.labelled.support import Labelled, counterparts, refusal, show_logs
from tests.e2e.peering import support
from tests.e2e.private.support import admin_of, private
from tests.lab import holds, pod, unique, wait_for
from vk.peering import dynamic
from vk.peering.dynamic import Counterpart, Listing, State
from vk.peering.names import Peering

pytestmark = [pytest.mark.timeout(900), pytest.mark.soak]


def test_a_guest_gets_its_terms_in_each_namespace_and_no_more_places_than_they_give(lab, provider):
    with Invited(lab, "--volumes") as edge:
        given = [f"--image={edge.image}", f"--values={edge.values}", f"--output={edge.file}"]
        terms = ["--dynamic-namespaces=2", "--quota=cpu=1500m", "--volumes"]
        said = edge.as_admin("invite", edge.guest, *given, *terms).stdout
        assert "cpu=3, " in said and "count/pods=1000" in said
        edge.peer("--dynamic-namespaces=5", offload=[])
        try:
            run = Labelled(edge).with_a_file("true")
            counterpart = run.counterpart()
            check_terms(edge, counterpart)
            check_forged_requests(edge, counterpart)
            refused = edge.invite("--volumes", "--yes", check=False)
            assert "--dynamic-namespaces again" in support.refusal(refused)
            empty = Labelled(edge).make(pod("one")).counterpart()
        finally:
            show_logs(edge, (edge.home, edge.release))
        edge.unpeer("--force")
        provider.wait_gone("namespace", empty)
        wait_for(lambda: not provider.list("pod", counterpart))
        edge.as_admin("revoke", edge.guest)
        assert counterparts(edge, active=True) == {counterpart} and provider.list(
            "pvc", counterpart
        )
        provider.delete("namespace", counterpart)


def check_terms(edge, counterpart):
    """The limits came before the pod, and the guest's own token is held to them."""
    provider, guest, name = edge.provider, edge.with_its_token(), f"vk-{edge.guest}"
    first = int(provider.get("networkpolicy", name, counterpart)["metadata"]["resourceVersion"])
    assert first < min(
        int(each["metadata"]["resourceVersion"])
        for each in provider.list("rolebinding", counterpart)
    )
    assert provider.get("resourcequota", name, counterpart)["status"]["used"]["cpu"] == "10m"
    pods = f"/api/v1/namespaces/{counterpart}/pods"
    large = pod("large", container={"resources": {"requests": {"cpu": "2"}}})
    assert "exceeded quota" in refusal(guest, "POST", pods, large)
    anywhere = pod("anywhere", tolerations=[{"operator": "Exists"}])
    assert "--allow toleration" in refusal(guest, "POST", pods, anywhere)
    assert "PodSecurity" in refusal(guest, "POST", pods, pod("host", hostPID=True))
    change = {"metadata": {"labels": {"a": "b"}}}
    places = f"/api/v1/namespaces/{edge.release}/configmaps/{name}-counterparts"
    for path in (f"/api/v1/namespaces/{counterpart}", places):
        assert "cannot patch" in refusal(guest, "PATCH", path, change)


def check_forged_requests(edge, counterpart):
    """With vk stopped, the guest asks for too many places, and for the admin's namespaces."""

    def scale(replicas):
        edge.consumer.patch("deployment", edge.home, {"spec": {"replicas": replicas}}, edge.home)
        wait_for(lambda: len(edge.replicas()) == replicas)

    def asked(local, state=State.LABELLED):
        name = dynamic.counterpart_name(Peering("", "", {}, guest=edge.guest), local, "1")
        return Counterpart(name, local, "1", state, ready=True)

    scale(0)
    own, doomed = (edge.provider.create_namespace(asked(each).name) for each in ("own", "doomed"))
    forged = [Counterpart("default", "default", "1", State.DELETED), asked("doomed", State.DELETED)]
    forged += [asked("own"), *(asked(f"more-{n}") for n in range(5))]
    listing = dynamic.config_map(
        {"name": f"vk-{edge.guest}-requests"}, Listing(1000, tuple(forged))
    )
    edge.with_its_token().patch("configmap", listing["metadata"]["name"], listing, edge.release)
    places = "configmap", f"vk-{edge.guest}-counterparts", edge.release
    wait_for(lambda: "not this peering's" in edge.provider.get(*places)["data"]["listing"])
    holds(lambda: counterparts(edge) == {counterpart}, 2)
    for name in (own, doomed):
        assert edge.provider.get("namespace", name)["status"]["phase"] == "Active"
        assert not edge.provider.list("rolebinding", name)
    scale(1)
    wait_for(lambda: own not in edge.provider.get(*places)["data"]["listing"])
    for name in (own, doomed):
        edge.provider.delete("namespace", name)


def test_with_helm_alone_the_provider_must_allow_it_too_and_revoke_clears_it(lab):
    with ByHelm(lab) as edge:
        edge.install("provider")
        edge.consumer.create_namespace(edge.home)
        edge.copy(edge.offered())
        edge.install("consumer", "--set=dynamicNamespaces=3")
        run = Labelled(edge, mode="manual").make(pod("one", runtimeClassName=edge.name))
        try:
            wait_for(lambda: "allows no labelled" in str(doctor.status(lab, edge.name)["problems"]))
            edge.install("provider", "--set=dynamicNamespaces=1")
            counterpart = run.counterpart()
        finally:
            show_logs(edge, edge.homes.values())
        lab.run("vk", "revoke", edge.name, "--remote-context=provider", "--force", timeout=300)
        edge.provider.wait_gone("namespace", counterpart)
        run.remove()


def test_a_request_with_the_flag_needs_no_named_namespace_and_the_providers_limit_holds(lab):
    consumers, providers, guest = admin_of(lab.consumer), admin_of(lab.provider), unique("acme")
    with private(lab, **LIGHT) as edge:
        file = lab.folder / f"{guest}.json"
        common = f"--request={file}", f"--image={edge.image}", f"--values={edge.values}"
        consumers("peer", edge.name, *common, "--dynamic-namespaces=3")
        try:
            said = providers("invite", guest, *common, "--dynamic-namespaces=1", "--quota=pods=3")
            assert "With --dynamic-namespaces 1" in said.stdout
            first = Labelled(edge).make(pod("one", "echo hello"))
            counterpart = first.counterpart()
            assert wait_for(lambda: first.logs("one")) == "hello\n"
            (quota,) = lab.provider.list("resourcequota", counterpart)
            assert quota["spec"]["hard"]["pods"] == "3"
            second = Labelled(edge).make(pod("one"))
            assert "all 1 places" in second.told("NamespaceWaiting")
            first.remove()
            last = second.counterpart()
            assert not lab.provider.find("namespace", counterpart)
            consumers("unpeer", edge.name, "--force")
            second.remove()
        finally:
            providers("revoke", guest, "--force", check=False)
        lab.provider.wait_gone("namespace", last)

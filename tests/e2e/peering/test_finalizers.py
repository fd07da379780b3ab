"""Whatever ends a peering, or a namespace's part in it, takes vk's finalizer off the copies."""

import re

import pytest

from tests.e2e.peering.support import PEER_SECONDS, finalizers, names, refusal
from tests.lab import manifests, wait_for
from tests.lab.manifests import resource
from tests.lab.options import ROOT
from vk.install import sweep
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.peering.dynamic import NamespaceSet
from vk.peering.layout import PeeringSide
from vk.peering.names import FINALIZER

THEIRS = "example.com/backup"


def labels(peering):
    return {
        key: value
        for key, value in peering.provider.get("namespace", peering.remote_namespace)["metadata"][
            "labels"
        ].items()
        if key in ("vk/peering", "vk/consumer")
    }


def leave_copy(peering, *others, namespace=None):
    """A copy such as a vk that has stopped leaves behind. Returns where it is."""
    namespace = namespace or peering.remote_namespace
    metadata = {"labels": labels(peering), "finalizers": [FINALIZER, *others]}
    copy = manifests.pod(
        "left", namespace=namespace, metadata=metadata, nodeSelector={"no": "where"}
    )
    wait_for(lambda: peering.provider.create(copy))
    return peering.provider, "left", namespace


@pytest.fixture
def stopped(peer):
    peering = peer()
    peering.stop()
    return peering


def test_the_provider_alone_is_cleared_only_on_explicit_words(lab, stopped, provider):
    theirs = provider.create_namespace(f"theirs-{stopped.name}")
    copy = leave_copy(stopped, THEIRS, namespace=theirs)
    leave_copy(stopped)
    ports = [{"port": 80}]
    for each in (
        resource("v1", "Service", "web", theirs, spec={"selector": {"a": "b"}, "ports": ports}),
        resource("discovery.k8s.io/v1", "EndpointSlice", "own", theirs, addressType="IPv4"),
        resource("policy/v1", "PodDisruptionBudget", "web", theirs, spec={"minAvailable": 1}),
    ):
        each["metadata"]["labels"] = labels(stopped)
        provider.create(each)
    wait_for(lambda: len(provider.list("endpointslice", theirs)) == 2)
    namesake = resource("v1", "ConfigMap", "namesake", theirs)
    namesake["metadata"]["labels"] = labels(stopped) | {"vk/consumer": "another"}
    provider.create(namesake)
    unpeer = ("vk", "unpeer", stopped.name, "--remote-context=provider", "--force", "--timeout=2")
    uid = labels(stopped)["vk/consumer"]

    assert "--provider-only" in refusal(lab.run(*unpeer, "--kubeconfig=/missing", check=False))
    assert uid in refusal(lab.run(*unpeer, "--provider-only", check=False))
    assert finalizers(*copy) == [FINALIZER, THEIRS]
    lab.run(*unpeer, "--provider-only", f"--consumer-id={uid}", timeout=PEER_SECONDS)

    assert finalizers(*copy) == [THEIRS]
    provider.patch("pod", "left", {"metadata": {"finalizers": None}}, theirs)
    for kind in ("service", "endpointslice", "poddisruptionbudget"):
        wait_for(lambda kind=kind: provider.list(kind, theirs) == [])
    assert "namesake" in names(provider.list("configmap", theirs))
    provider.wait_gone("namespace", stopped.remote_namespace)
    provider.delete("namespace", theirs)


@pytest.mark.soak
def test_with_no_vk_to_ask_that_is_said_and_the_manuals_line_takes_it_off(lab, stopped):
    copy = leave_copy(stopped)
    flags = ("--force", "--remote-kubeconfig=/missing", "--timeout=1")
    done = lab.run("vk", "unpeer", stopped.name, *flags, check=False)
    assert done.returncode == 3 and "has not confirmed" in done.stdout
    manual = (ROOT / "docs/operate/peering.md").read_text()
    (line,) = (b for b in re.findall(r"```\w*\n(.*?)```", manual, re.DOTALL) if FINALIZER in b)
    lab.run("bash", "-eo", "pipefail", "-c", line.replace("=edge", f"={stopped.name}"))
    assert finalizers(*copy) == []


async def test_pruning_frees_only_the_copies_of_namespaces_that_are_given_up(stopped, provider):
    theirs = provider.create_namespace(f"theirs-{stopped.name}")
    kept, given_up = leave_copy(stopped), leave_copy(stopped, namespace=theirs)
    async with Api(kubeconfig.load("provider", None, "provider")) as api:
        side = PeeringSide(api, stopped.name, labels(stopped)["vk/consumer"])
        await sweep.unmapped(side, NamespaceSet({stopped.remote_namespace}))
    assert (finalizers(*kept), finalizers(*given_up)) == ([FINALIZER], [])
    provider.delete("namespace", theirs)


@pytest.mark.soak
def test_a_namespace_that_is_dropped_or_being_deleted_does_not_wait_for_vk(peer, provider):
    peering = peer("--offload=default")
    peering.stop()
    dropped = leave_copy(peering, namespace=f"default-{peering.name}")
    leave_copy(peering)
    provider.delete("namespace", peering.remote_namespace)
    peering.flags.clear()
    peering.start()
    assert finalizers(*dropped) == []
    wait_for(
        lambda: provider.get("namespace", peering.remote_namespace)["status"]["phase"] == "Active"
    )

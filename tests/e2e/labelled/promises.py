"""What CI checks of --dynamic-namespaces, on a peering that another file has installed."""

from tests.e2e.doctor import support as doctor
from tests.e2e.labelled.support import Labelled, as_node, bind, counterparts, refusal
from tests.e2e.peering.support import PEER_SECONDS, acting_as
from tests.lab import unique, wait_for
from tests.lab.manifests import resource


def change(edge, *flags, **keywords):
    command = ["vk", "peer", edge.name, "--reuse-values", "--yes", *flags]
    return edge.lab.run(*command, timeout=PEER_SECONDS, **keywords)


def check_a_namespaces_life(edge):
    """The label acts only with the flag, and a deleted namespace leaves not even its volume."""
    early = Labelled(edge).make()
    assert "lacks --dynamic-namespaces" in early.told("DynamicNamespacesOff")
    early.remove()
    change(edge, "--dynamic-namespaces=2")

    run = Labelled(edge, unique("preview") + "-of-a-branch-with-a-very-long-name-indeed-" + "x" * 7)
    counterpart = run.with_a_file("echo hello | tee /data/file").counterpart()
    assert counterpart.startswith(run.namespace[:30])
    assert wait_for(lambda: run.logs("one")) == "hello\n"
    assert "NamespaceNotOffloaded" not in str(run.warnings())
    wait_for(lambda: doctor.status(edge.lab, edge.name)["namespaces"][run.namespace] == counterpart)
    check_guards(edge, run.namespace, counterpart)

    volume = run.get("data", "pvc")["spec"]["volumeName"]
    run.remove()
    wait_for(lambda: counterpart not in counterparts(edge, active=True))
    assert not edge.consumer.find("pv", volume)


def check_guards(edge, labelled, counterpart):
    """The node's key and the agent's token reach no further than the labelled namespaces."""
    node, role = as_node(edge), f"vk:{edge.name}:offloaded:autonomy"
    user = {"kind": "User", "name": f"vk:autonomy:{edge.name}"}
    assert bind(node, labelled, role, user) == ""
    for namespace in ("default", "kube-system", edge.home):
        assert "only in offloaded namespaces" in bind(node, namespace, role, user)
    relabel = {"metadata": {"labels": {f"offload.vk/{edge.name}": "always"}}}
    assert "cannot patch" in refusal(node, "PATCH", "/api/v1/namespaces/default", relabel)
    spec = {"csi": {"driver": f"{edge.name}.vk", "volumeHandle": "a/b"}}
    spec |= {"capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"]}
    spec |= {"claimRef": {"namespace": "default", "name": "data"}}
    volume = resource("v1", "PersistentVolume", "any", spec=spec)
    assert "offloaded namespace" in refusal(node, "POST", "/api/v1/persistentvolumes", volume)

    home, account = edge.homes["provider"], f"vk-{edge.name}-agent"
    agent = acting_as(edge.provider, token=edge.provider.token(account, home))
    labels = {"vk/peering": edge.name, "vk/consumer": edge.consumer_id, "vk/dynamic": "true"}
    lookalike = edge.provider.create_namespace(f"own-{edge.name}-0123456789")
    role = f"vk:{edge.name}:contents:for:{edge.consumer_id}"
    itself = {"kind": "ServiceAccount", "namespace": home, "name": account}
    assert bind(agent, counterpart, role, itself, labels) == ""
    for namespace in (lookalike, home, edge.remote_namespace):
        path = f"/api/v1/namespaces/{namespace}"
        assert "denied request" in refusal(agent, "DELETE", path)
        assert "denied request" in refusal(agent, "PATCH", path, {"metadata": {"labels": labels}})
        assert "denied request" in bind(agent, namespace, role, itself, labels)
    new = resource("v1", "Namespace", "anything")
    new["metadata"]["labels"] = labels | {"pod-security.kubernetes.io/enforce": "baseline"}
    assert "that its release maps" in refusal(agent, "POST", "/api/v1/namespaces", new)
    edge.provider.delete("namespace", lookalike)

"""What the provider's admission lets a guest write with its own credentials. Most are dry runs."""

from contextlib import ExitStack

import pytest

from tests.e2e.invitations.support import Invited, refusal_of
from tests.e2e.volumes.support import claim, claim_spec
from tests.lab import holds, unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import IMAGE, pod, resource
from tests.lab.node import DNS_IP
from tests.lab.storage import DEFAULT_CLASS, storage_class
from vk.peering.names import FINALIZER
from vk.reflect.volumes.affinity import beside_users_of

pytestmark = pytest.mark.timeout(900)
GATED = {"schedulingGates": [{"name": "test"}]}
ALLOWED = [
    *("toleration=team=ml:NoSchedule", "toleration=spot", "volume=iscsi", "scheduler=batch"),
    *("egress=10.8.0.0/24", "egress=10.9.0.5:5432", "finalizer=example.com/queue"),
]
# Addresses that no test connects to.
INTERNET, PRIVATE = "203.0.113.7", "192.168.7.7"


class Scene:
    """A guest with a namespace that vk made, `own`, and one that was there before, `existing`."""

    def __init__(self, edge):
        self.edge, self.own = edge, edge.remote_namespace
        self.existing, self.granted, self.other = unique("existing"), unique("yes"), unique("no")
        self.admin = edge.provider

    def verdict(self, manifest, namespace=None):
        path = self.guest.path(manifest["kind"], None, namespace or self.own)
        return refusal_of(self.guest.request, "POST", f"{path}?dryRun=All", manifest)

    def patched(self, kind, name, patch, namespace=None):
        path = self.guest.path(kind, name, namespace or self.own) + "?dryRun=All"
        return refusal_of(self.guest.request, "PATCH", path, patch, "merge-patch+json")

    def deleted(self, kind, name, namespace=None, **options):
        path = self.guest.path(kind, name, namespace or self.own)
        return refusal_of(self.guest.request, "DELETE", path, {"dryRun": ["All"], **options})


@pytest.fixture(scope="module")
def scene(lab):
    with ExitStack() as stack:
        scene, provider = Scene(Invited(lab)), lab.provider

        def make(manifest):
            provider.apply(manifest)
            stack.callback(provider.delete, manifest["kind"], manifest["metadata"]["name"])

        existing = resource("v1", "Namespace", scene.existing)
        existing["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "baseline"}
        make(existing)
        for name in (scene.granted, scene.other):
            make(resource("scheduling.k8s.io/v1", "PriorityClass", name, value=1000))
            make(resource("node.k8s.io/v1", "RuntimeClass", name, handler="runc"))
            make(storage_class(name))
        classes = [f"{kind}-class={scene.granted}" for kind in ("priority", "runtime", "storage")]
        stack.enter_context(scene.edge).invite(
            "--volumes",
            f"--offload=old={scene.existing}",
            *(f"--allow={each}" for each in (*ALLOWED, *classes)),
        )
        scene.make, scene.guest = make, scene.edge.with_its_account()
        wait_for(lambda: scene.verdict(claim("probe", volumeName="any")))
        wait_for(lambda: scene.verdict(pod("probe", priorityClassName=scene.other)))
        yield scene


def check(found):
    """Each item is a verdict, and what its refusal must say or else None."""
    __tracebackhide__ = True
    wrong = [
        (number, verdict, wanted)
        for number, (verdict, wanted) in enumerate(found)
        if (verdict if wanted is None else wanted not in verdict)
    ]
    assert not wrong


def tolerating(**toleration):
    return {"tolerations": [toleration]}


def with_volume(**source):
    return {"volumes": [{"name": "data", **source}]}


def test_a_pod_gets_no_more_of_the_nodes_than_the_terms_allow(scene):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}, "namespaceSelector": {}}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    gpu = tolerating(key="example.com/gpu", operator="Exists", effect="NoSchedule")
    pressure = tolerating(key="node.kubernetes.io/memory-pressure", effect="NoSchedule")
    target = {"targetPortal": "disks.invalid", "iqn": "iqn.2001-04.invalid:x", "lun": 0}
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "x", "uid": "x"}

    def asking(**limits):
        return {"container": {"resources": {"limits": limits}}}

    def beside(**changed):
        wanted = beside_users_of("data")
        ((own,),) = wanted["podAffinity"].values()
        own |= changed
        return {"affinity": wanted}

    check(
        (scene.verdict(pod("trial", **fields)), wanted)
        for fields, wanted in [
            ({}, None),
            ({"idle": False, "metadata": {"finalizers": [FINALIZER]}, **GATED}, None),
            ({"hostAliases": [{"ip": "0.0.0.0", "hostnames": ["db"]}]}, None),
            ({"nodeName": scene.admin.node.name}, "no nodeName"),
            ({"priorityClassName": "system-node-critical"}, "no system priority"),
            ({"priorityClassName": scene.other}, "--allow priority-class"),
            ({"priorityClassName": scene.granted}, None),
            ({"runtimeClassName": scene.other}, "--allow runtime-class"),
            ({"runtimeClassName": scene.granted}, None),
            ({"schedulerName": "other"}, "--allow scheduler"),
            ({"schedulerName": "batch"}, None),
            (tolerating(operator="Exists"), "tolerate every taint"),
            (tolerating(operator="Exists", effect="NoExecute"), "tolerate every taint"),
            (tolerating(key="node.kubernetes.io/unschedulable", operator="Exists"), "tolerate"),
            (tolerating(key="node.kubernetes.io/not-ready", operator="Exists"), "tolerate"),
            (tolerating(key="team", operator="Exists", effect="NoSchedule"), "tolerate team"),
            (tolerating(key="team", value="db", effect="NoSchedule"), "tolerate team"),
            (tolerating(key="team", value="ml"), "tolerate team"),
            (tolerating(key="team", value="ml", effect="NoSchedule"), None),
            (tolerating(key="spot", value="any", effect="NoExecute"), None),
            (pressure, "tolerate node.kubernetes.io/memory-pressure"),
            (pressure | asking(memory="16Mi"), None),
            (gpu, "tolerate example.com/gpu"),
            (gpu | asking(**{"example.com/gpu": "0"}), "tolerate example.com/gpu"),
            (gpu | asking(**{"example.com/gpu": "1"}), None),
            ({"affinity": {"podAntiAffinity": required}}, "anti-affinity"),
            ({"affinity": {"podAffinity": required}}, "anti-affinity"),
            (beside(), None),
            (beside(namespaceSelector={}), "pod affinity"),
            (beside(namespaces=["kube-system"]), "pod affinity"),
            (beside(labelSelector={}), "pod affinity"),
            (beside(labelSelector={"matchLabels": {"app": "db"}}), "pod affinity"),
            (with_volume(nfs={"server": "files.invalid", "path": "/"}), "no nfs volume"),
            (with_volume(csi={"driver": "any"}), "no csi volume"),
            (with_volume(iscsi=target), None),
            (with_volume(emptyDir={}), None),
            (with_volume(hostPath={"path": "/"}), "PodSecurity"),
            (with_volume(ephemeral={"volumeClaimTemplate": {"spec": claim_spec(None)}}), "ephem"),
            ({"container": {"ports": [{"containerPort": 80, "hostPort": 80}]}}, "PodSecurity"),
            ({"container": {"livenessProbe": {"tcpSocket": {"port": 1, "host": PRIVATE}}}}, "host"),
            ({"container": {"livenessProbe": {"httpGet": {"port": 1}}}}, None),
            ({"terminationGracePeriodSeconds": 3600}, None),
            ({"terminationGracePeriodSeconds": 3601}, "--allow grace-period"),
            (asking(**{"ephemeral-storage": "21Gi"}), "maximum ephemeral-storage"),
            ({"metadata": {"finalizers": ["example.com/never"]}}, "--allow finalizer"),
            ({"metadata": {"finalizers": [FINALIZER]}}, "--allow finalizer"),
            ({"metadata": {"finalizers": ["example.com/queue"]}}, None),
            ({"metadata": {"ownerReferences": [owner]}}, "may be owned only"),
            ({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "a"}}}, "networks"),
        ]
    )


def test_the_providers_default_priority_is_allowed_as_soon_as_there_is_one(scene):
    name = unique("usual")
    made = resource("scheduling.k8s.io/v1", "PriorityClass", name, value=0, globalDefault=True)
    path = scene.guest.path("pod", None, scene.own) + "?dryRun=All"
    scene.admin.create(made)
    try:
        wait_for(lambda: scene.guest.request("POST", path, pod("a"))["spec"]["priorityClassName"])
    finally:
        scene.admin.delete("priorityclass", name)


def test_an_update_adds_nothing_and_a_pod_from_earlier_terms_can_still_be_changed(scene):
    nfs = with_volume(nfs={"server": "files.invalid", "path": "/"})
    fields = tolerating(key="old", operator="Exists") | nfs | GATED
    made = scene.admin.create(pod("old", terminationGracePeriodSeconds=9000, **fields), scene.own)
    more = [*made["spec"]["tolerations"], {"operator": "Exists"}]
    check(
        [
            (scene.patched("pod", "old", {"metadata": {"labels": {"a": "b"}}}), None),
            (scene.patched("pod", "old", {"spec": {"tolerations": more}}), "every taint"),
            (scene.patched("pod", "old", {"metadata": {"finalizers": ["a.b/c"]}}), "finalizer"),
            (scene.deleted("pod", "old"), None),
            (scene.deleted("pod", "old", gracePeriodSeconds=9000), None),
        ]
    )
    scene.admin.create(pod("bound", nodeName=scene.admin.node.name), scene.own)
    assert "grace period of at most" in scene.deleted("pod", "bound", gracePeriodSeconds=10**8)


def test_in_the_providers_own_namespace_a_guest_writes_only_what_has_its_labels(scene):
    there, ours = scene.existing, {"labels": scene.edge.labels}
    wait_for(lambda: scene.admin.create(pod("theirs", **GATED), there))
    scene.guest.create(pod("ours", metadata=ours, **GATED), there)
    scene.admin.create(resource("v1", "ServiceAccount", "deployer"), there)
    token = resource("v1", "Secret", "token", type="kubernetes.io/service-account-token")
    token["metadata"] |= ours | {"annotations": {"kubernetes.io/service-account.name": "deployer"}}
    unlabel = {"metadata": {"labels": {"vk/consumer": None}}}
    check(
        [
            (scene.verdict(pod("bare"), there), "is the provider's"),
            (scene.patched("pod", "ours", unlabel, there), "is the provider's"),
            (scene.patched("pod", "theirs", {"metadata": ours}, there), "is the provider's"),
            (scene.deleted("pod", "theirs", there), "is the provider's"),
            (scene.deleted("pod", "ours", there), None),
            (
                scene.verdict(pod("a", metadata=ours, serviceAccountName="deployer"), there),
                "no ServiceAccount but",
            ),
            (scene.verdict(token, there), "own account only"),
        ]
    )


def test_a_service_or_a_slice_leads_to_nobody_elses_traffic_or_address(scene):
    def service(**spec):
        return resource("v1", "Service", "trial", spec={"ports": [{"port": 53}], **spec})

    def leading_to(address, port=80):
        family = "IPv6" if ":" in address else "IPv4"
        fields = {"endpoints": [{"addresses": [address]}], "ports": [{"port": port}]}
        return resource("discovery.k8s.io/v1", "EndpointSlice", "a", addressType=family, **fields)

    free = "10.43.201.77"
    empty = resource("discovery.k8s.io/v1", "EndpointSlice", "a", addressType="IPv4")
    check(
        (scene.verdict(manifest), wanted)
        for manifest, wanted in [
            (service(), None),
            (service(clusterIP="None"), None),
            (service(type="ExternalName", externalName="db.example.com"), None),
            (service(externalIPs=[DNS_IP]), "no external IP"),
            (service(type="NodePort"), "node port"),
            (service(type="LoadBalancer"), "load balancer"),
            (service(clusterIP=DNS_IP), "the provider's DNS"),
            (service(clusterIP=free), "choose its ClusterIP"),
            (empty, None),
            (leading_to(INTERNET), None),
            (leading_to("2001:db8::7"), None),
            (leading_to("10.8.0.255"), None),
            (leading_to("10.9.0.5", 5432), None),
            (leading_to("10.9.0.5", 22), "--allow egress"),
            (leading_to("10.8.1.0"), "--allow egress"),
            (leading_to(PRIVATE), "--allow egress"),
            (leading_to(scene.admin.node.ip), "--allow egress"),
            (leading_to("fd00::7"), "only to the internet"),
        ]
    )
    scene.guest.create(service(type="ExternalName", externalName="a.example"), scene.own)
    chosen = {"spec": {"type": "ClusterIP", "externalName": None, "clusterIP": free}}
    assert "choose its ClusterIP" in scene.patched("service", "trial", chosen)
    scene.guest.create(leading_to(INTERNET), scene.own)
    moved = {"endpoints": [{"addresses": [PRIVATE]}]}
    assert "--allow egress" in scene.patched("endpointslice", "a", moved)
    scene.guest.delete("service", "trial", scene.own)
    scene.guest.delete("endpointslice", "a", scene.own)


def test_a_budget_covers_only_the_guests_pods_and_has_the_form_of_vks_copies(scene):
    ours = {"matchLabels": scene.edge.labels}
    check(
        (scene.verdict(resource("policy/v1", "PodDisruptionBudget", "a", spec=spec)), wanted)
        for spec, wanted in [
            ({"selector": ours, "minAvailable": 1}, None),
            ({"selector": ours, "minAvailable": 0}, None),
            ({"selector": {}, "minAvailable": 1}, "disruption budget"),
            ({"selector": ours, "minAvailable": "100%"}, "disruption budget"),
            ({"selector": ours, "maxUnavailable": 0}, "disruption budget"),
        ]
    )


def test_a_claim_asks_only_for_a_new_volume_of_an_allowed_class(scene):
    source = {"kind": "PersistentVolumeClaim", "name": "other"}

    def annotated(key, value):
        return claim("a", metadata={"annotations": {key: value}})

    check(
        (scene.verdict(manifest), wanted)
        for manifest, wanted in [
            (claim("a"), None),
            (claim("a", DEFAULT_CLASS), None),
            (claim("a", scene.granted), None),
            (claim("a", scene.other), "--allow storage-class"),
            (claim("a", storageClassName=""), "--allow storage-class"),
            (claim("a", volumeName="any"), "gets a new volume"),
            (claim("a", selector={"matchLabels": {"a": "b"}}), "gets a new volume"),
            (claim("a", dataSource=source), "gets a new volume"),
            (claim("a", dataSourceRef=source), "gets a new volume"),
            (claim("a", size="501Gi"), "exceeded quota"),
            (annotated("volume.beta.kubernetes.io/storage-class", DEFAULT_CLASS), "annotations"),
            (annotated("volume.kubernetes.io/selected-node", "any"), "annotations"),
            (claim("a", metadata={"labels": {"vk/shared": "read-write"}}), "only the provider's"),
        ]
    )


def test_a_free_volume_of_the_default_class_is_not_bound_unless_it_is_reserved(scene):
    # No other test's claim has these modes, so none can take the volume.
    modes = {"accessModes": ["ReadWriteOncePod"]}
    name, path = unique("archive"), {"path": "/run/archive"}
    spec = {"capacity": {"storage": "1Gi"}, "storageClassName": DEFAULT_CLASS, "hostPath": path}
    scene.make(resource("v1", "PersistentVolume", name, spec=spec | modes))
    own = {"labels": {"vk/claim-of": scene.edge.labels["vk/consumer"]}}
    scene.guest.create(claim("wants", metadata=own, **modes), scene.own)
    assert "new volume" in scene.patched("pvc", "wants", {"spec": {"volumeName": name}})
    volume = with_volume(persistentVolumeClaim={"claimName": "wants"})
    scene.guest.create(pod("wants", **volume), scene.own)
    wait_for(lambda: "may not take a volume" in str(scene.admin.events("wants", scene.own)))
    holds(lambda: "claimRef" not in scene.admin.get("pv", name)["spec"], 1)
    scene.admin.patch("pv", name, {"spec": {"claimRef": {"namespace": scene.own, "name": "wants"}}})
    wait_for(lambda: scene.admin.get("pv", name)["status"]["phase"] == "Bound")


def mount_verdict(scene, name, **source):
    volume = with_volume(persistentVolumeClaim={"claimName": name, **source})
    return scene.verdict(pod("trial", **volume))


def test_the_providers_claims_are_used_only_as_their_label_says(scene):
    for name, label in (("dataset", "true"), ("scratch", "read-write"), ("private", None)):
        labels = {"labels": {"vk/shared": label}} if label else None
        scene.admin.create(claim(name, metadata=labels), scene.own)
    wait_for(lambda: mount_verdict(scene, "private"))
    own = {"vk/claim-of": scene.edge.labels["vk/consumer"]}
    scene.guest.create(claim("mine", metadata={"labels": own}), scene.own)

    def labelled(name, labels):
        return scene.patched("pvc", name, {"metadata": {"labels": labels}})

    check(
        [
            (mount_verdict(scene, "dataset"), "shared read-only"),
            (mount_verdict(scene, "dataset", readOnly=True), None),
            (mount_verdict(scene, "scratch"), None),
            (mount_verdict(scene, "private", readOnly=True), "nor offered"),
            (mount_verdict(scene, "mine"), None),
            (labelled("dataset", {"vk/shared": "read-write"}), "only its own"),
            (labelled("dataset", {"vk/shared": None}), "only its own"),
            (labelled("private", own), "only its own"),
            (labelled("mine", {"vk/shared": "true"}), "only the provider's"),
            (labelled("mine", {"a": "b"}), None),
            *((scene.deleted("pvc", e), "only its own") for e in ("dataset", "scratch", "private")),
            (scene.deleted("pvc", "mine"), None),
        ]
    )


def test_a_guest_cannot_enter_the_pod_that_fills_a_claim_or_one_in_your_namespace(scene):
    volume = with_volume(persistentVolumeClaim={"claimName": "filled"})
    scene.admin.create(pod("loader", **volume, **GATED), scene.own)
    wait_for(lambda: scene.admin.create(pod("neighbour", **GATED), scene.existing))
    scene.guest.create(pod("shell"), scene.own)

    for name, namespace in (("loader", scene.own), ("neighbour", scene.existing)):
        path = scene.guest.path("pod", name, namespace) + "/exec?command=true&stdout=true"
        wait_for(lambda p=path: "may not enter" in refusal_of(scene.guest.request, "POST", p))
    assert "may not enter" in scene.patched(
        "pod", "loader", {"metadata": {"labels": scene.edge.labels}}
    )
    scene.admin.wait_ready("pod", "shell", scene.own)
    assert scene.guest.kubectl("exec", "-n", scene.own, "shell", "--", "echo", "in") == "in\n"
    debugger = {"spec": {"ephemeralContainers": [{"name": "debug", "image": IMAGE}]}}
    scene.guest.patch("pod", "shell", debugger, scene.own, subresource="ephemeralcontainers")


def test_a_guest_cannot_pass_the_default_count_of_objects(scene):
    there = scene.existing  # No other test needs a budget there.
    hard = scene.admin.get("resourcequota", f"vk-{scene.edge.guest}", there)["status"]["hard"]
    budget = resource("policy/v1", "PodDisruptionBudget", "", spec={"minAvailable": 0})
    budget["spec"]["selector"] = {"matchLabels": scene.edge.labels | {"none": "none"}}
    budget["metadata"] = {"generateName": "many-", "labels": scene.edge.labels}
    with pytest.raises(ApiError, match="exceeded quota"):
        for _ in range(int(hard["count/poddisruptionbudgets.policy"]) + 1):
            scene.guest.create(budget, there)


@pytest.mark.soak
def test_a_later_guest_is_judged_on_the_present_claims_classes_and_pods(new_lab):
    """An API server never restarts a cache of parameters that it stops with their last policy."""

    def check_guest(edge):
        edge.invite("--volumes")
        scene, high = Scene(edge), unique("high")
        scene.guest = edge.with_its_account()
        wait_for(lambda: scene.verdict(pod("probe", nodeName="any")))
        shared = claim("dataset", metadata={"labels": {"vk/shared": "true"}})
        scene.admin.create(shared, scene.own)
        scene.admin.create(resource("scheduling.k8s.io/v1", "PriorityClass", high, value=1000))
        volume = with_volume(persistentVolumeClaim={"claimName": "dataset"})
        scene.admin.create(pod("loader", **volume, **GATED), scene.own)
        relabel = {"metadata": {"labels": {"a": "b"}}}
        wait_for(lambda: "read-only" in mount_verdict(scene, "dataset"), timeout=20)
        wait_for(lambda: "priority-class" in scene.verdict(pod("a", priorityClassName=high)))
        wait_for(lambda: "may not enter" in scene.patched("pod", "loader", relabel), timeout=20)
        assert scene.verdict(pod("plain")) == ""

    with new_lab() as lab:
        for _ in range(2):
            with Invited(lab) as edge:
                check_guest(edge)

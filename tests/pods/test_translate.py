import copy
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pods.support import PEERING, SETTING, copy_of, pod
from vk.node.placement import Placement
from vk.pods import changes, marks, services
from vk.pods.api_address import is_local
from vk.pods.config import content
from vk.pods.marks import Held
from vk.pods.references import CONFIG_MAP, references, remote_name
from vk.pods.services import LabelIndex
from vk.pods.translate import check, translate

LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def test_unknown_fields_pass_through_and_the_pod_is_left_untouched():
    original = pod(future={"a": [1]}, container={"novel": True})
    before = copy.deepcopy(original)
    spec = translate(original, SETTING)["spec"]
    assert (spec["future"], spec["containers"][0]["novel"]) == ({"a": [1]}, True)
    assert original == before


def test_what_means_something_only_on_the_consumer_goes():
    meta = {"finalizers": ["a/b"], "ownerReferences": [{"kind": "Job"}], "generateName": "w"}
    original = pod(
        meta,
        runtimeClassName="edge",
        serviceAccountName="admin",
        serviceAccount="admin",
        automountServiceAccountToken=True,
        priority=5,
        nodeSelector={"vk/virtual-node": "edge"},
        tolerations=[{"operator": "Exists"}],
    )
    made = translate(original, SETTING)
    assert made["metadata"].keys() == {"namespace", "name", "labels", "annotations"}
    assert made["spec"].keys() == {"containers", "restartPolicy", "automountServiceAccountToken"}
    assert made["spec"]["automountServiceAccountToken"] is False


def test_users_cannot_forge_the_marks():
    forged = dict.fromkeys(("vk/peering", "vk/consumer", "vk/uid", "vk/name", "vk/applied"), "x")
    made = translate(pod({"labels": forged, "annotations": forged}), SETTING)
    assert made == translate(pod(), SETTING)


@pytest.mark.parametrize(
    ("policy", "gated"), [("Always", False), ("OnFailure", True), ("Never", True)]
)
def test_only_run_once_copies_are_born_gated(policy, gated):
    assert marks.gated(translate(pod(restartPolicy=policy), SETTING)) is gated


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.sampled_from(["a" * 9, "b-c", "d.e"]), min_size=20, max_size=90), st.integers(1, 63)
)
def test_any_name_fits_a_kubelets_log_folder_and_has_a_copy_of_its_own(parts, length):
    name, namespace = "".join(parts)[:252] + "z", "n" * length
    short = marks.copy_name(namespace, name)
    assert len(f"{namespace}_{short}_") + 36 <= 255
    assert re.fullmatch(rf"{LABEL}(\.{LABEL})*", short)
    assert short[:63] == name[:63]
    assert short == name or marks.copy_name(namespace, short) != short


def test_every_reference_is_found_and_vks_own_names_cannot_be_reached():
    named = {"name": "vk.token.u2"}
    env = [{"name": k, "valueFrom": {k: dict(named)}} for k in ("configMapKeyRef", "secretKeyRef")]
    sources = [{k: dict(named)} for k in ("configMapRef", "secretRef")]
    original = pod(
        container={"env": env},
        initContainers=[{"name": "init", "envFrom": sources}],
        imagePullSecrets=[dict(named)],
        volumes=[
            {"name": "a", "secret": {"secretName": named["name"]}},
            {"name": "b", "configMap": dict(named)},
            {"name": "c", "projected": {"sources": [{"secret": named}, {"configMap": named}]}},
        ],
    )
    assert len(references(original["spec"])) == 9
    assert "vk.token" not in str(translate(original, SETTING))
    assert remote_name(CONFIG_MAP, "kube-root-ca.crt") == "vk.kube-root-ca.crt"
    assert remote_name(CONFIG_MAP, "vk.kube-root-ca.crt") != "vk.kube-root-ca.crt"


@pytest.mark.parametrize(
    "source",
    [
        {"persistentVolumeClaim": {}},
        {"ephemeral": {}},
        {"csi": {}},
        {"rbd": {"secretRef": {"name": "theirs"}}},
        {"notInventedYet": {}},
        {"projected": {"sources": [{"podCertificate": {}}]}},
    ],
)
def test_volume_that_could_name_something_of_the_providers_is_refused(source):
    with pytest.raises(Held, match='volume "data"'):
        check(pod(volumes=[{"name": "data", **source}]), PEERING)


def test_daemon_set_is_offloaded_only_if_it_asks_for_the_node():
    owned = {"ownerReferences": [{"kind": "DaemonSet"}]}
    with pytest.raises(Held, match="DaemonSet"):
        check(pod(owned), PEERING)
    check(pod(owned, nodeSelector={"vk/virtual-node": "edge"}), PEERING)


def test_pods_own_api_variable_wins_and_can_expand_vks():
    own = {"name": "KUBERNETES_SERVICE_PORT", "value": "1"}
    setting = replace(SETTING, api_server=("fd00::1", 443))
    env = translate(pod(container={"env": [own]}), setting)["spec"]["containers"][0]["env"]
    assert [v for v in env if v["name"] == own["name"]] == [own] == env[-1:]
    assert {"name": "KUBERNETES_PORT", "value": "tcp://[fd00::1]:443"} in env


def test_pod_can_narrow_the_peerings_placement_and_not_leave_it():
    setting = replace(SETTING, placement=Placement({"pool": "a"}, (), "gvisor"))
    notes = {"vk/node-selector": "gpu=t4, zone=1", "vk/runtime-class": "nvidia"}
    spec = translate(pod({"annotations": notes}, runtimeClassName="edge"), setting)["spec"]
    assert spec["nodeSelector"] == {"pool": "a", "gpu": "t4", "zone": "1"}
    assert spec["runtimeClassName"] == "nvidia"
    assert translate(pod(runtimeClassName="edge"), setting)["spec"]["runtimeClassName"] == "gvisor"
    assert translate(pod(runtimeClassName="kata"), setting)["spec"]["runtimeClassName"] == "kata"
    with pytest.raises(Held, match="pool=a"):
        translate(pod({"annotations": {"vk/node-selector": "pool=b"}}), setting)


def test_image_that_the_provider_rewrote_is_not_put_back():
    stored = copy_of(pod())
    stored["spec"]["containers"][0]["image"] = "mirror/app:1"
    assert not changes.outdated(pod(), stored)
    relabelled = pod({"labels": {"a": "1"}})
    assert changes.update_patch(relabelled, stored, resized=True)["spec"] == {}


def test_refused_resize_stays_due_while_other_changes_go_ahead():
    stored = copy_of(pod())
    changed = pod({"labels": {"a": "1"}}, container={"resources": {"limits": {"cpu": "1"}}})
    patch = changes.update_patch(changed, stored, resized=False)
    stored["metadata"]["annotations"] |= patch["metadata"]["annotations"]
    assert changes.resize_patch(changed, stored)
    assert changes.update_patch(changed, stored, resized=False) is None


def test_copied_service_selects_only_this_peerings_pods_and_stays_inside():
    spec = {
        "type": "LoadBalancer",
        "selector": {"app": "web", "vk/peering": "other"},
        "ports": [{"port": 80, "nodePort": 30080}],
        "externalIPs": ["192.0.2.9"],
        "clusterIP": "10.43.0.9",
    }
    selector = {"app": "web", **PEERING.labels}
    wanted = {"type": "ClusterIP", "selector": selector, "ports": [{"port": 80}]}
    assert services.copy_of({"spec": spec}, PEERING) == {"spec": wanted}


def test_label_index_matches_whole_selectors_within_a_namespace():
    index = LabelIndex()
    index.set(("a", "one"), {"app": "web", "tier": "1"})
    index.set(("a", "two"), {"app": "web"})
    index.set(("b", "three"), {"app": "web"})
    assert list(index.selected_by("a", {"app": "web", "tier": "1"})) == [("a", "one")]
    assert list(index.selected_by("a", {})) == []
    assert index.selecting("a", {"app": "web", "x": "y"}) == [("a", "two")]
    index.set(("a", "two"), {})
    assert index.selecting("a", {"app": "web"}) == []


def test_secret_of_a_type_that_controllers_act_on_is_copied_as_opaque():
    token = {"type": "bootstrap.kubernetes.io/token", "data": {}, "immutable": True}
    assert content(token) == {"type": "Opaque", "data": {}}


def test_addresses_that_mean_something_else_in_the_provider_are_recognised():
    assert all(map(is_local, ["127.0.0.1", "::1", "localhost", "kubernetes.default.svc"]))
    assert not any(map(is_local, ["10.0.0.1", "kubernetes.example.com"]))

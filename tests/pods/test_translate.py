import copy
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pods.support import DESTINATION, copy_of, mounting, pod
from vk.copies import marks
from vk.copies.marks import Held
from vk.copies.references import (
    CONFIG_MAP,
    alias,
    blocks_all_containers,
    needed,
    references,
    remote_name,
)
from vk.peering.placement import Placement
from vk.pods import changes
from vk.pods.api_address import is_local
from vk.pods.downward import quoted
from vk.pods.translate import translate
from vk.reflect import environment
from vk.reflect.config import content

LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def test_unknown_fields_pass_through_and_the_pod_is_left_untouched():
    original = pod(future={"a": [1]}, container={"novel": True})
    before = copy.deepcopy(original)
    spec = translate(original, DESTINATION)["spec"]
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
    made = translate(original, DESTINATION)
    assert made["metadata"].keys() == {"namespace", "name", "labels", "annotations"}
    assert made["spec"].keys() == {"containers", "restartPolicy", "automountServiceAccountToken"}
    assert made["spec"]["automountServiceAccountToken"] is False


def test_users_cannot_forge_the_marks():
    forged = dict.fromkeys(("vk/peering", "vk/consumer", "vk/uid", "vk/name", "vk/applied"), "x")
    made = translate(pod({"labels": forged, "annotations": forged}), DESTINATION)
    assert made == translate(pod(), DESTINATION)


@pytest.mark.parametrize(
    ("policy", "gated"), [("Always", False), ("OnFailure", True), ("Never", True)]
)
def test_only_run_once_copies_are_born_gated(policy, gated):
    assert marks.gated(translate(pod(restartPolicy=policy), DESTINATION)) is gated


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
    assert "vk.token" not in str(translate(original, DESTINATION))
    assert remote_name(CONFIG_MAP, "kube-root-ca.crt") == "vk.kube-root-ca.crt"
    assert remote_name(CONFIG_MAP, "vk.kube-root-ca.crt") != "vk.kube-root-ca.crt"


def test_volume_that_no_container_mounts_names_nothing_of_the_providers():
    volumes = [{"name": "a", "secret": {"secretName": "theirs"}}, {"name": "b", "rbd": {}}]
    made = translate(pod(volumes=volumes), DESTINATION)["spec"]["volumes"]
    assert made == [{"name": "a", "secret": {"secretName": alias("theirs")}}]
    assert needed(pod(volumes=volumes)["spec"]) == []


@pytest.mark.parametrize("name", ["..", "default/regcred", "Upper", " a", "a\n", "a" * 254])
def test_name_that_no_object_can_have_becomes_one_that_none_has(name):
    made = translate(pod(imagePullSecrets=[{"name": name}]), DESTINATION)
    assert made["spec"]["imagePullSecrets"] == [{"name": alias(name)}]


def test_missing_variable_stops_the_pod_only_if_no_container_could_start():
    needy = {"name": "needy", "envFrom": [{"secretRef": {"name": "s"}}]}
    other = {"name": "other"}

    def stops(**spec):
        return blocks_all_containers(spec, needed(spec))

    assert stops(containers=[needy])
    assert stops(initContainers=[needy], containers=[other])
    assert not stops(initContainers=[other], containers=[needy])
    assert not stops(containers=[needy, other])
    mounted = mounting({"name": "v", "secret": {"secretName": "s"}}, initContainers=[other])
    assert stops(**mounted["spec"])


@pytest.mark.parametrize(
    ("context", "container", "mode"),
    [
        ({}, {}, None),
        ({"runAsUser": 1000}, {}, 0o644),
        ({}, {"runAsUser": 1000}, 0o644),
        ({"runAsUser": 0}, {}, 0o600),
        ({"runAsUser": 1000, "fsGroup": 2000}, {}, 0o600),
    ],
)
def test_token_can_be_read_by_whoever_a_kubelet_gives_it_to(context, container, mode):
    projected = {"defaultMode": 0o400, "sources": [{"serviceAccountToken": {"path": "t"}}]}
    original = mounting({"name": "t", "projected": projected}, securityContext=context)
    original["spec"]["containers"][0]["securityContext"] = container
    (source,) = translate(original, DESTINATION)["spec"]["volumes"][0]["projected"]["sources"]
    assert source["secret"]["items"][0].get("mode") == mode


def test_values_are_quoted_as_go_does():
    text = 'a"\\\n\a\v\x1b\x7f\u00a0\u2028é😀\U000e0001'
    assert quoted(text) == r'"a\"\\\n\a\v\x1b\x7f\u00a0\u2028é😀\U000e0001"'


@pytest.mark.parametrize(("big", "in_file"), [("x" * 200_000, True), ("\n" * 200_000, False)])
def test_copy_of_a_pod_with_large_annotations_is_not_too_large(big, in_file):
    item = {"path": "a", "fieldRef": {"fieldPath": "metadata.annotations"}}
    notes = {"annotations": {"big": big, "small": "1"}}
    original = mounting({"name": "d", "downwardAPI": {"items": [item]}}, metadata=notes)
    made = translate(original, DESTINATION)["metadata"]["annotations"]
    assert sum(len(key) + len(value) for key, value in made.items()) < 256 << 10
    assert made["small"] == "1"
    assert made["vk/annotations"] == f'big="{big}"\n' * in_file + 'small="1"'


def test_full_name_that_the_providers_namespace_makes_too_long_is_not_the_hostname():
    def asks(hostname):
        original = pod(hostname=hostname, subdomain="ring", setHostnameAsFQDN=True)
        return "setHostnameAsFQDN" in translate(original, DESTINATION)["spec"]

    assert asks("h" * 28)
    assert not asks("h" * 29)


def test_api_variable_from_env_from_wins():
    original = pod(container={"envFrom": [{"prefix": "KUBERNETES_", "secretRef": {"name": "s"}}]})
    spec = translate(original, DESTINATION)["spec"]
    keys = {("secret", "s"): environment.api_keys(["SERVICE_HOST", "OTHER"])}
    environment.drop_overridden_by_env_from(original["spec"], spec, keys)
    names = [variable["name"] for variable in spec["containers"][0]["env"]]
    assert "KUBERNETES_SERVICE_HOST" not in names
    assert "KUBERNETES_SERVICE_PORT" in names


def test_pods_own_api_variable_wins_and_can_expand_vks():
    own = {"name": "KUBERNETES_SERVICE_PORT", "value": "1"}
    destination = replace(DESTINATION, api_server=("fd00::1", 443))
    env = translate(pod(container={"env": [own]}), destination)["spec"]["containers"][0]["env"]
    assert [v for v in env if v["name"] == own["name"]] == [own] == env[-1:]
    assert {"name": "KUBERNETES_PORT", "value": "tcp://[fd00::1]:443"} in env


def test_pod_can_narrow_the_peerings_placement_and_not_leave_it():
    destination = replace(DESTINATION, placement=Placement({"pool": "a"}, (), "gvisor"))
    notes = {"vk/node-selector": "gpu=t4, zone=1", "vk/runtime-class": "nvidia"}
    spec = translate(pod({"annotations": notes}, runtimeClassName="edge"), destination)["spec"]
    assert spec["nodeSelector"] == {"pool": "a", "gpu": "t4", "zone": "1"}
    assert spec["runtimeClassName"] == "nvidia"
    assert (
        translate(pod(runtimeClassName="edge"), destination)["spec"]["runtimeClassName"] == "gvisor"
    )
    assert (
        translate(pod(runtimeClassName="kata"), destination)["spec"]["runtimeClassName"] == "kata"
    )
    with pytest.raises(Held, match="pool=a"):
        translate(pod({"annotations": {"vk/node-selector": "pool=b"}}), destination)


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


def test_secret_of_a_type_that_controllers_act_on_is_copied_as_opaque():
    token = {"type": "bootstrap.kubernetes.io/token", "data": {}, "immutable": True}
    assert content(token) == {"type": "Opaque", "data": {}}


def test_addresses_that_mean_something_else_in_the_provider_are_recognised():
    assert all(map(is_local, ["127.0.0.1", "::1", "localhost", "kubernetes.default.svc"]))
    assert not any(map(is_local, ["10.0.0.1", "kubernetes.example.com"]))

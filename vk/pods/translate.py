"""From a consumer's pod to its copy in the provider. Nothing here touches a cluster."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from vk.errors import VkError
from vk.kube.resources import PODS, Json
from vk.names import NODE_LABEL, Peering
from vk.node import placement
from vk.node.placement import ARCH_LABEL, OS_LABEL, Placement
from vk.pods import marks
from vk.pods.marks import Held
from vk.pods.references import (
    containers,
    projections,
    references,
    remote_name,
    token_key,
    token_secret,
)

# These mean something on the consumer only.
_CONSUMER_FIELDS = (
    "affinity",
    "ephemeralContainers",  # Refused on creation; they follow afterwards.
    "nodeName",
    "nodeSelector",
    "overhead",
    "preemptionPolicy",
    "priority",
    "priorityClassName",
    "readinessGates",
    "runtimeClassName",
    "schedulerName",
    "schedulingGates",
    "serviceAccount",
    "serviceAccountName",
    "tolerations",
    "topologySpreadConstraints",
    "workloadRef",
)
# Any other kind would name storage or credentials of the provider's. Its Pod Security level
# decides about hostPath.
_VOLUME_KINDS = {
    "configMap",
    "downwardAPI",
    "emptyDir",
    "hostPath",
    "image",
    "nfs",
    "projected",
    "secret",
}
_PROJECTION_KINDS = {"configMap", "downwardAPI", "secret", "serviceAccountToken"}
_DOWNWARD = {
    "metadata.name": marks.NAME,
    "metadata.namespace": marks.NAMESPACE,
    "metadata.uid": marks.UID,
    "metadata.labels": marks.LABELS_FILE,
    "metadata.annotations": marks.ANNOTATIONS_FILE,
}
_NOT_COPIED = ("kubectl.kubernetes.io/last-applied-configuration",)


@dataclass(frozen=True)
class Setting:
    """All that a copy depends on besides its pod."""

    peering: Peering
    api_server: tuple[str, int]
    placement: Placement = field(default_factory=Placement)
    platform: Mapping[str, str] = field(default_factory=dict)


def check(pod: Json, peering: Peering) -> None:
    """Raise Held if the pod can never be copied as it is."""
    meta, spec = pod["metadata"], pod["spec"]
    owners = {owner["kind"] for owner in meta.get("ownerReferences") or []}
    if "DaemonSet" in owners and NODE_LABEL not in (spec.get("nodeSelector") or {}):
        raise Held(
            "DaemonSetNotOffloaded",
            f"{peering.name} is a virtual node with no machine for a DaemonSet to look after. "
            f"To keep this pod away, give the DaemonSet a node affinity of {NODE_LABEL} "
            "DoesNotExist.",
            final=True,
        )
    if meta["namespace"] not in peering.namespaces:
        raise Held(
            "NamespaceNotOffloaded",
            f"The namespace {meta['namespace']} is not offloaded to {peering.name}. "
            f"Add --offload {meta['namespace']} to the peering.",
            final=True,
        )
    for volume in spec.get("volumes") or []:
        kinds = volume.keys() - _VOLUME_KINDS - {"name"}
        for source in projections({"volumes": [volume]}):
            kinds |= source.keys() - _PROJECTION_KINDS
        if kinds:
            raise Held(
                "VolumeNotOffloaded",
                f'The volume "{volume["name"]}" ({min(kinds)}) cannot follow the pod to the '
                "provider. Use an emptyDir, or run the pod on a real node.",
                final=True,
            )
    if spec.get("resourceClaims"):
        raise Held(
            "ClaimNotOffloaded",
            "Resource claims cannot follow the pod to the provider. "
            "Ask for an extended resource, such as nvidia.com/gpu, instead.",
            final=True,
        )


def runs_once(pod: Json) -> bool:
    return bool(pod["spec"].get("restartPolicy", "Always") != "Always")


def translate(pod: Json, setting: Setting) -> Json:
    """The copy of a pod that passed `check`. Raises Held."""
    spec = _clone({k: v for k, v in pod["spec"].items() if k not in _CONSUMER_FIELDS})
    spec |= _place(pod, setting)
    spec["automountServiceAccountToken"] = False
    if runs_once(pod):
        spec["schedulingGates"] = [{"name": marks.GATE}]
    _rewrite(spec, pod, setting.api_server)
    remote = setting.peering.namespaces[pod["metadata"]["namespace"]]
    meta = {
        "namespace": remote,
        "name": marks.copy_name(remote, pod["metadata"]["name"]),
        "labels": labels(pod) | setting.peering.labels,
        "annotations": annotations(pod)
        | marks.origin_marks(pod)
        | {marks.APPLIED: json.dumps(applied(pod))},
    }
    return PODS.new(meta, spec=spec)


def ephemeral_containers(pod: Json, copy: Json, api_server: tuple[str, int]) -> list[Json]:
    """Those that the copy lacks, translated."""
    spec = _clone({"ephemeralContainers": lacking_ephemeral(pod, copy)})
    _rewrite(spec, pod, api_server)
    return list(spec["ephemeralContainers"])


def lacking_ephemeral(pod: Json, copy: Json) -> list[Json]:
    present = {c["name"] for c in copy["spec"].get("ephemeralContainers") or []}
    return [c for c in pod["spec"].get("ephemeralContainers") or [] if c["name"] not in present]


def labels(pod: Json) -> dict[str, str]:
    return marks.users_own(pod["metadata"].get("labels"))


def annotations(pod: Json) -> dict[str, str]:
    own = marks.users_own(pod["metadata"].get("annotations"))
    copied = {key: value for key, value in own.items() if key not in _NOT_COPIED}
    wanted = {item["fieldRef"]["fieldPath"] for item in _downward_files(pod["spec"])}
    for path, pairs in (("metadata.labels", labels(pod)), ("metadata.annotations", own)):
        if path in wanted:
            lines = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in sorted(pairs.items()))
            copied[_DOWNWARD[path]] = "\n".join(lines)
    return copied


def applied(pod: Json) -> Json:
    """A summary of all that can change in a running pod, to tell later what did."""
    spec, pairs = pod["spec"], (labels(pod), annotations(pod))
    lasting = [*(spec.get("initContainers") or []), *spec["containers"]]
    return {
        "labels": sorted(pairs[0]),
        "annotations": sorted(pairs[1]),
        "values": marks.digest(pairs),
        "images": {container["name"]: container.get("image") for container in lasting},
        "deadline": spec.get("activeDeadlineSeconds"),
        "resources": marks.digest([spec.get("resources"), *(c.get("resources") for c in lasting)]),
    }


def _place(pod: Json, setting: Setting) -> Json:
    def asked(key: str) -> tuple[str, str]:
        return marks.annotation(pod, key), f"the annotation {key}"

    spec, peering = pod["spec"], setting.placement
    try:
        text, source = asked(marks.NODE_SELECTOR)
        selector = placement.parse_selector([text], source)
        text, source = asked(marks.TOLERATIONS)
        tolerations = placement.parse_tolerations([text], source)
        runtime_class = placement.parse_runtime_class(*asked(marks.RUNTIME_CLASS))
    except VkError as error:
        raise Held("InvalidPlacement", str(error), final=True) from None
    for key, value in peering.node_selector.items():
        if selector.setdefault(key, value) != value:
            raise Held(
                "InvalidPlacement",
                f"This peering uses only the provider's nodes with {key}={value}. "
                f"Take {key} out of the annotation {marks.NODE_SELECTOR}.",
                final=True,
            )
    own = spec.get("nodeSelector") or {}
    platform = {key: own[key] for key in (OS_LABEL, ARCH_LABEL) if key in own}
    named = spec.get("runtimeClassName")
    passed = None if named == setting.peering.name else named
    placed = {
        "nodeSelector": {**setting.platform, **platform, **selector},
        "tolerations": [*peering.tolerations, *tolerations],
        "runtimeClassName": runtime_class or passed or peering.runtime_class,
    }
    return {key: value for key, value in placed.items() if value}


def _rewrite(spec: Json, pod: Json, api_server: tuple[str, int]) -> None:
    """Make all that `spec` refers to speak of the consumer."""
    for reference in references(spec):
        reference.holder[reference.field] = remote_name(reference.kind, reference.name)
    for source in projections(spec):
        if token := source.pop("serviceAccountToken", None):
            source["secret"] = {
                "name": token_secret(pod["metadata"]["uid"]),
                "items": [{"key": token_key(token), "path": token["path"]}],
            }
    for item in _downward_files(spec):
        _redirect(item["fieldRef"])
    fixed = {
        "spec.nodeName": pod["spec"].get("nodeName", ""),
        "spec.serviceAccountName": pod["spec"].get("serviceAccountName", ""),
    }
    for container in containers(spec):
        own = container.get("env") or []
        for variable in own:
            if selector := (variable.get("valueFrom") or {}).get("fieldRef"):
                _redirect(selector)
                if selector["fieldPath"] in fixed:
                    del variable["valueFrom"]
                    variable["value"] = fixed[selector["fieldPath"]]
        taken = {variable["name"] for variable in own}
        # First, so that the container's own variables can expand them.
        container["env"] = [v for v in _api_variables(*api_server) if v["name"] not in taken] + own


def _downward_files(spec: Json) -> list[Json]:
    holders = [*(spec.get("volumes") or []), *projections(spec)]
    items = [i for holder in holders for i in (holder.get("downwardAPI") or {}).get("items") or []]
    return [item for item in items if "fieldRef" in item]


def _redirect(selector: Json) -> None:
    if key := _DOWNWARD.get(selector["fieldPath"]):
        selector["fieldPath"] = f"metadata.annotations['{key}']"


def _api_variables(host: str, port: int) -> list[Json]:
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    values = {
        "SERVICE_HOST": host,
        "SERVICE_PORT": port,
        "SERVICE_PORT_HTTPS": port,
        "PORT": url,
        "PORT_443_TCP": url,
        "PORT_443_TCP_ADDR": host,
        "PORT_443_TCP_PORT": port,
    }
    return [{"name": f"KUBERNETES_{name}", "value": str(value)} for name, value in values.items()]


def _clone(value: Json) -> Json:
    return dict(json.loads(json.dumps(value)))  # Several times faster than deepcopy.

"""Translates a consumer's pod into its copy for the provider. Nothing here touches a cluster."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from vk.copies import marks
from vk.copies.eligibility import unsupported_kinds
from vk.copies.marks import Held
from vk.copies.references import (
    alias,
    containers,
    mounted_volumes,
    projections,
    references,
    remote_name,
    token_key,
    token_secret,
)
from vk.errors import VkError
from vk.kube.resources import PODS, Json
from vk.peering import placement
from vk.peering.names import Peering
from vk.peering.placement import ARCH_LABEL, OS_LABEL, Placement
from vk.pods import downward
from vk.pods.moving import eviction_hints, runs_once
from vk.pods.status import refused_containers
from vk.reflect.environment import with_api_variables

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
    "schedulingGroup",
    "serviceAccount",
    "serviceAccountName",
    "tolerations",
    "topologySpreadConstraints",
    "workloadRef",
)
MAX_HOSTNAME = 64  # The kernel's.


@dataclass(frozen=True)
class Destination:
    """All that a copy depends on besides its pod."""

    peering: Peering
    api_server: tuple[str, int]
    placement: Placement = field(default_factory=Placement)
    platform: Mapping[str, str] = field(default_factory=dict)


def translate(pod: Json, destination: Destination) -> Json:
    """Build the copy of a pod that passed `eligibility.check`.

    Raises Held if the pod's placement annotations are invalid.
    """
    spec = _clone({k: v for k, v in pod["spec"].items() if k not in _CONSUMER_FIELDS})
    spec |= _place(pod, destination)
    spec["automountServiceAccountToken"] = False
    if runs_once(pod):
        spec["schedulingGates"] = [{"name": marks.GATE}]
    if "volumes" in spec:  # Any that is left out is not mounted, or is a claim that is added later.
        spec["volumes"] = [volume for volume in spec["volumes"] if not unsupported_kinds(volume)]
    _rewrite(spec, pod, destination.api_server)
    remote = destination.peering.namespaces[pod["metadata"]["namespace"]]
    if "subdomain" in spec and not _fqdn_fits(spec, pod["metadata"]["name"], remote):
        spec.pop("setHostnameAsFQDN", None)
    meta = {
        "namespace": remote,
        "name": marks.copy_name(remote, pod["metadata"]["name"]),
        "labels": labels(pod) | destination.peering.labels,
        "annotations": annotations(pod)
        | marks.origin_marks(pod)
        | {marks.APPLIED: json.dumps(applied(pod))},
    }
    return PODS.new(meta, spec=spec)


def ephemeral_container(container: Json, pod: Json, api_server: tuple[str, int]) -> Json:
    """Return a partial spec that adds the pod's ephemeral `container` to the copy."""
    spec = _clone({"ephemeralContainers": [container]})
    _rewrite(spec, pod, api_server)
    return spec


def lacking_ephemeral(pod: Json, copy: Json) -> list[Json]:
    """Return the pod's ephemeral containers that the copy lacks, less those already refused."""
    if not (wanted := pod["spec"].get("ephemeralContainers")):
        return []
    present = {c["name"] for c in copy["spec"].get("ephemeralContainers") or []}
    return [c for c in wanted if c["name"] not in present | refused_containers(pod).keys()]


def labels(pod: Json) -> dict[str, str]:
    """Return the pod's labels for its copy: all but those with vk's prefix."""
    return marks.without_vk_keys(pod["metadata"].get("labels"))


def annotations(pod: Json) -> dict[str, str]:
    """Return the annotations that the copy takes from the pod, with the downward API's.

    Hints for the provider's autoscaler are added, unless the pod has its own.
    """
    return eviction_hints(pod) | downward.annotations(pod, labels(pod))


def applied(pod: Json) -> Json:
    """Summarize all that can change in a running pod. The copy stores this, to detect changes."""
    spec, pairs = pod["spec"], (labels(pod), annotations(pod))
    regular = [*(spec.get("initContainers") or []), *spec["containers"]]
    return {
        "labels": sorted(pairs[0]),
        "annotations": sorted(pairs[1]),
        "values": marks.digest(pairs),
        "images": {container["name"]: container.get("image") for container in regular},
        "deadline": spec.get("activeDeadlineSeconds"),
        "resources": marks.digest([spec.get("resources"), *(c.get("resources") for c in regular)]),
    }


def _place(pod: Json, destination: Destination) -> Json:
    """Return the copy's node selector, tolerations and RuntimeClass. Raises Held if invalid."""

    def asked(key: str) -> tuple[str, str]:
        """Return the pod's annotation `key`, and the words for it in an error message."""
        return marks.annotation(pod, key), f"the annotation {key}"

    spec, peering = pod["spec"], destination.placement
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
    passed = None if named == destination.peering.name else named
    placed = {
        "nodeSelector": {**destination.platform, **platform, **selector},
        "tolerations": [*peering.tolerations, *tolerations],
        "runtimeClassName": runtime_class or passed or peering.runtime_class,
    }
    return {key: value for key, value in placed.items() if value}


def _rewrite(spec: Json, pod: Json, api_server: tuple[str, int]) -> None:
    """Point `spec` at the consumer's config, tokens, pod fields and API."""
    mounted = mounted_volumes(spec)
    for reference in references(spec):
        # Nothing is copied for a volume that no container mounts. The alias keeps a container
        # that is added later from getting the provider's own object of that name.
        unused = reference.volume is not None and reference.volume not in mounted
        name = alias(reference.name) if unused else remote_name(reference.kind, reference.name)
        reference.holder[reference.field] = name
    for source in projections(spec):
        if token := source.pop("serviceAccountToken", None):
            item = {"key": token_key(token), "path": token["path"], **_token_mode(pod["spec"])}
            source["secret"] = {"name": token_secret(pod["metadata"]["uid"]), "items": [item]}
    downward.redirect(spec, pod)
    for container in containers(spec):
        container["env"] = with_api_variables(container.get("env") or [], *api_server)


def _token_mode(spec: Json) -> Json:
    """Return the file mode for a token that the copy mounts from a Secret, or {} for the default.

    A kubelet gives a token the mode 0600 and the pod's fsGroup or user, if the pod has either. A
    Secret's file takes the group too, but stays root's, so another user needs a wider mode.
    """
    context = spec.get("securityContext") or {}
    users = {
        (container.get("securityContext") or {}).get("runAsUser", context.get("runAsUser"))
        for container in (*(spec.get("initContainers") or []), *spec["containers"])
    }
    if "fsGroup" in context or users == {0}:
        return {"mode": 0o600}
    return {"mode": 0o644} if len(users) == 1 and None not in users else {}


def _fqdn_fits(spec: Json, name: str, remote: str) -> bool:
    """Whether the copy's FQDN in the namespace `remote` is short enough to be a hostname."""
    fqdn = f"{spec.get('hostname') or name}.{spec['subdomain']}.{remote}.svc.cluster.local"
    return len(fqdn) <= MAX_HOSTNAME


def _clone(value: Json) -> Json:
    return dict(json.loads(json.dumps(value)))  # Several times faster than deepcopy.

"""A guest's terms: the chart's values under `invitation`, which `vk invite` sets.

The text in a field's annotation is its comment in values.yaml.
"""

from typing import Annotated

from msgspec import Meta, Struct

from vk.inputs import limits
from vk.inputs.limits import MAX_ENTRIES, MAX_LABEL, MAX_LISTED, MAX_NAMESPACES
from vk.peering.option import exactly, text

MAX_GRACE_PERIOD = 30 * 24 * 3600

_Name = Annotated[str, text(400, "^[A-Za-z0-9][-A-Za-z0-9_./=:]*$")]  # The longest is a taint.
_Names = Annotated[tuple[_Name, ...], Meta(max_length=MAX_ENTRIES)]
_Range = Annotated[str, text(43, "^[0-9a-f:.]+/[0-9]{1,3}$")]
Quota = Annotated[dict[str, str], exactly(limits.QUOTA)]


class Destination(Struct, frozen=True, omit_defaults=True):
    cidr: _Range
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None


class Allow(Struct, frozen=True, rename="camel"):
    tolerations: Annotated[_Names, "Taints, as KEY[=VALUE][:EFFECT]."] = ()
    priority_classes: _Names = ()
    runtime_classes: _Names = ()
    schedulers: _Names = ()
    finalizers: _Names = ()
    storage_classes: _Names = ()
    volumes: Annotated[_Names, "Kinds of volume, such as nfs."] = ()
    namespaces: Annotated[_Names, "The provider's namespaces that its pods may connect to."] = ()
    egress: Annotated[
        tuple[Destination, ...],
        Meta(max_length=MAX_ENTRIES),
        "Such as [{cidr: 10.1.0.0/16}, {cidr: 10.2.0.5/32, port: 443}].",
    ] = ()
    grace_period_seconds: Annotated[int, Meta(ge=1, le=MAX_GRACE_PERIOD)] = 3600
    ephemeral_storage: Annotated[
        str, exactly(limits.AMOUNT | {"type": "string"}), "For each container."
    ] = "20Gi"


class ProviderFacts(Struct, frozen=True, rename="camel"):
    ranges: Annotated[
        tuple[_Range, ...],
        Meta(max_length=MAX_LISTED),
        "Of its nodes, API servers, pods and Services.",
    ] = ()
    dns: Annotated[_Names, "The addresses of its DNS."] = ()
    default_storage_classes: _Names = ()


class Terms(Struct, frozen=True, rename="camel"):
    enabled: Annotated[bool, "While this is false, only Pod Security holds the consumer."] = False
    provider_id: Annotated[str, text(MAX_LABEL, None)] = ""
    quota: Annotated[
        Quota, "Limits of each namespace's ResourceQuota, on top of those in guest-quota.yaml."
    ] = {}
    namespace_quota: Annotated[
        dict[Annotated[str, Meta(max_length=MAX_LABEL)], Quota],
        Meta(max_length=MAX_NAMESPACES),
        "By provider namespace: limits that replace both, as the namespace uses more already.",
    ] = {}
    existing_namespaces: Annotated[
        tuple[_Name, ...],
        Meta(max_length=MAX_NAMESPACES),
        "Mapped namespaces that are the provider's own. There, only what has vk's labels is the "
        "guest's.",
    ] = ()
    allow: Annotated[Allow, "What the guest may use beyond the defaults."] = Allow()
    deny_egress: Annotated[
        tuple[_Range, ...],
        Meta(max_length=MAX_ENTRIES),
        "Address ranges to close, besides the private ones and the provider's own.",
    ] = ()
    provider: Annotated[ProviderFacts, "What `vk invite` found in the provider."] = ProviderFacts()

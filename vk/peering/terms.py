"""A guest's terms: the chart's values under `invitation`, which `vk invite` sets."""

from msgspec import Struct

Quota = dict[str, str | int | float]


class Destination(Struct, frozen=True, omit_defaults=True):
    cidr: str
    port: int | None = None


class Allow(Struct, frozen=True, rename="camel"):
    """What the guest may use beyond the defaults."""

    tolerations: tuple[str, ...] = ()
    priority_classes: tuple[str, ...] = ()
    runtime_classes: tuple[str, ...] = ()
    schedulers: tuple[str, ...] = ()
    finalizers: tuple[str, ...] = ()
    storage_classes: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    egress: tuple[Destination, ...] = ()
    grace_period_seconds: int = 3600
    ephemeral_storage: str = "20Gi"


class ProviderFacts(Struct, frozen=True, rename="camel"):
    """What `vk invite` has found in the provider."""

    ranges: tuple[str, ...] = ()
    dns: tuple[str, ...] = ()
    default_storage_classes: tuple[str, ...] = ()


class Terms(Struct, frozen=True, rename="camel"):
    """A guest's terms. While `enabled` is false, only Pod Security holds the consumer."""

    enabled: bool = False
    provider_id: str = ""
    quota: Quota = {}
    namespace_quota: dict[str, Quota] = {}
    existing_namespaces: tuple[str, ...] = ()
    allow: Allow = Allow()
    deny_egress: tuple[str, ...] = ()
    provider: ProviderFacts = ProviderFacts()

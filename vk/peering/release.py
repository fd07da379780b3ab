"""The Helm release as its own pods see it: their namespace, and the options that they watch."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import AsyncIterator, Mapping

import msgspec

from vk import logs
from vk.errors import PeeringRole, VkError, listed
from vk.kube.api import Api
from vk.kube.cache import Cache
from vk.kube.in_cluster import in_cluster
from vk.kube.paging import PAGE_BYTES
from vk.kube.resources import CONFIG_MAPS, Json, Resource
from vk.peering import config, dynamic, layout, ranges, remedies
from vk.peering.conditions import Conditions, Type
from vk.peering.live import LiveOptions
from vk.peering.names import PEERING_LABEL, parse_offload

OPTIONS_KEY = "options.json"


def version_of(config_map: Json) -> str:
    """Return the version that a process reports once it has applied this ConfigMap's options."""
    text = (config_map.get("data") or {}).get(OPTIONS_KEY, "")
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_options(name: str, config_map: Json) -> tuple[config.Options, dict[str, str]]:
    """Return the options and the namespaces that the ConfigMap declares.

    Keys that this vk does not know are ignored. Raises VkError if the rest cannot be read.
    """
    try:
        values = json.loads(config_map["data"][OPTIONS_KEY])
        offload = msgspec.convert(values["offload"], list[str])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise VkError(f"its {OPTIONS_KEY} is not JSON with a list `offload`") from None
    return config.Options(**config.from_values(values)), parse_offload(name, offload)


class Release:
    """The release that this pod belongs to. `api` acts as the pod's own ServiceAccount.

    Unless `only_named` is set, `live` has the namespaces that a label offloads too.
    """

    def __init__(self, api: Api, name: str, *, only_named: bool = False) -> None:
        self.api = api
        self.name = name  # The peering's, which need not be the release's.
        self.namespace = api.access.namespace
        self.conditions = Conditions()
        self.live = LiveOptions(config.DEFAULTS, {})
        self.loaded = asyncio.Event()  # Set once `live` has the release's options.
        self._options = self.cache(CONFIG_MAPS, layout.options_name(name))
        self._options.listen(lambda _, new: self._apply(new))
        self._asked: Mapping[str, str] = {}  # The namespaces that the options offload.
        self._allowed: Mapping[str, str] | None = None
        self._only_named = only_named
        self._counterparts = self.cache(CONFIG_MAPS, dynamic.counterparts_name(name))
        self._counterparts.listen(lambda _, new: self._counterparts_changed(new))
        self._listing: dynamic.Listing | None = None  # The last that could be read.
        self._ranges = self.cache(CONFIG_MAPS, ranges.ranges_name(name))
        self._ranges.listen(lambda _, new: self.live.set_blocks(ranges.read(new)))

    def cache(self, resource: Resource, name: str) -> Cache:
        """Return a new cache of one object in the release's namespace. The caller runs it."""
        return Cache(self.api, resource, self.namespace, fields=f"metadata.name={name}")

    async def run(self) -> None:
        """Follow the options and the counterparts until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._options.run())
            if not self._only_named:
                group.create_task(self.live.while_dynamic(self._counterparts.run))

    async def follow_blocks(self) -> None:
        """Keep the gateway's blocks of pod IPs in `live`, until cancelled."""
        await self._ranges.run()

    async def wait_loaded(self) -> None:
        """Wait until `live` has every offloaded namespace, so that none seems to have left."""
        await self.loaded.wait()
        if self.live.options.dynamic_namespaces and not self._only_named:
            await self._counterparts.answered.wait()

    def _counterparts_changed(self, config_map: Json | None) -> None:
        """Put the ConfigMap's counterparts in force. If it is lost, the last ones stay."""
        self._listing = dynamic.read(config_map) or self._listing
        self._update(self.live.options, self.live.version)

    async def publish_counterparts(self, listing: dynamic.Listing) -> None:
        """Store the counterparts that the consumer's release serves. Raises KubeError."""
        if listing != dynamic.read(next(self._counterparts.values(), None)):
            meta = {"namespace": self.namespace, "name": dynamic.counterparts_name(self.name)}
            new = dynamic.config_map(meta | {"labels": {PEERING_LABEL: self.name}}, listing)
            await self.api.apply(CONFIG_MAPS.of(new), new)

    def _update(self, options: config.Options, version: str) -> None:
        self.live.update(options, self._within_terms(), version, self._listing)

    def _apply(self, config_map: Json | None) -> None:
        """Put the ConfigMap's options in force, or report why the last good ones stay."""
        try:
            options, namespaces = read_options(self.name, config_map or {})
        except VkError as error:
            cause = f"cannot be read: {error}".rstrip(".") if config_map else "is missing"
            self.conditions.failed(
                Type.OPTIONS,
                "Unreadable" if config_map else "Missing",
                f"the last good options stay in force, as the ConfigMap "
                f"{self.namespace}/{layout.options_name(self.name)} {cause}",
                f"{remedies.repair(self.name, installed=True)}.",
            )
            return
        self.conditions.ok(Type.OPTIONS)
        if self.loaded.is_set():
            options = config.with_live(self.live.options, options)
        self._asked = namespaces
        self._update(options, version_of(config_map or {}))
        self.loaded.set()

    def follow_terms(self, allowed: Mapping[str, str] | None) -> None:
        """Offload only these of the options' namespaces, and to these namespaces of the provider.

        The guest of a private provider learns its terms only over the link, after its install.
        """
        if allowed != self._allowed:
            self._allowed = allowed
            self.conditions.remove(Type.NAMESPACES)
            self._update(self.live.options, self.live.version)

    def _within_terms(self) -> Mapping[str, str]:
        """Return the options' namespaces that the terms allow, and report any that they do not."""
        if (allowed := self._allowed) is None:
            return self._asked
        if refused := sorted(self._asked.keys() - allowed.keys()):
            self.conditions.failed(
                Type.NAMESPACES,
                "NotInTerms",
                f"the provider's terms do not include {listed(refused)}",
                f"Ask its admin for that, or run `vk offload {self.name} {refused[0]} --remove`.",
            )
        else:
            self.conditions.remove(Type.NAMESPACES)
        return {each: allowed[each] for each in self._asked if each in allowed}


@contextlib.asynccontextmanager
async def own_release(
    side: PeeringRole, name: str, page_bytes: int = PAGE_BYTES, *, only_named: bool = False
) -> AsyncIterator[Release]:
    """Yield this pod's release once its options are loaded, and follow them meanwhile.

    This also sets up logging, as the options say. `page_bytes` is as in `Api`.
    """
    if not (access := in_cluster(side)):
        raise VkError("this command runs only in the chart's pods. Use `vk peer` or `vk run`.")
    logs.configure(config.DEFAULTS.log_format, config.DEFAULTS.log_level)
    async with Api(access, page_bytes) as api, asyncio.TaskGroup() as group:
        release = Release(api, name, only_named=only_named)
        following = group.create_task(release.run())
        await release.wait_loaded()
        logs.configure(release.live.options.log_format, release.live.options.log_level)
        yield release
        following.cancel()

"""The Helm release as its own pods see it: their namespace, and the options that they watch."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import AsyncIterator

import msgspec

from vk import logs
from vk.errors import PeeringRole, VkError
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.kube.cache import Cache
from vk.kube.resources import CONFIG_MAPS, Json, Resource
from vk.peering import config, layout, remedies
from vk.peering.conditions import Conditions, Type
from vk.peering.live import LiveOptions
from vk.peering.names import parse_offload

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
    """The release that this pod belongs to. `api` acts as the pod's own ServiceAccount."""

    def __init__(self, api: Api, name: str) -> None:
        self.api = api
        self.name = name  # The peering's, which need not be the release's.
        self.namespace = api.access.namespace
        self.conditions = Conditions()
        self.live = LiveOptions(config.DEFAULTS, {})
        self.loaded = asyncio.Event()  # Set once `live` has the release's options.
        self._options = self.cache(CONFIG_MAPS, layout.options_name(name))
        self._options.listen(lambda _, new: self._apply(new))

    def cache(self, resource: Resource, name: str) -> Cache:
        """Return a new cache of one object in the release's namespace. The caller runs it."""
        return Cache(self.api, resource, self.namespace, fields=f"metadata.name={name}")

    async def run(self) -> None:
        """Follow the options until cancelled."""
        await self._options.run()

    def _apply(self, config_map: Json | None) -> None:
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
        self.live.update(options, namespaces, version_of(config_map or {}))
        self.loaded.set()


@contextlib.asynccontextmanager
async def own_release(side: PeeringRole, name: str) -> AsyncIterator[Release]:
    """Yield this pod's release once its options are loaded, and follow them meanwhile.

    This also sets up logging, as the options say.
    """
    if not (access := kubeconfig.in_cluster(side)):
        raise VkError("this command runs only in the chart's pods. Use `vk peer` or `vk run`.")
    logs.configure(config.DEFAULTS.log_format, config.DEFAULTS.log_level)
    async with Api(access) as api, asyncio.TaskGroup() as group:
        release = Release(api, name)
        following = group.create_task(release.run())
        await release.loaded.wait()
        logs.configure(release.live.options.log_format, release.live.options.log_level)
        yield release
        following.cancel()

"""Restores the gateway's own Service, with its ClusterIP, if somebody deletes it.

Running pods have that address as their nameserver for life, and the link is dialled through it. The
chart declares the Service, so it is restored from the last version that the gateway saw.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable

from vk.gateway.objects import pick
from vk.kube.api import APPLY, Api
from vk.kube.cache import Cache, Key
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import SERVICES, Json
from vk.logs import FaultLog

log = logging.getLogger(__name__)

# An uninstall deletes the Service first. By this time it has taken the gateway's rights too.
RESTORE_AFTER = 2.0
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def manifest(service: Json) -> Json:
    """Return a manifest of the Service, with the labels and annotations that Helm knows it by."""
    meta = pick(service["metadata"], "namespace", "name", "labels", "annotations")
    annotations = {k: v for k, v in meta.get("annotations", {}).items() if k != _LAST_APPLIED}
    return SERVICES.new(meta | {"annotations": annotations}, spec=service["spec"])


def with_any_address(saved: Json) -> Json:
    """Return the manifest without its ClusterIPs, so that the API server picks new ones."""
    spec = {k: v for k, v in saved["spec"].items() if k not in ("clusterIP", "clusterIPs")}
    return saved | {"spec": spec}


class OwnService:
    def __init__(self, api: Api, key: Key) -> None:
        self.cache = Cache(api, SERVICES, key[0], fields=f"metadata.name={key[1]}")
        self.saved = ""  # The manifest, as JSON. It is also stored, for a replica that starts late.
        self._api = api
        self._key = key
        self._faults = FaultLog(log)
        self.cache.listen(self._changed)

    def get(self) -> Json | None:
        return self.cache.get(self._key)

    def _changed(self, _: Json | None, service: Json | None) -> None:
        """Save the Service's manifest for a later restore. A deletion keeps the last one."""
        if service:
            self.saved = json.dumps(manifest(service), sort_keys=True)

    async def run(
        self, may_write: Callable[[], bool], owner: Callable[[], Awaitable[Json]]
    ) -> None:
        """Restore the Service whenever it has been missing for RESTORE_AFTER seconds.

        `owner` gives a reference to the gateway's RoleBinding, so that an uninstall removes the
        restored Service too.
        """
        while True:
            was_missing = self._key not in self.cache
            await asyncio.sleep(RESTORE_AFTER)
            if was_missing and self._key not in self.cache and self.saved and may_write():
                try:
                    await self._restore(await owner())
                    log.warning("the Service %s was deleted, and is made again", self._key[1])
                except (KubeError, ValueError, KeyError, TypeError) as error:
                    self._faults.report(f"cannot restore the Service {self._key[1]}: {error}")

    async def _restore(self, owner: Json) -> None:
        """Create the Service from its saved manifest, with a new ClusterIP if the old is taken."""
        saved = json.loads(self.saved)
        saved["metadata"]["ownerReferences"] = [owner]
        try:
            await self._apply(saved)
        except ApiError as error:
            if error.status != 422 or self._key in self.cache:
                raise
            # Another Service has the address. The link and new pods can do with any.
            await self._apply(with_any_address(saved))

    async def replace(self, changed: Json) -> None:
        """Write a changed copy of the cached Service, unless the cache is out of date."""
        body = manifest(changed)
        body["metadata"] |= pick(changed["metadata"], "resourceVersion", "ownerReferences")
        try:
            await self._apply(body, force="true")
        except KubeError as error:
            self._faults.report(f"cannot change the Service {self._key[1]}: {error}")

    async def _apply(self, body: Json, **options: str) -> None:
        """Write the Service by server-side apply, with Helm's name as the field manager."""
        # Under any other manager's name, Helm 4's next change to a field would be a conflict.
        params = {"fieldManager": "helm", **options}
        await self._api.patch(SERVICES.at(*self._key), body, APPLY, params=params)

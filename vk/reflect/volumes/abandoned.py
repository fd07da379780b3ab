"""Deletes the provider's claims whose provisioning was begun, and can no longer be finished.

vk creates the provider's claim first, and the volume second. In between, vk may stop, or the
consumer may refuse the volume, as it does for a namespace that is being deleted. If the consumer's
claim then goes, no volume is ever released.

A claim without a volume may also be one whose volume was lost, and that holds data. So a new claim
has the annotation PROVISIONING, which vk takes off before any pod may mount the claim.
"""

import logging
import time

from vk.copies import marks
from vk.copies.marks import Held
from vk.copies.view import View
from vk.kube.cache import Key
from vk.kube.controller import Controller, Keys
from vk.kube.resources import CLAIMS, VOLUMES, Json
from vk.peering.layout import full_name
from vk.reflect.volumes import objects, rules
from vk.reflect.volumes.inventory import Inventory

log = logging.getLogger(__name__)

WORKERS = 2
SETTLE = 2.0  # By then, a pod has normally had the annotation taken off.
RETRY = 10.0  # While the consumer's claim waits for its volume.


async def finish_provisioning(view: View, remote_claim: Json) -> None:
    """Take PROVISIONING off a provider's claim that has a volume. Raises Held if it stays on."""
    if objects.is_provisioning(remote_claim):
        meta = {"uid": remote_claim["metadata"]["uid"], "annotations": {objects.PROVISIONING: None}}
        patched = await view.provider.patch(CLAIMS.of(remote_claim), {"metadata": meta})
        if objects.is_provisioning(patched):
            raise Held(
                "ProviderRefused",
                f"The provider's admission puts the annotation {objects.PROVISIONING} back on "
                f"{full_name(remote_claim)}. Its admin must let vk take it off.",
            )


class Abandoned:
    """The controller of the provider's claims that have PROVISIONING, under their own keys."""

    def __init__(self, view: View, inventory: Inventory) -> None:
        self._view = view
        self._inventory = inventory
        all_keys = inventory.remote_claims.everything
        self.controller = Controller("abandoned", self._reconcile, all_keys, view, WORKERS)
        self.controller.watch(inventory.remote_claims, _key_if_provisioning, SETTLE)

    async def _reconcile(self, key: Key) -> None:
        """Delete the claim if live reads show it abandoned, or finish it if it has a volume."""
        view, remote_claim = self._view, self._inventory.remote_claims.get(key)
        if not remote_claim or not rules.is_own_and_unused(remote_claim, view.peering):
            return
        # The claim is read first, since vk makes no volume for one that has gone.
        claim = await view.consumer.find(CLAIMS.at(*marks.origin(remote_claim)))
        volume = await view.consumer.find(VOLUMES.named(objects.intended_volume(remote_claim)))
        if volume or self._inventory.volumes_for(key):
            await finish_provisioning(view, remote_claim)
        elif rules.is_awaited(remote_claim, claim):
            self.controller.add(key, RETRY)
        elif not rules.may_have_been_mounted(remote_claim, time.time()):
            log.info("deleting the provider's claim %s, which never got a volume", "/".join(key))
            # With the version, the provider refuses if the cache was behind.
            uid, version = (remote_claim["metadata"][each] for each in ("uid", "resourceVersion"))
            await view.provider.delete(CLAIMS.at(*key), uid=uid, version=version)


def _key_if_provisioning(key: Key, old: Json | None, new: Json | None) -> Keys:
    if new and objects.is_provisioning(new):
        yield key

"""Creates copies, with all that they need, and passes later changes on to them."""

from collections.abc import Callable, Mapping

from vk.kube.api import STRATEGIC
from vk.kube.cache import key_of
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json
from vk.pods import changes, marks, translate
from vk.pods.api_address import ApiAddress
from vk.pods.carry import clash, create_if_absent
from vk.pods.config import Config
from vk.pods.events import Events
from vk.pods.marks import Held
from vk.pods.options import PodOptions
from vk.pods.services import Services
from vk.pods.steps import Step, next_step
from vk.pods.tokens import Tokens
from vk.pods.view import View

Platform = Callable[[], Mapping[str, str]]


def refusal(error: ApiError, remote: str) -> Held | None:
    """The provider's "no" as a reason for the user. None for a failure that will pass."""
    if error.role != "provider" or error.status in (408, 409, 429) or error.status > 500:
        return None
    if error.status == 500 and "webhook" not in error.message:
        return None
    message = f"The provider refused the pod: {error.message}"
    if error.status == 404 or "being terminated" in error.message or " cannot " in error.message:
        message += f". If the namespace {remote} or vk's rights in it are gone, peer again."
    return Held("ProviderRefused", message)


class Copier:
    def __init__(
        self,
        view: View,
        options: PodOptions,
        platform: Platform,
        events: Events,
        needs: tuple[Config, Tokens, Services],
    ) -> None:
        self._view = view
        self._placement = options.placement
        self._platform = platform
        self._events = events
        self._config, self.tokens, self._services = needs
        self._address = ApiAddress(view.consumer, options.pod_api_server)

    async def create(self, pod: Json) -> None:
        """Safe to repeat, as a run-once copy is born gated. Raises Held."""
        view = self._view
        translate.check(pod, view.peering)
        address = await self._address.get()
        setting = translate.Setting(view.peering, address, self._placement, self._platform())
        copy = translate.translate(pod, setting)
        view.check_vacated(copy["metadata"]["namespace"])
        try:
            await self._config.provide(pod, pod["spec"])
            await self.tokens.provide(pod)
            await self._services.provide(pod)
            # With no gate it starts at once, so a stale cache must not start it.
            if not marks.gated(copy) and not view.is_recent(pod):
                live = await view.live_pod(key_of(pod))
                if not live or not marks.is_copy_of(copy, live):
                    return
                if next_step(live, None, 0) is not Step.CREATE:
                    return
            if await create_if_absent(view.provider, PODS, copy):
                return
            await self._explain_taken(pod, copy)
        except ApiError as error:
            raise refusal(error, copy["metadata"]["namespace"]) or error from None

    async def _explain_taken(self, pod: Json, copy: Json) -> None:
        found = await self._view.provider.find(PODS.of(copy))
        if found and not (self._view.peering.owns(found) and marks.origin(found) == key_of(pod)):
            raise clash(PODS, key_of(copy))
        if not marks.is_copy_of(found, pod):
            raise earlier_copy()

    async def ungate(self, copy: Json) -> None:
        lifted = {"schedulingGates": [{"name": marks.GATE, "$patch": "delete"}]}
        patch = changes.spec_patch(copy, lifted)
        await self._view.provider.patch(PODS.of(copy), patch, STRATEGIC)

    async def update(self, cached: Json) -> bool:
        """Pass on the pod's changes. False if some were refused, and should be tried again."""
        # A stale pod would put an old image back, and restart the container.
        pod = await self._view.live_pod(key_of(cached))
        copy = await self._view.live_copy(pod) if pod else None
        if not pod or not copy:
            return True
        resized = debugged = updated = True
        if patch := changes.resize_patch(pod, copy):
            resized = await self._send(pod, copy, "resize", patch)
        if translate.lacking_ephemeral(pod, copy):
            debugged = await self._add_ephemeral(pod, copy)
        if patch := changes.update_patch(pod, copy, resized=resized):
            updated = await self._send(pod, copy, "", patch)
        return resized and debugged and updated

    async def _add_ephemeral(self, pod: Json, copy: Json) -> bool:
        added = translate.ephemeral_containers(pod, copy, await self._address.get())
        complete = True
        # One at a time: none can be taken back, so a refused one must not block the next.
        for own, container in zip(translate.lacking_ephemeral(pod, copy), added, strict=True):
            try:
                await self._config.provide(pod, {"ephemeralContainers": [own]})
            except Held as why:
                self._events.warn(pod, why.reason, str(why))
                complete = False
                continue
            grown = [*copy["spec"].get("ephemeralContainers", []), container]
            after = copy | {"spec": copy["spec"] | {"ephemeralContainers": grown}}
            patch = changes.spec_patch(after, {"ephemeralContainers": [container]})
            if await self._send(pod, copy, "ephemeralcontainers", patch):
                copy = after
            else:
                complete = False
        return complete

    async def _send(self, pod: Json, copy: Json, sub: str, patch: Json) -> bool:
        try:
            await self._view.provider.patch(PODS.of(copy, sub), patch, STRATEGIC)
        except ApiError as error:
            if error.status == 404 and sub == "resize":  # Before 1.32 there is no subresource.
                return await self._send(pod, copy, "", patch)
            if not refusal(error, ""):
                raise
            if error.status != 404:
                message = f"The provider refused a change to the pod: {error.message}"
                self._events.warn(pod, "ProviderRefused", message)
            return False
        return True


def earlier_copy() -> Held:
    return Held(
        "EarlierPodStopping", "An earlier pod of this name is still stopping in the provider."
    )

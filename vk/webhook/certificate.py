"""The webhook's certificate: every replica serves the one in a Secret, which the leader keeps.

The leader also copies the certificate into the MutatingWebhookConfiguration. It only patches that,
so a configuration that `vk unpeer` has deleted stays deleted.
"""

import asyncio
import base64
import ssl
import time

from vk.identity import certificate as identity
from vk.kube import tls
from vk.kube.api import STRATEGIC
from vk.kube.cache import Cache
from vk.kube.controller import Controller, WorkKey
from vk.kube.errors import ApiError
from vk.kube.resources import SECRETS, WEBHOOKS, Json
from vk.peering import layout, remedies
from vk.peering.conditions import Type
from vk.peering.names import PEERING_LABEL
from vk.peering.release import Release

REGISTRATION_SECONDS = 15.0  # Helm writes the options first, and the configuration last.
RECHECK_SECONDS = 3600.0  # A certificate that an admin has put in the Secret can expire.
_KEY = ("",)  # The controller has only one piece of work.


def context_from(secret: Json | None, host: str) -> ssl.SSLContext | None:
    """Return a TLS context for the Secret's certificate, or None if that cannot serve `host`."""
    try:
        data = (secret or {})["data"]
        certificate, key = (base64.b64decode(data[each]) for each in ("tls.crt", "tls.key"))
        pair = identity.Certificate(certificate + b"\n" + key)
        if host in pair.hosts and not pair.expired:
            return tls.server_context(pair.pem, None)
    except (KeyError, ValueError, ssl.SSLError):
        pass
    return None


class Certificate:
    """Loads the webhook's certificate from its Secret, and on the leader keeps it there."""

    def __init__(self, release: Release) -> None:
        self.leading = False
        self.context: ssl.SSLContext | None = None  # The last that could be used.
        self._release = release
        self._name = layout.webhook_name(release.name)
        self.host = f"{self._name}.{release.namespace}.svc"
        self._registration_name = f"vk-{release.name}"
        self._remedy = f"{remedies.repair(release.name, installed=True)}."
        self._secret = release.cache(SECRETS, self._name)
        self._registration = Cache(
            release.api, WEBHOOKS, fields=f"metadata.name={self._registration_name}"
        )
        self._missing_since: float | None = None
        self._controller = Controller("webhook", self._reconcile, lambda: [_KEY], self, 1)
        self._secret.listen(self._load)
        for cache in (self._secret, self._registration):
            self._controller.watch(cache, lambda *_: [_KEY])
        release.live.listen(self._controller.resync)

    async def run(self) -> None:
        """Follow the Secret and the configuration until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._secret.run())
            group.create_task(self._registration.run())

    async def loaded(self) -> None:
        """Wait until `context` is that of the Secret, if there is a Secret."""
        await self._secret.synced.wait()

    async def lead(self) -> None:
        """Keep the Secret and the configuration's caBundle until cancelled."""
        self.leading = True
        try:
            await self._controller.run()
        finally:
            self.leading = False

    def _load(self, _: Json | None, new: Json | None) -> None:
        """Serve the changed Secret's certificate. If it is gone or unusable, the last one stays."""
        self.context = context_from(new, self.host) or self.context

    async def _reconcile(self, _: WorkKey) -> None:
        """If the webhook is registered, keep its Secret and caBundle. Set the condition."""
        conditions = self._release.conditions
        if registration := self._registration.get(("", self._registration_name)):
            self._missing_since = None
            try:
                await self._publish(registration, await self._ensure_secret())
            except ApiError as error:
                if error.status not in (404, 409):  # Those mean only that the cache is behind.
                    problem = f"vk cannot give its webhook a certificate: {error}".rstrip(".")
                    conditions.failed(Type.WEBHOOK, "Refused", problem, self._remedy)
                raise
            conditions.ok(Type.WEBHOOK)
            self._controller.add(_KEY, RECHECK_SECONDS)
        elif self._release.live.options.needs_webhook:
            self._report_missing()
        else:
            self._missing_since = None
            conditions.remove(Type.WEBHOOK)

    def _report_missing(self) -> None:
        conditions = self._release.conditions
        what = f"the MutatingWebhookConfiguration {self._registration_name}"
        self._missing_since = self._missing_since or time.monotonic()
        if (left := self._missing_since + REGISTRATION_SECONDS - time.monotonic()) > 0:
            conditions.waiting(Type.WEBHOOK, "NotRegistered", f"the webhook waits for {what}")
            self._controller.add(_KEY, left)
        else:
            problem = f"the webhook is not in force, as {what} is missing"
            conditions.failed(Type.WEBHOOK, "NotRegistered", problem, self._remedy)

    async def _ensure_secret(self) -> str:
        """Return the Secret's certificate in base64, after replacing one that cannot be used."""
        api, namespace = self._release.api, self._release.namespace
        path = SECRETS.at(namespace, self._name)
        secret = await api.find(path)  # A cache that is behind would cost a good certificate.
        if not secret or not context_from(secret, self.host):
            pair = identity.self_signed(self._name, self.host)
            certificate, key = (base64.b64encode(each).decode() for each in pair)
            labels = {**layout.APP_LABELS, PEERING_LABEL: self._release.name}
            metadata = {"namespace": namespace, "name": self._name, "labels": labels}
            data = {"tls.crt": certificate, "tls.key": key}
            secret = await api.apply(path, SECRETS.new(metadata, data=data))
        return str(secret["data"]["tls.crt"])

    async def _publish(self, registration: Json, certificate: str) -> None:
        """Make the certificate the caBundle of each of the configuration's webhooks."""
        changes = [
            {"name": hook["name"], "clientConfig": {"caBundle": certificate}}
            for hook in registration.get("webhooks") or []
            if hook["clientConfig"].get("caBundle") != certificate
        ]
        if changes:
            version = {"resourceVersion": registration["metadata"]["resourceVersion"]}
            patch = {"metadata": version, "webhooks": changes}
            await self._release.api.patch(WEBHOOKS.of(registration), patch, STRATEGIC)

"""Keeping certificates fresh. Connections that are open carry on with the old ones."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

from prometheus_client import Gauge

from vk.errors import VkError
from vk.identity import authorities, csr, state
from vk.identity.certificate import Certificate, check_bundle
from vk.identity.store import Store
from vk.kube import tls
from vk.kube.api import Api
from vk.kube.backoff import jitter
from vk.kube.credentials import Secret
from vk.kube.errors import Unreachable
from vk.kube.resources import timestamp
from vk.logs import Trouble

log = logging.getLogger(__name__)

CHECK_INTERVAL = 20.0  # Leaves several tries within the last quarter of a 600 s certificate.
# While a newer CA is trusted but does not sign yet, ask this often whether it has begun to.
ROTATION_RETRY = timedelta(hours=1)

EXPIRY = Gauge(
    "vk_certificate_expiry_timestamp_seconds",
    "When the certificate in use expires.",
    ["node", "kind"],
)


class Renewal:
    """One certificate, shared with other replicas through one file of the store."""

    def __init__(self, request: csr.Request, store: Store, file: str) -> None:
        self.current: Certificate | None = None
        self._request = request
        self._store = store
        self._file = file
        self._bundle: bytes | None = None
        self._unsaved = False

    async def adopt(self) -> None:
        """Take the stored certificate, if another replica or an enrolment left a newer one."""
        with contextlib.suppress(KeyError, ValueError):
            stored = Certificate((await self._store.read(self._file))[self._file])
            newer = self.current is None or stored.issued > self.current.issued
            if newer and not stored.expired and stored.hosts == set(self._request.hosts):
                self._use(stored)
                self._unsaved = False

    async def renew(self, api: Api, bundle: bytes | None = None) -> None:
        """Ask for a new one if it is time. `bundle` is what must go on trusting it."""
        if self.current is None or self.current.due or self._rotating(self.current, bundle):
            fresh = await csr.obtain(api, self._request)
            log.info(
                "got a %s certificate for %s, valid until %s",
                self._request.kind,
                self._request.node,
                timestamp(fresh.expires),
            )
            self._use(fresh)
            self._unsaved = True
        self._bundle = bundle
        if self._unsaved and self.current:
            await self._store.write({self._file: self.current.pem})
            self._unsaved = False

    def forget(self) -> None:
        """Drop its metric, which would otherwise run out and raise an alert."""
        if self.current:
            EXPIRY.remove(self._request.node, self._request.kind)
        self.current = None

    def _rotating(self, current: Certificate, bundle: bytes | None) -> bool:
        if bundle is None or current.is_from_newest(bundle):
            return False
        changed = self._bundle not in (None, bundle)
        return changed or datetime.now(UTC) - current.issued > ROTATION_RETRY

    def _use(self, certificate: Certificate) -> None:
        self.current = certificate
        EXPIRY.labels(self._request.node, self._request.kind).set(certificate.expires.timestamp())


class Identity:
    """A node's two certificates and the two CA bundles that it trusts."""

    def __init__(self, api: Api, store: Store, client: csr.Request, serving: csr.Request) -> None:
        self.client = Renewal(client, store, state.CLIENT)
        self.serving = Renewal(serving, store, state.SERVING)
        self.can_serve = asyncio.Event()
        self._api = api
        self._store = store
        self._client_ca = b""
        self._context: tuple[object, ssl.SSLContext] | None = None

    def server_context(self) -> ssl.SSLContext:
        """For one new connection, once `can_serve` is set."""
        assert self.serving.current
        inputs = self.serving.current.pem, self._client_ca
        if self._context is None or self._context[0] != inputs:
            self._context = inputs, tls.server_context(*inputs)
        return self._context[1]

    async def run(self) -> None:
        # Apart, since a serving request may wait long for somebody's approval.
        async with asyncio.TaskGroup() as group:
            group.create_task(self._repeat("client", self._check_client))
            group.create_task(self._repeat("serving", self._check_serving))

    async def _repeat(self, kind: str, check: Callable[[], Awaitable[None]]) -> None:
        trouble = Trouble(log)
        while True:
            try:
                await check()
                trouble.clear(f"the {kind} certificate is up to date")
            except Unreachable as error:
                log.debug("cannot check the %s certificate: %s", kind, error)
            except VkError as error:
                trouble.report(f"cannot renew the {kind} certificate: {error}")
            starting = not self.can_serve.is_set() and kind == "serving"
            await asyncio.sleep(jitter(CHECK_INTERVAL / 10 if starting else CHECK_INTERVAL))

    async def _check_client(self) -> None:
        access = self._api.access
        try:
            # A Secret lives in a cluster, which may be away while the consumer is not.
            with contextlib.suppress(Unreachable, KeyError, ValueError):
                await self.client.adopt()
                # A repair after a missed rotation arrives through the store.
                access.ca = check_bundle((await self._store.read(state.CA))[state.CA])
            self._present()
            if (ca := await authorities.server_ca(self._api)) != access.ca:
                log.info("the consumer's CA bundle has changed")
                access.ca = ca
                await self._store.write({state.CA: ca})
            await self.client.renew(self._api, await authorities.client_ca(self._api))
        finally:
            self._present()

    def _present(self) -> None:
        if self.client.current:
            self._api.access.credentials = Secret(pem=self.client.current.pem)

    async def _check_serving(self) -> None:
        self._client_ca = await authorities.client_ca(self._api)
        try:
            with contextlib.suppress(Unreachable):
                await self.serving.adopt()
            self._announce()
            await self.serving.renew(self._api, self._api.access.ca)
        finally:
            self._announce()

    def _announce(self) -> None:
        if self.serving.current:
            self.can_serve.set()

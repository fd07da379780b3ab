"""Keeping certificates fresh. Connections that are open carry on with the old ones."""

import asyncio
import contextlib
import dataclasses
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence

from prometheus_client import Gauge

from vk.errors import VkError
from vk.identity import authorities, csr, state
from vk.identity.certificate import Certificate, check_bundle
from vk.identity.store import Store
from vk.kube import cluster, tls
from vk.kube.api import Api
from vk.kube.backoff import Backoff, jitter
from vk.kube.credentials import Credential
from vk.kube.errors import ApiError, Unreachable
from vk.kube.resources import timestamp
from vk.logs import FaultLog

log = logging.getLogger(__name__)

CHECK_INTERVAL = 20.0  # Leaves several tries within the last quarter of a 600 s certificate.
# While a newer CA is trusted but does not sign yet, ask whether it has begun to: soon, since the
# old one may be about to go, and then ever more rarely, since each try leaves a CSR behind.
ROTATION_RETRY = (CHECK_INTERVAL, 3600.0)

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
        self._moved = False
        self._rotation = Backoff(*ROTATION_RETRY)
        self._rotate_at = 0.0
        self._fresh: Certificate | None = None  # Signed, but not yet seen to work.
        self._rejections = Backoff(*ROTATION_RETRY)
        self._ask_again_at = 0.0

    def move(self, hosts: Sequence[str]) -> None:
        """Have the next `renew` ask for a certificate for these names."""
        self._request, self._moved = dataclasses.replace(self._request, hosts=hosts), True

    async def adopt(self) -> None:
        """Take the stored certificate, if another replica or an enrolment left a newer one."""
        with contextlib.suppress(VkError, KeyError, ValueError):
            stored = Certificate((await self._store.read(self._file))[self._file])
            newer = self.current is None or stored.issued > self.current.issued
            if newer and not stored.expired and stored.hosts == set(self._request.hosts):
                self._use(stored)
                self._unsaved = False

    async def renew(self, api: Api, bundle: bytes | None = None, *, own: bool = False) -> None:
        """Ask for a new one if it is time.

        `bundle` is what must go on trusting it. `own` says that `api` signs in with it.
        """
        if bundle != self._bundle:
            self._bundle, self._fresh, self._rotate_at = bundle, None, 0.0
            self._rotation.reset()
        current = self.current
        due = current is None or current.due or self._moved or self._rotating(current)
        if due and (self._fresh is None or time.monotonic() >= self._ask_again_at):
            request = self._request
            self._fresh = await csr.obtain(api, request)
            self._moved = request is not self._request
            self._rotate_at = time.monotonic() + self._rotation.next()
            self._ask_again_at = time.monotonic() + self._rejections.next()
        if fresh := self._fresh:
            if own:
                await _try_out(api, fresh)
            log.info(
                "got a %s certificate for %s, valid until %s",
                self._request.kind,
                self._request.node,
                timestamp(fresh.expires),
            )
            self._use(fresh)
            self._unsaved = True
        if self._unsaved and self.current:
            await self._store.write({self._file: self.current.pem})
            self._unsaved = False

    def forget(self) -> None:
        """Drop its metric, which would otherwise run out and raise an alert."""
        if self.current:
            EXPIRY.remove(self._request.node, self._request.kind)
        self.current = None

    def _rotating(self, current: Certificate) -> bool:
        if self._bundle is None or time.monotonic() < self._rotate_at:
            return False
        return not current.is_from_newest(self._bundle)

    def _use(self, certificate: Certificate) -> None:
        self.current, self._fresh = certificate, None
        self._rejections.reset()
        EXPIRY.labels(self._request.node, self._request.kind).set(certificate.expires.timestamp())


async def _try_out(api: Api, client: Certificate) -> None:
    """A node that took up a rejected certificate could not ask for another. Raises VkError."""
    access = dataclasses.replace(
        api.access, server=api.server, credentials=Credential(pem=client.pem)
    )
    try:
        async with Api(access) as trial:
            await cluster.version(trial)
    except ApiError as error:
        if error.status == 401:
            raise VkError(
                "the consumer rejects a certificate that it has just signed, so the old one stays "
                "in use. Add the controller manager's signing CA to the API server's client CAs."
            ) from None


class Identity:
    """A node's two certificates and the two CA bundles that it trusts."""

    def __init__(self, api: Api, store: Store, client: csr.Request, serving: csr.Request) -> None:
        self.client = Renewal(client, store, state.CLIENT)
        self.serving = Renewal(serving, store, state.SERVING)
        self.can_serve = asyncio.Event()
        self._api = api
        self._store = store
        self._client_ca = b""
        self._stored_ca = api.access.ca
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
        faults = FaultLog(log)
        while True:
            try:
                await check()
                faults.clear(f"the {kind} certificate is up to date")
            except Unreachable as error:
                log.debug("cannot check the %s certificate: %s", kind, error)
            except VkError as error:
                faults.report(f"cannot renew or store the {kind} certificate: {error}")
            starting = not self.can_serve.is_set() and kind == "serving"
            await asyncio.sleep(jitter(CHECK_INTERVAL / 10 if starting else CHECK_INTERVAL))

    async def _check_client(self) -> None:
        access = self._api.access
        # A store that is away, full or damaged must not let the certificate run out.
        await self.client.adopt()
        with contextlib.suppress(VkError, KeyError, ValueError):
            stored = check_bundle((await self._store.read(state.CA))[state.CA])
            if stored != self._stored_ca:  # As from a repair after a missed rotation.
                access.ca = self._stored_ca = stored
        self._present()
        try:
            if (ca := await authorities.server_ca(self._api)) != access.ca:
                log.info("the consumer's CA bundle has changed")
                access.ca = ca
            await self.client.renew(self._api, await authorities.client_ca(self._api), own=True)
            if ca != self._stored_ca:
                await self._store.write({state.CA: ca})
                self._stored_ca = ca
        finally:
            self._present()

    def _present(self) -> None:
        if self.client.current:
            self._api.access.credentials = Credential(pem=self.client.current.pem)

    async def _check_serving(self) -> None:
        self._client_ca = await authorities.client_ca(self._api)
        try:
            await self.serving.adopt()
            self._announce()
            await self.serving.renew(self._api, self._api.access.ca)
        finally:
            self._announce()

    def _announce(self) -> None:
        if self.serving.current:
            self.can_serve.set()

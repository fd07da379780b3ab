"""Keeping certificates fresh. Connections that are open carry on with the old ones."""

import asyncio
import contextlib
import dataclasses
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime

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
# The first and the longest wait before asking again, when a new certificate came from the old CA
# or was rejected. The first is short because the old CA may be about to go. Later ones are long
# because each request leaves a CSR behind.
REQUEST_RETRY = (CHECK_INTERVAL, 3600.0)

EXPIRY = Gauge(
    "vk_certificate_expiry_timestamp_seconds",
    "When the certificate in use expires.",
    ["node", "kind"],
)


def should_adopt(
    stored: Certificate, current: Certificate | None, hosts: Sequence[str], now: datetime
) -> bool:
    """Whether a certificate that is found in the store should replace the one in use."""
    newer = current is None or stored.issued > current.issued
    return newer and now < stored.expires and stored.hosts == set(hosts)


class Schedule:
    """Decides when to ask for a new certificate, with no I/O and no clock of its own.

    `now` is the date, to compare with a certificate's. `clock` is monotonic, for the retries.
    """

    def __init__(self) -> None:
        self.bundle: bytes | None = None
        self.hosts_changed = False
        self._rotation = Backoff(*REQUEST_RETRY)
        self._rotation_retry_at = 0.0
        self._rejection = Backoff(*REQUEST_RETRY)
        self._rejection_retry_at = 0.0

    def is_due(self, current: Certificate | None, now: datetime, clock: float) -> bool:
        """Whether to ask now: the certificate is missing, old, or for other hosts or an old CA."""
        if clock < self._rejection_retry_at:
            return False
        if current is None or now >= current.renew_at or self.hosts_changed:
            return True
        if self.bundle is None or clock < self._rotation_retry_at:
            return False
        return not current.is_from_newest(self.bundle)

    def bundle_changed(self, bundle: bytes | None) -> None:
        """Record a new CA bundle and end the backoff, as a request may now succeed."""
        self.bundle = bundle
        self._rotation.reset()
        self._rotation_retry_at = self._rejection_retry_at = 0.0

    def signed(self, clock: float) -> None:
        """Record that a CSR was signed. The certificate counts as rejected until `accepted`."""
        self._rotation_retry_at = clock + self._rotation.next()
        self._rejection_retry_at = clock + self._rejection.next()

    def accepted(self) -> None:
        """Record that the new certificate is in use, which ends the backoff after a rejection."""
        self._rejection.reset()
        self._rejection_retry_at = 0.0


class Renewal:
    """Renews one certificate, and shares it with other replicas through one file of the store."""

    def __init__(self, request: csr.Request, store: Store, file: str) -> None:
        self.current: Certificate | None = None
        self._request = request
        self._store = store
        self._file = file
        self._schedule = Schedule()
        self._unsaved = False
        self._fresh: Certificate | None = None  # Signed, but not yet seen to work.

    def set_hosts(self, hosts: Sequence[str]) -> None:
        """Have the next `renew` ask for a certificate for these names."""
        self._request = dataclasses.replace(self._request, hosts=hosts)
        self._schedule.hosts_changed = True

    async def adopt(self) -> None:
        """Take the stored certificate, if another replica or an enrolment left a newer one."""
        with contextlib.suppress(VkError, KeyError, ValueError):
            stored = Certificate((await self._store.read(self._file))[self._file])
            if should_adopt(stored, self.current, self._request.hosts, datetime.now(UTC)):
                self._use(stored)
                self._unsaved = False

    async def renew(self, api: Api, bundle: bytes | None = None, *, verify: bool = False) -> None:
        """Ask for a new certificate if one is due, and store it.

        `bundle` holds the CAs by which others verify this certificate. Pass `verify` if `api`
        itself authenticates with the certificate: a new one is then tried out before it is used.
        """
        schedule = self._schedule
        if bundle != schedule.bundle:
            schedule.bundle_changed(bundle)
            self._fresh = None
        if schedule.is_due(self.current, datetime.now(UTC), time.monotonic()):
            request = self._request
            self._fresh = await csr.obtain(api, request)
            # True if `set_hosts` was called during the request.
            schedule.hosts_changed = request is not self._request
            schedule.signed(time.monotonic())
        if fresh := self._fresh:
            if verify:
                await _check_accepted(api, fresh)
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
        """Drop the certificate and its metric, which would otherwise raise an expiry alert."""
        if self.current:
            EXPIRY.remove(self._request.node, self._request.kind)
        self.current = None

    def _use(self, certificate: Certificate) -> None:
        """Make the certificate the current one, and export its expiry as a metric."""
        self.current, self._fresh = certificate, None
        self._schedule.accepted()
        EXPIRY.labels(self._request.node, self._request.kind).set(certificate.expires.timestamp())


async def _check_accepted(api: Api, client: Certificate) -> None:
    """Make a request with the new client certificate, and raise VkError on a 401.

    A node that switched to a rejected certificate could never ask for another.
    """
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
        """Return the TLS context for a new connection. Call this only once `can_serve` is set."""
        assert self.serving.current
        inputs = self.serving.current.pem, self._client_ca
        if self._context is None or self._context[0] != inputs:
            self._context = inputs, tls.server_context(*inputs)
        return self._context[1]

    async def run(self) -> None:
        """Keep the client and serving certificates renewed until cancelled."""
        # Separate tasks, since a serving request may wait a long time for somebody's approval.
        async with asyncio.TaskGroup() as group:
            group.create_task(self._repeat("client", self._check_client))
            group.create_task(self._repeat("serving", self._check_serving))

    async def _repeat(self, kind: str, check: Callable[[], Awaitable[None]]) -> None:
        """Run `check` about every CHECK_INTERVAL, and log its failures, until cancelled."""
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
        """Adopt or renew the client certificate, and follow changes of the consumer's CA."""
        access = self._api.access
        # Errors of the store are ignored here, so that they cannot keep a renewal from happening.
        await self.client.adopt()
        with contextlib.suppress(VkError, KeyError, ValueError):
            stored = check_bundle((await self._store.read(state.CA))[state.CA])
            if stored != self._stored_ca:  # `vk enrol` stores a new CA after a missed rotation.
                access.ca = self._stored_ca = stored
        self._use_client_certificate()
        try:
            if (ca := await authorities.server_ca(self._api)) != access.ca:
                log.info("the consumer's CA bundle has changed")
                access.ca = ca
            await self.client.renew(self._api, await authorities.client_ca(self._api), verify=True)
            if ca != self._stored_ca:
                await self._store.write({state.CA: ca})
                self._stored_ca = ca
        finally:
            self._use_client_certificate()

    def _use_client_certificate(self) -> None:
        if self.client.current:
            self._api.access.credentials = Credential(pem=self.client.current.pem)

    async def _check_serving(self) -> None:
        """Reload the consumer's client CA, and adopt or renew the serving certificate."""
        self._client_ca = await authorities.client_ca(self._api)
        try:
            await self.serving.adopt()
            self._update_can_serve()
            await self.serving.renew(self._api, self._api.access.ca)
        finally:
            self._update_can_serve()

    def _update_can_serve(self) -> None:
        if self.serving.current:
            self.can_serve.set()

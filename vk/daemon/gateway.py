"""Starts and stops the parts of one gateway replica."""

import asyncio
import dataclasses
import logging
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from vk import __version__
from vk.copies.warnings import Warnings
from vk.errors import PeeringRole, VkError
from vk.gateway import background, closed_ports, probe, replicas
from vk.gateway.controller import Controller
from vk.gateway.dns import read_resolv_conf
from vk.gateway.keys import files_of, keys_in
from vk.gateway.objects import Objects, metadata, pick
from vk.gateway.own_service import OwnService
from vk.gateway.pod_ips.base import PROBE_TARGET
from vk.gateway.pod_ips.probe import Greeter
from vk.gateway.pod_ips.routers import Routers
from vk.gateway.replicas import Replicas
from vk.gateway.settings import Settings
from vk.gateway.side import Parts
from vk.kube import token_kubeconfig
from vk.kube.credentials import ClusterAccess
from vk.kube.resources import CONFIG_MAPS, SECRETS, SERVICES, Json
from vk.link import Direct, Links, ThroughApi
from vk.link.relay import Relay
from vk.peering import network
from vk.peering.names import Peering
from vk.peering.release import Release, own_release
from vk.peering.report import GatewayStatus, ProbeStep
from vk.runtime import footprint, http, process, serving

if TYPE_CHECKING:
    from vk.gateway.consumer import ConsumerSide
    from vk.gateway.provider import ProviderSide

log = logging.getLogger(__name__)

POLL = 0.1
LINGER = 5.0  # After SIGTERM: time for the slices to move, and for kube-proxy to follow.
DRAIN = 20.0  # After that, how long open connections are left alone.
PROBE_FRESH = 1.0  # Anyone in the cluster may ask for a probe, so answers are reused.


async def run(name: str, side: PeeringRole) -> None:
    """Serve until SIGTERM. Raises VkError, perhaps in an ExceptionGroup, on a fatal error."""
    process.tune_allocator()
    background.shorten_switch_interval()
    process.allow_many_files()
    async with own_release(side, name) as release:
        stop = process.stop_signal()
        log.info("vk %s: gateway of %s in the %s", __version__, name, side)
        gateway = _Gateway(release)
        metrics = serving.listen(None, network.METRICS_PORT, "pod")
        status, routes = serving.listen(None, network.STATUS_PORT, "pod"), gateway.routes()
        async with (
            serving.monitoring(metrics, lambda: gateway.serving, routes),
            serving.monitoring(status, lambda: gateway.serving, routes),
            asyncio.TaskGroup() as group,
        ):
            running = group.create_task(gateway.run())
            await stop.wait()
            await gateway.drain()
            running.cancel()


def import_side(side: PeeringRole) -> "type[ConsumerSide | ProviderSide]":
    """Import and return the class of this side's gateway. The other's would only take memory."""
    if side == "provider":
        from vk.gateway.provider import ProviderSide

        return ProviderSide
    from vk.gateway.consumer import ConsumerSide

    return ConsumerSide


def _settings(release: Release) -> Settings:
    options, side = release.live.options, release.api.role
    guest = options.guest if side == "consumer" else None
    peering = Peering(release.name, options.consumer_id or "", release.live.namespaces, guest=guest)
    return Settings(peering, options, side, release.namespace, socket.gethostname())


def _trim_config_map(config_map: Json) -> Json:
    return {"metadata": metadata(config_map), **pick(config_map, "data", "binaryData")}


class _Gateway:
    def __init__(self, release: Release) -> None:
        api, settings = release.api, _settings(release)
        self.serving = False
        self._live = release.live
        self._settings = settings
        self._dials = settings.options.dial_from == settings.side
        self._remote: ClusterAccess | None = None  # The other cluster, from the link's Secret.
        # The Secret of an earlier vk names no Service.
        self._remote_service = network.gateway_name(settings.peering.remote_name)
        self._alternates: dict[str, ClusterAccess] = {}
        self._draining = False
        self._probed: tuple[float, list[ProbeStep]] = 0.0, []
        self._probing = asyncio.Lock()
        changed = asyncio.Event()
        self._links = Links(settings.replica)
        self._replicas = Replicas(api, settings, self._status_if_serving, changed.set)
        selector = ",".join(map("=".join, settings.labels.items()))
        config_maps = Objects(
            api, CONFIG_MAPS, [settings.namespace], _trim_config_map, labels=selector
        )
        own_service = OwnService(
            api, (settings.namespace, network.gateway_name(settings.peering.name))
        )
        own_service.cache.listen(lambda *_: changed.set())
        parts = Parts(
            api,
            settings,
            read_resolv_conf(),
            self._links,
            self._replicas,
            config_maps,
            own_service,
            Warnings(api, settings.peering.name),
            changed.set,
        )
        self._side = import_side(settings.side)(parts)
        self._relay = Relay(self._links, self._side.admit, self._resolve)
        self._greeter = Greeter()
        self._routers = None
        if pod_ips := self._side.pod_ips:
            self._routers = Routers(
                pod_ips, self._relay, lambda: self._links.up and not self._draining
            )
        self._controller = Controller(self._side, self._relay, changed)
        secret = release.cache(SECRETS, network.link_secret(release.name))
        secret.listen(self._secret_changed)
        self._single_objects = [secret, own_service.cache]
        self._own_kinds = [self._replicas.pods, config_maps]
        self._own_caches = [
            *self._single_objects,
            *(cache for each in self._own_kinds for cache in each.caches.values()),
        ]
        self._links.listen(self._status_changed)
        self._links.on_question = self._answer
        release.live.listen(self._options_changed)

    async def run(self) -> None:
        """Fill the caches, then start the relay, the controllers and the link, until cancelled."""
        async with asyncio.TaskGroup() as group:
            start = group.create_task
            start(footprint.return_free_memory())
            for cache in self._single_objects:
                start(cache.run())
            for objects in (*self._own_kinds, *self._side.kinds):
                start(objects.run())
            for cache in self._own_caches:
                await cache.synced.wait()
            while not self._side.is_synced():
                await asyncio.sleep(POLL)
            start(self._side.namespaces.run())
            await self._side.namespaces.built.wait()
            await self._controller.refresh()
            for part in (self._relay, self._side, self._replicas, self._controller):
                start(part.run())
            if self._routers and self._side.pod_ips:
                start(self._routers.run())
                start(self._side.pod_ips.run())
            start(self._greeter.run())
            start(self._side.parts.warnings.run())
            if self._dials:
                start(self._links.dial(self._link_routes))
            else:
                for port in (network.LINK_PORT, network.DIRECT_LINK_PORT):
                    start(self._links.serve(serving.listen(None, port, "pod")))
            self.serving = True
            self._status_changed()

    async def drain(self) -> None:
        """Send new connections to other replicas, and give the open ones time to finish."""
        log.info("stopping; new connections go to another replica")
        self._draining = True
        self._links.drain()
        self._status_changed()
        await asyncio.sleep(LINGER if self.serving else 0)
        deadline = time.monotonic() + DRAIN
        while self._relay.connections and time.monotonic() < deadline:
            await asyncio.sleep(POLL)
        await self._relay.end_between_requests()

    def _link_routes(self) -> Sequence[ThroughApi | Direct]:
        """Return the routes to the other gateway: --link-address, or its cluster's API servers."""
        if address := self._settings.options.link_address:
            return [Direct(*network.link_address(address))]
        if not (remote := self._remote):
            return []
        path = SERVICES.at(remote.namespace, f"{self._remote_service}:link", "proxy/")
        # Without TLS verification, the token could reach any host that has such an address.
        servers = [] if remote.insecure else self._side.servers()
        self._alternates = {
            server: self._alternates.get(server) or dataclasses.replace(remote, server=server)
            for server in (remote.server, *servers)
        }
        return [ThroughApi(access, path) for access in self._alternates.values()]

    def _resolve(self, target: str, protocol: str, client: str) -> Sequence[tuple[str, int]]:
        """Return the addresses to dial for the other gateway, which may be this one's greeter."""
        if (target, protocol) == (PROBE_TARGET, "TCP"):
            return [self._greeter.address]
        return self._side.resolve(target, protocol, client)

    async def _answer(self, question: bytes) -> bytes:
        """Answer the other gateway's question, which is about closed ports or for `vk doctor`."""
        if question.startswith(closed_ports.QUESTION):
            return await closed_ports.answer(question, self._side.locate)
        return await self._side.answer(question)

    def _options_changed(self) -> None:
        """Apply the release's new options and namespaces, and ask for a reconcile."""
        self._settings.update(self._live.namespaces, self._live.options)
        self._side.settings_changed()
        self._side.parts.changed()

    def _secret_changed(self, _: Json | None, secret: Json | None) -> None:
        """Use the Secret's keys and token. If it is deleted or damaged, the last ones stay."""
        if not secret:
            return
        files = files_of(secret)
        try:
            self._links.set_keys(keys_in(files))
            if self._dials and (kubeconfig := files.get(network.KUBECONFIG_KEY)):
                other: PeeringRole = "provider" if self._settings.side == "consumer" else "consumer"
                self._remote, self._alternates = token_kubeconfig.parse(other, kubeconfig), {}
                service = files.get(network.SERVICE_KEY, b"").decode(errors="replace")
                self._remote_service = service or self._remote_service
        except VkError as error:
            log.warning("the Secret %s is not usable yet: %s", secret["metadata"]["name"], error)

    def _status_changed(self) -> None:
        """Send this replica's status to the other replicas, and ask for a reconcile."""
        self._replicas.announce()
        self._side.parts.changed()

    def _status_if_serving(self) -> GatewayStatus | None:
        """Return the status as this replica's siblings are told it, or None until it serves."""
        routers = self._routers.status() if self._routers else msgspec.UNSET
        return msgspec.structs.replace(self._status(), routers=routers) if self.serving else None

    def _status(self) -> GatewayStatus:
        failure, error = self._links.failure or (None, None)
        return GatewayStatus(
            replica=self._settings.replica,
            linked=self._links.up,
            draining=self._draining,
            stale=self._side.is_stale() or any(cache.stale for cache in self._own_caches),
            peers=sorted(self._links.peers),
            link_failure=failure,
            link_error=error,
            write_error=self._controller.error,
            connections=self._relay.connections,
        )

    def routes(self) -> dict[str, http.Handler]:
        async def status(_: http.Request) -> http.Response:
            return http.Response(200, msgspec.json.encode(self._status()), http.JSON)

        async def run_probe(_: http.Request) -> http.Response:
            async with self._probing:
                if self.serving and time.monotonic() > self._probed[0]:
                    unheard = probe.siblings(self._replicas.unheard(), self._settings.side)
                    steps = unheard or await self._side.probe()
                    self._probed = time.monotonic() + PROBE_FRESH, steps
            return http.Response(200, msgspec.json.encode({"steps": self._probed[1]}), http.JSON)

        return {"/status": status, "/probe": run_probe, replicas.PATH: self._replicas.serve}

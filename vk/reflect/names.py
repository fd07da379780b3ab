"""With --network, a copy resolves names as its pod would: it asks the provider's gateway."""

import asyncio
import time

import msgspec

from vk.copies import marks
from vk.copies.marks import Held
from vk.copies.references import containers
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, SERVICES, Json
from vk.node.agent_health import report_in
from vk.peering.layout import status_name
from vk.peering.network import DNS_ANNOTATION, directory_name, gateway_name
from vk.peering.report import DnsSettings
from vk.reflect import init_container
from vk.reflect.environment import point_at
from vk.reflect.kind import Context, Kind

FRESH = 5.0  # Pods that start within this time share one reading of the gateway's settings.
MAX_NAMESERVERS = 3  # These two limits are the API's.
MAX_SEARCHES = 32
API_ADDRESS = ("kubernetes.default.svc", 443)
HOSTS_ANNOTATION = "vk/hosts"
HOSTS_VOLUME = "vk-hosts"
HOSTS_PATH = "/etc/hosts"

_LOOPBACK = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
_NO_GATEWAY = (
    "The provider's release has no gateway, so this pod runs as it would without --network. "
    "Replace the pod once both releases have that."
)


def uses_cluster_dns(spec: Json) -> bool:
    return str(spec.get("dnsPolicy", "ClusterFirst")).startswith("ClusterFirst")


def dns_config(pod: Json, server: str, settings: DnsSettings) -> Json | None:
    """Return the copy's `dnsConfig`, or None if the pod does not need the gateway's DNS.

    The pod's own settings are merged in as a kubelet would merge them.
    """
    own = pod["spec"].get("dnsConfig") or {}
    asked = own.get("nameservers") or []
    # In the provider, the address of the consumer's DNS may well be that of the provider's.
    servers = [server if each == settings.consumer_nameserver else each for each in asked]
    if not uses_cluster_dns(pod["spec"]):
        return own | {"nameservers": servers} if servers != asked else None
    domain = settings.domain
    searches = [f"{pod['metadata']['namespace']}.svc.{domain}", f"svc.{domain}", domain]
    options = [{"name": "ndots", "value": "5"}, *(own.get("options") or [])]
    return {
        "nameservers": list(dict.fromkeys([server, *servers]))[:MAX_NAMESERVERS],
        "searches": list(dict.fromkeys([*searches, *(own.get("searches") or [])]))[:MAX_SEARCHES],
        "options": list({option["name"]: option for option in options}.values()),
    }


def use_gateway(pod: Json, copy: Json, server: str, settings: DnsSettings) -> None:
    """Change `copy` to resolve names through the gateway's DNS at `server`, if it needs to."""
    if not (config := dns_config(pod, server, settings)):
        return
    spec = copy["spec"]
    spec["dnsConfig"] = config
    copy["metadata"]["annotations"][DNS_ANNOTATION] = server
    image = settings.init_image if init_container.can_run_in(spec, settings.architecture) else ""
    if uses_cluster_dns(pod["spec"]):
        spec["dnsPolicy"] = "None"
        in_provider = f".{copy['metadata']['namespace']}.svc.{settings.provider_domain}"
        in_consumer = f".{pod['metadata']['namespace']}.svc.{settings.domain}"
        # The provider's kubelet writes its own name for such a pod to /etc/hosts.
        if spec.get("subdomain") and in_provider != in_consumer:
            spec.pop("setHostnameAsFQDN", None)
            if image:
                _rename_in_hosts(spec, image, in_provider, in_consumer)
                return
            _leave_out_of_hosts(copy)
    if image and init_container.reports_address_late(spec):
        init_container.prepend(spec, image, ["true"], [])


def _rename_in_hosts(spec: Json, image: str, old_suffix: str, new_suffix: str) -> None:
    """Mount a writable copy of the kubelet's /etc/hosts, with the pod's name in the consumer."""
    _mount_hosts(spec, {"emptyDir": {}})
    subdomain = f".{spec['subdomain']}"
    rule = f"s/{subdomain}{old_suffix}\t/{subdomain}{new_suffix}\t/"
    script = f'umask 0 && sed "$0" {HOSTS_PATH} >/vk/hosts'
    mount = {"name": HOSTS_VOLUME, "mountPath": "/vk"}
    init_container.prepend(spec, image, ["sh", "-c", script, rule], [mount])


def _leave_out_of_hosts(copy: Json) -> None:
    """Mount a read-only /etc/hosts without the pod's name, so that `hostname -f` asks DNS."""
    aliases = [
        [each["ip"], *(each.get("hostnames") or [])]
        for each in copy["spec"].get("hostAliases") or []
    ]
    lines = "".join("\t".join(each) + "\n" for each in aliases)
    copy["metadata"]["annotations"][HOSTS_ANNOTATION] = _LOOPBACK + lines
    source = {"fieldPath": f"metadata.annotations['{HOSTS_ANNOTATION}']"}
    _mount_hosts(copy["spec"], {"downwardAPI": {"items": [{"path": "hosts", "fieldRef": source}]}})


def _mount_hosts(spec: Json, source: Json) -> None:
    """Mount the file `hosts` of a new volume as /etc/hosts, where a container has no own."""
    spec.setdefault("volumes", []).append({"name": HOSTS_VOLUME, **source})
    for container in containers(spec):
        mounts = container.setdefault("volumeMounts", [])
        if all(mount["mountPath"] != HOSTS_PATH for mount in mounts):
            mounts.append({"name": HOSTS_VOLUME, "mountPath": HOSTS_PATH, "subPath": "hosts"})


class Names(Kind):
    """The kind that sets a copy's DNS settings. It creates no objects."""

    resources = ()
    disposable = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._network = self.view.live.options.network
        self._gateway: tuple[float, str, DnsSettings] | None = None
        self._lock = asyncio.Lock()

    async def provide(self, pod: Json, copy: Json) -> None:
        """With --network, point the copy's DNS at the gateway, and its API address at a name."""
        if not self._network:
            return
        spec = pod["spec"]
        is_new = "containers" in spec  # Otherwise an ephemeral container is being added.
        if spec.get("hostNetwork"):
            # The gateway cannot identify a pod that has its node's address, and the provider's
            # cluster DNS would answer with the provider's own Services.
            if uses_cluster_dns(spec):
                copy["spec"]["dnsPolicy"] = "Default"
        elif is_new and (
            uses_cluster_dns(spec) or (spec.get("dnsConfig") or {}).get("nameservers")
        ):
            if gateway := await self._read_gateway():
                use_gateway(pod, copy, *gateway)
            else:
                self.events.warn(pod, "NetworkNotGranted", _NO_GATEWAY)
        whole = pod if is_new else self.view.pods.get(marks.origin(copy))
        resolves = (
            whole and uses_cluster_dns(whole["spec"]) and marks.annotation(copy, DNS_ANNOTATION)
        )
        if resolves and not self.view.live.options.pod_api_server:
            point_at(spec, copy["spec"], *API_ADDRESS)

    async def _read_gateway(self) -> tuple[str, DnsSettings] | None:
        """Return the address and the settings of the gateway's DNS, or None if there is no gateway.

        Raises Held if there may be one, but vk cannot read its Service or directory yet.
        """
        async with self._lock:
            if not self._gateway or time.monotonic() > self._gateway[0]:
                provider, name = self.view.provider, self.view.peering.remote_name
                namespace = self.view.peering.remote_namespace
                try:
                    service = await provider.get(SERVICES.at(namespace, gateway_name(name)))
                    directory = await provider.get(CONFIG_MAPS.at(namespace, directory_name(name)))
                except ApiError as error:
                    if error.status not in (403, 404):
                        raise
                    if await self._has_no_gateway():
                        return None
                    raise Held(
                        "NetworkNotReady",
                        "The gateways have not linked yet, so the pod could resolve no names. "
                        f"`vk doctor {self.view.peering.name}` says why.",
                    ) from None
                settings = msgspec.convert(directory["data"], DnsSettings)
                self._gateway = time.monotonic() + FRESH, service["spec"]["clusterIP"], settings
            return self._gateway[1:]

    async def _has_no_gateway(self) -> bool:
        """Whether the agent says that its release lacks --network, as after a rollback of one."""
        peering = self.view.peering
        path = CONFIG_MAPS.at(peering.remote_namespace, status_name(peering.remote_name))
        try:
            report = report_in(await self.view.provider.find(path))
        except ApiError as error:
            if error.status != 403:
                raise
            return False
        return report is not None and report.network is False

    async def run(self) -> None:
        """Do nothing, as a copy's DNS settings cannot change."""

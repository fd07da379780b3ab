"""With --network, a copy resolves names as its pod would: it asks the provider's gateway."""

from vk.copies import marks
from vk.copies.references import containers
from vk.kube.resources import Json
from vk.peering.network import DNS_ANNOTATION, HOSTS_ANNOTATION
from vk.peering.report import DnsSettings
from vk.reflect import init_container
from vk.reflect.environment import point_at
from vk.reflect.kind import Context, Kind

MAX_NAMESERVERS = 3  # These two limits are the API's.
MAX_SEARCHES = 32
API_ADDRESS = ("kubernetes.default.svc", 443)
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


def add_api_to_hosts(copy: Json, address: str) -> None:
    """Put the API's name in the copy's /etc/hosts, for a pod that may ask no nameserver.

    On a real node, such a pod is given the API's address. Here the certificate lacks that address.
    """
    alias = {"ip": address, "hostnames": [API_ADDRESS[0]]}
    copy["spec"]["hostAliases"] = [*(copy["spec"].get("hostAliases") or []), alias]
    if HOSTS_ANNOTATION in (annotations := copy["metadata"]["annotations"]):
        annotations[HOSTS_ANNOTATION] += f"{address}\t{API_ADDRESS[0]}\n"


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
        self._gateway_dns = context.gateway_dns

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
            if gateway := await self._gateway_dns.read():
                use_gateway(pod, copy, *gateway)
            else:
                self.events.warn(pod, "NetworkNotGranted", _NO_GATEWAY)
        whole = pod if is_new else self.view.pods.get(marks.origin(copy))
        resolves = (
            whole and uses_cluster_dns(whole["spec"]) and marks.annotation(copy, DNS_ANNOTATION)
        )
        if resolves and not self.view.live.options.pod_api_server:
            point_at(spec, copy["spec"], *API_ADDRESS)

    async def run(self) -> None:
        """Do nothing, as a copy's DNS settings cannot change."""

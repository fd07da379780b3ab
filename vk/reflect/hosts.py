"""Without --network, keeps the consumer's Service names from resolving to the provider's own.

A copy asks the provider's DNS, for which `db.shop.svc.cluster.local` is the provider's own `db`.
No `dnsConfig` can take a full name away, but /etc/hosts is read first. So a copy has each such
name in `hostAliases`, with an address to which every connection fails at once.

A resolver in the provider would also cover later Services, but `vk run` has no image to run one.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from vk.copies.events import Events
from vk.copies.marks import Held
from vk.copies.view import View
from vk.copies.watches import wait_answered
from vk.kube import domain
from vk.kube.cache import Cache, Key, key_of
from vk.kube.domain import ClusterDomains
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import ENDPOINT_SLICES, NODES, Json
from vk.kube.status import finished
from vk.peering.network import SERVICE_LABEL

# The kernel refuses TCP to both, and sends no datagram to either out of the pod.
NOWHERE_IPV4, NOWHERE_IPV6 = "255.255.255.255", "ff01::ffff"
MAX_LINE = 480  # musl reads /etc/hosts in lines of at most 511 bytes, the address included.
MAX_NAME = 253  # The API refuses a longer one, and DNS has none.
MAX_BYTES = 512 * 1024  # Of names in one copy: with IPv6 too, they still fit etcd's 1.5 MiB.
MAX_BYTES_EACH = 128 * 1024  # From each other namespace, so that no tenant can block all pods.
# Every copy lists the members, so without these an Indexed Job's size would count squared.
MAX_MEMBERS_EACH = 100  # Of one headless Service: about 13 KiB.
MAX_MEMBERS = 1000  # Of all: a quarter of MAX_BYTES.
SAMPLED_NODES = 10
_HEADLESS = "service.kubernetes.io/headless"

# A Service's namespace, its name, and the host name of one of its members or "".
Host = tuple[str, str, str]


def dns_names(host: Host, domains: Collection[str], *, in_own_namespace: bool = False) -> list[str]:
    """Return the DNS names by which a pod can ask for `host`.

    `in_own_namespace` adds the shortest name, which works only in the host's namespace.
    """
    namespace, service, member = host
    short = f"{member}.{service}" if member else service
    names = [short] if in_own_namespace else []
    names += [f"{short}.{namespace}", f"{short}.{namespace}.svc"]
    names += [f"{short}.{namespace}.svc.{each}" for each in sorted(domains)]
    return [name for name in names if len(name) <= MAX_NAME]


def first_members(by_service: Mapping[Key, Collection[str]]) -> list[Host]:
    """Choose the members of headless Services to hide, within the limits on their number.

    The lowest ordinals come first. Namespaces take turns, as do their Services.
    """
    ranked: dict[str, list[tuple[int, Host]]] = defaultdict(list)
    for (namespace, service), names in by_service.items():
        first = heapq.nsmallest(MAX_MEMBERS_EACH, zip(map(len, names), names, strict=True))
        ranked[namespace] += enumerate((namespace, service, name) for _, name in first)
    turns = (turn for each in ranked.values() for turn in enumerate(sorted(each)))
    return [host for _, (_, host) in heapq.nsmallest(MAX_MEMBERS, turns)]


def choose(by_namespace: Mapping[str, list[str]], own: str) -> tuple[list[str], list[str]]:
    """Return the names to hide from a pod in `own`, and the namespaces left out as too large.

    Raises Held if the names that remain exceed MAX_BYTES.
    """
    sizes = {namespace: sum(map(len, names)) for namespace, names in by_namespace.items()}
    left_out = [each for each, size in sizes.items() if size > MAX_BYTES_EACH and each != own]
    taken = [each for each in by_namespace if each not in left_out]
    if sum(sizes[each] for each in taken) > MAX_BYTES:
        raise Held(
            "TooManyServices",
            f"The names of the consumer's Services take over {MAX_BYTES // 1024} KiB, which is "
            "too much to keep from the provider's DNS. Give the peering --network.",
        )
    return [name for each in taken for name in by_namespace[each]], left_out


def host_aliases(names: Iterable[str], own: list[Json], *, ipv6: bool) -> list[Json]:
    """Return a pod's `own` hostAliases, plus ones that give the other `names` a dead address."""
    taken = {name for alias in own for name in alias.get("hostnames") or []}
    lines: list[list[str]] = []
    space = 0
    for name in (each for each in names if each not in taken):
        if len(name) >= space:
            lines.append([])
            space = MAX_LINE
        lines[-1].append(name)
        space -= len(name) + 1
    addresses = [NOWHERE_IPV4, NOWHERE_IPV6] if ipv6 else [NOWHERE_IPV4]
    return own + [{"ip": address, "hostnames": line} for address in addresses for line in lines]


def may_ask_cluster_dns(spec: Json) -> bool:
    """Whether the pod's resolver could be the provider's cluster DNS."""
    policy = spec.get("dnsPolicy", "ClusterFirst")
    uses_nodes_resolver = policy == "Default" or (
        policy == "ClusterFirst" and spec.get("hostNetwork")
    )
    return not uses_nodes_resolver or bool((spec.get("dnsConfig") or {}).get("nameservers"))


def pod_host(pod: Json | None) -> Host | None:
    """Return the pod as a headless Service's member, or None if finished or without a subdomain."""
    if not pod or finished(pod) or not (subdomain := pod["spec"].get("subdomain")):
        return None
    namespace, name = key_of(pod)
    return namespace, subdomain, pod["spec"].get("hostname") or name


class HiddenNames:
    """Gives each new copy the hostAliases that hide the consumer's Service names.

    `services` caches the consumer's Services. Given the key of one, `has_copy` tells whether the
    provider's Service of that name is vk's copy (True), somebody else's (False), or not there
    (None).
    """

    def __init__(
        self,
        view: View,
        events: Events,
        services: Cache,
        domains: ClusterDomains,
        has_copy: Callable[[Key], bool | None],
    ) -> None:
        self._view = view
        self._events = events
        self._services = services
        self._has_copy = has_copy
        self._domains = domains, ClusterDomains(view.provider)
        self._ipv6: bool | None = None
        self._slices = Cache(view.consumer, ENDPOINT_SLICES, labels=_HEADLESS, trim=_trim_slice)
        # By Service: how many slices and pods name each member. A pod on this node is in no slice.
        self._members: dict[Key, Counter[str]] = {}
        self._named_by: dict[tuple[str, Key], list[Host]] = {}
        self._slices.listen(self._slice_changed)
        view.pods.listen(self._pod_changed)
        view.caches.append(self._slices)

    async def hide(self, pod: Json, copy: Json) -> None:
        """Add the hostAliases to the copy.

        Raises Held if there are too many names, and KubeError if the names are not known.
        """
        if not may_ask_cluster_dns(pod["spec"]):
            return
        await wait_answered([self._slices])
        if not self._services.synced.is_set() or self._services.stale:
            raise KubeError("the list of the consumer's Services is not current")
        for each in self._domains:
            await each.learn()
        own = pod["metadata"]["namespace"]
        names, left_out = choose(self._names(own), own)
        for namespace in left_out:
            message = (
                f"The namespace {namespace} has too many Services for their names to be kept from "
                "the provider's DNS. Before this pod uses one, give the peering --network."
            )
            self._events.warn(pod, "TooManyServices", message)
        spec, ipv6 = copy["spec"], await self._provider_has_ipv6()
        if aliases := host_aliases(names, spec.get("hostAliases") or [], ipv6=ipv6):
            spec["hostAliases"] = aliases

    def _names(self, own: str) -> dict[str, list[str]]:
        """Return, by namespace, the names to hide from a pod in the namespace `own`.

        These are the names that the provider's DNS would not answer correctly.
        """
        consumers, providers = (each.known for each in self._domains)
        domains = consumers or frozenset([domain.DEFAULT])
        domains &= providers or domains  # No provider's Service answers under another domain.
        mapped = self._view.peering.namespaces
        hosts = [(namespace, name, "") for namespace, name in self._services.keys()]  # noqa: SIM118
        hosts += first_members({k: v for k, v in self._members.items() if k in self._services})
        found: dict[str, list[str]] = defaultdict(list)
        for host in sorted(hosts):
            namespace = host[0]
            keeps_name = mapped.get(namespace) == namespace
            has_copy = self._has_copy(host[:2]) if keeps_name or namespace == own else None
            if not (has_copy and keeps_name):
                is_taken = namespace == own and has_copy is False
                found[namespace] += dns_names(host, domains, in_own_namespace=is_taken)
        return found

    async def _provider_has_ipv6(self) -> bool:
        """Whether the provider's nodes have IPv6, where glibc may ask DNS for that alone."""
        if self._ipv6 is None:
            try:
                listed = await self._view.provider.get(NODES.at(), {"limit": str(SAMPLED_NODES)})
            except ApiError:
                return True
            nodes = listed["items"] or []
            if not (addresses := [a for n in nodes for a in n["status"].get("addresses") or []]):
                return True
            self._ipv6 = any(":" in each["address"] for each in addresses)
        return self._ipv6

    def _slice_changed(self, old: Json | None, new: Json | None) -> None:
        """Update the host names that an EndpointSlice adds to its Service's members."""
        self._set_members(("slice", key_of(new or old or {})), new["members"] if new else [])

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        """Update the host name that a pod adds to a Service's members."""
        host = pod_host(new)
        self._set_members(("pod", key_of(new or old or {})), [host] if host else [])

    def _set_members(self, source: tuple[str, Key], hosts: list[Host]) -> None:
        """Replace the members that one slice or pod, the `source`, contributes with `hosts`."""
        for namespace, service, name in self._named_by.pop(source, ()):
            names = self._members[namespace, service]
            names[name] -= 1
            if not names[name]:
                del names[name]
            if not names:
                del self._members[namespace, service]
        for namespace, service, name in hosts:
            self._members.setdefault((namespace, service), Counter())[name] += 1
        if hosts:
            self._named_by[source] = hosts


def _trim_slice(endpoint_slice: Json) -> Json:
    meta = endpoint_slice["metadata"]
    service = meta["labels"].get(SERVICE_LABEL, "")
    names = (each.get("hostname") for each in endpoint_slice.get("endpoints") or [])
    return {
        "metadata": {key: meta[key] for key in ("namespace", "name", "resourceVersion")},
        "members": [(meta["namespace"], service, name) for name in names if name],
    }

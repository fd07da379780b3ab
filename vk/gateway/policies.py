"""The NetworkPolicies that let the consumer's gateway past the consumer's CNI.

The CNI sees the gateway in place of an offloaded pod, so it would drop what `access` has allowed.
An allowance selects the same pods as the policy that it is for, in the same direction. It therefore
isolates no pod that was open.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from vk.copies.marks import digest
from vk.gateway.background import in_thread
from vk.gateway.objects import Objects
from vk.gateway.side import Parts
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import CLUSTER_ROLE_BINDINGS, Json
from vk.peering.layout import labels_of
from vk.peering.network import gateway_name, gateway_role
from vk.policies import spec
from vk.policies.selectors import matches
from vk.policies.spec import NETWORK_POLICIES, Block, Peer, Policy, Rule
from vk.policies.translate import gateway_ports

WORKERS = 2
RESYNC_DELAY = 0.5  # Namespaces may come and go by the hundred, and each can matter to any policy.
RETRY = 10.0  # After a refusal, such as that of a quota or an admission policy.

NamespaceLabels = Mapping[str, str]


def allowances(
    namespace: str,
    policies: Iterable[Policy],
    gateway: Peer,
    offloaded: Sequence[NamespaceLabels],
    *,
    served: bool,
    waived: bool,
    blocks: Sequence[str] = (),
) -> dict[str, Json]:
    """Return the spec of each allowance that the namespace needs, by a digest of that spec.

    `offloaded` has the labels of the offloaded namespaces. `served` says that offloaded pods may
    use Services of this namespace, and `waived` that one of those ignores NetworkPolicies.
    `blocks` hold the offloaded pods' IPs, which the CNI takes for addresses outside the cluster.
    """

    def may_be_offloaded(peer: Peer) -> bool:
        if (selector := peer.namespaces(namespace)) is not None:
            return any(matches(selector, labels) for labels in offloaded)
        return bool(peer.ip_block and peer.ip_block.has_every_pod)

    found = {}
    for policy in policies:
        rules = [each for each in policy.rules if any(map(may_be_offloaded, each.peers))]
        if policy.direction == "Egress":
            # The gateway's port is not the server's, so even a rule for everybody may miss it.
            needed = waived or bool(rules) or any(r.ports and not r.peers for r in policy.rules)
            ports = gateway_ports()
        else:
            needed = served and (waived or bool(rules))
            every_port = waived or not all(each.ports for each in rules)
            ports = () if every_port else tuple(dict.fromkeys(p for r in rules for p in r.ports))
        wanted = [Rule((gateway,), ports)]
        if blocks and policy.direction == "Egress":
            wanted.append(Rule(tuple(Peer(ip_block=Block(each)) for each in blocks)))
        for rule in wanted if needed else ():
            allowance = msgspec.structs.replace(policy, rules=(rule,)).spec()
            found[digest(allowance)] = allowance
    return found


class Allowances:
    """Keeps each namespace's allowances, while this replica leads.

    `wanted(namespace)` returns what `allowances` does, and runs in a thread.
    """

    def __init__(
        self, parts: Parts, policies: Objects, wanted: Callable[[str], dict[str, Json]]
    ) -> None:
        self.leading = False
        self._parts = parts
        self._policies = policies
        self._wanted = wanted
        self._prefix = f"{gateway_name(parts.settings.peering.name)}."
        self.controller = Controller("allowances", self._reconcile, self._keys, self, WORKERS)
        policies.listen(lambda key: self.controller.add(key[:1]))

    def lead(self, leading: bool) -> None:
        """Start or stop writing."""
        was_leading, self.leading = self.leading, leading
        if leading != was_leading:
            self.controller.resync()

    def reconsider(self, namespace: str | None = None) -> None:
        """Queue a namespace that has policies, or every such namespace."""
        for key in [(namespace,)] if namespace else self._keys():
            if self._policies.any_in(key[0]):
                self.controller.add(key, RESYNC_DELAY)

    def _keys(self) -> Keys:
        return [(namespace,) for namespace in self._policies.namespaces()]

    async def _reconcile(self, key: tuple[str]) -> None:
        """Write the namespace's missing or changed allowances, and then delete the others."""
        (namespace,), api = key, self._parts.api
        (missing, unwanted), _ = await in_thread(lambda: self._differences(namespace))
        if not self.leading:
            return
        owner = await self._owner() if missing else None
        for name, wanted in missing.items():
            labels = self._parts.settings.labels
            meta = {"namespace": namespace, "name": name, "labels": labels}
            new = NETWORK_POLICIES.new(meta | {"ownerReferences": [owner]}, spec=wanted)
            try:
                await api.apply(NETWORK_POLICIES.of(new), new)
            except ApiError as error:
                if error.status not in (403, 404, 422):
                    raise
                self._warn(namespace, wanted, error)
                self.controller.add(key, RETRY)
        for each in unwanted:
            await api.delete(NETWORK_POLICIES.of(each), uid=each["metadata"]["uid"])

    def _warn(self, namespace: str, allowance: Json, error: ApiError) -> None:
        """Tell the policies that an allowance is for that the consumer has refused it."""
        message = (
            "What it allows to or from offloaded pods is dropped, because the consumer refuses the "
            f"NetworkPolicy that lets vk's gateway through: {error.message}"
        )
        for each in self._policies.in_namespace(namespace):
            is_same = each["spec"].get("podSelector") == allowance["podSelector"]
            if is_same and not each["metadata"]["name"].startswith(self._prefix):
                self._parts.warnings.warn(each, "GatewayNotAllowed", message, NETWORK_POLICIES)

    def _differences(self, namespace: str) -> tuple[dict[str, Json], list[Json]]:
        """Return the specs to write, by name, and the stored allowances to delete.

        An allowance that somebody has edited is deleted, and written again in the next pass.
        """
        missing = {self._prefix + k: v for k, v in self._wanted(namespace).items()}
        unwanted = []
        for each in self._policies.in_namespace(namespace):
            name = each["metadata"]["name"]
            if name.startswith(self._prefix):
                wanted = missing.pop(name, None)
                is_labelled = self._parts.settings.labels.items() <= labels_of(each).items()
                if not wanted or spec.parse("", wanted) != spec.parse("", each["spec"]):
                    unwanted.append(each)
                elif not is_labelled:
                    missing[name] = wanted
        return missing, unwanted

    async def _owner(self) -> Json:
        """Return a reference to the ClusterRoleBinding that lets the gateway write allowances."""
        name = f"{gateway_role(self._parts.settings.peering.name, None)}:policies"
        uid = (await self._parts.api.get(CLUSTER_ROLE_BINDINGS.named(name)))["metadata"]["uid"]
        kind = {"apiVersion": CLUSTER_ROLE_BINDINGS.api_version, "kind": CLUSTER_ROLE_BINDINGS.kind}
        return kind | {"name": name, "uid": uid}

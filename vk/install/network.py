"""The part of `vk peer` that is particular to --network: the link's keys, and its checks."""

import base64
import dataclasses
from collections.abc import Collection, Sequence

from vk.copies import marks
from vk.diagnose import network as diagnosis
from vk.diagnose.findings import Hop, Result
from vk.errors import VkError, listed
from vk.install import rollout, sweep, waiting
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.resources import ENDPOINT_SLICES, NAMESPACES, PODS, SECRETS, Json
from vk.kube.status import finished
from vk.link import generate_keys
from vk.peering import network
from vk.peering.layout import PeeringSide

LINK_WAIT = 45.0


async def check_exposed(consumer: Api, expose: Sequence[str]) -> list[str]:
    """Returns warnings."""
    names = list(dict.fromkeys(item.partition("/")[0] for item in expose))
    found = await parallel.each(lambda name: consumer.find(NAMESPACES.named(name)), names)
    absent = [name for name, each in zip(names, found, strict=True) if each is None]
    return [f"the consumer has no namespace {listed(absent)} to expose yet"] if absent else []


async def refuse_turning_off(provider: PeeringSide, namespaces: Collection[str]) -> None:
    """A pod keeps its nameserver for life. Outside `namespaces`, anyone can forge the labels."""
    pods = [
        "/".join(marks.origin(copy))
        for copy in await sweep.find(provider, PODS)
        if marks.annotation(copy, network.DNS_ANNOTATION) and not finished(copy)
        if copy["metadata"]["namespace"] in namespaces
    ]
    if pods:
        raise VkError(
            f"without --network, {listed(pods)} could resolve no names, as they ask the gateway. "
            "Give --network again, or delete those pods first."
        )


def are_a_pair(one: Json, other: Json) -> bool:
    """Whether the data of two link Secrets are complete, and each pins the other's certificate."""
    if not all(data.get(key) for data in (one, other) for key in network.KEY_FILES):
        return False
    return bool(one["tls.crt"] == other["peer.crt"] and other["tls.crt"] == one["peer.crt"])


async def store_keys(
    dialler: PeeringSide, listener: PeeringSide, kubeconfig: str, *, rotate: bool
) -> None:
    """Keep the keys that work, unless told to `rotate`. The dialler also gets `kubeconfig`."""
    sides = (dialler, listener)
    secrets = [side.secret(network.link_secret(side.name)) for side in sides]
    stored = [
        (await side.api.find(SECRETS.of(secret)) or {}).get("data") or {}
        for side, secret in zip(sides, secrets, strict=True)
    ]
    if rotate or not are_a_pair(*stored):
        stored = [
            dict(zip(network.KEY_FILES, map(_encoded, dataclasses.astuple(keys)), strict=True))
            for keys in generate_keys()
        ]
    for side, secret, data in zip(sides, secrets, stored, strict=True):
        secret["data"] = {key: data[key] for key in network.KEY_FILES}
        if side is dialler and kubeconfig:
            secret["data"]["kubeconfig"] = _encoded(kubeconfig.encode())
        await side.api.apply(SECRETS.of(secret), secret)


async def remove(side: PeeringSide) -> None:
    """Remove the link's keys, and the gateway's slices without waiting for their collection."""
    query = {"labelSelector": f"{side.selector},{network.MANAGER_LABEL}={network.GATEWAY_MANAGER}"}
    slices = await side.api.items(ENDPOINT_SLICES.at(), query)
    await parallel.each(side.api.delete, map(ENDPOINT_SLICES.of, slices))
    await side.api.delete(SECRETS.at(side.release_namespace, network.link_secret(side.name)))


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


async def wait_for_gateway(side: PeeringSide) -> None:
    await rollout.wait(side.api, side.release_namespace, network.gateway_name(side.name))


async def verify(consumer: PeeringSide) -> None:
    """Returns once a connection has crossed the link. Raises VkError with the broken hop."""
    api, name = consumer.api, consumer.name

    async def broken() -> list[Hop]:
        gateways = await diagnosis.ask_gateways(api, name, consumer.release_namespace)
        hops = await diagnosis.follow(api, name, gateways)
        # A user's own pod that cannot be reached is no fault of the install.
        return [hop for hop in hops if hop.result is Result.BROKEN and hop.name != "to-pod"]

    if hops := await waiting.until_none(broken, LINK_WAIT):
        raise VkError(f"the network does not work: {hops[0].detail}. {hops[0].remedy}")

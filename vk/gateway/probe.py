"""The connections that the gateways try for `vk doctor`."""

import asyncio
import ssl
from collections.abc import Callable, Iterable, Mapping, Sequence

from vk.gateway.directory import Target
from vk.kube.errors import explain
from vk.kube.resources import Json
from vk.link.relay import Refused
from vk.link.relay.trial import HANDSHAKE_TIMEOUT, handshake
from vk.peering.network import DNS_HIGH_PORT, DNS_PORT, GATEWAY_PORTS, METRICS_PORT, SERVICE_LABEL
from vk.peering.report import ProbeStep

TIMEOUT = 2.0

Resolve = Callable[[str, str, str], Sequence[tuple[str, int]]]


async def pod(target: str, resolve: Resolve) -> ProbeStep:
    """Connect to the offloaded pod that `target` names. A closed port counts as reached."""
    if not target:
        return ProbeStep("to-pod", None, "no Service has a ready offloaded pod behind the gateway")
    try:
        address = resolve(target, "TCP", "")[0]
    except Refused:
        return ProbeStep("to-pod", False, f"the provider's gateway has no pod for {target}")
    asked = Target.parse(target)
    what = f"port {asked.port} of an offloaded pod of {asked.namespace}/{asked.service}".rstrip("/")
    try:
        await _connect(*address)
    except ConnectionRefusedError:
        return ProbeStep("to-pod", True, f"reached {what}, but nothing listens there")
    except OSError as error:
        return ProbeStep("to-pod", False, f"the gateway cannot reach {what}: {explain(error)}")
    return ProbeStep("to-pod", True, f"connected to {what}")


def siblings(unheard: Mapping[str, str], side: str) -> list[ProbeStep]:
    """Return a failed step for each ready replica that this one cannot hear, given its address."""
    problem = f"a gateway in the {side} gets no answer on TCP port {METRICS_PORT} of the replica"
    return [ProbeStep("replicas", False, f"{problem} {n} at {ip}") for n, ip in unheard.items()]


async def blocked_ports(addresses: Iterable[str], side: str) -> list[ProbeStep]:
    """Return a failed step for each TCP port that clients need, if a sibling is silent on it.

    Siblings run on other nodes where they can, so this finds a firewall between the nodes. One port
    stands for the range of the endpoints, and a refusal shows that it is not blocked.
    """
    ports = {GATEWAY_PORTS[-1]: f"TCP ports {GATEWAY_PORTS[0]} to {GATEWAY_PORTS[-1]}"}
    ports |= {DNS_HIGH_PORT: f"TCP port {DNS_HIGH_PORT}"} if side == "provider" else {}

    async def blocked(address: str, port: int) -> ProbeStep | None:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await handshake((address, port))
        except ConnectionRefusedError:
            pass
        except OSError:
            detail = f"a gateway in the {side} gets no answer on {ports[port]} of the replica"
            return ProbeStep("ports", False, f"{detail} at {address}")
        return None

    steps = await asyncio.gather(*(blocked(each, port) for each in addresses for port in ports))
    return list(filter(None, steps))


async def names(servers: Iterable[str], domain: str) -> ProbeStep:
    """Ask each replica's DNS for kubernetes.default, as some of them are on other nodes."""
    steps = await asyncio.gather(*(_names(server, domain) for server in servers))
    if not steps:
        return ProbeStep("dns", False, "no replica of the provider's gateway is ready")
    return next((step for step in steps if not step.ok), steps[0])


async def _names(server: str, domain: str) -> ProbeStep:
    import dns.asyncquery  # Only here, as the consumer's gateway has no other use for dnspython.
    import dns.exception
    import dns.message

    if not domain:
        return ProbeStep("dns", False, "the provider holds no directory of the consumer's Services")
    name = f"kubernetes.default.svc.{domain}"
    try:
        query = dns.message.make_query(name, "AAAA" if ":" in server else "A")
        answer = await dns.asyncquery.udp(query, server, TIMEOUT, DNS_PORT)
    except (dns.exception.DNSException, OSError) as error:
        where = f"UDP port {DNS_PORT} of the replica at {server}"
        return ProbeStep("dns", False, f"no answer for {name} comes from {where}: {error}")
    if not answer.answer:
        return ProbeStep("dns", False, f"the gateway has no address for {name}")
    return ProbeStep("dns", True, f"{name} is {answer.answer[0][0]}")


async def consumer_api(stand_in: str, slices: Iterable[Json]) -> ProbeStep:
    """Make a TLS handshake with the consumer's API, through the Service named `stand_in`.

    This dials one of the Service's endpoints, because a pod that reaches itself through a ClusterIP
    loses its source address.
    """
    addresses = [
        (endpoint["addresses"][0], each["ports"][0]["port"])
        for each in slices
        if each["metadata"]["labels"].get(SERVICE_LABEL) == stand_in
        for endpoint in each.get("endpoints") or []
    ]
    if not addresses:
        return ProbeStep("to-consumer", False, "kubernetes.default has no endpoint in the provider")
    # Nothing is sent after the handshake, which only shows that bytes pass both ways.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        await _connect(*addresses[0], context)
    except OSError as error:
        host, port = addresses[0]
        detail = (
            f"a connection to kubernetes.default, by TCP port {port} of the replica at {host}, "
            f"does not get through: {explain(error)}"
        )
        return ProbeStep("to-consumer", False, detail)
    return ProbeStep("to-consumer", True, "a connection from the provider reached the API")


async def _connect(host: str, port: int, context: ssl.SSLContext | None = None) -> None:
    """Open a TCP or TLS connection and drop it at once. Raises if it cannot be opened."""
    async with asyncio.timeout(TIMEOUT):
        _, writer = await asyncio.open_connection(host, port, ssl=context)
    writer.transport.abort()

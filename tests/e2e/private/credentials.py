"""What the credentials of a private provider's peering can do, and what its link carries."""

import asyncio
import base64
import gzip
import re
import ssl
from contextlib import asynccontextmanager, closing

import pytest

from tests.e2e.peering.support import acting_as, secret_data
from tests.e2e.private.support import secret
from tests.lab import wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import resource
from tests.lab.waiting import PATIENCE
from vk.link import Links, pairing
from vk.link.relay import Relay

TOKEN = re.compile(rb"eyJ[-\w]+\.[-\w]+\.[-\w]+")


def contents(cluster, name, namespace):
    """All that a Secret holds. Helm's are unpacked."""
    data = secret_data(cluster, name, namespace)
    if name.startswith("sh.helm."):
        return gzip.decompress(base64.b64decode(data["release"]))
    return b"\n".join(data.values())


def check_credentials(edge):
    """Try each token that any Secret of the provider's release holds, against the consumer."""
    home = edge.homes["provider"]
    held = {
        name: contents(edge.provider, name, home)
        for each in edge.provider.list("secret", home)
        if (name := each["metadata"]["name"])
    }
    assert not any(key in data for data in held.values() for key in node_keys(edge))
    tokens = {
        name: found[0].decode() for name, data in held.items() if (found := TOKEN.search(data))
    }
    prefix = f"vk-{edge.name}"
    assert tokens.keys() == {f"{prefix}-join", f"{prefix}-accepted", f"{prefix}-link"}

    spent = acting_as(edge.consumer, token=tokens[f"{prefix}-join"])
    wait_for(lambda: status_of(spent, "GET", "/api") == 401, "the join token to be spent")
    check_only_opens(edge, tokens[f"{prefix}-accepted"], f"{prefix}:link")
    check_only_opens(edge, tokens[f"{prefix}-link"], f"{prefix}-gateway:link")

    # The link's key is no credential at all. The stand-in supervisor ends such a handshake.
    own = secret(edge, "provider", "accepted")
    with pytest.raises(
        (ApiError, ConnectionError), match=r"gave 40[13]|SSL|ALERT|Connection aborted"
    ):
        pem = own["certificate"] + b"\n" + own["key"]
        acting_as(edge.consumer, pem=pem).request("GET", "/api")


def node_keys(edge):
    keys = [data for data in edge.keys().values() if b"PRIVATE KEY" in data]
    assert keys
    return keys


def check_only_opens(edge, token, service):
    consumer, home = edge.consumer, edge.homes["consumer"]
    holder = acting_as(consumer, token=token)
    anybody = acting_as(consumer, token=consumer.token("default", edge.namespace))
    opening = {"apiGroups": [""], "resources": ["services/proxy"], "verbs": ["get"]}
    for namespace in (home, edge.namespace, "kube-system"):
        usual = rules_of(anybody, namespace)
        further = [rule for rule in rules_of(holder, namespace) if rule not in usual]
        assert further == [opening | {"resourceNames": [service]}] * (namespace == home)

    here, name = f"/api/v1/namespaces/{home}", f"vk-{edge.name}"
    assert status_of(holder, "POST", f"{here}/serviceaccounts/{name}-dial/token", {}) == 403
    for path in (
        "secrets",
        f"services/{name}:metrics/proxy/",
        f"services/https:{name}:kubelet/proxy/",
    ):
        assert status_of(holder, "GET", f"{here}/{path}") == 403
    # Without the link's key, the port gives nothing either.
    assert status_of(holder, "GET", f"{here}/services/{service}/proxy/metrics") == 503


def rules_of(api, namespace):
    review = {"spec": {"namespace": namespace}}
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    return api.request("POST", path, review)["status"]["resourceRules"]


def status_of(api, *request):
    try:
        api.request(*request)
    except ApiError as error:
        return error.status
    return 200


def check_no_lasting_token_can_be_made(edge):
    """vk and the agent both write Secrets and request tokens. Try each with its own token."""
    name = f"vk-{edge.name}"
    for side, account, of in (
        ("consumer", name, f"{name}-dial"),
        ("provider", f"{name}-agent", name),
    ):
        cluster, home = getattr(edge, side), edge.homes[side]
        holder = acting_as(cluster, token=cluster.token(account, home))
        lasting = resource("v1", "Secret", f"{name}-offer", home)
        lasting["type"] = "kubernetes.io/service-account-token"
        lasting["metadata"]["annotations"] = {"kubernetes.io/service-account.name": of}
        cluster.delete("secret", f"{name}-offer", home)  # The join may have left it.
        with pytest.raises(ApiError, match=r"of the type Opaque|token with a Secret"):
            holder.apply(lasting)
        path = f"/api/v1/namespaces/{home}/serviceaccounts/{of}/token"
        with pytest.raises(ApiError, match=r"ten minutes|must be bound"):
            holder.request("POST", path, {"spec": {"expirationSeconds": 3600}})


@asynccontextmanager
async def stand_in_agent(edge, resolve):
    """Yield the relay of a further agent, which has dialled vk with the real one's credential."""
    accepted = edge.provider.get("secret", f"vk-{edge.name}-accepted", edge.homes["provider"])
    joined, links = pairing.from_secret(accepted, pairing.Offer), Links("stand-in")
    links.set_keys(joined.keys)
    relay = Relay(links, lambda *_: "provider/agent", resolve)
    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as group:
        tasks = [group.create_task(relay.run())]
        tasks.append(group.create_task(links.dial(lambda: [joined.route()])))
        while not links.up:
            await asyncio.sleep(0.05)
        yield relay
        for task in tasks:
            task.cancel()


async def check_link(edge):
    """The link leads nowhere in the consumer, and vk speaks only to the provider's API server."""
    asked, handshakes = set(), asyncio.Queue()
    pair = edge.lab.stranger_ca.issue("stand-in", hosts=["10.43.0.1", "127.0.0.1"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pair.cert, pair.key)

    async def pose_as_api_server(_, writer):
        with closing(writer):
            try:
                await writer.start_tls(context)
                handshakes.put_nowait("trusted")
            except OSError as error:
                handshakes.put_nowait(getattr(error, "reason", "hung up"))

    def resolve(target, protocol, client):
        asked.add((target, protocol))
        return [server.sockets[0].getsockname()]

    server = await asyncio.start_server(pose_as_api_server, "127.0.0.1", 0)
    with closing(server):
        async with stand_in_agent(edge, resolve) as relay:
            for target in (pairing.TARGET, "default/kubernetes", f"{edge.namespace}/near"):
                port = relay.listen_on_loopback(target)
                with pytest.raises(ConnectionResetError):
                    reader, writer = await asyncio.open_connection("127.0.0.1", port)
                    with closing(writer):
                        await reader.read()
            # This uses one of vk's spare connections, and the next goes on the idlest link.
            command = "-n", edge.namespace, "exec", "far", "--", "true"
            await asyncio.to_thread(edge.consumer.try_kubectl, *command)
            assert await handshakes.get() in ("TLSV1_ALERT_UNKNOWN_CA", "hung up")
    assert asked == {(pairing.TARGET, "TCP")}

"""Gets a node its first keys, with an admin's credentials."""

import contextlib
import dataclasses
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from vk.errors import VkError
from vk.identity import authorities, csr, state
from vk.identity.folders import default_folder
from vk.identity.state import Enrolment, Repairable, State
from vk.identity.store import Folder, SecretStore, Store
from vk.install import addresses
from vk.install.addresses import ApiEndpoint
from vk.install.kubeconfigs import Kubeconfigs
from vk.kube import cluster, permissions
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.permissions import rule
from vk.kube.resources import CLUSTER_ROLE_BINDINGS, NODES, RUNTIME_CLASSES, Json
from vk.node.objects import check_ours
from vk.peering import layout
from vk.peering.names import CERTIFICATE_LIFETIME, PEERING_LABEL, node_user

WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
TRY_TIMEOUT = 5.0

# What `enrol` does as the admin.
RULES = [
    rule("create get", "certificatesigningrequests", "certificates.k8s.io"),
    rule("update", "certificatesigningrequests/approval", "certificates.k8s.io"),
    rule("approve", "signers", "certificates.k8s.io", [csr.CLIENT_SIGNER]),
]


async def run(
    name: str,
    kubeconfigs: Kubeconfigs,
    *,
    server: str | None,
    lifetime: int,
    state_dir: Path | None,
    state_secret: tuple[str, str] | None,
    drop_binding: str | None,
) -> tuple[State, str]:
    """Carry out `vk enrol`. Returns the node's keys and where they are stored. Raises VkError."""
    access = kubeconfigs.consumer()
    async with contextlib.AsyncExitStack() as stack:
        admin = await stack.enter_async_context(Api(access))
        if drop_binding:
            stack.push_async_callback(admin.delete, CLUSTER_ROLE_BINDINGS.named(drop_binding))
        await cluster.reach(admin)
        await permissions.require(admin, RULES)
        ambiguity = kubeconfigs.ambiguity()
        if ambiguity and not await admin.find(RUNTIME_CLASSES.named(name)):
            raise VkError(ambiguity)
        store: Store
        endpoint = None
        if state_secret:
            side = layout.PeeringSide(admin, name, await cluster.cluster_id(admin))
            store = SecretStore(admin, *state_secret, side.labels)
            if access.context is not None:  # In a pod, the admin's address is right for pods.
                endpoint = await _endpoint_for_pods(admin, store, name, server)
        else:
            store = Folder(state_dir or default_folder(name, access))
        keys = await enrol(admin, store, name, server=server, lifetime=lifetime, endpoint=endpoint)
        return keys, store.where


def key_store(consumer: layout.PeeringSide) -> SecretStore:
    """Return the Secret that holds the node's keys."""
    place = consumer.release_namespace, consumer.keys_secret
    return SecretStore(consumer.api, *place, consumer.labels)


async def check_store(store: Store, name: str, consumer_id: str) -> Enrolment | None:
    """Return the enrolment in `store`, if readable. Raises VkError if it is another consumer's."""
    record = None
    with contextlib.suppress(Repairable):
        record = await state.load_record(store, name)
    if record and record.consumer_id != consumer_id:
        raise VkError(
            f"{store.where} holds the keys for another consumer, at {record.server}. "
            "Check --kubeconfig and --context, or give this peering a place of its own."
        )
    return record


async def enrol(
    admin: Api,
    store: Store,
    name: str,
    *,
    server: str | None = None,
    lifetime: int = CERTIFICATE_LIFETIME,
    terms: Json | None = None,
    endpoint: ApiEndpoint | None = None,
) -> State:
    """Get the node a client certificate and save it in `store`, unless the stored one is good.

    `server` is where the daemon will reach the consumer, and is tried from here. For a daemon
    that runs elsewhere, give `endpoint` instead, which is not tried.
    """
    consumer_id = await cluster.cluster_id(admin)
    check_ours(await admin.find(NODES.named(name)))
    old = await check_store(store, name, consumer_id)
    ca = await authorities.server_ca(admin)
    access = admin.access
    used = endpoint or ApiEndpoint(server or access.server, None, access.tls_name, access.proxy_url)
    record = Enrolment(
        name,
        consumer_id,
        used.server,
        used.tls_name,
        used.proxy_url,
        terms if terms is not None else old.terms if old else {},
    )
    client = None
    with contextlib.suppress(Repairable):
        client = stored.client if (stored := await state.load(store, name)) else None
    if (
        client is None
        or client.due
        or not client.is_from_newest(await authorities.client_ca(admin))
    ):
        request = csr.Request(name, approve=True, lifetime=lifetime, labels={PEERING_LABEL: name})
        client = await csr.obtain(admin, request)
    new = State(record, ca, client)
    if endpoint is None:
        new = await _find_server(admin, new, given=server is not None)
    await state.save(store, new)
    return new


async def _endpoint_for_pods(
    admin: Api, store: Store, name: str, server: str | None
) -> ApiEndpoint | None:
    """Return where the chart's pods reach the consumer, or None if no chart runs this node.

    The admin's own address for the consumer may not work in a pod.
    """
    if not layout.release_namespace_of(await admin.find(RUNTIME_CLASSES.named(name))):
        return None
    old = await check_store(store, name, await cluster.cluster_id(admin))
    if old and not server:
        return ApiEndpoint(old.server, None, old.tls_name, old.proxy_url)
    if server:
        return await addresses.for_other_cluster(admin, server, "--server")
    return await addresses.for_own_pods(admin)


async def _find_server(admin: Api, new: State, *, given: bool) -> State:
    """Return `new` with an address that accepts the node's certificate. Raises VkError.

    A proxy that ends TLS, such as Rancher's, accepts none. The servers' own addresses are then
    tried, unless the user has `given` the address.
    """
    record, cause = new.record, "it is behind a proxy that ends TLS"
    if given or not urlsplit(record.server).path:
        if (refusal := await _refusal(new)) is None:
            return new
        cause = refusal
    if not given:
        for url in await addresses.advertised(admin):
            direct = msgspec.structs.replace(record, server=url, tls_name=None)
            if await _refusal(other := dataclasses.replace(new, record=direct)) is None:
                return other
    raise VkError(
        f"the node's certificate does not work at {record.server}: {cause}. "
        "Give --server with the address of an API server itself."
    )


async def _refusal(new: State) -> str | None:
    """Return why the server does not accept these keys as the node's, or None if it does."""
    try:
        async with Api(new.access()) as api:
            review = await api.create(WHO_AM_I, {}, timeout=TRY_TIMEOUT)
    except KubeError as error:
        return str(error)
    user = review["status"]["userInfo"]["username"]
    return None if user == node_user(new.record.name) else f"it is taken for {user}"

"""Getting a node its first keys, with an admin's credentials."""

import contextlib
import dataclasses
from urllib.parse import urlsplit

from vk import layout
from vk.errors import VkError
from vk.identity import authorities, csr, state
from vk.identity.state import Enrolment, Repairable, State
from vk.identity.store import Store
from vk.install import routes
from vk.install.grants import rule
from vk.install.routes import Route
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import ENDPOINT_SLICES, NODES, RUNTIME_CLASSES, Json
from vk.names import CERTIFICATE_LIFETIME, PEERING_LABEL, node_user
from vk.node.objects import check_ours
from vk.supervisors import discovery

WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
TRY_TIMEOUT = 5.0

# What `enrol` does as the admin.
RULES = [
    rule("create get", "certificatesigningrequests", "certificates.k8s.io"),
    rule("update", "certificatesigningrequests/approval", "certificates.k8s.io"),
    rule("approve", "signers", "certificates.k8s.io", [csr.CLIENT_SIGNER]),
]


async def check_store(store: Store, name: str, consumer_id: str) -> Enrolment | None:
    """What is enrolled in `store`, if readable. Raises VkError if it is somebody else's."""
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
    route: Route | None = None,
) -> State:
    """Leave working keys in `store`. Keys that still work are kept. Raises VkError.

    `server` is where the daemon will reach the consumer, and is tried from here. A `route`
    replaces it and is taken on trust, for a daemon that runs elsewhere.
    """
    consumer_id = await cluster.cluster_id(admin)
    check_ours(await admin.find(NODES.named(name)))
    old = await check_store(store, name, consumer_id)
    ca = await authorities.server_ca(admin)
    access = admin.access
    way = route or Route(server or access.server, None, access.tls_name, access.proxy_url)
    record = Enrolment(
        name,
        consumer_id,
        way.server,
        way.tls_name,
        way.proxy_url,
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
    if route is None:
        new = await _find_server(admin, new, given=server is not None)
    await state.save(store, new)
    return new


async def route_for_pods(
    admin: Api, store: Store, name: str, server: str | None, *, in_provider: bool
) -> Route | None:
    """The way in for a vk that the chart runs, which an admin's own address may not be."""
    marks = layout.annotations_of(await admin.find(RUNTIME_CLASSES.named(name)))
    run_on = marks.get(layout.RUN_ON_ANNOTATION)
    if run_on == "provider" and not in_provider:
        raise VkError(
            f"{name} runs in the provider, and so its keys belong there. "
            "Choose that cluster with --remote-kubeconfig or --remote-context."
        )
    if not run_on and not in_provider:
        return None
    old = await check_store(store, name, await cluster.cluster_id(admin))
    if old and not server:
        return Route(old.server, None, old.tls_name, old.proxy_url)
    if server or in_provider:
        return await routes.from_outside(admin, server, "--server")
    return await routes.inside(admin)


async def _find_server(admin: Api, new: State, *, given: bool) -> State:
    """A proxy such as Rancher's ends TLS, so a node's certificate must go round it."""
    record, cause = new.record, "it is behind a proxy that ends TLS"
    if given or not urlsplit(record.server).path:
        if (refusal := await _refusal(new)) is None:
            return new
        cause = refusal
    if not given:
        found = await admin.find(ENDPOINT_SLICES.at(discovery.NAMESPACE, discovery.NAME))
        for url in discovery.servers_in(found or {}):
            direct = dataclasses.replace(record, server=url, tls_name=None)
            if await _refusal(other := dataclasses.replace(new, record=direct)) is None:
                return other
    raise VkError(
        f"the node's certificate does not work at {record.server}: {cause}. "
        "Give --server with the address of an API server itself."
    )


async def _refusal(new: State) -> str | None:
    try:
        async with Api(new.access()) as api:
            review = await api.create(WHO_AM_I, {}, timeout=TRY_TIMEOUT)
    except KubeError as error:
        return str(error)
    user = review["status"]["userInfo"]["username"]
    return None if user == node_user(new.record.name) else f"it is taken for {user}"

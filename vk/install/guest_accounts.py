"""A guest's credentials in the provider. Each function raises VkError.

A guest has two accounts. The file holds an expiring token of the first, which may only create the
token Secret of the second, and then deletes its own binding. So no lasting token exists until the
invitation is accepted, and that Secret records who accepted it.

A deleted account's tokens cannot be brought back. So each file has a first account of its own, and
nothing is deleted until the new file is written.
"""

import functools
import time
from datetime import UTC, datetime

from vk.install import invitation, rollback, sweep
from vk.install.addresses import ApiEndpoint
from vk.install.invitation import EXPIRES_ANNOTATION, Invitation
from vk.kube.errors import ApiError
from vk.kube.resources import (
    ROLE_BINDINGS,
    SECRETS,
    SERVICE_ACCOUNTS,
    Json,
    Resource,
    seconds,
    timestamp,
)
from vk.peering import layout
from vk.peering.layout import PeeringSide, annotations_of
from vk.peering.network import link_secret

MIN_TOKEN_SECONDS = 600  # The least that the TokenRequest API grants.
_RBAC = "rbac.authorization.k8s.io"
_TOKEN_OF = "kubernetes.io/service-account.name"


def _link(provider: PeeringSide) -> list[tuple[Resource, str]]:
    """The kind and the name of each credential that the chart makes for --network."""
    name = link_secret(provider.name)
    return [(SERVICE_ACCOUNTS, name), (SECRETS, name), (SECRETS, f"{name}-token")]


async def keep_from_helm(provider: PeeringSide, *, network: bool) -> list[str]:
    """Stop Helm from deleting the credentials that the chart no longer has.

    Returns their paths, and those of the earlier files' accounts, to delete when all else is done.
    """
    api, home, first = (
        provider.api,
        provider.release_namespace,
        invitation.object_name(provider.name),
    )
    accounts = await api.items(SERVICE_ACCOUNTS.at(home), {"labelSelector": provider.selector})
    paths = [SERVICE_ACCOUNTS.of(e) for e in accounts if e["metadata"]["name"].startswith(first)]
    paths += [] if network else [kind.at(home, name) for kind, name in _link(provider)]
    for path in paths:
        if layout.HELM_NAME in annotations_of(await api.metadata(path)):
            await api.patch(
                path, {"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}}
            )
    return paths


async def issue(
    provider: PeeringSide, to: ApiEndpoint, lifetime: int, undo: list[rollback.Step], *, again: bool
) -> tuple[Invitation, bool]:
    """Make the account of a new file, and move the right to accept from the earlier file to it.

    Returns the invitation, and whether the guest has accepted one and keeps its credentials. Then
    the new file gets no right. With `again`, it may accept all the same.
    """
    api, home, name = (
        provider.api,
        provider.release_namespace,
        invitation.object_name(provider.name),
    )
    marks: Json = {"namespace": home, "labels": provider.labels}
    body = SERVICE_ACCOUNTS.new(marks | {"generateName": f"{name}-"})
    account = await api.create(SERVICE_ACCOUNTS.at(home), body)
    undo.append(functools.partial(api.delete, SERVICE_ACCOUNTS.of(account)))
    spec = {"expirationSeconds": max(lifetime, MIN_TOKEN_SECONDS)}
    answer = await api.create(SERVICE_ACCOUNTS.of(account, "token"), {"spec": spec})
    # A cluster may grant less than it is asked for.
    until = min(seconds(answer["status"]["expirationTimestamp"]), time.time() + lifetime)
    expires = timestamp(datetime.fromtimestamp(until, UTC))

    marks |= {"name": name, "annotations": {EXPIRES_ANNOTATION: expires}}
    subject = {"kind": "ServiceAccount", "namespace": home, "name": account["metadata"]["name"]}
    role = {"apiGroup": _RBAC, "kind": "Role", "name": name}
    binding = ROLE_BINDINGS.new(marks, roleRef=role, subjects=[subject])
    path, token = ROLE_BINDINGS.of(binding), SECRETS.at(home, provider.token_secret)
    # One binding serves every file, so a failure here leaves it with the earlier one.
    if earlier := await api.find(path):
        await api.replace(path, binding)
        undo.append(functools.partial(api.replace, path, rollback.as_new(ROLE_BINDINGS, earlier)))
    # This is asked once the earlier file can no longer be accepted.
    accepted = not again and await api.metadata(token) is not None
    if not earlier and not accepted:
        await api.create(ROLE_BINDINGS.at(home), binding)
        undo.append(functools.partial(api.delete, path))
    elif earlier and accepted:
        await api.delete(path)
    ca = to.ca.decode() if to.ca else None
    made = Invitation(provider.name, expires, to.server, ca, to.tls_name, answer["status"]["token"])
    return made, accepted


async def rehearse_renewal(provider: PeeringSide, *, network: bool) -> None:
    """Try the requests of `renew` as dry runs, since those cannot be undone."""
    api = provider.api
    doomed, emptied = await _renewal(provider, network=network)
    for path in doomed:
        await api.read("DELETE", path, {"dryRun": ["All"]})
    for kind, obj in emptied:
        try:
            await api.create(kind.at(provider.release_namespace), obj, params={"dryRun": "All"})
        except ApiError as error:
            if error.reason != "AlreadyExists":  # That answer comes after admission.
                raise


async def renew(provider: PeeringSide, *, network: bool) -> None:
    """Replace the guest's account and its link's, so that whoever held them keeps nothing."""
    api = provider.api
    doomed, emptied = await _renewal(provider, network=network)
    for path in doomed:
        await sweep.release_finalizers(api, path)
        await api.delete(path)
    for kind, obj in emptied:
        await api.create(kind.at(provider.release_namespace), obj)


async def _renewal(
    provider: PeeringSide, *, network: bool
) -> tuple[list[str], list[tuple[Resource, Json]]]:
    """Return the paths of the guest's credentials, and the objects to make in their place."""
    charts = [(SERVICE_ACCOUNTS, provider.deployment), *(_link(provider) if network else ())]
    doomed, emptied = [], []
    for kind, name in (*charts, (SECRETS, provider.token_secret)):
        if found := await provider.api.find(kind.at(provider.release_namespace, name)):
            doomed.append(kind.of(found))
            emptied += [(kind, _emptied(provider, kind, found))] if (kind, name) in charts else []
    return doomed, emptied


def _emptied(provider: PeeringSide, kind: Resource, obj: Json) -> Json:
    """Return an account or a Secret as the chart first made it."""
    home, marks = provider.release_namespace, annotations_of(obj)
    annotations = {layout.HELM_NAME: provider.name, layout.HELM_NAMESPACE: home}
    annotations |= {_TOKEN_OF: marks[_TOKEN_OF]} if _TOKEN_OF in marks else {}
    helms = {"app.kubernetes.io/instance": provider.name, "app.kubernetes.io/managed-by": "Helm"}
    labels = provider.labels | helms
    metadata = {"name": obj["metadata"]["name"], "labels": labels}
    fields = {key: obj[key] for key in ("type", "automountServiceAccountToken") if key in obj}
    return kind.new(metadata | {"namespace": home, "annotations": annotations}, **fields)

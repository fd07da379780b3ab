"""Keeps the Secret vk-NAME-link of both clusters. This runs in vk's leader, not in a gateway.

Each Secret has its gateway's key and certificate, and the other gateway's certificate. The dialling
gateway's also has a kubeconfig for the listening cluster, and the name of the Service to dial.
"""

import asyncio
import base64
import dataclasses
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

from vk.errors import VkError
from vk.kube import permissions, token_kubeconfig, tokens
from vk.kube.api import Api
from vk.kube.controller import Controller, WorkKey
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import ApiError, KubeError
from vk.kube.permissions import Right
from vk.kube.resources import SECRETS, Json
from vk.link import Keys, generate_keys
from vk.link.keys import Trust
from vk.link.routes import tls_name_for
from vk.peering import network, remedies
from vk.peering.conditions import Type
from vk.peering.layout import APP_LABELS
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL
from vk.peering.network import KEY_FILES, KUBECONFIG_KEY, SERVICE_KEY
from vk.peering.release import Release
from vk.peering.remote import Remote

log = logging.getLogger(__name__)

# Nothing announces that a token was revoked, and an earlier provider allows no watch of its Secret.
RECHECK = 10.0
CHANGE_DELAY = 0.5  # Limits the rate of a fight with another writer.
MAX_LIFETIME = 30 * 24 * 3600  # The chart's admission policy refuses more.

_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_WORK: WorkKey = ("", "link")

Files = dict[str, bytes]


def files_of(secret: Json | None) -> Files:
    """Return the Secret's data, decoded from base64. Empty if there is no Secret."""
    return {k: base64.b64decode(v) for k, v in ((secret or {}).get("data") or {}).items()}


def keys_in(files: Files) -> Keys:
    """Return the link's TLS keys from a Secret's decoded data. A missing file is empty."""
    return Keys(*(files.get(name, b"") for name in KEY_FILES))


def are_a_pair(one: Keys, other: Keys) -> bool:
    """True if both sides' keys are usable, and each side pins the other's certificate."""
    try:
        first, second = Trust(one), Trust(other)
    except VkError:
        return False
    return first.pair_id == second.pair_id and first.pinned != second.pinned


def is_fresh(token: str) -> bool:
    """True if the token expires, and is not yet due for renewal."""
    claims = tokens.claims(token)
    return claims is not None and time.time() < claims.renewal_due


@dataclass(frozen=True)
class _End:
    """One end of the link: a cluster, and what the peering is called there."""

    api: Api
    namespace: str
    name: str
    labels: Mapping[str, str]

    @property
    def link(self) -> str:
        """The name of the Secret, and at the listening end also of the account that dials."""
        return network.link_secret(self.name)

    @property
    def lasting_token(self) -> str:
        """The path of the Secret in which earlier charts had a token that never expires."""
        return SECRETS.at(self.namespace, network.lasting_link_token(self.name))

    async def read(self) -> Json | None:
        """Read the link's Secret from this cluster, or return None if it is absent."""
        return await self.api.find(SECRETS.at(self.namespace, self.link))

    async def store(self, stored: Json | None, files: Files) -> Json:
        """Write `files` unless the `stored` Secret has just those, and return the Secret."""
        names = (*KEY_FILES, KUBECONFIG_KEY, SERVICE_KEY)
        present = {name: content for name, content in files_of(stored).items() if name in names}
        if stored and present == files:
            return stored
        labels = {**APP_LABELS, PEERING_LABEL: self.name, **self.labels}
        data = {name: base64.b64encode(content).decode() for name, content in files.items()}
        meta = {"namespace": self.namespace, "name": self.link, "labels": labels}
        path = SECRETS.at(self.namespace, self.link)
        secret = await self.api.apply(path, SECRETS.new(meta, data=data))
        if unwanted := present.keys() - files.keys():  # An apply leaves what others have written.
            secret = await self.api.patch(path, {"data": dict.fromkeys(unwanted)})
        return secret

    async def may(self, verb: str, resource: str, name: str) -> bool:
        """Ask whether vk has a right here. A refused request would count as a fault in metrics."""
        right = Right(verb, "", resource, name)
        return not await permissions.lacking(self.api, [right], self.namespace)

    async def accepts(self, token: str) -> bool:
        """False if this cluster rejects the token, as it does once its account is deleted."""
        async with Api(dataclasses.replace(self.api.access, credentials=Credential(token))) as api:
            try:
                await api.create(_WHO_AM_I, {})
            except ApiError as error:
                return error.status != 401
        return True


class LinkKeys:
    """Gives the gateways matching keys, and the one that dials a token, which it renews.

    Keys that match are kept. If either Secret is lost or damaged, both get new keys.
    """

    leading = True  # Only the leader makes one.

    def __init__(self, release: Release, provider: Api, remote: Remote) -> None:
        self._release = release
        self._options = release.live.options  # The options that are used here need a restart.
        self._consumer = _End(release.api, release.namespace, release.name, {})
        self._provider = _End(
            provider, remote.namespace or "", remote.name, {CONSUMER_LABEL: remote.id}
        )
        ends = (self._consumer, self._provider)
        self._dialler, self._listener = (
            ends if self._options.dial_from == "consumer" else ends[::-1]
        )
        self._was_ready = self._lasting_token_is_gone = False
        self._own_secret = release.cache(SECRETS, self._consumer.link)
        self._controller = Controller("link_keys", self._reconcile, lambda: [_WORK], self, 1)
        self._controller.watch(self._own_secret, lambda *_: [_WORK], CHANGE_DELAY)

    async def run(self) -> None:
        """Keep both clusters' link Secrets, and report their condition, until cancelled."""
        self._release.conditions.waiting(
            Type.LINK_KEYS, "Checking", "vk is checking the gateways' keys"
        )
        async with asyncio.TaskGroup() as group:
            group.create_task(self._own_secret.run())
            await self._controller.run()

    async def _reconcile(self, _: WorkKey) -> None:
        """Bring both link Secrets up to date, set the condition, and queue the next check."""
        try:
            await self._converge()
        except KubeError as error:
            self._report(error)
            raise
        self._was_ready = True
        self._release.conditions.ok(Type.LINK_KEYS)
        self._controller.add(_WORK, RECHECK)

    def _report(self, error: KubeError) -> None:
        """Set the condition for a failed reconcile. Ignore an outage after a first success."""
        conditions = self._release.conditions
        message = f"vk cannot keep the gateways' keys: {str(error).rstrip('.')}"
        if isinstance(error, ApiError) and 400 <= error.status < 500:
            repair = remedies.repair(self._release.name, installed=True)
            remedy = f"{repair}. The {error.role}'s release needs this version and `network`."
            conditions.failed(Type.LINK_KEYS, "Refused", message, remedy)
        elif not self._was_ready:  # Otherwise the keys still serve, and the outage is reported.
            conditions.waiting(Type.LINK_KEYS, "Unreachable", message)

    async def _converge(self) -> None:
        """Write matching keys to both link Secrets, and a fresh token to the dialling side's."""
        listener, dialler = self._listener, self._dialler
        listening, dialling = await listener.read(), await dialler.read()
        keys = keys_in(files_of(listening)), keys_in(files_of(dialling))
        kubeconfig = files_of(dialling).get(KUBECONFIG_KEY)
        if not are_a_pair(*keys):
            log.info("giving the gateways new keys")
            keys, kubeconfig = generate_keys(), None
        for_listener, for_dialler = (
            dict(zip(KEY_FILES, dataclasses.astuple(each), strict=True)) for each in keys
        )
        listening = await listener.store(listening, for_listener)
        token = None if self._options.link_address else await self._token(kubeconfig, listening)
        if token:
            for_dialler[KUBECONFIG_KEY] = token_kubeconfig.dump(self._listeners_address(), token)
            for_dialler[SERVICE_KEY] = network.gateway_name(listener.name).encode()
        await dialler.store(dialling, for_dialler)
        if not self._lasting_token_is_gone and (not token or is_fresh(token)):
            if await listener.may("delete", "secrets", network.lasting_link_token(listener.name)):
                await listener.api.delete(listener.lasting_token)
            self._lasting_token_is_gone = True

    async def _token(self, kubeconfig: bytes | None, listening: Json) -> str:
        """Return the token in `kubeconfig` while it is fresh and works, and otherwise another.

        A new token is bound to the listening gateway's Secret, so deleting that Secret revokes it.
        """
        listener, token = self._listener, await self._token_in(kubeconfig)
        if token and is_fresh(token) and await listener.accepts(token):
            return token
        if await self._offers_only_lasting_token():
            lasting = files_of(await listener.api.find(listener.lasting_token)).get("token")
            if lasting:
                return lasting.decode()
        lifetime = min(self._options.certificate_lifetime, MAX_LIFETIME)
        secret = listener.link, listening["metadata"]["uid"]
        return await tokens.request(
            listener.api, listener.namespace, listener.link, *secret, lifetime
        )

    async def _token_in(self, kubeconfig: bytes | None) -> str | None:
        try:
            access = token_kubeconfig.parse(self._listener.api.role, kubeconfig or b"")
            await access.present()  # Raises for a token that cannot be sent.
        except VkError:
            return None
        return (await access.credentials.get()).token

    async def _offers_only_lasting_token(self) -> bool:
        """True if the listener is a provider whose chart is from before tokens could be renewed."""
        listener = self._listener
        return listener is self._provider and not await listener.may(
            "create", "serviceaccounts/token", listener.link
        )

    def _listeners_address(self) -> ClusterAccess:
        """Return how the dialling gateway reaches the listening gateway's cluster."""
        access = dataclasses.replace(self._listener.api.access, namespace=self._listener.namespace)
        if self._listener is self._consumer:
            server = self._options.server or access.server
            access = dataclasses.replace(
                access, server=server, tls_name=tls_name_for(server, access)
            )
        return access

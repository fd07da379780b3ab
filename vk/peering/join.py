"""The join: how vk gets its credential for the provider. The names and keys here are stored.

1. The provider's Secret `vk-NAME-join` holds a token that is bound to it. Its data is copied to the
   consumer.
2. With that token, vk creates the provider's Secret `vk-NAME-accepted`. Only one creation can
   succeed, and only its answer tells the Secret's UID.
3. vk requests a token of the account `vk-NAME` that is bound to that Secret. The chart's policy
   demands the UID, so nobody else can. vk stores the token, and renews it the same way.
4. vk deletes the provider's join Secret, which ends every copy of its token.

If the answer to step 2 is lost, vk asks the agent to undo that step by creating `vk-NAME-retry`.
"""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vk.errors import VkError
from vk.kube import cluster, token_kubeconfig, tokens
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.dial import check_proxy, check_url
from vk.kube.errors import ApiError
from vk.kube.resources import SECRETS, Json
from vk.kube.tls import check_name
from vk.peering.layout import PeeringSide, join_name
from vk.peering.names import check_label
from vk.peering.remote import Remote

LIFETIME = 3 * 24 * 3600  # Of a join token: a copy made on a Friday still works on Monday.
# On the Secret that records the acceptance: the consumer's UID, and its name for the peering.
ACCEPTED_BY, ACCEPTED_AS = "vk/accepted-by", "vk/accepted-as"
# On a join Secret whose token `vk invite` has put in a file. The agent does not renew that one.
EXPIRES_ANNOTATION = "vk/expires"
# On the Node, as NAME/ID: the labels that the copies of its pods have in the provider.
KNOWN_AS_ANNOTATION = "vk/known-as"

_LABEL_VALUE = re.compile(r"[A-Za-z0-9][-\w.]{0,62}", re.ASCII)
_TOKEN = re.compile(r"[-\w.]+", re.ASCII)


def accepted_name(name: str) -> str:
    """Return the name of the Secret that records that the join was accepted."""
    return f"vk-{name}-accepted"


def retry_name(name: str) -> str:
    return f"vk-{name}-retry"


def lasting_token_name(name: str) -> str:
    """Return the name of the provider's Secret that held vk's token before tokens expired."""
    return f"vk-{name}-token"


def credential_name(name: str) -> str:
    """Return the name of the consumer's Secret in which vk keeps its credential."""
    return f"vk-{name}-provider"


@dataclass(frozen=True, kw_only=True)
class Join:
    """The data of a join Secret. An optional field that is not given is empty."""

    name: str  # The peering's name in the provider.
    id: str  # The consumer's id in the provider.
    namespace: str  # That of the provider's release.
    provider: str  # The UID of the provider's kube-system.
    token: str = field(repr=False)
    server: str = ""  # If empty, the consumer's release must have `remoteServer`.
    ca: str = field(default="", repr=False)  # If empty, the system's roots are trusted.
    tls_name: str = ""
    proxy_url: str = field(default="", repr=False)

    def access(self) -> ClusterAccess:
        return ClusterAccess(
            "provider",
            self.server,
            Credential(self.token),
            ca=self.ca.encode() or None,
            tls_name=self.tls_name or None,
            proxy_url=self.proxy_url or None,
            namespace=self.namespace,
        )

    def data(self) -> Json:
        """Return the Secret's `data`, without the empty fields."""
        return encode({key: getattr(self, name) for name, key in _KEYS.items()})


_REQUIRED = ("name", "id", "namespace", "provider", "token")
_KEYS = {name: name for name in (*_REQUIRED, "server")} | {
    "ca": "ca.crt",
    "tls_name": "tls-server-name",
    "proxy_url": "proxy-url",
}


def encode(fields: Mapping[str, str]) -> Json:
    """Return a Secret's `data` with those of these fields that are not empty."""
    return {key: base64.b64encode(text.encode()).decode() for key, text in fields.items() if text}


def text_of(secret: Json, key: str) -> str:
    """Return a Secret's value, without the line ends and the BOM that copying may have added."""
    data = base64.b64decode((secret.get("data") or {}).get(key) or "")
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n").strip()


def read_join(secret: Json) -> Join:
    """Parse a join Secret. Raises VkError with a clause that says what is wrong with it."""
    fields = {name: text_of(secret, key) for name, key in _KEYS.items()}
    if missing := [name for name in _REQUIRED if not fields[name]]:
        raise VkError(f"it has no key {missing[0]}")
    join = Join(**fields)
    claims = tokens.claims(join.token)
    if not claims or not claims.secret_uid or not _TOKEN.fullmatch(join.token):
        raise VkError("its token is damaged")
    if (claims.namespace, claims.account) != (join.namespace, join_name(join.name)):
        raise VkError("its token does not belong with its name and namespace")
    _check_names(join.name, join.id, join.namespace)
    return replace(
        join,
        server=join.server and check_url(join.server, "its server"),
        tls_name=join.tls_name and check_name(join.tls_name, "its tls-server-name"),
        proxy_url=join.proxy_url and check_proxy(join.proxy_url, "its proxy-url"),
    )


def _check_names(name: str, consumer_id: str, namespace: str) -> None:
    """Raise VkError unless the names are safe in a label selector and a suggested command."""
    check_label(name, "peering name")
    check_label(namespace, "namespace")
    if not _LABEL_VALUE.fullmatch(consumer_id):
        raise VkError("its id is not a label's value")


async def issue(
    provider: PeeringSide, join: Join, seconds: int, annotations: Json | None = None
) -> Join:
    """Put `join` with a new token in the provider's join Secret, which is made if it is missing.

    Returns what was stored. Earlier tokens of that Secret go on working until they expire.
    """
    api, name = provider.api, join_name(provider.name)
    path = SECRETS.at(provider.release_namespace, name)
    uid = (await api.apply(path, provider.secret(name)))["metadata"]["uid"]
    token = await tokens.request(api, provider.release_namespace, name, name, uid, seconds)
    issued = replace(join, token=token)
    data = dict.fromkeys(_KEYS.values()) | issued.data()
    await api.patch(
        path, {"metadata": {"uid": uid, "annotations": annotations or {}}, "data": data}
    )
    return issued


async def spend(api: Api, join: Join, *, dry_run: bool = False) -> bool:
    """Delete the provider's join Secret with its own token. Returns False if it is gone already.

    A dry run tells at once whether the join can be used. The token alone would not, as an API
    server trusts one for 10 s after it has last checked it.
    """
    claims = tokens.claims(join.token)
    options: Json = {"preconditions": {"uid": claims and claims.secret_uid}}
    path = SECRETS.at(join.namespace, join_name(join.name))
    try:
        body = options | ({"dryRun": ["All"]} if dry_run else {})
        await api.read("DELETE", path, body, timeout=cluster.REACH_TIMEOUT)
    except ApiError as error:
        if error.status in (401, 409) or error.reason == "NotFound":
            return False
        raise
    return True


def token_of(remote: Remote) -> str:
    """Return the token of a stored credential, or "" if it has none."""
    credential = remote.access.credentials
    return credential.token or "" if isinstance(credential, Credential) else ""


def issued_at(token: str) -> float:
    """Return when the provider issued the token, or 0 for a lasting one."""
    claims = tokens.claims(token)
    return claims.issued if claims else 0.0


def read_credential(secret: Json | None, name: str, consumer_id: str) -> Remote | None:
    """Parse the Secret in which vk keeps its credential. Returns None if it is missing or damaged.

    `name` and `consumer_id` stand in for the provider's, which an earlier vk did not store.
    """
    if secret is None:
        return None
    try:
        access = token_kubeconfig.parse("provider", text_of(secret, "kubeconfig").encode())
        remote = Remote(
            access, text_of(secret, "name") or name, text_of(secret, "id") or consumer_id, None
        )
        claims = tokens.claims(token_of(remote))
        access.namespace = claims.namespace if claims else access.namespace
        _check_names(remote.name, remote.id, access.namespace)
    except VkError:
        return None
    return replace(remote, namespace=access.namespace)


async def store_credential(consumer: PeeringSide, remote: Remote) -> None:
    """Write the Secret in which vk keeps its credential."""
    kubeconfig = token_kubeconfig.dump(remote.access, token_of(remote)).decode()
    secret = consumer.secret(credential_name(consumer.name))
    secret["data"] = encode({"kubeconfig": kubeconfig, "name": remote.name, "id": remote.id})
    await consumer.api.apply(SECRETS.of(secret), secret)

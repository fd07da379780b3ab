"""ServiceAccount tokens that expire, and that stop working when a Secret is deleted."""

import base64
import json
from dataclasses import dataclass

from vk.kube.api import Api
from vk.kube.resources import SERVICE_ACCOUNTS, Json

MIN_SECONDS = 600  # The least that the TokenRequest API grants.
# The part of its life after which a token is renewed. The rest is the outage that it outlasts.
RENEW_AFTER = 0.1


@dataclass(frozen=True)
class Claims:
    """What a token says about itself. Nothing here has checked its signature."""

    namespace: str
    account: str
    account_uid: str | None
    secret_uid: str | None  # Of the Secret that the token is bound to.
    issued: float  # 0 for the lasting token of a ServiceAccount's Secret.
    expires: float  # Likewise.

    @property
    def renewal_due(self) -> float:
        """The Unix time at which the token should be renewed."""
        return self.issued + (self.expires - self.issued) * RENEW_AFTER


def claims(token: str | None) -> Claims | None:
    """Decode a ServiceAccount's token. Returns None for any other text."""
    try:
        _, payload, _ = (token or "").split(".")
        fields = json.loads(base64.urlsafe_b64decode(payload + "=="))
        _, _, namespace, account = fields["sub"].split(":")
        bound = fields.get("kubernetes.io", {})
        uids = (bound.get(kind, {}).get("uid") for kind in ("serviceaccount", "secret"))
        account_uid, secret_uid = uids
        times = (float(fields.get(name, 0)) for name in ("iat", "exp"))
        return Claims(namespace, account, account_uid, secret_uid, *times)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return None


async def request(
    api: Api, namespace: str, account: str, secret_name: str, secret_uid: str, seconds: int
) -> str:
    """Return a new token of `account` that is bound to a Secret. The cluster may shorten it."""
    bound = {"apiVersion": "v1", "kind": "Secret", "name": secret_name, "uid": secret_uid}
    return await _create(api, namespace, account, seconds, {"boundObjectRef": bound})


async def request_unbound(api: Api, namespace: str, account: str, seconds: int) -> str:
    """Return a new token that works until it expires or `account` is deleted."""
    return await _create(api, namespace, account, seconds, {})


async def _create(api: Api, namespace: str, account: str, seconds: int, spec: Json) -> str:
    """Request a token for the ServiceAccount, for at least MIN_SECONDS, and return the token."""
    body = {"spec": {"expirationSeconds": max(seconds, MIN_SECONDS), **spec}}
    answer = await api.create(SERVICE_ACCOUNTS.at(namespace, account, "token"), body)
    return str(answer["status"]["token"])

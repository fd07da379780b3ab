"""Authenticates and authorizes the kubelet API's callers, by asking the consumer."""

import asyncio
import hashlib
import json
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from vk.kube.api import Api
from vk.kube.resources import ACCESS_REVIEWS, TOKEN_REVIEWS, Json, Resource
from vk.kubelet.routes import Refusal, Right

ALLOW_SECONDS = 30.0  # An approval is cached, so a revoked right lasts up to this long.
DENY_SECONDS = 2.0
MAX_CACHED = 1024
# TokenReviews and SubjectAccessReviews each have this limit, so that a flood of bad tokens cannot
# delay the API server's own requests.
PARALLEL_REVIEWS = 4
REVIEW_TIMEOUT = 10.0


@dataclass(frozen=True)
class User:
    name: str
    groups: list[str]
    uid: str = ""
    extra: Json = field(default_factory=dict)


class _Reviews:
    """Sends one kind of review to the consumer, a few at a time, and caches the results."""

    def __init__(self, ask: Callable[[Json], Awaitable[Json]], verdict_field: str) -> None:
        self._ask = ask
        self._verdict_field = verdict_field
        self._answers: dict[bytes, tuple[float, Json]] = {}
        self._slots = asyncio.Semaphore(PARALLEL_REVIEWS)

    async def get(self, spec: Json) -> Json:
        """Return the status of the review of `spec`, from the cache or else from the consumer."""
        key = hashlib.sha256(json.dumps(spec).encode()).digest()  # Keeps no token in memory.
        if (status := self._cached(key)) is not None:
            return status
        async with self._slots:
            if (status := self._cached(key)) is not None:
                return status
            answer: Json = (await self._ask(spec)).get("status") or {}
        self._answers.pop(key, None)
        if len(self._answers) >= MAX_CACHED:
            del self._answers[next(iter(self._answers))]
        keep = ALLOW_SECONDS if answer.get(self._verdict_field) else DENY_SECONDS
        self._answers[key] = time.monotonic() + keep, answer
        return answer

    def _cached(self, key: bytes) -> Json | None:
        until, status = self._answers.get(key, (0.0, None))
        return status if time.monotonic() < until else None


class DelegatedAuth:
    """Has the consumer authenticate and authorize callers, as a kubelet does.

    Both methods raise Refusal, or KubeError when the consumer cannot be asked.
    """

    def __init__(self, consumer: Api, node: str) -> None:
        def reviews(resource: Resource, verdict_field: str) -> _Reviews:
            return _Reviews(
                lambda spec: consumer.create(
                    resource.at(), resource.new({}, spec=spec), timeout=REVIEW_TIMEOUT
                ),
                verdict_field,
            )

        self._node = node
        self._tokens = reviews(TOKEN_REVIEWS, "authenticated")
        self._rights = reviews(ACCESS_REVIEWS, "allowed")

    async def authenticate(self, certificate: dict[str, Any] | None, header: bytes) -> User:
        """Identify the caller by its client certificate, or else by its bearer token.

        TLS has already verified `certificate`. `header` is the value of Authorization.
        """
        if certificate and (user := _user_of(certificate)):
            return user
        scheme, _, token = header.decode("latin-1").partition(" ")
        if scheme.lower() == "bearer" and token.strip():
            status = await self._tokens.get({"token": token.strip()})
            if status.get("authenticated"):
                found = status["user"]
                groups, extra = found.get("groups") or [], found.get("extra") or {}
                return User(found["username"], groups, found.get("uid", ""), extra)
        raise Refusal(401, "Unauthorized")

    async def authorize(self, user: User, right: Right) -> None:
        """Raise a 403 unless the consumer allows the user one of the right's node subresources."""
        who = {"user": user.name, "groups": user.groups, "uid": user.uid, "extra": user.extra}
        what = {"version": "v1", "resource": "nodes", "name": self._node, "verb": right.verb}
        for subresource in right.subresources:
            spec = {**who, "resourceAttributes": {**what, "subresource": subresource}}
            if (await self._rights.get(spec)).get("allowed"):
                return
        raise Refusal(
            403,
            f"Forbidden (user={user.name}, verb={right.verb}, resource=nodes, "
            f"subresource={right.subresources[-1]})",
        )


def _user_of(certificate: dict[str, Any]) -> User | None:
    """Return the user that a client certificate names, or None if it is expired or nameless."""
    subject = [pair for part in certificate["subject"] for pair in part]
    names = [value for key, value in subject if key == "commonName"]
    # TLS checked the dates at the handshake, but a connection can outlive them.
    if not names or ssl.cert_time_to_seconds(certificate["notAfter"]) < time.time():
        return None
    groups = [value for key, value in subject if key == "organizationName"]
    return User(names[-1], [*groups, "system:authenticated"])

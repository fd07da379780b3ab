"""Where a cluster is, and how to authenticate to it."""

import asyncio
import re
import ssl
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Protocol

from vk.errors import PeeringRole, VkError
from vk.inputs import files
from vk.kube import plugin, tls
from vk.kube.errors import KubeError
from vk.kube.resources import Json

TOKEN_FILE_TTL = 10.0  # A kubelet rotates a projected token minutes before it expires.
PLUGIN_MARGIN = timedelta(seconds=10)  # A request must not outlive its credentials.
PLUGIN_RETRY = 2.0  # Until then, requests share a failure and do not run the plugin again.
MAX_TOKEN = 128 << 10  # One that lists hundreds of groups has some 16 KiB.
_HEADER_SAFE = re.compile(r"[\x21-\x7e]+")


@dataclass(frozen=True)
class Credential:
    """A bearer token, a certificate with its key, both or neither."""

    token: str | None = field(default=None, repr=False)
    pem: bytes | None = field(default=None, repr=False)

    async def get(self) -> "Credential":
        """Return this credential itself, as a fixed credential is its own source."""
        return self

    def rejected(self) -> None:
        """A fixed credential cannot be refreshed."""


class CredentialSource(Protocol):
    async def get(self) -> Credential:
        """Return the credential for a request made now. Raises KubeError if none can be had."""

    def rejected(self) -> None:
        """Note that the server answered 401, so that the next `get` fetches a fresh credential."""


class TokenFile:
    """A token that is read from a file again every few seconds, as another program rotates it."""

    def __init__(self, path: Path, pem: bytes | None = None) -> None:
        self._path = path
        self._credential = Credential(pem=pem)
        self._stale_at = 0.0

    async def get(self) -> Credential:
        """Return the token, reading the file again if TOKEN_FILE_TTL has passed."""
        if time.monotonic() >= self._stale_at:
            try:
                token = files.read_text(self._path, "token file", MAX_TOKEN, wait=False)
            except VkError as error:
                raise KubeError(str(error)) from None
            self._credential = Credential(token.strip(), self._credential.pem)
            self._stale_at = time.monotonic() + TOKEN_FILE_TTL
        return self._credential

    def rejected(self) -> None:
        """After a 401, have the next `get` read the file again."""
        self._stale_at = 0.0


class ExecPlugin:
    """Credentials from a kubeconfig's `exec` command, kept until they expire.

    Concurrent callers share one run of the command, which goes on even if they are cancelled.
    """

    def __init__(self, config: Json, cluster: Json) -> None:
        self._config = config
        self._cluster = cluster
        self._credential: Credential | None = None
        self._expires: datetime | None = None
        # The latest run of the plugin. Its result is a credential or an error message.
        self._run: asyncio.Task[Credential | str] | None = None
        self._retry_at = 0.0

    async def get(self) -> Credential:
        """Return the cached credential, or run the plugin for a new one. Raises KubeError."""
        expired = self._expires and datetime.now(UTC) + PLUGIN_MARGIN > self._expires
        if self._credential and not expired:
            return self._credential
        if self._run is None or (self._run.done() and time.monotonic() >= self._retry_at):
            # Only the first run may prompt: later, nobody watches the terminal of `vk run`.
            self._run = asyncio.create_task(self._refresh(may_prompt=self._run is None))
        outcome = await asyncio.shield(self._run)
        if isinstance(outcome, str):
            raise KubeError(outcome)
        return outcome

    def rejected(self) -> None:
        """After a 401, drop the cached credential so that the plugin runs again."""
        self._credential = None

    async def _refresh(self, *, may_prompt: bool) -> Credential | str:
        """Run the plugin, and return the new credential, or a message if the plugin failed."""
        try:
            status = await plugin.run(self._config, self._cluster, may_prompt=may_prompt)
            self._credential, self._expires = _from_status(status)
        except plugin.PluginFailed as error:
            self._retry_at = time.monotonic() + PLUGIN_RETRY
            hint = self._config.get("installHint") or "Check that kubectl works with this context."
            return f"the credential plugin {self._config.get('command')!r} failed: {error}. {hint}"
        return self._credential


def _from_status(status: Json) -> tuple[Credential, datetime | None]:
    """Return the credential and its expiry from an ExecCredential's status. Raises PluginFailed."""
    names = ("token", "clientCertificateData", "clientKeyData")
    token, certificate, key = (str(status.get(name) or "") for name in names)
    if not token and not (certificate and key):
        raise plugin.PluginFailed("it gave neither a token nor a certificate with its key")
    pem = f"{certificate}\n{key}".strip().encode(errors="replace")
    try:
        expires = status.get("expirationTimestamp")
        moment = datetime.fromisoformat(expires).astimezone(UTC) if expires else None
    except (ValueError, TypeError, OverflowError):
        raise plugin.PluginFailed("its expirationTimestamp is not a time") from None
    return Credential(token or None, pem or None), moment


@dataclass
class ClusterAccess:
    """A cluster's address, CA and credentials. The last two may be replaced while in use."""

    role: PeeringRole
    server: str  # With a path prefix, if any, and no trailing slash.
    credentials: CredentialSource
    ca: bytes | None = field(default=None, repr=False)
    tls_name: str | None = None
    insecure: bool = False
    proxy_url: str | None = field(default=None, repr=False)
    namespace: str = "default"
    context: str | None = None  # None for a pod's own service account.
    headers: tuple[tuple[str, str], ...] = ()
    _contexts: dict[str | None, tuple[object, ssl.SSLContext]] = field(
        default_factory=dict, init=False, repr=False
    )

    async def present(
        self, tls_name: str | None = None
    ) -> tuple[ssl.SSLContext, list[tuple[str, str]]]:
        """Return the TLS context and the headers that authenticate a request made now.

        Raises KubeError if the credentials cannot be fetched or used.
        """
        credential = await self.credentials.get()
        headers = list(self.headers)
        if credential.token:
            if len(credential.token) > MAX_TOKEN:
                raise KubeError(
                    f"the {self.role}'s token is over {files.in_units(MAX_TOKEN)}. Copy it again."
                )
            if not _HEADER_SAFE.fullmatch(credential.token):
                raise KubeError(
                    f"the {self.role}'s token holds a space or a line break. Copy it again."
                )
            headers.append(("Authorization", f"Bearer {credential.token}"))
        return self._context(credential.pem, tls_name or self.tls_name), headers

    def _context(self, pem: bytes | None, name: str | None) -> ssl.SSLContext:
        """Return the TLS context for the server name, rebuilt if the CA or `pem` has changed."""
        inputs, context = self._contexts.get(name, (None, None))
        if context is None or inputs != (self.ca, pem):
            try:
                context = tls.client_context(self.ca, pem, name, insecure=self.insecure)
            except (ssl.SSLError, ValueError):
                raise KubeError(
                    f"the {self.role}'s CA, client certificate or key is not usable PEM, or the "
                    "key does not match the certificate. Get a fresh kubeconfig."
                ) from None
            self._contexts[name] = ((self.ca, pem), context)
        return context

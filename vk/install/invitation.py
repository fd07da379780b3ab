"""The file that `vk invite` writes, and the terms that its guest reads. Both are stored."""

from pathlib import Path

import msgspec

from vk.install import handout
from vk.install.handout import Token
from vk.kube.dial import check_url
from vk.kube.tls import check_name
from vk.peering.names import check_guest

KIND = handout.Kind("VkInvitation", "invitation", (1, 2), "`vk invite`", "the provider's admin")


def object_name(guest: str) -> str:
    """Return the name of the ConfigMap with the terms, and of the account of `status_token`."""
    return f"vk-{guest}-invitation"


class Terms(msgspec.Struct, frozen=True):
    """What the provider allows, from that ConfigMap. A later `vk invite` can change it."""

    namespaces: dict[str, str]
    network: bool
    volumes: bool


class Invitation(msgspec.Struct, frozen=True, rename="camel"):
    guest: str
    expires: str
    server: str
    ca: str | None  # In PEM.
    tls_name: str | None
    token: Token  # That of the join Secret.
    # This has no rights, and works until the file is replaced or revoked. So it tells those from a
    # file that has been used. Format 1 has none, and its provider has no agent.
    status_token: Token | None = None

    def __repr__(self) -> str:
        """Leave out the tokens, which must not reach a log."""
        return f"<Invitation for {self.guest} to {self.server}>"


def read(path: Path) -> Invitation:
    """Return the invitation in a file. Raises VkError, which never shows its token."""
    found = handout.read(KIND, path, Invitation)
    check_guest(found.guest)
    check_url(found.server, f"the server in {path}")
    if found.tls_name:
        check_name(found.tls_name, f"the TLS name in {path}")
    return found

"""The file that `vk invite` writes, and the names that both of its ends agree on.

The file's fields and the names are stored, so none of them may change.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vk.errors import VkError
from vk.kube.credentials import read_text
from vk.kube.dial import check_url
from vk.kube.resources import Json, seconds
from vk.kube.tls import check_name
from vk.names import check_guest
from vk.typed_json import from_json, to_json

KIND, FORMAT = "VkInvitation", 1
MAX_BYTES = 1 << 20
EXPIRES_ANNOTATION = "vk/expires"  # On the binding that lets the invitation be accepted.
# On the guest's token Secret: the consumer's UID, and its name for the peering.
ACCEPTED_BY, ACCEPTED_AS = "vk/accepted-by", "vk/accepted-as"


def object_name(guest: str) -> str:
    """Of the ConfigMap with the terms, and of the account that accepts and its grant."""
    return f"vk-{guest}-invitation"


@dataclass(frozen=True)
class Terms:
    """What the provider allows, from that ConfigMap. A later `vk invite` can change it."""

    namespaces: dict[str, str]
    network: bool
    volumes: bool


@dataclass(frozen=True)
class Invitation:
    guest: str
    expires: str
    server: str
    ca: str | None = field(repr=False)  # In PEM.
    tls_name: str | None
    token: str = field(repr=False)  # It can only accept, and only once.


def _checksum(fields: Json) -> str:
    """Tells a damaged token from a revoked one. It proves nothing about the author."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def to_text(invitation: Invitation) -> str:
    fields = {"kind": KIND, "format": FORMAT, **to_json(invitation)}
    return json.dumps(fields | {"checksum": _checksum(fields)}, indent=2) + "\n"


def read(path: Path) -> Invitation:
    """Raises VkError."""
    again = "Copy it again, or ask the provider's admin for a new one."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise VkError(f"{path} is over 1 MiB, so it is no invitation. Check --invitation.")
        fields = json.loads(read_text(path))
        if not isinstance(fields, dict) or fields.get("kind") != KIND:
            raise VkError(f"{path} is not an invitation. Give the file that `vk invite` wrote.")
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("the checksum differs")
        if fields["format"] != FORMAT:
            raise VkError(f"the invitation {path} is from a newer vk. Upgrade this one.")
        found = from_json(Invitation, fields)
        seconds(found.expires)
    except OSError as error:
        raise VkError(f"cannot read {path}: {error.strerror}. Check --invitation.") from None
    except (ValueError, TypeError, LookupError, RecursionError):
        raise VkError(f"the invitation {path} is damaged, or is no invitation. {again}") from None
    check_guest(found.guest)
    check_url(found.server, f"the server in {path}")
    if found.tls_name:
        check_name(found.tls_name, f"the TLS name in {path}")
    return found


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Callable[[Invitation], None]]:
    """Fails at once if `path` cannot be written. Only its owner can read it. Raises VkError."""

    def write(invitation: Invitation) -> None:
        with _as_error(path):
            Path(temporary).write_text(to_text(invitation))
            os.replace(temporary, path)

    with _as_error(path):
        if path.exists() and not (path.is_file() and _may_replace(path)):
            raise VkError(f"{path} exists, and is not an invitation. Give another --output.")
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".vk-")
    os.close(descriptor)
    try:
        yield write
    finally:
        Path(temporary).unlink(missing_ok=True)


def _may_replace(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(100)
    return not start or KIND.encode() in start


@contextlib.contextmanager
def _as_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VkError(f"cannot write {path}: {error.strerror}. Give another --output.") from None

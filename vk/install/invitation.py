"""The file that `vk invite` writes, and the names that both of its ends agree on.

The file's fields and the names are stored, so none of them may change.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from vk.errors import VkError
from vk.inputs import files
from vk.kube.dial import check_url
from vk.kube.resources import Json, seconds
from vk.kube.tls import check_name
from vk.peering.names import check_guest

KIND, FORMAT = "VkInvitation", 1
MAX_BYTES = 1 << 20  # A file has 3 kB, and a long bundle of CAs 250 kB.
MAX_TOKEN = 16384  # Characters. A token has about 1,000, and no server takes a longer header.
EXPIRES_ANNOTATION = "vk/expires"  # On the binding that lets the invitation be accepted.
# On the guest's token Secret: the consumer's UID, and its name for the peering.
ACCEPTED_BY, ACCEPTED_AS = "vk/accepted-by", "vk/accepted-as"


def object_name(guest: str) -> str:
    """Of the ConfigMap with the terms, and of the grant to accept. Its accounts start with it."""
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
    token: str  # It can only accept, and only once.

    def __repr__(self) -> str:
        """Leave out the token, which must not reach a log."""
        return f"<Invitation for {self.guest} to {self.server}>"


def _checksum(fields: Json) -> str:
    """Tells a damaged token from a revoked one. It proves nothing about the author."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def to_text(invitation: Invitation) -> str:
    fields = {"kind": KIND, "format": FORMAT, **msgspec.to_builtins(invitation)}
    return json.dumps(fields | {"checksum": _checksum(fields)}, indent=2) + "\n"


def read(path: Path) -> Invitation:
    """Return the invitation in a file. Raises VkError, which never shows its token."""
    again = "Copy it again, or ask the provider's admin for a new one."
    try:
        fields = json.loads(files.read_text(path, "invitation", MAX_BYTES))
        if not isinstance(fields, dict) or fields.get("kind") != KIND:
            raise VkError(f"{path} is not an invitation. Give the file that `vk invite` wrote.")
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("the checksum differs")
        if fields["format"] != FORMAT:
            raise VkError(f"the invitation {path} is from a newer vk. Upgrade this one.")
        found = msgspec.convert(fields, Invitation)
        seconds(found.expires)
        if not re.fullmatch(rf"[!-~]{{1,{MAX_TOKEN}}}", found.token):
            raise ValueError("the token cannot go in a header")
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError):
        raise VkError(f"the invitation {path} is damaged, or is no invitation. {again}") from None
    check_guest(found.guest)
    check_url(found.server, f"the server in {path}")
    if found.tls_name:
        check_name(found.tls_name, f"the TLS name in {path}")
    return found


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Callable[[Invitation], None]]:
    """Yield a function that writes the file, which only its owner can read. Raises VkError.

    It fails at once if `path` cannot be written. If the block fails, the earlier file is put back.
    """
    written = False

    def write(invitation: Invitation) -> None:
        nonlocal written
        with _as_error(path):
            _replace(path, to_text(invitation).encode())
        written = True

    with _as_error(path):
        earlier = _earlier(path)
        tempfile.TemporaryFile(dir=path.parent).close()
    try:
        yield write
    except BaseException:
        with contextlib.suppress(OSError):
            if written and earlier is None:
                path.unlink()
            elif written and earlier is not None:
                _replace(path, earlier)
        raise


def _earlier(path: Path) -> bytes | None:
    """Return the invitation or the empty file at `path`, if any. Refuses anything else."""
    if not path.exists():
        return None
    if path.is_file() and path.stat().st_size <= MAX_BYTES:
        data = path.read_bytes()
        if not data or KIND.encode() in data[:100]:
            return data
    raise VkError(f"{path} exists, and is not an invitation. Give another --output.")


def _replace(path: Path, data: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".vk-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@contextlib.contextmanager
def _as_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VkError(f"cannot write {path}: {error.strerror}. Give another --output.") from None

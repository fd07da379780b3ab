"""The files that one cluster's admin hands to the other's: an invitation, or a request.

Such a file holds a token, so only its owner can read it and no error shows its content.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from vk.errors import VkError
from vk.inputs import files
from vk.kube.resources import Json, seconds

MAX_BYTES = 1 << 20  # A file has 4 kB, and a long bundle of CAs 250 kB.
MAX_TOKEN = 16384  # Characters. A token has about 1,000, and no server takes a longer header.

# Text that can go in a header.
Token = Annotated[str, msgspec.Meta(pattern=r"^[!-~]+\Z", max_length=MAX_TOKEN)]
T = TypeVar("T", bound=msgspec.Struct)


@dataclass(frozen=True)
class Kind:
    """A kind of file, and the words for it in messages."""

    name: str  # The file's field `kind`.
    noun: str
    formats: tuple[int, ...]  # Those that can be read. The last is written.
    writer: str  # The command that writes it.
    sender: str

    @property
    def a_noun(self) -> str:
        return f"{'an' if re.match('[aeiou]', self.noun) else 'a'} {self.noun}"


def _checksum(fields: Json) -> str:
    """Return a hash that tells a damaged file from a revoked one. It proves no authorship."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def to_text(kind: Kind, content: msgspec.Struct) -> str:
    """Return the file's JSON text: its kind, the newest format, the content and a checksum."""
    fields = {"kind": kind.name, "format": kind.formats[-1], **msgspec.to_builtins(content)}
    return json.dumps(fields | {"checksum": _checksum(fields)}, indent=2) + "\n"


def read(kind: Kind, path: Path, struct: type[T]) -> T:
    """Return the file's content, which has a time in `expires`. Raises VkError."""
    cause = "is cut short, or is not JSON"
    try:
        fields = json.loads(files.read_text(path, kind.noun, MAX_BYTES))
        cause = f"differs from what {kind.writer} wrote"
        if not isinstance(fields, dict) or fields.get("kind") != kind.name:
            raise VkError(f"{path} is not {kind.a_noun}. Give the file that {kind.writer} wrote.")
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("the checksum differs")
        if fields["format"] not in kind.formats:
            raise VkError(f"the {kind.noun} {path} is from a newer vk. Upgrade this one.")
        seconds(fields["expires"])
        return msgspec.convert(fields, struct)
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError):
        raise VkError(
            f"the {kind.noun} {path} is damaged: it {cause}. "
            f"Copy it again, or ask {kind.sender} for a new one."
        ) from None


@contextlib.contextmanager
def writing(kind: Kind, path: Path, flag: str) -> Iterator[Callable[[msgspec.Struct], None]]:
    """Yield a function that writes the file that `flag` names. Raises VkError.

    It fails at once if `path` cannot be written. If the block fails, the earlier file is put back.
    """
    written = False

    def write(content: msgspec.Struct) -> None:
        nonlocal written
        with _as_error(path, flag):
            _replace(path, to_text(kind, content).encode())
        written = True

    with _as_error(path, flag):
        earlier = _earlier(kind, path, flag)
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


def _earlier(kind: Kind, path: Path, flag: str) -> bytes | None:
    """Return the file of this kind or the empty file at `path`, if any. Refuses anything else."""
    if not path.exists():
        return None
    if path.is_file() and path.stat().st_size <= MAX_BYTES:
        data = path.read_bytes()
        if not data or kind.name.encode() in data[:100]:
            return data
    raise VkError(f"{path} exists, and is not {kind.a_noun}. Give another {flag}.")


def _replace(path: Path, data: bytes) -> None:
    """Write the file atomically with mode 0600, by way of a temporary file."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".vk-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@contextlib.contextmanager
def _as_error(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VkError(f"cannot write {path}: {error.strerror}. Give another {flag}.") from None

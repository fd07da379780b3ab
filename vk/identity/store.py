"""Where a node's files are kept: a folder, or a Secret that replicas share."""

import base64
import logging
import os
import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from vk.errors import VkError
from vk.inputs.files import PastLimit, read_bytes
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import SECRETS

log = logging.getLogger(__name__)

MAX_FILE = 1 << 20  # The most that a Secret can hold.


class Store(Protocol):
    where: str  # For messages.
    flag: str  # The option that selects this store, for commands that messages suggest.

    async def read(self, *names: str) -> dict[str, bytes]:
        """Return those of the named files that exist. Raises VkError if the store is unreadable."""

    async def write(self, files: Mapping[str, bytes]) -> None:
        """Replace each file whole, in order, and leave the others. Raises VkError on failure."""


class Memory:
    """A store for keys that must not outlive the process."""

    where = "memory"
    flag = ""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    async def read(self, *names: str) -> dict[str, bytes]:
        return {name: self._files[name] for name in names if name in self._files}

    async def write(self, files: Mapping[str, bytes]) -> None:
        self._files.update(files)


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.where = f"the state folder {path}"
        self.flag = f"--state-dir {shlex.quote(str(path))}"

    async def read(self, *names: str) -> dict[str, bytes]:
        """Read the files by name. A missing one is left out, and an oversized one is empty."""
        files = {}
        for name in names:
            try:
                files[name] = read_bytes(self._path / name, "state file", MAX_FILE, wait=False)
            except PastLimit as error:
                log.warning("%s", error)
                files[name] = b""  # So it counts as damaged, and can be replaced.
            except FileNotFoundError:
                pass
            except OSError as error:
                raise self._failure("read", error) from None
        return files

    async def write(self, files: Mapping[str, bytes]) -> None:
        """Replace each file atomically, creating the folder if needed. Raises VkError."""
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name, data in files.items():
                self._replace(name, data)
        except OSError as error:
            raise self._failure("write", error) from None

    def _replace(self, name: str, data: bytes) -> None:
        """Write one file atomically with mode 0600, by way of a temporary file."""
        descriptor, draft = tempfile.mkstemp(prefix=f".{name}.", dir=self._path)  # Mode 0600.
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, self._path / name)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _failure(self, verb: str, error: OSError) -> VkError:
        return VkError(
            f"cannot {verb} {self.where}: {error.strerror}. Mend that, or give another --state-dir."
        )


class SecretStore:
    """A store in one Secret. It needs get and patch on that name, and create for a first write."""

    def __init__(
        self, api: Api, namespace: str, name: str, labels: Mapping[str, str] | None = None
    ) -> None:
        self._api = api
        self._metadata = {"namespace": namespace, "name": name, "labels": dict(labels or {})}
        self._collection = SECRETS.at(namespace)
        self._path = SECRETS.at(namespace, name)
        self.where = f"the Secret {namespace}/{name}"
        self.flag = f"--state-secret {namespace}/{name}"

    async def read(self, *names: str) -> dict[str, bytes]:
        """Return those named keys that the Secret has, decoded. Empty if the Secret is absent."""
        data = (await self._api.find(self._path) or {}).get("data") or {}
        return {name: base64.b64decode(data[name]) for name in names if name in data}

    async def write(self, files: Mapping[str, bytes]) -> None:
        """Patch these keys into the Secret, or create the Secret if it is absent."""
        data = {name: base64.b64encode(content).decode() for name, content in files.items()}
        try:
            await self._api.patch(self._path, {"data": data})
        except ApiError as error:
            if error.status != 404:
                raise
            await self._api.create(self._collection, SECRETS.new(self._metadata, data=data))

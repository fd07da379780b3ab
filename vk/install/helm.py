"""Running helm 3 or 4, with the credentials that vk has read. Everything raises VkError."""

import asyncio
import base64
import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vk.errors import VkError
from vk.kube import dial
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.credentials import ClusterAccess
from vk.kube.resources import SECRETS, Json

MAJORS = (3, 4)
TIMEOUT = 180.0  # helm is never asked to wait for pods, so this is for its requests alone.
PENDING_WAIT = 5.0  # Lets a helm that is still at work finish.
HISTORY = 10


def chart(name: str) -> Path:
    """A chart that comes with vk: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "charts" / name, package.parent / "charts" / name):
        if (folder / "Chart.yaml").exists():
            return folder
    raise VkError(f"this installation of vk lacks the chart {name}. Install vk again.")


def as_yaml(document: Json) -> bytes:
    """JSON that helm reads as YAML, which rejects JSON's way of escaping an emoji.

    PyYAML's output will not do: it leaves text such as `y` and `1e3` bare, and helm converts it.
    """
    text = json.dumps(document, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", text).encode()


async def revisions(api: Api, namespace: str, name: str, status: str = "") -> list[Json]:
    """The Secrets in which helm keeps a release. `status` may list several, with commas."""
    selector = f"owner=helm,name={name}" + (f",status in ({status})" if status else "")
    return await api.items(SECRETS.at(namespace), {"labelSelector": selector})


@dataclass(frozen=True)
class Release:
    """A release's name and place. Its methods act on the cluster behind `api`."""

    helm: "Helm"
    api: Api
    namespace: str
    name: str

    async def install(self, chart_name: str, values: Json) -> None:
        """Install or upgrade to exactly `values`, which helm stores: they must hold no key."""
        await self._recover()
        await self._run(
            *("upgrade", "--install", self.name, str(chart(chart_name))),
            *("--values=-", "--reset-values", f"--history-max={HISTORY}"),
            # Apply as helm 3 does, so that a field that somebody else has set is no conflict.
            *(["--server-side=false"] if self.helm.major >= 4 else []),
            values=values,
        )

    async def uninstall(self) -> None:
        """Does nothing if there is no such release."""
        if await self._revisions():
            await self._run("uninstall", self.name, "--no-hooks")

    async def values(self) -> Json | None:
        """The values that it was given, or None if there is no such release."""
        if not await self._revisions():
            return None
        return json.loads(await self._run("get", "values", self.name, "--output=json")) or {}

    async def _run(self, *arguments: str, values: Json | None = None) -> str:
        place = f"--namespace={self.namespace}"
        return await self.helm.run(*arguments, place, access=self.api.access, values=values)

    async def _revisions(self, status: str = "") -> list[Json]:
        return await revisions(self.api, self.namespace, self.name, status)

    async def _recover(self) -> None:
        """Delete a revision that an interrupted helm left pending, which blocks any upgrade."""
        stuck = "pending-install,pending-upgrade,pending-rollback,uninstalling"
        deadline, backoff = asyncio.get_running_loop().time() + PENDING_WAIT, Backoff()
        while pending := await self._revisions(stuck):
            if asyncio.get_running_loop().time() < deadline:
                await backoff.wait()
                continue
            for revision in pending:
                await self.api.delete(SECRETS.of(revision))
        # helm cannot upgrade from superseded revisions alone. A fresh install adopts their objects.
        if not await self._revisions("deployed,failed"):
            for revision in await self._revisions():
                await self.api.delete(SECRETS.of(revision))


@dataclass(frozen=True)
class Helm:
    """The helm program. Get one with `await Helm.find()`."""

    path: str
    version: str

    @classmethod
    async def find(cls) -> Self:
        way_out = "Install Helm 3 or 4 (https://helm.sh) and put it on PATH."
        if not (path := shutil.which("helm")):
            raise VkError(f"there is no helm on PATH. {way_out}")
        output = await cls(path, "").run("version", "--short")
        version = re.search(r"v(\d+)\.[\d.]+", output)
        if not version or int(version[1]) not in MAJORS:
            raise VkError(f"{path} is version {output.strip()!r}. {way_out}")
        return cls(path, version[0])

    @property
    def major(self) -> int:
        return int(self.version[1:].partition(".")[0])

    def release(self, api: Api, namespace: str, name: str) -> Release:
        return Release(self, api, namespace, name)

    async def releases(self, api: Api, chart_name: str) -> list[Release]:
        """The cluster's releases of a chart, in any namespace and state."""
        states = ("--deployed", "--failed", "--pending", "--uninstalling")
        output = await self.run(
            "list", "--all-namespaces", "--max=10000", "--output=json", *states, access=api.access
        )
        return [
            self.release(api, each["namespace"], each["name"])
            for each in json.loads(output) or []
            if re.fullmatch(rf"{re.escape(chart_name)}-\d+\..*", each["chart"])
        ]

    async def template(
        self, chart_name: str, namespace: str, name: str, values: Json, version: str = "1.34.0"
    ) -> str:
        """What installing on that version of Kubernetes would apply. Needs no cluster."""
        return await self.run(
            *("template", name, str(chart(chart_name)), f"--namespace={namespace}"),
            *("--values=-", f"--kube-version={version}"),
            values=values,
        )

    async def run(
        self, *arguments: str, access: ClusterAccess | None = None, values: Json | None = None
    ) -> str:
        """helm's output. `values` go to its standard input."""
        # These would send helm to another cluster, or keep its releases elsewhere.
        ignored = ("HELM_KUBE", "HELM_DRIVER", "HELM_NAMESPACE")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ignored)}
        config = await _kubeconfig(access) if access else {}
        with _private_file(as_yaml(config)) as (path, descriptors):
            try:
                process = await asyncio.create_subprocess_exec(
                    self.path,
                    *arguments,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.PIPE,
                    env=environment | {"KUBECONFIG": path},
                    pass_fds=descriptors,
                )
            except OSError as error:
                raise VkError(f"cannot run {self.path}: {error.strerror}. Reinstall it.") from None
            try:
                async with asyncio.timeout(TIMEOUT):
                    output, errors = await process.communicate(as_yaml(values or {}))
            except TimeoutError:
                raise VkError(
                    f"helm {arguments[0]} did not finish in {TIMEOUT:g} s. Run this again."
                ) from None
            finally:
                if process.returncode is None:
                    process.kill()
                    await process.wait()
        if process.returncode:
            text = errors.decode(errors="replace")
            raise VkError(f"helm {arguments[0]} failed: {text.split('Error: ', 1)[-1].strip()}")
        return output.decode()


async def _kubeconfig(access: ClusterAccess) -> Json:
    """One context that leads where `access` does, however the user's file was written."""

    def encoded(data: bytes | None) -> str | None:
        return base64.b64encode(data).decode() if data else None

    secret = await access.credentials.get()
    cluster = {
        "server": access.server,
        "certificate-authority-data": None if access.insecure else encoded(access.ca),
        "insecure-skip-tls-verify": access.insecure,
        "tls-server-name": access.tls_name,
        "proxy-url": dial.proxy_for(access.server, access.proxy_url),
    }
    user = {
        "token": secret.token,
        "client-certificate-data": encoded(secret.pem),
        "client-key-data": encoded(secret.pem),
        "as": dict(access.headers).get("Impersonate-User"),
        "as-groups": [value for key, value in access.headers if key == "Impersonate-Group"],
    }
    return one_context(cluster, user)


def one_context(cluster: Json, user: Json, namespace: str = "default") -> Json:
    """A kubeconfig with nothing else in it."""
    context = {"cluster": "vk", "user": "vk", "namespace": namespace}
    parts = {"cluster": cluster, "user": user, "context": context}
    return {"apiVersion": "v1", "kind": "Config", "current-context": "vk"} | {
        f"{kind}s": [{"name": "vk", kind: fields}] for kind, fields in parts.items()
    }


@contextlib.contextmanager
def _private_file(content: bytes) -> Iterator[tuple[str, list[int]]]:
    """A file's path, and the descriptors that a child needs for it. It is in memory if possible."""
    if hasattr(os, "memfd_create"):  # Only on Linux, and not in conda's Python.
        with open(os.memfd_create("vk-kubeconfig"), "wb", buffering=0) as memory:
            os.fchmod(memory.fileno(), 0o600)
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}", [memory.fileno()]
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            yield file.name, []

"""Runs helm 3 or 4, with the credentials that vk has read. Every failure raises VkError."""

import asyncio
import base64
import ctypes
import gzip
import json
import os
import re
import shutil
import signal
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import yaml

from vk.diagnose.installation import Reference
from vk.errors import VkError
from vk.install import waiting
from vk.kube import dial
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess
from vk.kube.private_file import private_file
from vk.kube.resources import SECRETS, WEBHOOKS, Json
from vk.peering.layout import HELM_NAME, HELM_NAMESPACE, annotations_of, full_name, labels_of
from vk.peering.rights import chart_folder

MAJORS = (3, 4)
TIMEOUT = 180.0  # helm is never asked to wait for pods, so this is for its requests alone.
PENDING_WAIT = 30.0  # For somebody else's helm to finish.
HISTORY = 10  # helm's own default.
_PENDING = "pending-install,pending-upgrade,pending-rollback"
# helm's words when another helm has begun a revision first.
_LOST_RACE = re.compile("another operation|release: already exists")
_PR_SET_PDEATHSIG = 1  # From linux/prctl.h.


def as_yaml(document: Json) -> bytes:
    """Encode a document as JSON that is also valid YAML, which escapes an emoji differently.

    PyYAML's output will not do: it leaves text such as `y` and `1e3` bare, and helm converts it.
    """
    text = json.dumps(document, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", text).encode()


async def revisions(api: Api, namespace: str, name: str, status: str = "") -> list[Json]:
    """List the Secrets in which helm keeps a release. `status` may name several, with commas."""
    selector = f"owner=helm,name={name}" + (f",status in ({status})" if status else "")
    return await api.items(SECRETS.at(namespace), {"labelSelector": selector})


async def forget(
    api: Api, namespace: str, name: str, chart: str, is_own: Callable[[Json], bool] | None = None
) -> None:
    """Delete helm's records of a release of `chart`, and leave its objects. This runs no helm.

    A release that only includes `chart` as a dependency stays, as does one whose values fail
    `is_own`. A damaged record counts as the chart's, unless `is_own` is given.
    """
    found = sorted(await revisions(api, namespace, name), key=_number)
    if not found:
        return
    try:
        record = _decode(api, found[-1])
        is_chart = record["chart"]["metadata"]["name"] == chart
        doomed = is_chart and (not is_own or is_own(record.get("config") or {}))
    except VkError:
        doomed = not is_own
    for revision in found if doomed else ():  # The newest goes last, as the next run reads it.
        await api.delete(SECRETS.of(revision))


def _decode(api: Api, revision: Json) -> Json:
    """Return the record in a revision's Secret. Helm 3 and 4 store it alike."""
    try:
        packed = base64.b64decode(base64.b64decode(revision["data"]["release"]))
        return dict(json.loads(gzip.decompress(packed)))
    except (LookupError, ValueError, TypeError, OSError, EOFError, zlib.error):
        raise VkError(
            f"Helm's record {full_name(revision)} in the {api.role} is damaged. "
            "Delete that Secret, and run this again."
        ) from None


def _objects(manifest: str) -> dict[Reference, Json]:
    """Parse a release's manifest, and return each object by its kind and name."""
    found = {}
    for each in filter(None, yaml.safe_load_all(manifest)):
        name, namespace = each["metadata"]["name"], each["metadata"].get("namespace")
        found[Reference(each["apiVersion"], each["kind"], name, namespace)] = each
    return found


def _number(revision: Json | None) -> int:
    """Return the revision number in the label of Helm's release record, or 0 for None."""
    return int(labels_of(revision).get("version", 0))


@dataclass(frozen=True)
class Release:
    """A release's name and place. Its methods act on the cluster behind `api`."""

    helm: "Helm"
    api: Api
    namespace: str
    name: str

    async def install(self, chart_name: str, values: Json) -> None:
        """Install or upgrade to exactly `values`, which helm stores: they must hold no key."""
        await self._wait_for_other_helm()
        newest = await self._newest()
        if newest and labels_of(newest)["status"] == "failed":
            await self._prune_failed(newest, chart_name, values)
        own = _number(newest) + 1
        try:
            await self._run(
                *("upgrade", "--install", self.name, str(chart_folder(chart_name))),
                *("--values=-", "--reset-values", f"--history-max={HISTORY}"),
                # Apply as helm 3 does, so that a field that somebody else has set is no conflict.
                *(["--server-side=false"] if self.helm.major >= 4 else []),
                values=values,
            )
        except BaseException as error:
            if not _LOST_RACE.search(str(error)):
                await self.fail_pending(lambda record: record["version"] == own)
            raise

    async def uninstall(self) -> None:
        """Uninstall the release, if it exists."""
        if await self._revisions():
            await self._run("uninstall", self.name, "--no-hooks")

    async def roll_back(self, revision: int) -> None:
        await self._run("rollback", self.name, str(revision), f"--history-max={HISTORY}")

    async def revision(self) -> int:
        """Return the number of the newest revision, or 0 if there is no such release."""
        return _number(await self._newest())

    async def values(self) -> Json | None:
        """Return the values of the newest revision, or None if there is no such release."""
        if not (newest := await self._newest()):
            return None
        return _decode(self.api, newest).get("config") or {}  # `helm get values` is far slower.

    async def fail_pending(self, is_abandoned: Callable[[Json], bool]) -> None:
        """Mark a pending revision as failed, if its record shows that its helm is dead."""
        for revision in await self._revisions(_PENDING):
            if not is_abandoned(record := _decode(self.api, revision)):
                continue
            record["info"] |= {"status": "failed", "description": "Interrupted"}
            packed = base64.b64encode(gzip.compress(json.dumps(record).encode())).decode()
            patch = {
                "metadata": {"labels": {"status": "failed"}},
                "stringData": {"release": packed},
            }
            await self.api.patch(SECRETS.of(revision), patch)

    async def _prune_failed(self, newest: Json, chart_name: str, values: Json) -> None:
        """Delete what the failed revision `newest` has made and `values` do not ask for.

        Helm compares with the last deployed revision alone, so it would leave those objects.
        """
        if not (deployed := await self._newest("deployed")):
            return  # Helm then compares with the failed one.
        before, failed = (_objects(_decode(self.api, r)["manifest"]) for r in (deployed, newest))
        wanted = _objects(await self.helm.template(chart_name, self.namespace, self.name, values))
        marks = {HELM_NAME: self.name, HELM_NAMESPACE: self.namespace}
        for place, obj in failed.items():
            is_unwanted = place not in before and place not in wanted
            # Helm would also leave a single webhook, which would go on placing pods.
            is_own_version = obj not in (before.get(place), wanted.get(place))
            is_stale = place.kind == WEBHOOKS.kind and is_own_version
            found = await self.api.metadata(place.path) if is_unwanted or is_stale else None
            if marks.items() <= annotations_of(found).items():
                await self.api.delete(place.path)

    async def _run(self, *arguments: str, values: Json | None = None) -> str:
        place = f"--namespace={self.namespace}"
        return await self.helm.run(*arguments, place, access=self.api.access, values=values)

    async def _newest(self, status: str = "") -> Json | None:
        """Return the record of the newest revision, with `status` if given, or None."""
        return max(await self._revisions(status), key=_number, default=None)

    async def _revisions(self, status: str = "") -> list[Json]:
        return await revisions(self.api, self.namespace, self.name, status)

    async def _wait_for_other_helm(self) -> None:
        """Wait until no revision is pending, and clear away a release that cannot be upgraded."""
        if pending := await waiting.until_none(lambda: self._revisions(_PENDING), PENDING_WAIT):
            raise VkError(
                f"another helm is changing the {self.api.role}'s release {self.name}. Run this "
                "again once it has finished. If it was killed, first delete its record there: the "
                f"Secret {self.namespace}/{pending[0]['metadata']['name']}."
            )
        # An interrupted uninstall leaves this state. A fresh install adopts the objects.
        await waiting.until_none(lambda: self._revisions("uninstalling"), PENDING_WAIT)
        if not await self._revisions("deployed,failed"):
            for revision in await self._revisions("superseded,uninstalling,uninstalled"):
                await self.api.delete(SECRETS.of(revision))


@dataclass(frozen=True)
class Helm:
    """The helm program. Get one with `await Helm.find()`."""

    path: str
    version: str

    @classmethod
    async def find(cls) -> Self:
        """Find helm on PATH. Raises VkError if it is missing, or is not version 3 or 4."""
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
        """Return a handle on the named release, whether or not the release exists."""
        return Release(self, api, namespace, name)

    async def releases(self, api: Api, chart_name: str) -> list[Release]:
        """List the cluster's releases of a chart, in any namespace and state."""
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
        """Return the manifests for that version of Kubernetes. This needs no cluster."""
        return await self.run(
            *("template", name, str(chart_folder(chart_name)), f"--namespace={namespace}"),
            *("--values=-", f"--kube-version={version}"),
            values=values,
        )

    async def run(
        self, *arguments: str, access: ClusterAccess | None = None, values: Json | None = None
    ) -> str:
        """Run helm and return its output. `values` go to its standard input."""
        # These would send helm to another cluster, or keep its releases elsewhere.
        ignored = ("HELM_KUBE", "HELM_DRIVER", "HELM_NAMESPACE")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ignored)}
        config = await _kubeconfig(access) if access else {}
        with private_file(as_yaml(config)) as (path, descriptors):
            try:
                process = await asyncio.create_subprocess_exec(
                    self.path,
                    *arguments,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.PIPE,
                    env=environment | {"KUBECONFIG": path},
                    pass_fds=descriptors,
                    preexec_fn=_dying_with_parent(),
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


def _dying_with_parent() -> Callable[[], object] | None:
    """Return a function that has Linux kill helm when vk dies, so that it outlives no lock."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


async def _kubeconfig(access: ClusterAccess) -> Json:
    """Build helm's kubeconfig from `access`, so that helm never reads the user's file."""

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
    """Build a kubeconfig with one cluster, one user and one context."""
    context = {"cluster": "vk", "user": "vk", "namespace": namespace}
    parts = {"cluster": cluster, "user": user, "context": context}
    return {"apiVersion": "v1", "kind": "Config", "current-context": "vk"} | {
        f"{kind}s": [{"name": "vk", kind: fields}] for kind, fields in parts.items()
    }

"""vk's way of running helm and of locking, on a release that starts no pod."""

import asyncio
import dataclasses
import gzip
import json
from base64 import b64decode, b64encode

import pytest

from tests.lab import tools, unique
from tests.lab.manifests import resource
from vk.errors import VkError
from vk.install import helm as helms
from vk.install import lock
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.kube.resources import timestamp

VALUES = {"image": "vk:1", "replicas": 0, "enrol": {"enabled": False}, "handover": False}


@pytest.fixture(params=[3, pytest.param(4, marks=pytest.mark.soak)])
async def release(request, namespace, monkeypatch):
    monkeypatch.setenv("PATH", str(tools.helm(request.param).parent))
    monkeypatch.setenv("HELM_KUBECONTEXT", "elsewhere")
    monkeypatch.setattr(helms, "PENDING_WAIT", 0)
    monkeypatch.setattr(lock, "DURATION", 1)
    monkeypatch.setattr(lock, "RENEW_INTERVAL", 0.05)
    async with Api(kubeconfig.load("consumer")) as api:
        release = (await helms.Helm.find()).release(api, namespace, unique("edge"))
        yield release
        await release.uninstall()


async def leave_pending(release, consumer, status):
    """Install a revision, and make it look as it does while its helm is at work."""
    await release.install("vk", VALUES)
    stuck = max(await helms.revisions(release.api, release.namespace, release.name), key=number)
    consumer.patch("secret", stuck["metadata"]["name"], marked(stuck, status), release.namespace)
    return stuck["metadata"]["name"]


def leave_lock(release, consumer, renewed):
    name, spec = f"{release.name}.lock", {"holderIdentity": "dead", "renewTime": renewed}
    consumer.apply(resource("coordination.k8s.io/v1", "Lease", name, release.namespace, spec=spec))


async def test_the_revision_of_a_command_that_died_fails_once_its_lock_expires(release, consumer):
    assert await release.values() is None
    for status in ("pending-install", "pending-upgrade"):
        await leave_pending(release, consumer, status)
        leave_lock(release, consumer, timestamp(micro=True))

        async with lock.held(release, {}, print):
            await release.install("vk", VALUES | {"logLevel": "debug"})

        assert await release.values() == VALUES | {"logLevel": "debug"}
        assert consumer.list("lease", release.namespace) == []
    assert release in await release.helm.releases(release.api, "vk")
    await release.uninstall()
    assert not consumer.find("runtimeclass", release.name)


@pytest.mark.soak
async def test_what_only_a_failed_revision_has_made_goes_with_the_next(release, consumer):
    def placed(mode):
        return VALUES | {"offload": [release.name], "place": {release.name: mode}}

    def webhooks():
        found = consumer.find("mutatingwebhookconfiguration", f"vk-{release.name}")
        return [each["name"].partition(".")[0] for each in (found or {}).get("webhooks", [])]

    async def fail(values):
        """Helm goes on after the API server has refused one object, here the Deployment."""
        with pytest.raises(VkError, match="no such effect"):
            await release.install("vk", values | {"tolerations": [{"effect": "no such effect"}]})

    await release.install("vk", VALUES)
    await fail(placed("always") | {"volumes": True})
    assert webhooks() == ["always"] and consumer.find("storageclass", release.name)
    await release.install("vk", placed("overflow"))
    assert webhooks() == ["overflow"] and not consumer.find("storageclass", release.name)
    await fail(placed("always"))
    await release.install("vk", placed("overflow"))
    assert webhooks() == ["overflow"]


async def test_the_revision_of_another_helm_is_left_alone(release, consumer):
    pending = await leave_pending(release, consumer, "pending-upgrade")
    leave_lock(release, consumer, "2020-01-01T00:00:00.000000Z")
    with pytest.raises(VkError, match=f"another helm .*{pending}"):
        async with lock.held(release, {}, print):
            await release.install("vk", VALUES)
    labels = consumer.get("secret", pending, release.namespace)["metadata"]["labels"]
    assert labels["status"] == "pending-upgrade"


async def test_a_lock_is_kept_for_as_long_as_its_holder_works(release):
    order = []

    async def hold():
        async with lock.held(release, {}, print):
            order.append("in")
            await asyncio.sleep(0 if "out" in order else 1.5 * lock.DURATION)
            order.append("out")

    await asyncio.gather(hold(), hold())
    assert order == ["in", "out", "in", "out"]


async def test_a_command_that_loses_its_lock_stops(release, consumer, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_DEADLINE", 1)
    with pytest.raises(VkError, match="could not renew its lock"):
        async with lock.held(release, {}, print):
            consumer.delete("lease", f"{release.name}.lock", release.namespace)
            await asyncio.Event().wait()


async def test_helm_acts_as_the_user_whom_the_kubeconfig_impersonates(release):
    access = dataclasses.replace(release.api.access, headers=(("Impersonate-User", "nobody"),))
    with pytest.raises(VkError, match='User "nobody" cannot'):
        await release.helm.run("list", access=access)


def number(revision):
    return int(revision["metadata"]["labels"]["version"])


def marked(revision, status):
    """The patch that makes a revision look as helm leaves it when it is killed."""
    stored = json.loads(gzip.decompress(b64decode(b64decode(revision["data"]["release"]))))
    stored["info"]["status"] = status
    text = b64encode(gzip.compress(json.dumps(stored).encode())).decode()
    return {"metadata": {"labels": {"status": status}}, "stringData": {"release": text}}

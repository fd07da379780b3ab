"""vk's way of running helm, on a release that starts no pod."""

import dataclasses
import gzip
import json
from base64 import b64decode, b64encode

import pytest

from tests.lab import tools, unique
from vk.errors import VkError
from vk.install import helm as helms
from vk.kube import kubeconfig
from vk.kube.api import Api

VALUES = {"runOn": "provider", "enrol": {"enabled": False}}


@pytest.fixture(params=[3, 4])
async def release(request, namespace, monkeypatch):
    monkeypatch.setenv("PATH", str(tools.helm(request.param).parent))
    monkeypatch.setenv("HELM_KUBECONTEXT", "elsewhere")
    monkeypatch.setattr(helms, "PENDING_WAIT", 0)
    async with Api(kubeconfig.load("consumer")) as api:
        release = (await helms.Helm.find()).release(api, namespace, unique("edge"))
        yield release
        await release.uninstall()


async def test_a_release_that_was_left_pending_is_upgraded_all_the_same(release, consumer):
    assert await release.values() is None
    for status in ("pending-install", "pending-upgrade"):
        await release.install("vk", VALUES)
        stuck = max(await helms.revisions(release.api, release.namespace, release.name), key=number)
        consumer.patch(
            "secret", stuck["metadata"]["name"], marked(stuck, status), release.namespace
        )

        await release.install("vk", VALUES | {"logLevel": "debug"})

        assert await release.values() == VALUES | {"logLevel": "debug"}
    assert release in await release.helm.releases(release.api, "vk")
    await release.uninstall()
    assert not consumer.find("runtimeclass", release.name)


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

"""The provider's half of an install, for a consumer that does not exist."""

import uuid

import pytest

from tests.lab import unique
from vk.errors import VkError
from vk.install import provider as provider_half
from vk.install.helm import Helm
from vk.install.pod_security import ENFORCE
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.peering.config import Options
from vk.peering.names import Peering


async def test_the_providers_half_installs_with_no_consumer(lab, provider):
    name, consumer_id = unique("guest"), str(uuid.uuid4())
    theirs = f"ci-{name}"
    options = Options(pod_security="restricted")
    async with Api(kubeconfig.load("provider", None, "provider")) as api:
        peering = Peering(name, consumer_id, {"ci": theirs})
        release = await provider_half.connect(await Helm.find(), api, peering)
        with pytest.raises(VkError, match="has no RuntimeClass absent"):
            await provider_half.check(release, Options(remote_runtime_class="absent"))
        assert await provider_half.check(release, options) == []
        await provider_half.create_namespaces(release, options.pod_security)
        await release.install({})

    labels = provider.get("namespace", theirs)["metadata"]["labels"]
    assert (labels["vk/consumer"], labels[ENFORCE]) == (consumer_id, "restricted")
    (account,) = provider.get("rolebinding", f"vk:{name}:for:{consumer_id}", theirs)["subjects"]
    assert provider.find("secret", f"{account['name']}-token", account["namespace"])

    lab.run("vk", "unpeer", name, "--remote-context=provider", "--force", "--provider-only")
    assert not provider.find("clusterrole", f"vk:{name}:for:{consumer_id}")

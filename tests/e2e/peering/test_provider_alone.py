"""The provider's release, for a consumer that never joins."""

from tests.e2e.peering.support import Installed
from tests.lab import unique, wait_for
from vk.peering.rights import chart_folder


def test_a_release_that_nobody_joined_is_removed_from_the_provider_alone(lab, provider):
    with Installed(lab) as edge:
        home = unique("lent")
        values = f"side=provider,name={edge.name},image={edge.image},offload={{{edge.namespace}}}"
        place = "--kube-context=provider", f"--namespace={home}", "--create-namespace"
        lab.run(
            "helm", "install", "any", str(chart_folder("vk")), *place, "--set", values, "--wait"
        )
        assert provider.find("namespace", edge.remote_namespace)
        assert provider.find("secret", f"vk-{edge.name}-join", home)

        edge.unpeer("--force", "--provider-only")
        wait_for(lambda: edge.traces() == [])
        assert not provider.list("secret", home)
        provider.delete("namespace", home)

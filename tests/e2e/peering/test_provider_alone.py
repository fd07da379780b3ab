"""The provider's release, for a consumer that never joins."""

import shutil

import pytest

from tests.e2e.peering.support import Installed
from tests.lab import unique, wait_for
from tests.lab.manifests import resource
from tests.lab.pki import write_json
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


@pytest.mark.soak
def test_a_release_that_only_includes_the_chart_keeps_its_other_objects(lab, provider, tmp_path):
    with Installed(lab) as edge:
        home, chart = unique("platform"), tmp_path / "platform"
        shutil.copytree(chart_folder("vk"), chart / "charts/vk")
        (chart / "templates").mkdir()
        write_json(chart / "Chart.yaml", {"apiVersion": "v2", "name": "all", "version": "1.0.0"})
        write_json(chart / "templates/other.yaml", resource("v1", "ConfigMap", "other"))
        values = {"side": "provider", "name": edge.name, "image": edge.image}
        write_json(chart / "values.yaml", {"vk": values | {"offload": [edge.namespace]}})
        place = "--kube-context=provider", f"--namespace={home}"
        lab.run("helm", "install", "all", chart, *place, "--create-namespace", "--wait")

        edge.unpeer("--force", "--provider-only")
        wait_for(lambda: edge.traces() == [])
        assert provider.find("configmap", "other", home)
        assert "deployed" in lab.run("helm", "status", "all", *place).stdout
        provider.delete("namespace", home)

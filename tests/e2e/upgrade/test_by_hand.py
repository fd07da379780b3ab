"""A peering that was made by hand, as the release's docs say, upgrades with the chart alone."""

import base64
import dataclasses

import pytest
import yaml

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.charted import Charted
from tests.e2e.peering.gitops import Application
from tests.e2e.peering.support import kubeconfig, secret_data
from tests.e2e.upgrade.support import EveryFeature
from tests.lab import wait_for
from tests.lab.manifests import resource
from tests.lab.pki import write_json
from vk.link import generate_keys
from vk.peering.network import KEY_FILES

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]


class HelmRelease(Application):
    def sync(self):
        given = f"--values={self.edge.values}", f"--set=side={self.side}"
        self.edge.helm(self.side, "upgrade", "--install", "link", self.chart, *given)


def put_secret(edge, cluster, suffix, files, **fields):
    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    name = f"vk-{edge.name}-{suffix}"
    cluster.apply(resource("v1", "Secret", name, edge.home, data=data, **fields))


def kubeconfig_from(edge, suffix):
    """A kubeconfig with the lasting token of one of the provider's Secrets."""
    name = f"vk-{edge.name}-{suffix}"
    token = wait_for(lambda: secret_data(edge.provider, name, edge.home).get("token"))
    ca = edge.provider.get("secret", name, edge.home)["data"]["ca.crt"]
    cluster = {"server": edge.provider.servers[0].url, "certificate-authority-data": ca}
    config = kubeconfig(cluster, {"token": token.decode()})
    config["contexts"][0]["context"]["namespace"] = edge.home
    return {"kubeconfig": yaml.safe_dump(config).encode()}


def make_secrets(edge):
    """Make what the release's `vk peer` would, once the provider's release is there."""
    near, far = (dict(zip(KEY_FILES, dataclasses.astuple(e), strict=True)) for e in generate_keys())
    put_secret(edge, edge.provider, "link", far)
    put_secret(edge, edge.consumer, "link", near | kubeconfig_from(edge, "link-token"))
    put_secret(edge, edge.consumer, "provider", kubeconfig_from(edge, "token"))
    host = f"vk-{edge.name}-webhook.{edge.home}.svc"
    pair = edge.lab.stranger_ca.issue("webhook", hosts=[host])
    files = {"tls.crt": pair.cert.read_bytes(), "tls.key": pair.key.read_bytes()}
    put_secret(edge, edge.consumer, "webhook", files, type="kubernetes.io/tls")


def running_images(edge):
    pods = (each for side in (edge.consumer, edge.provider) for each in side.list("pod", edge.home))
    return {each["spec"]["containers"][0]["image"] for each in pods}


@pytest.mark.parametrize("tool", [HelmRelease, Application], ids=["helm", "argo-cd"])
def test_the_same_values_with_the_new_chart_and_image_are_enough(lab, release, tool):
    with Charted(lab, 4) as edge:
        ca = base64.b64encode(lab.stranger_ca.cert.read_bytes()).decode()
        values = {"name": edge.name, "offload": [edge.namespace], "consumerId": edge.consumer_id}
        values |= {"network": True, "volumes": True, "place": {edge.namespace: "overflow"}}
        values |= {"runOn": "consumer", "webhook": {"replicas": 1, "caBundle": ca}, **LIGHT}
        write_json(edge.values, values | {"image": release.load_image(lab)})
        provider, consumer = sides = [tool(edge, side) for side in ("provider", "consumer")]
        edge.provider.create_namespace(edge.remote_namespace)
        provider.chart = consumer.chart = release.chart
        provider.sync()
        make_secrets(edge)
        consumer.sync()
        workloads = EveryFeature(edge)

        write_json(edge.values, values | {"image": edge.image})
        for side in sides:
            side.chart = "charts/vk"
            side.sync()
        wait_for(lambda: running_images(edge) == {edge.image}, timeout=180)

        workloads.check_all_follows()
        workloads.check_no_earlier_right_is_left(edge.name, edge.home)
        workloads.check_it_is_as_a_new_peering()

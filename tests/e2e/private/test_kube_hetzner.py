"""The steps of docs/kube-hetzner.md, with stand-ins for the public address and the GPU."""

import re
from pathlib import Path

import pytest
import yaml

from tests.e2e.changing.support import LIGHT
from tests.e2e.doctor.support import diagnosis, status
from tests.e2e.peering.support import Installed
from tests.lab import image, wait_for
from tests.lab.manifests import IMAGE, resource

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

PAGE = Path(__file__).parents[3] / "docs/kube-hetzner.md"
GPU = "nvidia.com/gpu"


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="k3s", servers=1) as lab:
        yield lab


def test_a_gpu_pod_in_a_private_provider_gives_its_logs(lab, consumer, provider):
    provider.apply(resource("node.k8s.io/v1", "RuntimeClass", "nvidia", handler="runc"))
    gpus = {"status": {"capacity": {GPU: "1"}, "allocatable": {GPU: "1"}}}
    provider.patch("node", provider.node.name, gpus, subresource="status")
    consumer.create_namespace("batch")
    public = f"{consumer.vip}:6443"
    command = [
        *("vk", "peer", "gpu", "--remote-context=provider", f"--image={image.load(lab)}"),
        *("--offload=batch", "--remote-runtime-class=nvidia"),
        f"--server=https://{public}",
        f"--node-label={GPU}.present=true",
    ]
    manifest = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.S)[1])
    manifest["spec"]["containers"][0] |= {"image": IMAGE, "command": ["echo", "NVIDIA-SMI"]}

    with lab.firewall(consumer, provider), lab.cut(provider, consumer.servers[0].host):
        lab.run(*command, timeout=400)
        assert status(lab, "gpu")["problems"] == []
        assert consumer.get("node", "gpu")["status"]["allocatable"][GPU] == "1"

        no_route = {"type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated"}
        patch = {"status": {"conditions": [no_route]}}
        consumer.patch("node", "gpu", patch, subresource="status", type="strategic")
        wait_for(lambda: "network-unavailable" in str(consumer.get("node", "gpu")["spec"]))
        consumer.apply(manifest)
        succeeded = "--for=jsonpath={.status.phase}=Succeeded"
        consumer.kubectl("-n", "batch", "wait", "pod/smi", succeeded, "--timeout=80s")
        assert consumer.kubectl("-n", "batch", "logs", "smi") == "NVIDIA-SMI\n"

        copy = provider.get("pod", "smi", "batch-gpu")["spec"]
        assert copy["runtimeClassName"] == "nvidia"
        assert copy["containers"][0]["resources"]["limits"] == {GPU: "1"}
        assert {hop["result"] for hop in diagnosis(lab, "gpu")["hops"]} == {"ok"}


def test_the_doctor_names_the_firewall_if_the_consumer_dials_and_6443_is_blocked(lab):
    with Installed(lab, "--dial-from=consumer", **LIGHT) as edge:
        edge.peer()
        with lab.cut(lab.consumer, lab.provider, port=6443):
            doctor = "vk", "doctor", edge.name
            wait_for(lambda: "kube-hetzner" in lab.run(*doctor, check=False).stdout)

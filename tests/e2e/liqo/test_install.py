"""`vk liqo install` and `uninstall`, with real helm and the built image."""

import pytest
import yaml

from tests.e2e.doctor.support import broken_at
from tests.e2e.liqo.stand_in import VirtualNode
from tests.e2e.liqo.support import assert_502, assert_streams_work
from tests.lab import image, wait_for

KINDS = "namespace pod lease csr role rolebinding clusterrole clusterrolebinding"
SLOW = 400  # Seconds. A node unpacks the image on first use.


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="k3s", servers=1) as lab:
        yield lab


def remains(consumer):
    return [
        (kind, each["metadata"]["name"])
        for kind in KINDS.split()
        for each in consumer.list(kind, labels="vk/hook")
    ]


@pytest.mark.soak
def test_dry_run_shows_the_release_and_changes_nothing(lab, consumer, tmp_path):
    (values := tmp_path / "values.yaml").write_bytes(b"\xef\xbb\xbfreplicas: 2\r\n")
    selector = "type in (a, b),!c"
    done = lab.run("vk", "liqo", "install", "--dry-run", "-f", values, "-l", selector)
    (deployment,) = (o for o in yaml.safe_load_all(done.stdout) if o["kind"] == "Deployment")
    assert deployment["spec"]["replicas"] == 2
    assert (
        f"--selector={selector}" in deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    )
    assert remains(consumer) == []


@pytest.mark.soak
def test_install_mends_the_502_and_uninstall_leaves_nothing(lab, consumer):
    with VirtualNode(lab) as node:
        pod = node.run_pod()
        assert_502(consumer, pod)
        failed = lab.run("vk", "liqo", "install", "--image", "absent.invalid/vk:1", check=False)
        assert failed.returncode == 1 and "cannot pull the image" in failed.stderr
        assert "--image" in broken_at(lab, node.name, "tunnel", saying="cannot start")["remedy"]

        done = lab.run("vk", "liqo", "install", "--image", image.load(lab), timeout=SLOW)
        assert f"{node.name}: the API server reaches its kubelet" in done.stdout
        assert_streams_work(consumer, pod)
        node.move()
        assert_streams_work(consumer, pod)

        account = "--as=system:serviceaccount:liqo-hook:liqo-hook"
        for verb, what in (("patch", "nodes"), ("get", "secrets"), ("list", "pods")):
            assert consumer.try_kubectl("auth", "can-i", verb, what, "-A", account).returncode

        assert "is uninstalled" in lab.run("vk", "liqo", "uninstall", timeout=SLOW).stdout
        assert remains(consumer) == []
        wait_for(lambda: node.sessions() == [0])
        assert_502(consumer, pod)

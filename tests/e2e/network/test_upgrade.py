"""Upgrading a peering whose gateways and webhook are those of the first release that had them."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import Installed
from tests.e2e.workloads.support import Side, main_status
from tests.lab import wait_for
from tests.lab.manifests import resource
from tests.lab.release import Release

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]  # It builds that release's image.
FIRST_GATEWAYS = "74cb304"
SERVE = "mkdir /www; hostname > /www/index.html; httpd -p 8080 -h /www"


def test_running_pods_keep_their_names_and_services_and_are_not_restarted(lab, tmp_path):
    release = Release(tmp_path, FIRST_GATEWAYS)
    with Installed(lab, "--network", **LIGHT) as edge:
        new_image, place = edge.image, f"--place={edge.namespace}=overflow"
        edge.program, edge.image = release.command, release.load_image(lab)
        edge.peer(place)
        side = Side(lab.consumer, edge.namespace)
        for name, placed in (("near", {}), ("far", {"runtimeClassName": edge.name})):
            spec = {"selector": {"app": name}, "ports": [{"port": 8080}]}
            side.apply(resource("v1", "Service", name, spec=spec))
            side.start(name, SERVE, metadata={"labels": {"app": name}}, **placed)

        def reaches(client, server):
            return side.shell(client, f"timeout 5 wget -qO- {server}:8080") == f"{server}\n"

        container = main_status(side.ready("far"))["containerID"]
        wait_for(lambda: reaches("near", "far") and reaches("far", "near"))

        edge.program, edge.image = "vk", new_image
        edge.peer(place)

        wait_for(lambda: reaches("near", "far") and reaches("far", "near"))
        wait_for(lambda: "tolerationSeconds" not in str(side.get("far")["spec"]))
        assert main_status(side.ready("far"))["containerID"] == container
        wait_for(lambda: lab.run("vk", "doctor", edge.name))

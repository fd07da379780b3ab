"""Helm alone, after the gateway has restored its Service."""

import pytest

from tests.lab import holds, image, tools, unique, wait_for
from vk.gateway.own_service import RESTORE_AFTER
from vk.peering.rights import chart_folder

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.mark.parametrize("major", [3, 4])
def test_helm_upgrades_and_uninstalls_a_restored_service(lab, provider, major):
    image.load(lab)
    name = unique("edge")
    home = provider.create_namespace(f"vk-{name}")
    mapped = f"default-{name}"
    place = "service", f"vk-{name}-gateway", home

    def helm(*arguments):
        lab.run(
            str(tools.helm(major)), "--kube-context=provider", f"--namespace={home}", *arguments
        )

    def upgrade(*more):
        values = "side=provider,network=true,consumerId=c1,image=vk:lab,gateway.replicas=1"
        values += f",remoteServer={provider.servers[0].url},handover=false"
        helm("upgrade", "--install", name, str(chart_folder("vk")), f"--set={values}", *more)

    def restored():
        provider.delete(*place)
        return wait_for(lambda: provider.get(*place))["spec"]

    try:
        upgrade("--wait")
        first = provider.get(*place)["spec"]
        wait_for(lambda: provider.get("configmap", *place[1:])["data"]["service"])
        assert restored() == first

        # The gateway that dials has no port for the link, so this changes the Service.
        nowhere = "linkAddress=127.0.0.1:1,server=https://127.0.0.1:1"
        upgrade(f"--set=dialFrom=provider,enrol.enabled=false,{nowhere}")
        changed = provider.get(*place)["spec"]
        assert changed["clusterIP"] == first["clusterIP"]
        assert "link" not in [each["name"] for each in changed["ports"]]
        upgrade("--wait")
        assert restored() == first

        helm("uninstall", name, "--wait")
        holds(lambda: not provider.list("service", home), 3 * RESTORE_AFTER)
    finally:
        provider.delete("namespace", home)
        provider.delete("namespace", mapped)

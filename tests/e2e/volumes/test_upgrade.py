"""Upgrading from the release in which `vk/shared=true` allowed writing."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import Installed
from tests.e2e.volumes.support import CLAIM, Disks, claim, using
from tests.lab import wait_for
from tests.lab.release import Release

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]  # It builds that release's image.
WRITABLE_OFFERS = "74cb304"


def test_claims_that_were_bound_writable_stay_so_and_no_other_becomes_so(lab, tmp_path):
    release = Release(tmp_path, WRITABLE_OFFERS)
    with Installed(lab, "--volumes", **LIGHT) as edge:
        new_image = edge.image
        edge.program, edge.image = release.command, release.load_image(lab)
        edge.peer()
        disks = Disks(edge)
        for name, mode in (("recovered", "ReadWriteOnce"), ("dataset", "ReadOnlyMany")):
            disks.remote.apply(claim(name, metadata={"labels": {"vk/shared": "true"}}))
            disks.ask(name, metadata={"annotations": {"vk/remote-claim": name}}, accessModes=[mode])
        before = [disks.ready(name)["metadata"]["uid"] for name in ("recovered", "dataset")]

        def label(name):
            return disks.remote.get(name, CLAIM)["metadata"]["labels"]["vk/shared"]

        def writes(pod):
            disks.start(pod, **using("recovered"))
            disks.ready(pod)
            return disks.shell(pod, "touch /data/x && echo yes || echo no") == "yes\n"

        edge.program, edge.image = "vk", new_image
        said = edge.peer().stderr
        assert f"{edge.remote_namespace}/recovered vk/shared=read-write" in said
        assert "dataset" not in said
        wait_for(lambda: label("recovered") == "read-write")
        disks.event("recovered", "ClaimRelabelled")
        assert writes("after") and label("dataset") == "true"
        assert [disks.ready(name)["metadata"]["uid"] for name in ("recovered", "dataset")] == before

        disks.remote.patch("recovered", {"metadata": {"labels": {"vk/shared": "true"}}}, CLAIM)
        assert "relabel" not in edge.peer().stderr
        assert not writes("later")

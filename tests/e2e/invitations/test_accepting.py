"""Accepting an invitation in a consumer that has been a guest before."""

import pytest

from tests.e2e.invitations.support import Invited
from tests.lab import unique
from tests.volumes.support import claim, storage_class
from vk.reflect.volumes import objects

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


def test_a_volume_from_before_read_only_claims_does_not_stop_a_new_file(lab, consumer, request):
    """The file's own token may not read the provider's claims."""
    with Invited(lab, "--volumes") as edge:
        backing = objects.Backing((edge.remote_namespace, "data"), True, "")
        gone = claim(unique("gone"), {"namespace": edge.namespace})
        volume = objects.new_volume(gone, storage_class(), backing, edge.name)
        del volume["metadata"]["annotations"][objects.ACCESS_BY_LABEL]
        consumer.create(volume)
        request.addfinalizer(lambda: consumer.delete("pv", volume["metadata"]["name"]))
        edge.invite("--volumes")
        assert "kind: StorageClass" in edge.peer("--dry-run").stdout

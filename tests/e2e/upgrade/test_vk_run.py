"""A new `vk run` takes over the state folder and the objects of an earlier one."""

from contextlib import closing

import pytest

from tests.e2e.upgrade.support import Workloads
from tests.lab import Peering


@pytest.mark.parametrize(
    "earlier", ["first_release", pytest.param("release", marks=pytest.mark.soak)]
)
def test_it_restarts_no_pod(lab, earlier, request):
    with closing(Peering(lab)) as edge:
        edge.program = request.getfixturevalue(earlier).command
        workloads = Workloads(edge.start())

        edge.program = "vk"
        edge.restart()

        workloads.check_all_follows()
        workloads.check_it_is_as_a_new_peering()
        workloads.check_they_finish_and_can_be_deleted()

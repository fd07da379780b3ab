"""Who may hold the Lease, and for how long."""

import copy
import subprocess
import sys

import pytest

from tests.lab.options import ROOT
from vk.node.lease import (
    DURATION,
    RENEW_INTERVAL,
    REQUEST_TIMEOUT,
    may_take,
    observe,
    renewed,
    replica_name,
    time_left,
)

NODE = {"metadata": {"uid": "node-1"}}


def held_by(holder, renew_time="2026-01-01T00:00:00.000000Z"):
    metadata = {"name": "edge", "resourceVersion": "7"}
    return {"metadata": metadata, "spec": {"holderIdentity": holder, "renewTime": renew_time}}


def is_taken_after(*reads):
    """Whether the replica `me` takes the Lease at the last of these `(time, lease)` reads."""
    other = None
    for now, lease in reads:
        other = observe(lease, "me", other, now)
    return may_take(lease, "me", other, now)


@pytest.mark.parametrize("lease", [None, {"spec": {}}, held_by(""), held_by("me")])
def test_a_lease_that_is_missing_released_or_our_own_is_taken_at_once(lease):
    assert is_taken_after((0, lease))


def test_another_holders_lease_is_taken_only_after_a_whole_duration_without_change():
    lease = held_by("other")
    assert not is_taken_after((0, lease), (DURATION, lease))
    assert is_taken_after((0, lease), (DURATION, lease), (DURATION + 1, lease))


def test_a_holder_whose_clock_is_years_behind_keeps_the_lease_while_it_renews():
    reads = [(20 * n, held_by("other", f"1999-01-01T00:0{n}:00.000000Z")) for n in range(1, 6)]
    assert not any(is_taken_after(*reads[:count]) for count in range(1, 6))


def test_a_new_holder_starts_the_wait_again():
    first, second = held_by("one"), held_by("two")
    assert not is_taken_after((0, first), (20, second), (DURATION + 1, second))


def test_a_release_ends_the_wait():
    assert is_taken_after((0, held_by("other")), (1, held_by("")))


def test_a_lease_that_is_deleted_under_its_holder_is_waited_out():
    assert not is_taken_after((0, held_by("other")), (1, None), (DURATION, None))
    assert is_taken_after((0, held_by("other")), (1, None), (DURATION + 1, None))


def test_a_holder_that_is_cut_off_stops_writing_before_another_takes_over():
    lease = held_by("other")  # Its last renewal was sent, and seen, at time 0.
    takeover = next(now for now in range(100) if is_taken_after((0, lease), (now, lease)))
    assert time_left(0, takeover - 5) <= 0
    assert takeover < 40, "the consumer would call the node NotReady first"


def test_one_renewal_that_times_out_does_not_cost_the_lease():
    assert time_left(0, RENEW_INTERVAL + REQUEST_TIMEOUT) > 0


def test_a_renewal_keeps_the_version_that_was_read_and_belongs_to_the_node():
    lease = held_by("other")
    before = copy.deepcopy(lease)
    new = renewed(lease, "edge", "me", NODE, "now")
    assert new["spec"] == {"holderIdentity": "me", "leaseDurationSeconds": 25, "renewTime": "now"}
    assert new["metadata"]["resourceVersion"] == "7"
    assert [owner["uid"] for owner in new["metadata"]["ownerReferences"]] == ["node-1"]
    assert lease == before


def test_a_lease_names_no_deleted_node_as_its_owner_lest_it_be_collected():
    owned = renewed(None, "edge", "me", NODE, "now")
    assert owned["metadata"]["labels"] == {"vk/peering": "edge"}
    assert renewed(owned, "edge", "me", None, "later")["metadata"]["ownerReferences"] == []


def test_a_replica_keeps_its_name_over_a_restart_and_shares_it_with_no_other():
    code = "from vk.node.lease import replica_name; print(replica_name(10250), end='')"
    restarted = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert restarted == replica_name(10250) != replica_name(10251)

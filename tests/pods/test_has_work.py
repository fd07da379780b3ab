"""The Node keeps its finalizer for as long as a pod may have a running copy."""

from types import SimpleNamespace

from tests.pods.support import PEERING, pod
from vk.peering.config import Options
from vk.peering.live import LiveOptions
from vk.pods import Pods


def test_only_an_unfinished_pod_that_is_no_placeholder_is_work():
    consumer, provider = (SimpleNamespace(role=each) for each in ("consumer", "provider"))
    pods = Pods(PEERING, consumer, provider, LiveOptions(Options(), PEERING.namespaces))
    cache = pods._view.pods

    def after(event, phase, owner="Job"):
        changed = pod() | {"status": {"phase": phase}}
        owners = [{"kind": owner, "uid": "owner"}]
        changed["metadata"] |= {"resourceVersion": "1", "ownerReferences": owners}
        cache._apply(event, changed)
        return pods.has_work

    assert after("ADDED", "Pending") is None  # The list is not complete yet.
    cache.synced.set()
    assert pods.has_work is True
    assert after("MODIFIED", "Succeeded") is False
    assert after("MODIFIED", "Running") is True
    assert after("DELETED", "Running") is False
    assert after("ADDED", "Pending", "DaemonSet") is False

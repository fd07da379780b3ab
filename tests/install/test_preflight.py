"""The rules by which `vk run`, `vk peer` and `vk unpeer` refuse or go on."""

import asyncio

import pytest

from vk.cli.peer import summary
from vk.copies import marks
from vk.errors import VkError
from vk.install import addresses, preflight, run
from vk.kube import parallel, permissions
from vk.kube.permissions import rule
from vk.peering.conditions import Condition
from vk.peering.placement import Placement


def pod(phase="Running", copy_in=None, **metadata):
    record = str(marks.Record(copy_in, "web", "1"))
    conditions = [{"type": marks.OFFLOADED, "status": "True", "message": record}] * bool(copy_in)
    return {
        "metadata": {"namespace": "ci", "name": "web", **metadata},
        "spec": {},
        "status": {"phase": phase, "conditions": conditions},
    }


@pytest.mark.parametrize("after", [{}, {"ci": "elsewhere"}])
@pytest.mark.parametrize(
    ("given", "before"), [(pod("Pending"), {"ci": "builds"}), (pod(copy_in="builds"), {})]
)
def test_a_namespace_with_pods_stays_even_if_the_node_has_forgotten_it(given, before, after):
    with pytest.raises(VkError, match="keep --offload ci=builds"):
        preflight.refuse_stranded([given], before, after)
    preflight.refuse_stranded([given], before, {"ci": "builds"})


@pytest.mark.parametrize(
    "given",
    [
        pod("Succeeded", "builds"),
        pod(ownerReferences=[{"kind": "DaemonSet"}]),
        pod(annotations={"kubernetes.io/config.mirror": "vk"}),
    ],
)
def test_finished_pods_and_placeholders_do_not_keep_a_namespace(given):
    assert preflight.refuse_stranded([given], {"ci": "builds"}, {}) is None


def test_a_runtime_classes_selector_adds_to_the_users_and_may_not_contradict_it():
    placement = Placement({"pool": "a"}, runtime_class="gpu")
    adds, contradicts = ({"scheduling": {"nodeSelector": {k: "b"}}} for k in ("gpu", "pool"))
    assert preflight.joined_selector(placement, adds) == {"pool": "a", "gpu": "b"}
    with pytest.raises(VkError, match="RuntimeClass gpu selects pool=b"):
        preflight.joined_selector(placement, contradicts)


@pytest.mark.parametrize(
    ("given", "allowed"),
    [
        (rule("get", "pods/log"), True),
        (rule("*", "*", "*"), True),
        (rule("get", "pods"), False),
        (rule("get", "pods/log", "apps"), False),
        (rule("get", "pods/log", names=["one"]), False),
    ],
)
def test_a_listed_rule_counts_only_if_it_covers_the_whole_right(given, allowed):
    assert permissions.allows(given, permissions.Right("get", "", "pods/log", "")) == allowed


def test_only_a_servers_own_address_is_among_the_servers():
    servers = ["https://192.0.2.1:443", "https://[fd00::1]:6443"]
    assert all(addresses.is_among(url, servers) for url in ("https://192.0.2.1", servers[1]))
    assert not any(
        addresses.is_among(u, servers) for u in ("https://192.0.2.1:1", "https://api.test")
    )


def test_peer_calls_the_node_ready_only_if_nothing_keeps_pods_off():
    assert "is Ready" in summary("edge", ["ci"], {}, [])
    cordoned = Condition("Schedulable", False, "Cordon", "the node is cordoned", "Uncordon it.")
    said = summary("edge", ["ci"], {}, [cordoned])
    assert "Uncordon it." in said and "Ready" not in said


def test_a_nodes_spare_ports_depend_on_its_name_alone():
    """A vk that came back on another port would have to wait for its own Lease to expire."""
    assert run.spare_ports("edge") == list(range(20945, 20953)) != run.spare_ports("home")


async def test_parallel_work_keeps_its_order_and_its_limit_and_stops_at_a_failure():
    busy, most, begun = set(), 0, []

    async def work(number):
        nonlocal most
        begun.append(number)
        busy.add(number)
        most = max(most, len(busy))
        await asyncio.sleep(0.001 * (number % 3))
        busy.remove(number)
        if number < 0:
            raise VkError("negative")
        return -number

    assert await parallel.each(work, range(100)) == [-number for number in range(100)]
    assert most == parallel.AT_ONCE
    with pytest.raises(VkError, match="negative"):
        await parallel.each(work, [-3, *range(1000, 2000)])
    assert max(begun) < 1100

"""The usage that the agent publishes, and what vk makes of the agent's state."""

import base64
import random
import zlib

import pytest

from vk.node import usage
from vk.node.agent_health import judge, report_in
from vk.node.usage import Usage, pack, unpack
from vk.peering.conditions import Condition
from vk.peering.report import AgentReport


def nodes(count, name_bits):
    chance = random.Random(0)
    return {
        f"node-{chance.getrandbits(name_bits):x}": {
            "cpu": chance.randrange(64000),
            "memory": chance.randrange(1 << 18) * (1 << 20) * 1000,
            "pods": chance.randrange(1, 110) * 1000,
        }
        for _ in range(count)
    }


def test_the_largest_cluster_is_published_whole():
    published = Usage(nodes(5000, 128), ["ci"])
    assert unpack({"binaryData": pack(published)}) == published


def test_too_much_usage_loses_the_idlest_nodes_and_made_up_resources_first():
    many = nodes(5000, 960)
    many["busy"] = {f"a.example/{n}": 1 for n in range(1000)} | {"cpu": 1, "pods": 200_000}
    packed = pack(Usage(many))
    kept = unpack({"binaryData": packed}).nodes
    assert len(base64.b64decode(packed["usage"])) <= usage.MAX_PACKED
    assert len(kept["busy"]) == usage.MAX_RESOURCES and kept["busy"]["cpu"] == 1
    dropped = [many[name]["pods"] for name in many.keys() - kept.keys()]
    assert max(dropped) <= min(each["pods"] for each in kept.values())


@pytest.mark.parametrize(
    "data",
    [b"", b"not zlib", zlib.compress(b'{"nodes": 1}'), zlib.compress(b" " * (17 << 20) + b"{}")],
    ids=["empty", "damaged", "mistyped", "huge"],
)
def test_damaged_usage_is_not_taken_for_none(data):
    assert unpack({"binaryData": {"usage": base64.b64encode(data).decode()}}) is None


RUNNING = {"spec": {"replicas": 1}, "status": {"readyReplicas": 1}}
GOOD = AgentReport(conditions=[Condition("NamespacesReady", True)], namespaces=["ci-edge"])
FAILING = AgentReport(conditions=[Condition("NamespacesReady", False, "UnsafeLevel", "no level")])


@pytest.mark.parametrize(
    ("deployment", "report", "reason", "progressing"),
    [
        (RUNNING, GOOD, "", False),
        (None, GOOD, "AgentAway", False),
        ({"spec": {"replicas": 0}, "status": {}}, GOOD, "AgentAway", False),
        ({"spec": {"replicas": 1}, "status": {}}, GOOD, "AgentAway", True),
        (RUNNING, report_in({"data": {"report": "{"}}), "NoReport", True),
        (RUNNING, FAILING, "UnsafeLevel", False),
    ],
)
def test_the_agent_is_ready_while_it_runs_with_no_fault(deployment, report, reason, progressing):
    found = judge("home/vk-edge-agent", deployment, report, {"ci": "ci-edge"})
    assert (found.ok, found.reason, found.progressing) == (not reason, reason, progressing)


def test_a_namespace_that_only_the_consumer_offloads_is_named():
    found = judge("home/vk-edge-agent", RUNNING, GOOD, {"ci": "ci-edge", "shop": "shop-edge"})
    assert not found.ok and "offloads shop=shop-edge, which" in found.message


@pytest.mark.parametrize(
    ("wanted", "offered", "ok"),
    [(True, False, False), (True, True, True), (False, False, True), (True, None, True)],
)
def test_a_network_that_only_the_consumers_release_has_is_named(wanted, offered, ok):
    found = judge("home/vk-edge-agent", RUNNING, AgentReport(network=offered), {}, network=wanted)
    assert (found.ok, found.reason) == (ok, "" if ok else "NetworkNotGranted")

"""Which blocks a cluster chooses for the other's pods, and what a router does with them."""

import ipaddress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vk.gateway.pod_ips.choice import choose, service_range
from vk.peering import ranges
from vk.peering.ranges import MAX_BLOCKS, SPARE_BLOCKS, Block
from vk.router.rules import Layout, layout

PODS = {"10.42.0.0/16": "its pods are in"}
APART = Block("10.44.0.0/16", "250.1.0.0/16")
MOVED = Block("10.42.0.0/16", "250.2.0.0/16", "in use")

blocks = st.builds("10.{}.0.0/16".format, st.integers(40, 52)) | st.sampled_from(SPARE_BLOCKS)
networks = blocks | st.sampled_from(["10.40.0.0/14", "10.0.0.0/8", "192.168.0.0/16"])


def chosen(*wanted, before=(), taken=PODS, seed="edge"):
    return choose(wanted, before, taken, seed)


def test_a_range_that_the_cluster_does_not_use_is_seen_as_it_is():
    (block,) = chosen("10.44.0.0/16")
    assert ranges.seen_address([block], "10.44.3.7") == "10.44.3.7"


def test_a_range_that_the_cluster_uses_is_seen_in_a_spare_block_with_the_reason():
    (block,) = chosen("10.42.0.0/16")
    assert ranges.describe(block) == (
        f"10.42.0.0/16 as {block.spare}, because its pods are in 10.42.0.0/16"
    )
    seen = ranges.seen_address([block], "10.42.3.7")
    assert seen.startswith("250.") and seen.endswith(".3.7")
    assert ranges.real_address([block], seen) == "10.42.3.7"
    assert ranges.real_address([block], "10.42.3.7") is None


@pytest.mark.parametrize("block", ["8.8.0.0/16", "169.254.0.0/16", "127.0.0.0/16", "0.0.0.0/16"])
def test_the_other_cluster_cannot_claim_addresses_that_are_not_private(block):
    assert chosen(block)[0].refusal == "it is no private range"


def test_a_block_keeps_its_place_and_never_returns_from_its_spare_one():
    assert chosen("10.44.0.0/16", "10.42.0.0/16", before=[MOVED, APART], taken={}) == [MOVED, APART]
    assert chosen(before=[MOVED, APART]) == [MOVED, APART]


def test_a_block_gives_way_to_an_address_that_the_cluster_gets_later():
    (block,) = chosen(before=[APART], taken={"10.32.0.0/11": "a node has a route into"})
    assert block == Block(APART.real, APART.spare, "a node has a route into 10.32.0.0/11")


def test_past_the_limit_a_block_with_no_pod_gives_way():
    before = chosen(*(f"10.{n}.0.0/16" for n in range(MAX_BLOCKS)))
    wanted = [each.real for each in before[1:]] + ["10.99.0.0/16"]
    assert [each.real for each in chosen(*wanted, before=before)] == wanted


@given(st.lists(st.tuples(st.lists(blocks, max_size=10), st.sets(networks)), max_size=4), st.text())
def test_no_choice_captures_an_address_of_the_clusters_own(rounds, seed):
    found = []
    for wanted, own in rounds:
        taken = dict.fromkeys(own, "it is in")
        found = choose(wanted, found, taken, seed.encode(errors="replace").decode())
        assert len({each.spare for each in found}) == len(found) <= MAX_BLOCKS
        assert choose(wanted, found, taken, "another") == found
        for each in found:
            seen = ipaddress.IPv4Network(each.seen)
            assert not any(seen.overlaps(ipaddress.IPv4Network(network)) for network in own)


def test_a_few_cluster_ips_show_the_size_of_their_range():
    assert service_range([]) == []
    assert service_range(["10.43.0.0/16"]) == ["10.43.0.0/16"]
    assert service_range(["10.96.0.0/16", "10.107.0.0/16"]) == ["10.96.0.0/12"]
    assert service_range(["10.43.0.0/16", "172.20.0.0/16"]) == ["10.43.0.0/16", "172.20.0.0/16"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        '[{"real": "0.0.0.0/0", "spare": "250.1.0.0/16"}]',
        '[{"real": "10.256.0.0/16", "spare": "250.1.0.0/16"}]',
        '[{"real": "10.1.0.0/16\\n", "spare": "250.1.0.0/16"}]',
        msgspec.json.encode([APART] * (MAX_BLOCKS + 1)).decode(),
    ],
)
def test_damaged_blocks_are_not_read(text):
    assert ranges.read({"data": {ranges.KEY: text}}) is None


def test_the_consumer_captures_what_its_clients_dial():
    captured = {APART.real: APART.real, MOVED.spare: MOVED.spare}
    assert layout([APART, MOVED], [], [MOVED.real], "consumer") == Layout(captured, {})


def test_the_provider_captures_only_spare_blocks():
    found = layout([APART], [MOVED], [], "provider")
    assert found.captured == {APART.spare: APART.real}
    assert found.translated == {APART.real: APART.spare, MOVED.spare: MOVED.real}


@pytest.mark.parametrize("side", ["consumer", "provider"])
@pytest.mark.parametrize("routed", ["10.44.0.0/16", "10.0.0.0/8"])
def test_a_router_takes_no_address_that_its_node_has_a_route_for(side, routed):
    assert layout([APART], [], [routed], side) == Layout({}, {})


def test_a_router_takes_no_public_address_whatever_it_is_told():
    public = Block("8.8.0.0/16", "9.9.0.0/16")
    assert layout([public], [public], [], "consumer") == Layout({}, {})

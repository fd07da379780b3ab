"""The division of amounts and of time, with no I/O."""

import itertools
import random
from collections import Counter

import pytest

from vk.runtime.fairness import Turns, Usage, tenant_of

LIMIT = 10_000


def take_all(usage, tenant):
    """Take one at a time until refused, and return how many that gave."""
    count = 0
    while usage.available(tenant, LIMIT) > 0:
        usage.hold(object(), tenant)
        count += 1
    return count


def test_one_pod_gets_half_of_an_idle_gateway_and_leaves_room_for_its_neighbour():
    usage = Usage()
    assert take_all(usage, tenant_of("shop/a", "shop/db")) == 5120
    assert take_all(usage, tenant_of("shop/b", "shop/db")) == 1024


def test_a_namespace_leaves_a_fifth_however_many_pods_and_targets_it_has():
    usage = Usage()
    for number in range(500):
        take_all(usage, tenant_of(f"shop/{number}", f"target-{number % 50}/db"))
    assert usage.total == 8000
    assert take_all(usage, tenant_of("blog/a", "target-0/db")) == 1024


@pytest.mark.parametrize("clients", ["ingress/", "/"], ids=["ingress", "outside"])
def test_the_servers_of_one_namespace_do_not_use_up_a_shared_client(clients):
    usage = Usage()
    for number in range(100):
        take_all(usage, tenant_of(f"{clients}{number}", "shop/slow"))
    assert take_all(usage, tenant_of(f"{clients}0", "blog/web")) == 1024


@pytest.mark.parametrize("limit", [0, 1, 2, 7, 10, 100])
def test_the_quick_check_for_room_agrees_with_the_share(limit):
    rng, usage = random.Random(limit), Usage()
    for holder in range(2 * limit + 1):
        for tenant in itertools.product("ab", repeat=3):
            assert usage.has_room(tenant, limit) == (usage.available(tenant, limit) > 0)
        usage.hold(holder, tuple(rng.choices("aaab", k=3)))


def test_the_heaviest_is_found_by_namespace_then_by_pod_then_by_size_and_age():
    usage = Usage()
    usage.hold("largest", ("blog", "a"), 10)
    for holder, pod, size in (("w", "a", 5), ("x", "b", 3), ("y", "b", 4), ("z", "b", 4)):
        usage.hold(holder, ("shop", pod), size)
    assert [usage.pop_heaviest() for _ in range(3)] == ["y", "z", "largest"]


@pytest.mark.parametrize("seed", range(5))
def test_any_use_keeps_within_the_limit_and_leaves_nothing_behind(seed):
    rng, usage, sizes = random.Random(seed), Usage(), {}
    tenants = [tuple(rng.choices("abc", k=3)) for _ in range(40)]
    for _ in range(2000):
        tenant = tenants[holder := rng.randrange(len(tenants))]
        most = max(0, usage.size_of(holder) + usage.available(tenant, LIMIT))
        sizes[holder] = rng.choice([0, most, rng.randint(0, most)])
        usage.hold(holder, tenant, sizes[holder])
        assert usage.total == sum(sizes.values()) <= LIMIT
        assert usage.held_by(tenant[:1]) == sum(
            size for each, size in sizes.items() if tenants[each][0] == tenant[0]
        )
    for holder in sizes:
        usage.release(holder)
    assert (len(usage), usage.total, usage._root.parts) == (0, 0, {})


def test_time_is_divided_by_namespace_and_then_by_pod_whatever_their_items_cost():
    turns, spent = Turns(10), Counter()
    costs = {("shop", str(pod)): 10 for pod in range(50)} | {("blog", "a"): 1, ("blog", "b"): 5}
    for tenant in costs:
        for number in range(20):
            turns.add((tenant, number), tenant)
    while spent.total() < 20_000:
        item, tenant = turns.pop()
        turns.add(item, tenant)
        turns.charge(tenant, costs[tenant])
        spent[tenant] += costs[tenant]
    assert spent["blog", "a"] == spent["blog", "b"] == 5000
    assert {spent["shop", str(pod)] for pod in range(50)} == {200}


def test_an_item_keeps_its_place_and_a_discarded_one_leaves_nothing_behind():
    turns = Turns(1)
    for item in "abca":
        turns.add(item, ("shop", "pod"))
    turns.discard("b")
    assert [turns.pop()[0], turns.pop()[0]] == ["a", "c"]
    assert (len(turns), turns._root.parts) == (0, {})

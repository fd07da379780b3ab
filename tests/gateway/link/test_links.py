import asyncio
import time

import pytest

from tests.gateway.link.support import KEYS, Cable, talks, until
from tests.ports import free_port
from vk.errors import VkError
from vk.link import Failure, generate_keys, heartbeat, link, redial
from vk.link.messages import MAX_MESSAGE, Kind, State, label
from vk.link.yamux import HEADER, PING, SYN


def count(gateway):
    return len(gateway.links._links)


async def two_replicas(world, order):
    far = {name: world.gateway(name, KEYS[1]).serve() for name in "ab"}
    for gateway in far.values():
        gateway.links.set_replicas(far)
    cable = Cable(world, *(far[name].port for name in order))
    near = world.gateway("near", KEYS[0]).dial(cable.port)
    await until(lambda: near.links.peers.keys() == far.keys())
    return near, far["a"], far["b"], cable


async def test_each_end_knows_the_other_and_the_round_trip(pair):
    near, far = pair
    await until(lambda: near.links.peers["far"] > 0 and far.links.peers["near"] > 0)
    assert near.links.failure is None


async def test_every_named_replica_gets_one_link_and_duplicates_are_dropped(world):
    near, a, b, cable = await two_replicas(world, "aaab")
    await until(lambda: (count(near), count(a), count(b)) == (2, 1, 1))
    assert cable.dials >= 4
    assert a.links.failure is None


async def test_a_replica_that_is_named_later_gets_a_link(world):
    a, b = (world.gateway(name, KEYS[1]).serve() for name in "ab")
    near = world.gateway("near", KEYS[0]).dial(Cable(world, a.port, b.port).port)
    await until(lambda: near.links.up)
    a.links.set_replicas(["a", "b"])
    await until(lambda: b.links.up)


async def test_a_route_that_hangs_does_not_keep_the_next_from_being_tried(world, quick):
    far = world.gateway("far", KEYS[1]).serve()
    hangs = world.listener().getsockname()[1]
    near = world.gateway("near", KEYS[0]).dial(hangs, free_port(), far.port)
    await until(lambda: near.links.up)


async def test_routes_and_keys_may_come_late(world, quick):
    far, near = world.gateway("far", None).serve(), world.gateway("near", None)
    near.dial()
    near.links.set_keys(KEYS[0])
    await asyncio.sleep(0)
    near.dial(far.port)
    await until(lambda: near.links.failure)
    assert near.links.failure[0] is Failure.NO_GATEWAY
    far.links.set_keys(KEYS[1])
    await until(lambda: near.links.up)


async def test_new_keys_end_old_links_and_the_same_keys_do_not(world, quick):
    near, far = await world.pair()
    ends = await world.connection(near, far)
    near.links.set_keys(KEYS[0])
    await talks(*ends)
    new = generate_keys()
    far.links.set_keys(new[1])
    with pytest.raises(ConnectionResetError):
        await ends[0].read()
    await until(lambda: near.links.failure[0] is Failure.WRONG_KEYS)
    near.links.set_keys(new[0])
    await until(lambda: near.links.up and far.links.up)


async def test_a_draining_replica_gets_streams_only_when_it_is_the_last(world):
    near, a, b, _ = await two_replicas(world, "ab")
    a.links.drain()
    await until(lambda: any(peer.draining for peer in near.links._usable.values()))
    for _ in range(3):
        await world.connection(near, [a, b])
    assert (len(a.resolved), len(b.resolved)) == (0, 3)
    await talks(*await world.connection(a, near))
    await b.stop()
    await until(lambda: "b" not in near.links.peers)
    await talks(*await world.connection(near, a))


async def test_a_replica_that_stops_breaks_only_its_own_connections(world):
    near, a, b, _ = await two_replicas(world, "ab")
    await until(lambda: a.links.up and b.links.up)
    doomed, other = await world.connection(a, near), await world.connection(b, near)
    await a.stop()
    with pytest.raises(ConnectionResetError):
        await doomed[1].read()
    await talks(*other)


async def test_a_short_cut_stops_new_connections_and_spares_open_ones(world, quick, monkeypatch):
    monkeypatch.setattr(heartbeat, "DEAD_TICKS", 10_000)
    near, far = await world.pair(cable=True)
    changes = []
    near.links.listen(lambda: changes.append(near.links.up))
    ends = await world.connection(near, far)
    await talks(*ends)
    near.cable.cut()
    unacknowledged = await world.connect(near.forward(far))
    with pytest.raises(ConnectionResetError):
        await unacknowledged.read()
    assert near.links.failure[0] is Failure.SILENT
    assert near.links.peers == {}
    await until(lambda: near.cable.dials > 2)
    near.cable.mend()
    await talks(*ends)
    assert changes == [False, True]


async def test_a_long_cut_resets_open_connections(world, quick, monkeypatch):
    monkeypatch.setattr(heartbeat, "DEAD_TICKS", heartbeat.SILENT_TICKS + 2)
    near, far = await world.pair(cable=True)
    ends = await world.connection(near, far)
    await talks(*ends)
    near.cable.cut()
    for end in ends:
        with pytest.raises(ConnectionResetError):
            await end.read()


async def test_a_replaced_link_that_revives_finishes_its_streams_and_ends(
    world, quick, monkeypatch
):
    monkeypatch.setattr(heartbeat, "DEAD_TICKS", 10_000)
    near, far = await world.pair(cable=True)
    ends = await world.connection(near, far)
    await talks(*ends)
    near.cable.cut()
    await until(lambda: not near.links.up and not far.links.up)
    near.cable.mend(old_too=False)
    await until(lambda: near.links.up and far.links.up)
    near.cable.old.set()
    await talks(*ends)
    newer = await world.connection(far, near)
    for end in ends:
        end.sock.close()
    await until(lambda: count(near) == count(far) == 1)
    await talks(*newer)


async def test_a_pause_of_this_process_is_not_taken_for_silence(world, quick):
    near, far = await world.pair()
    changes = []
    near.links.listen(lambda: changes.append(near.links.up))
    time.sleep(link.TICK * (heartbeat.SILENT_TICKS + 2))
    await talks(*await world.connection(near, far))
    assert not changes


async def test_the_latest_document_arrives_last_and_on_each_new_link(world, pair):
    near, far = pair
    seen, large = [], bytes(MAX_MESSAGE)
    near.links.on_document = seen.append
    for document in (b"1", large, b"2", large[:-1] + b"!"):
        far.links.publish(document)
        await asyncio.sleep(0)
    await until(lambda: seen and seen[-1] == document)
    late, late_seen = world.gateway("late", KEYS[0]).dial(far.port), []
    late.links.on_document = late_seen.append
    await until(lambda: late_seen == [document])
    with pytest.raises(VkError, match="too large"):
        far.links.publish(large + b"!")


async def test_after_publishing_stops_a_new_link_gets_no_document(world):
    far = world.gateway("far", KEYS[1]).serve()
    far.links.publish(b"old")
    far.links.publish(None)
    near, seen = world.gateway("near", KEYS[0]).dial(far.port), []
    near.links.on_document = seen.append
    await until(lambda: far.links.up)
    far.links.publish(b"new")
    await until(lambda: seen)
    assert seen == [b"new"]


async def test_a_question_gets_its_answer_or_an_error(world, pair):
    near, far = pair

    async def answer(question):
        return str(1 / int(question)).encode()

    near.links.on_question = answer
    with pytest.raises(VkError, match="gave no answer"):
        await far.links.ask(b"0")
    assert await far.links.ask(b"4") == b"0.25"
    with pytest.raises(VkError, match="no link"):
        await world.gateway("alone", None).links.ask(b"4")


@pytest.mark.parametrize("fault", ["frame", "record", "state", "flood"])
async def test_a_corrupt_link_ends_and_the_other_goes_on(world, fault):
    near, a, b, _ = await two_replicas(world, "ab")
    await until(lambda: a.links.up and b.links.up)
    other = await world.connection(b, near)
    (bad,) = a.links._links
    (victim,) = (each for each, peer in near.links._usable.items() if peer.replica == "a")
    if fault == "frame":
        bad._wire.send(b"\xff" * HEADER.size)
    elif fault == "record":
        bad._wire._sock.send(b"\x17\x03\x03\x00\x20" + bytes(32))
    elif fault == "state":
        await bad.exchange(Kind.STATE, b'{"replica": 7}')
    else:
        asyncio.get_running_loop().remove_reader(bad._wire._sock.fileno())
        while not victim.ended:
            if not bad._wire.unsent:
                bad._wire.send(HEADER.pack(0, PING, SYN, 0, 0) * 20_000)
            await asyncio.sleep(0)
    await until(lambda: victim.ended)
    await talks(*other)


async def test_a_stream_of_an_unknown_kind_is_reset_and_the_link_stays(pair):
    (ours,) = pair[0].links._links
    assert label(200) == b"\xc8\x00\x00"
    assert await ours.exchange(200, b"from a later version") is None
    assert await ours.exchange(Kind.DOCUMENT, bytes(MAX_MESSAGE + 1)) is None
    assert await ours.exchange(Kind.DOCUMENT, b"") == b""


@pytest.mark.parametrize(
    ("linked", "missing"),
    [
        ([], None),
        ([State("a")], set()),
        ([State("a", frozenset("ab"))], {"b"}),
        ([State("a", frozenset("ab")), State("b", frozenset("bc"))], {"c"}),
        ([State("a", frozenset("a"), draining=True)], None),
        ([State("a", frozenset("az"), draining=True), State("b", frozenset("ab"))], set()),
    ],
)
def test_which_replicas_still_need_a_link(linked, missing):
    assert redial.missing(linked) == missing

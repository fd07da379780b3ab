"""Our client against the Go library's server, and our server against its client."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
import uvloop

import tunnel
from tests.interop.pairings import go_client, go_server, small_socket
from tests.interop.peer import VERSIONS, NoGo, build
from tests.lab.options import ROOT
from tests.tunnel import promises
from tests.tunnel.support import DEFAULTS, assert_works, receive, send, until
from tunnel.limits import MIB

IDLE = 64  # Seconds: past Go's read deadline, and past the first sync from either client.

each_pairing = pytest.mark.parametrize("pairing", [go_server, go_client])
each_direction = pytest.mark.parametrize("step", [1, -1], ids=["to_client", "to_server"])


@pytest.fixture(scope="module")
def peers():
    try:
        return {version: build(version) for version in VERSIONS}
    except NoGo as error:
        problem = f"the tunnel was NOT checked against the Go library: {error}"
    if os.environ.get("CI") == "true":
        pytest.fail(problem)
    warnings.warn(problem, stacklevel=1)
    pytest.skip(problem)


@pytest.fixture(params=VERSIONS)
def peer(request, peers):
    return peers[request.param]


@pytest.fixture(scope="module", autouse=True)
def idling(peers):
    """The idle test's outcome for each peer. They idle on threads while the other tests run."""
    abandon = threading.Event()
    with ThreadPoolExecutor() as pool:
        yield {peer: pool.submit(uvloop.run, idle(peer, abandon)) for peer in peers.values()}
        abandon.set()


async def idle(peer, abandon):
    mute = replace(DEFAULTS, ping_interval=10 * IDLE, close_timeout=0.1)
    async with go_server(peer) as one, go_client(peer) as two, go_server(peer, mute) as control:
        streams = [await one.open(), await two.open()]
        if await asyncio.to_thread(abandon.wait, IDLE):
            return None
        for stream in (*streams, await one.open(), await two.open()):
            await assert_works(*stream)
        return await receive(await control.call("forbidden"))


@each_pairing
@pytest.mark.parametrize("delays", [(0.001, 0.001), (0, 0.001), (0.001, 0)], ids=str)
async def test_bulk_flows_both_ways_at_once_to_slow_readers(peer, pairing, delays):
    async with pairing(peer) as ends:
        await promises.bulk_both_ways(ends, 48, *delays)


@pytest.mark.parametrize("delays", [(0.001, 0), (0, 0.001)], ids=["slow_reader", "slow_cat"])
async def test_cat_behind_our_client_neither_deadlocks_nor_overflows(peer, delays):
    async with go_server(peer) as ends:
        await promises.cat(*await ends.open(), 96, *delays)


async def test_a_program_can_write_much_before_it_reads_its_waiting_input(peer):
    async with go_server(peer) as ends:
        await promises.output_with_input_unread(ends)


@pytest.mark.soak
@pytest.mark.parametrize("delays", [(0.001, 0), (0, 0.001), (0, 0)], ids=str)
async def test_a_gibibyte_passes_through_cat_within_the_buffer_limit(peer, delays):
    async with go_server(peer) as ends:
        await promises.cat(*await ends.open(), 1024, *delays)


@each_pairing
async def test_200_parallel_streams_keep_their_bytes_apart(peer, pairing):
    async with pairing(peer) as ends:
        await promises.parallel_streams(ends, 200)


@each_pairing
@each_direction
async def test_a_stalled_reader_stops_its_sender_and_no_other_stream(peer, pairing, step):
    async with pairing(peer) as ends:
        await promises.stalled_reader(ends, *(await ends.open())[::step])


async def test_many_stalled_uploads_wait_within_a_budget_and_lose_nothing(peer):
    budget = tunnel.Budget(96 * MIB)
    async with go_server(peer, replace(DEFAULTS, budget=budget)) as ends:
        streams = [await ends.open() for _ in range(60)]  # At 2 MiB each, they would not fit.
        sent = await promises.together(*(promises.fill(near) for near, _ in streams))
        await promises.bulk_both_ways(ends, 8, 0, 0)
        await promises.cat(*await ends.open(), 8, 0, 0)
        assert budget.evictions == 0
        for (_, far), size in zip(streams, sent, strict=True):
            assert await receive(far, size) == bytes(size)


@each_pairing
async def test_a_stream_paused_in_both_directions_recovers(peer, pairing):
    async with pairing(peer) as ends:
        await promises.both_stalled(ends)


@each_pairing
@each_direction
async def test_closing_loses_no_bytes_already_sent(peer, pairing, step):
    async with pairing(peer) as ends:
        await promises.close_after_writing(*(await ends.open())[::step])


async def test_a_refused_dial_leaves_the_session_with_gos_server_up(peer):
    async with go_server(peer) as ends:
        assert await receive(await ends.call("forbidden")) == b""
        await assert_works(*await ends.open())


async def test_a_dial_that_gos_client_fails_closes_only_that_stream(peer):
    async with go_client(peer) as ends:
        with small_socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            assert await receive(await ends.call("{}:{}".format(*deaf.getsockname()))) == b""
        await assert_works(*await ends.open())


async def test_gos_server_keeps_the_streams_that_our_sync_lists(peer):
    async with go_server(peer, replace(DEFAULTS, sync_interval=0.001)) as ends:
        await promises.parallel_streams(ends, 50)


async def test_gos_server_forgets_a_session_that_we_close(peer):
    async with go_server(peer) as ends:
        near, far = await ends.open()
        await ends.client.close()
        assert await receive(near) == await receive(far) == b""
        assert b"failed to find Session" in await receive(await ends.call("forbidden"))


async def test_streams_that_gos_server_abandons_are_released(peer):
    async with go_server(peer) as ends:
        for _ in range(100):
            near, far = await ends.open()
            await send(far, b"never read")
            near.close()
        await until(lambda: ends.client.connections == 0)


async def test_a_killed_clients_stalled_upload_is_released_once_the_program_writes(peer):
    limits = replace(DEFAULTS, drain_timeout=3600, unheard_timeout=0.3)
    async with go_server(peer, limits) as ends:
        near, far = await ends.open()
        await promises.fill(near)
        near.close()

        def talk_until_released():
            with suppress(ConnectionError):
                far.send(b"working")
            return ends.client.connections == 0

        await until(talk_until_released)


@pytest.mark.parametrize("version", VERSIONS)
def test_each_peer_is_built_on_the_version_that_it_is_named_for(peers, version):
    assert f"github.com/rancher/remotedialer\t{version}\t".encode() in peers[version].read_bytes()


def test_the_benchmark_measures_both_clients(tmp_path):
    figures = tmp_path / "figures.json"
    options = ["--only=tunnel", "--rounds=1", "--scale=0.01", f"--json={figures}"]
    subprocess.run([sys.executable, "-m", "tests.bench", *options], cwd=ROOT, check=True)
    rows = json.loads(figures.read_text())["rows"]
    assert rows and all(row["compared"][0] > 0 for row in rows)


def test_idle_sessions_outlive_the_deadline_that_drops_a_client_without_pings(idling, peer):
    assert b"failed to find Session" in idling[peer].result()

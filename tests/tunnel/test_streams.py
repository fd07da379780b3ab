"""Our client against our server."""

import asyncio
import gc
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import tunnel
from tests.tunnel import promises
from tests.tunnel.support import (
    KEY,
    assert_works,
    open_files,
    pair,
    receive,
    send,
    until,
)
from tunnel.stream import Stream

pytestmark = pytest.mark.usefixtures("leaves_nothing")
each_direction = pytest.mark.parametrize("step", [1, -1], ids=["to_client", "to_server"])


async def test_the_client_dials_what_the_server_asks_for():
    async with pair() as ends:
        near = ends.enter_context(await ends.server.dial(KEY, "tcp", "[::1]:10250"))
        await assert_works(near, await ends.dialed())
        assert ends.targets == [("tcp", "[::1]:10250")]
        assert ends.client.connections == 1


async def test_bulk_flows_both_ways_at_once_to_slow_readers():
    async with pair() as ends:
        await promises.bulk_both_ways(ends, 16, 0.001, 0.001)


async def test_a_program_that_reads_only_when_it_can_write_does_not_deadlock():
    async with pair() as ends:
        await promises.cat(*await ends.open(), 24, 0.001, 0)


async def test_parallel_streams_keep_their_bytes_apart():
    async with pair() as ends:
        await promises.parallel_streams(ends)


@each_direction
async def test_a_stalled_reader_stops_its_sender_and_no_other_stream(step):
    async with pair() as ends:
        await promises.stalled_reader(ends, *(await ends.open())[::step])


async def test_a_stream_paused_in_both_directions_recovers():
    async with pair() as ends:
        await promises.both_stalled(ends)


@each_direction
async def test_closing_loses_no_bytes_already_sent(step):
    async with pair() as ends:
        await promises.close_after_writing(*(await ends.open())[::step])


async def test_half_closing_closes_both_directions():
    async with pair() as ends:
        near, far = await ends.open()
        near.shutdown(1)
        assert await receive(far) == await receive(near) == b""


async def test_a_writer_that_never_reads_learns_that_the_other_end_has_gone():
    async with pair() as ends:
        near, far = await ends.open()
        near.close()
        with pytest.raises(ConnectionError):
            await asyncio.wait_for(promises.pour(far, 1 << 20), 30)


async def test_an_answer_arrives_although_the_question_was_left_unread():
    async with pair() as ends:
        near, far = await ends.open()
        await promises.fill(near)
        await send(far, b"no, thank you")
        far.close()
        assert await receive(near, 13) == b"no, thank you"


async def test_abandoned_streams_leave_no_task_socket_or_object():
    async with pair() as ends:
        tasks, files = len(asyncio.all_tasks()), open_files()
        for index in range(1000):
            stream = await ends.open()
            await send(stream[index % 2], b"never read")
            for sock in stream[:: 1 if index % 4 < 2 else -1]:
                sock.close()
        await until(lambda: ends.client.connections == 0 and open_files() == files)
        assert len(asyncio.all_tasks()) == tasks
        gc.collect()
        assert not [each for each in gc.get_objects() if type(each) is Stream]


async def test_the_server_refuses_a_stream_past_its_limit_until_one_closes():
    async with pair(replace(tunnel.Limits(), streams=1)) as ends:
        near, far = await ends.open()
        with pytest.raises(tunnel.DialRefused, match="limit of 1 streams"):
            await ends.open()
        await assert_works(near, far)
        near.close()
        assert await receive(far) == b""
        await until(lambda: ends.client.connections == 0)
        await assert_works(*await ends.open())


async def test_closing_a_session_ends_its_streams_at_both_ends():
    async with pair() as ends:
        near, far = await ends.open()
        await ends.client.close()
        assert await ends.client.wait_closed() == "closed by this end"
        assert ends.client.connections == 0
        assert not ends.server.has_session(KEY)
        assert await receive(near) == await receive(far) == b""


def test_a_limit_must_be_positive():
    with pytest.raises(ValueError, match="streams must be above zero"):
        tunnel.Limits(streams=0)


def test_the_manuals_example_runs():
    root = Path(__file__).parents[2]
    example = (root / "docs/reference/tunnel.md").read_text().split("```python")[1].split("```")[0]
    output = subprocess.check_output([sys.executable, "-c", example], cwd=root, timeout=30)
    assert output == b"hello from the client's side\n"

"""What every pairing of client and server must do, ours with ours and ours with Go's."""

import asyncio
import random
import zlib

from tests.tunnel.support import PATIENCE, assert_works, receive, send
from tunnel.limits import MIB

NOISE = random.Random(1).randbytes(MIB + 1)


async def pour(sock, mebibytes):
    """Send data that does not repeat at any round offset. Returns its checksum."""
    checksum = 0
    for index in range(mebibytes):
        piece = (NOISE[index:] + NOISE[:index])[:MIB]
        checksum = zlib.crc32(piece, checksum)
        await send(sock, piece)
    return checksum


async def sip(sock, mebibytes, *, delay=0.0, echo=False):
    """Receive, waiting `delay` after every 64 KiB. Returns the checksum."""
    checksum = 0
    for _ in range(mebibytes * 16):
        piece = await receive(sock, MIB // 16)
        assert piece, "the stream ended early"
        checksum = zlib.crc32(piece, checksum)
        if echo:
            await send(sock, piece)
        await asyncio.sleep(delay)
    return checksum


async def together(*work):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


async def fill(sock):
    """Send until the other end has taken nothing for a while. Returns the bytes sent."""
    sent = refusals = 0
    async with asyncio.timeout(PATIENCE):
        while refusals < 20:
            try:
                sent += sock.send(bytes(MIB))
                refusals = 0
                await asyncio.sleep(0)
            except BlockingIOError:
                refusals += 1
                await asyncio.sleep(0.01)
    return sent


async def bulk_both_ways(ends, mebibytes, near_delay, far_delay):
    near, far = await ends.open()
    down, up, got_down, got_up = await together(
        pour(near, mebibytes),
        pour(far, mebibytes),
        sip(far, mebibytes, delay=far_delay),
        sip(near, mebibytes, delay=near_delay),
    )
    assert (got_down, got_up) == (down, up)


async def cat(source, echoer, mebibytes, reader_delay, cat_delay):
    """The echoer reads nothing while it cannot write."""
    sent, _, returned = await together(
        pour(source, mebibytes),
        sip(echoer, mebibytes, delay=cat_delay, echo=True),
        sip(source, mebibytes, delay=reader_delay),
    )
    assert returned == sent


async def parallel_streams(ends, count=200):
    async def talk(index, near, far):
        question, answer = NOISE[index:][:50_000], NOISE[-index - 1 :: -1][:50_000]
        got = await together(
            receive(far, 50_000), receive(near, 50_000), send(near, question), send(far, answer)
        )
        assert got[:2] == [question, answer]

    streams = [await ends.open() for _ in range(count)]
    await together(*(talk(index, *stream) for index, stream in enumerate(streams)))


async def stalled_reader(ends, source, sink):
    sent = await fill(source)
    assert sent < 64 * MIB
    await assert_works(*await ends.open())
    assert await receive(sink, sent) == bytes(sent)


async def both_stalled(ends):
    near, far = await ends.open()
    down, up = await together(fill(near), fill(far))
    await assert_works(*await ends.open())
    assert await together(receive(far, down), receive(near, up)) == [bytes(down), bytes(up)]


async def output_with_input_unread(ends):
    near, far = await ends.open()
    sent = await fill(near)
    pouring = asyncio.create_task(pour(near, 64))
    for _ in range(10):
        await send(far, b"working")
        assert await receive(near, 7) == b"working"
    output, got = await together(pour(far, 40), sip(near, 40))
    assert got == output
    assert await receive(far, sent) == bytes(sent)
    assert await sip(far, 64) == await pouring


async def close_after_writing(source, sink):
    async def write_and_close():
        checksum = await pour(source, 12)
        source.close()
        return checksum

    sent, got = await together(write_and_close(), sip(sink, 12, delay=0.001))
    assert got == sent
    assert await receive(sink) == b""

"""Fuzz the decoder, and the session behind it: `python -m tests.tunnel.fuzz_decoder [FLAGS]`.

The flags are libFuzzer's. An input is a row of messages, each led by its length in one byte.
"""

import asyncio
import logging
import sys

import atheris

with atheris.instrument_imports(include=["tunnel"]):
    from websockets.frames import Frame, Opcode
    from websockets.protocol import Protocol, Side

    from tunnel import message
    from tunnel.errors import MalformedMessage
    from tunnel.limits import Limits
    from tunnel.link import WebSocketLink
    from tunnel.session import Multiplexer

LIMITS = Limits(streams=3, stream_buffer=256, message_size=200)  # All within an input's reach.


def split(data):
    while data:
        yield data[1 : 1 + data[0]]
        data = data[1 + data[0] :]


def check_decoder(data):
    try:
        decoded = message.decode(data)
    except MalformedMessage:
        return
    assert message.decode(message.encode(1, *decoded)) == decoded


async def never_connects(network, address):
    await asyncio.Event().wait()


async def check_session(messages):
    link = WebSocketLink(Protocol(Side.CLIENT, max_size=LIMITS.message_size), LIMITS)
    session = Multiplexer(link, LIMITS, "the fuzzer", never_connects)
    for data in messages:
        link.data_received(Frame(Opcode.BINARY, data).serialize(mask=False))
        assert session.connections <= LIMITS.streams
    assert link.reason is None or link.reason.startswith("malformed message")
    await session.close()
    assert session.connections == 0
    assert len(asyncio.all_tasks()) == 1


def main():
    logging.disable()
    loop = asyncio.new_event_loop()

    def check(data):
        messages = list(split(data))
        for each in messages:
            check_decoder(each)
        loop.run_until_complete(check_session(messages))

    atheris.Setup(sys.argv, check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

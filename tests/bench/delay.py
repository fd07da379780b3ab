"""A TCP relay that makes its target seem far away. Arguments: HOST PORT [OWN_ADDRESS].

It prints its own port. Each line on its input then sets the round trip in seconds, and is echoed.
A second number on the line limits each direction to so many bytes a second.
"""

import asyncio
import sys
import time
from contextlib import suppress

CHUNK = 256 << 10
QUEUED_CHUNKS = 256


class Relay:
    def __init__(self, target):
        self.target = target
        self.round_trip = 0.0
        self.rate = 0.0

    async def serve(self, reader, writer):
        await asyncio.sleep(self.round_trip)  # TCP's handshake, which the kernel answered at once.
        far_reader, far_writer = await asyncio.open_connection(*self.target)
        await asyncio.gather(self.carry(reader, far_writer), self.carry(far_reader, writer))

    async def carry(self, reader, writer):
        on_the_way = asyncio.Queue(QUEUED_CHUNKS)

        async def take():
            sent = 0.0  # When the narrowest hop will have passed on all that it has.
            with suppress(OSError):
                while data := await reader.read(CHUNK):
                    sent = max(sent, time.monotonic()) + (len(data) / self.rate if self.rate else 0)
                    await on_the_way.put((sent + self.round_trip / 2, data))
            await on_the_way.put((time.monotonic() + self.round_trip / 2, b""))

        async def give():
            while True:
                due, data = await on_the_way.get()
                await asyncio.sleep(due - time.monotonic())
                if not data:
                    return writer.close()
                writer.write(data)

        await asyncio.gather(take(), give())


async def main(host, port, own_address="127.0.0.1"):
    relay = Relay((host, int(port)))
    server = await asyncio.start_server(relay.serve, own_address, 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        relay.round_trip, relay.rate, *_ = map(float, [*line.split(), 0])
        print(relay.round_trip, flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

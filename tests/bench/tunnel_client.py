"""Our client as a process, with the same arguments as the Go peer's: URL KEY CA."""

import asyncio
import socket
import ssl
import sys

import uvloop

import tunnel
from vk.runtime.process import tune_allocator


async def dial(network, address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)))  # On loopback this does not wait.


async def main(url, key, ca):
    context = ssl.create_default_context(cafile=ca)
    async with await tunnel.connect(url, dial, ssl=context, headers={"Client-Key": key}):
        print("connected", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    tune_allocator()  # As `vk run` does.
    uvloop.run(main(*sys.argv[1:]))

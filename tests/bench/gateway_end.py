"""A gateway's data path with a fixed table, as a process.

Its one argument is a JSON file with `keys`, and either `listen` (a port) or `dial` (a port of
loopback, or a `kubeconfig`, `context` and `path`). The dialling end has `ports`: for each port
here, the port on the other end's loopback that it leads to. It prints a line when ready.
"""

import asyncio
import json
import socket
import sys
from pathlib import Path

import uvloop

from vk.kube import kubeconfig
from vk.link import Direct, Keys, Links, ThroughApi
from vk.link.relay import Relay
from vk.runtime import process

LOOPBACK = "127.0.0.1"


def route(dial):
    if isinstance(dial, int):
        return Direct(LOOPBACK, dial)
    return ThroughApi(
        kubeconfig.load("provider", dial["kubeconfig"], dial["context"]), dial["path"]
    )


async def main(settings):
    process.tune_allocator()
    links = Links("bench")
    links.set_keys(Keys(*(pem.encode() for pem in settings["keys"])))
    relay = Relay(links, lambda source, target: "client", lambda port, *_: [(LOOPBACK, int(port))])
    async with asyncio.TaskGroup() as group:
        group.create_task(relay.run())
        if "listen" in settings:
            group.create_task(links.serve(socket.create_server(("", settings["listen"]))))
        else:
            relay.set_listeners({("TCP", near): str(far) for near, far in settings["ports"]})
            up, routes = asyncio.Event(), [route(settings["dial"])]
            links.listen(up.set)
            group.create_task(links.dial(lambda: routes))
            async with asyncio.timeout(60):
                await up.wait()
        print("ready", flush=True)


if __name__ == "__main__":
    uvloop.run(main(json.loads(Path(sys.argv[1]).read_text())))

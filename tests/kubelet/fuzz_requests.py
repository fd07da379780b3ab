"""Fuzz the reading of kubelet requests: `python -m tests.kubelet.fuzz_requests [FLAGS]`.

The flags are libFuzzer's. An input is all that a client sends.
"""

import asyncio
import re
import sys
from urllib.parse import urlencode

import atheris

with atheris.instrument_imports(include=["vk.kubelet", "h11", "urllib"]):
    import h11

    from vk.kube.resources import PODS
    from vk.kubelet import handler, routes, streams
    from vk.kubelet.connection import Connection

SAFE_TARGET = re.compile(r"/api/v1/namespaces/[a-z0-9][-.a-z0-9]*/pods/[a-z0-9][-.a-z0-9]*/[a-z]+")


class Closed(asyncio.Transport):
    def is_closing(self):
        return True


async def check(data):
    connection = Connection()
    connection.transport = Closed()
    connection.data_received(data)
    connection.connection_lost(None)
    try:
        request = await handler.read_request(connection, h11.Connection(h11.SERVER), 512, 1)
        route = routes.parse(request.method, request.target) if request else None
        call = route and route.pod_call()
    except routes.Refusal as refusal:
        assert 400 <= refusal.status <= 505
        return
    if call:
        verb = "get" if call.subresource == "log" else "create"
        assert route.right == routes.Right(verb, ("proxy",))
        path = PODS.at(call.namespace, call.pod, call.subresource)
        assert SAFE_TARGET.fullmatch(path)
        assert [key for key, _ in call.query].count("container") <= 1
        # What would go to the provider must be a request that h11 agrees to send.
        target = f"{path}?{urlencode(call.query, encoding=routes.QUERY_ENCODING)}"
        headers = [("Host", "provider"), *streams.upgrade_headers(list(request.headers))]
        h11.Request(method=request.method, target=target, headers=headers)


if __name__ == "__main__":
    loop = asyncio.new_event_loop()
    atheris.Setup(sys.argv, lambda data: loop.run_until_complete(check(data)))
    atheris.Fuzz()

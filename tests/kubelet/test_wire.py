import asyncio
import random
import socket
import ssl
from contextlib import suppress

import uvloop

from tests.tunnel.support import write_certificate
from vk.kubelet.wire import Wire

PATIENCE = 60
TURNS = 20  # Of the event loop: more than it takes to see a socket's data and then its end.


def test_a_peer_that_hangs_up_while_the_reader_is_slow_loses_nothing(tmp_path):
    certificate, key = write_certificate(tmp_path)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(certificate, key)
    calling = ssl.create_default_context(cafile=certificate)
    output = random.Random(1).randbytes(50_000)

    async def connect(wire):
        """Returns the blocking socket at the wire's other end."""
        near, far = socket.socketpair()
        far.settimeout(PATIENCE)
        opening = asyncio.get_running_loop().create_connection(
            lambda: wire, sock=near, ssl=calling, server_hostname="127.0.0.1"
        )
        accepting = asyncio.to_thread(serving.wrap_socket, far, server_side=True)
        return (await asyncio.gather(opening, accepting))[1]

    def read_all(sock):
        return b"".join(iter(sock.recv, b""))

    async def splice():
        source, sink = Wire(), Wire()
        with await connect(source) as provider, await connect(sink) as client:
            source.pipe_to(sink, b"")
            sink.pause_writing()
            provider.sendall(output)
            provider.setblocking(False)
            with suppress(ssl.SSLWantReadError):
                provider.unwrap()  # As Go does: say goodbye, and wait for no answer.
            provider.close()
            for _ in range(TURNS):
                await asyncio.sleep(0)
            sink.resume_writing()
            received = await asyncio.to_thread(read_all, client)
        await asyncio.wait_for(sink.closed.wait(), PATIENCE)
        return received

    assert uvloop.run(splice()) == output

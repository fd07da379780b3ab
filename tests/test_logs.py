import asyncio
import logging
import select
import socket
import ssl

import pytest
import uvloop

from tests.tunnel.support import write_certificate
from vk import logs


@pytest.fixture
def configure(monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # It would remove pytest's.
    monkeypatch.setattr(logging.getLogger("asyncio"), "filters", [])
    yield logs.configure
    for package in ("vk", "tunnel"):
        logging.getLogger(package).setLevel(logging.NOTSET)


def test_a_connection_given_up_as_its_handshake_ends_logs_no_error(configure, tmp_path, caplog):
    certificate, key = write_certificate(tmp_path)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(certificate, key)
    calling = ssl.create_default_context(cafile=certificate)

    async def give_up():
        near, far = socket.socketpair()
        opening = asyncio.create_task(
            asyncio.get_running_loop().create_connection(
                asyncio.Protocol, sock=near, ssl=calling, server_hostname="127.0.0.1"
            )
        )
        while not select.select([far], [], [], 0)[0]:
            await asyncio.sleep(0)
        # Answered within this turn of the loop, as it seems to a process that is short of CPU.
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        incoming.write(far.recv(1 << 16))
        with pytest.raises(ssl.SSLWantReadError):
            serving.wrap_bio(incoming, outgoing, server_side=True).do_handshake()
        with far:
            far.sendall(outgoing.read())
            opening.cancel()
            await asyncio.wait([opening])

    configure()
    uvloop.run(give_up())
    logging.getLogger("asyncio").error("another fault", exc_info=RuntimeError("real"))
    assert caplog.messages == ["another fault"]

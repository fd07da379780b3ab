from unittest.mock import Mock

import pytest

from vk.kubelet.connection import Connection
from vk.kubelet.upstream import ProviderResponse

CHUNKED, SIZED = (b"transfer-encoding", b"chunked"), (b"content-length", b"6")
CHUNKS = b"6\r\nhello\n\r\n0\r\n\r\n"


async def read(headers, data, error=None):
    connection = Connection()
    connection.connection_made(Mock())
    connection.data_received(data[2:])
    connection.put_back(data[:2])
    connection.connection_lost(error)
    return b"".join([piece async for piece in ProviderResponse(200, headers, connection).body()])


@pytest.mark.parametrize(
    ("headers", "data"),
    [([CHUNKED], CHUNKS), ([SIZED, CHUNKED], CHUNKS), ([SIZED], b"hello\nmore"), ([], b"hello\n")],
)
async def test_a_log_reads_the_same_in_every_framing(headers, data):
    assert await read(headers, data) == b"hello\n"


@pytest.mark.parametrize(
    ("headers", "data", "error"),
    [([CHUNKED], CHUNKS[:-5], None), ([SIZED], b"hello", None), ([], b"hel", ConnectionError())],
)
async def test_a_log_that_breaks_off_is_noticed_in_every_framing(headers, data, error):
    with pytest.raises(ValueError, match="the connection"):
        await read(headers, data, error)

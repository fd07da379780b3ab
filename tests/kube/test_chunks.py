from itertools import pairwise

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vk.kube.chunks import Chunks

content = st.binary(min_size=1) | st.sampled_from([b"\r\n0\r\n\r\n", b"\n", b"5\r\n"])


def packed(pieces):
    http = h11.Connection(h11.SERVER)
    http.receive_data(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
    http.next_event()
    http.send(h11.Response(status_code=200, headers=[]))
    return b"".join(map(http.send, [*(h11.Data(data=each) for each in pieces), h11.EndOfMessage()]))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(content), st.lists(st.floats(0, 1)))
def test_a_body_reads_the_same_however_it_arrives_and_ends_only_at_its_last_chunk(pieces, cuts):
    body, chunks, read = packed(pieces), Chunks(), b""
    for start, end in pairwise(sorted(int(cut * len(body)) for cut in [0, 1, *cuts])):
        read += chunks.unpack(body[start:end])
        assert chunks.ended == (end >= len(body) - 2)
    assert read == b"".join(pieces)


@pytest.mark.parametrize("body", [b"hello\r\n", b"-1\r\n", b"1\r\nab\r\n0\r\n", b"1" * 5000])
def test_a_body_that_is_not_chunked_is_refused(body):
    with pytest.raises(ValueError, match="size"):
        Chunks().unpack(body)

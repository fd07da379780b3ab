import gzip
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vk.kube.response import MAX_HEAD, MAX_PIECE, Body, NotHttp, parse_head

TEXT = b"hello\n" * 3
PACKED = gzip.compress(TEXT[:7]) + gzip.compress(TEXT[7:])
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED, GZIPPED = b"Transfer-Encoding: chunked\r\n", b"Content-Encoding: gzip\r\n"


def sized(body):
    return b"content-LENGTH:  %d \r\n\r\n%b" % (len(body), body)


def chunked(body):
    return CHUNKED + b"\r\n2\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (body[:2], len(body) - 2, body[2:])


def read(*pieces):
    """Return the head, the body's reader and each piece of content."""
    data, body, content = b"", None, []
    for piece in pieces:
        if not body:
            if not (parsed := parse_head(data := data + piece)):
                continue
            head, piece = parsed
            body = Body(head)
        while piece := body.unpack(piece):
            content.append(piece)
            piece = b""
    return head, body, content


@pytest.mark.parametrize(
    "response",
    [
        OK + sized(TEXT),
        OK + chunked(TEXT),
        OK + b"Content-Length: 1\r\n" + chunked(TEXT),
        OK + GZIPPED + sized(PACKED),
        OK + GZIPPED + chunked(PACKED),
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200\r\nX-Content-Length: 1\r\n" + sized(TEXT),
    ],
)
@settings(derandomize=True, deadline=None, database=None)
@given(cuts=st.lists(st.integers(0, 200)))
def test_a_response_reads_the_same_in_every_framing_wherever_it_is_cut(response, cuts):
    edges = [0, *sorted(cuts), len(response)]
    head, body, content = read(*(response[a:b] for a, b in pairwise(edges)))
    assert (head.status, b"".join(content)) == (200, TEXT)
    assert head.keep_alive and body.ended and body.ended_exactly


def test_only_a_body_with_no_framing_may_end_with_its_connection():
    _, body, content = read(OK + b"\r\n" + TEXT)
    body.connection_closed()
    assert (content, body.ended, body.ended_exactly) == ([TEXT], True, False)
    for cut_short in (sized(TEXT)[:-1], chunked(TEXT)[:-5]):
        with pytest.raises(ConnectionError, match="before the answer's end"):
            read(OK + cut_short)[1].connection_closed()


@pytest.mark.parametrize("framed", [sized(TEXT), chunked(TEXT)])
def test_bytes_after_a_body_are_no_part_of_it_and_spoil_the_connection(framed):
    _, body, content = read(OK + framed + OK, OK)
    assert (b"".join(content), body.ended, body.ended_exactly) == (TEXT, True, False)


def test_a_connection_is_kept_only_if_the_server_offers_that():
    assert not read(OK + b"Connection: Close\r\n" + sized(b""))[0].keep_alive
    assert not read(b"HTTP/1.0 200 OK\r\n" + sized(b""))[0].keep_alive
    assert read(b"HTTP/1.1 204 No Content\r\n\r\n")[1].ended_exactly


def test_a_highly_compressed_body_comes_in_bounded_pieces():
    content = read(OK + GZIPPED + sized(gzip.compress(bytes(50 * MAX_PIECE))))[2]
    assert (sum(map(len, content)), max(map(len, content))) == (50 * MAX_PIECE, MAX_PIECE)


@pytest.mark.parametrize(
    "response",
    [
        b"SSH-2.0",
        b"HTTP/2 200\r\n\r\n",
        b"HTTP/1.1 2000 OK\r\n\r\n",
        pytest.param(OK + bytes(MAX_HEAD), id="endless head"),
        pytest.param(b"HTTP/1.1 100 Continue\r\n\r\n" * (MAX_HEAD // 20), id="endless 100s"),
        OK + b"Content-Length: -1\r\n\r\n",
        OK + b"Content-Length: 1\r\n" + sized(TEXT),
        OK + b"Transfer-Encoding: other\r\n\r\n",
        OK + CHUNKED + b"\r\nsize\r\n",
        OK + GZIPPED + sized(TEXT),
    ],
)
def test_what_breaks_the_rules_of_http_is_refused(response):
    with pytest.raises(NotHttp):
        read(response)

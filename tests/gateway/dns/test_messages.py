import asyncio

import dns.message
import pytest
from dns.rcode import Rcode
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzzing import RUNS, fuzz
from tests.gateway.dns.handling import check, samples
from vk.gateway.dns.answer import Answer
from vk.gateway.dns.messages import parse, render

QUESTION = "02 6462 00 0001 0001"  # db. A IN


@pytest.mark.parametrize(
    ("text", "rcode"),
    [
        ("1234 0100 0000 0000 0000 0000", Rcode.FORMERR),
        (f"1234 0100 0002 0000 0000 0000 {QUESTION} {QUESTION}", Rcode.FORMERR),
        ("1234 0100 0001 0000 0000 0000 02 64", Rcode.FORMERR),
        ("1234 0100 0001 0000 0000 0000 c00c 0001 0001", Rcode.FORMERR),
        (f"1234 0100 0001 0000 0000 0001 {QUESTION} 00 0001 0001 00000000 0000", Rcode.FORMERR),
        (f"1234 0100 0001 0000 0000 0001 {QUESTION} 00 0029 1000 00010000 0000", Rcode.BADVERS),
        (f"1234 2800 0001 0000 0000 0000 {QUESTION}", Rcode.NOTIMP),
        ("1234 0100 0001 0000 0000 0000 02 6462 00 00fc 0001", Rcode.REFUSED),
        ("1234 0100 0001 0000 0000 0000 02 6462 00 0010 0003", Rcode.REFUSED),
    ],
    ids=["none", "two", "cut", "loop", "record", "EDNS 1", "update", "transfer", "chaos"],
)
def test_what_is_no_ordinary_query_is_rejected_with_its_reason(text, rcode):
    query = parse(bytes.fromhex(text))
    response = dns.message.from_wire(render(query, Answer(query.rejection), datagram=True))
    assert (response.id, response.rcode()) == (0x1234, rcode)


@pytest.mark.parametrize("text", ["", "1234 0100", f"1234 8180 0001 0000 0000 0000 {QUESTION}"])
def test_responses_and_scraps_get_no_response(text):
    assert parse(bytes.fromhex(text)) is None


def test_edns_options_such_as_digs_cookie_are_ignored():
    option = "000c 000a 0008 0102030405060708"
    query = parse(
        bytes.fromhex(f"1234 0120 0001 0000 0000 0001 {QUESTION} 00 0029 04d0 00000000 {option}")
    )
    assert (str(query.question.name), query.payload, query.rejection) == ("db.", 1232, None)


CHANGES = st.lists(st.tuples(st.integers(0, 255), st.integers(0, 255)), max_size=3)


def changed(wire, changes):
    result = bytearray(wire)
    for position, value in changes:
        result[position % len(result)] = value
    return bytes(result)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(samples())), CHANGES, CHANGES)
def test_damaged_queries_and_replies_are_handled(sample, in_query, in_reply):
    asyncio.run(check(changed(sample[0], in_query), changed(sample[1], in_reply)))


@pytest.mark.soak
@pytest.mark.timeout(2400)
def test_no_input_crashes_the_handling(tmp_path):
    for number, (query, reply) in enumerate(samples()):
        (tmp_path / str(number)).write_bytes(len(query).to_bytes(2) + query + reply)
    assert f"Done {RUNS} runs" in fuzz("tests.gateway.dns.fuzz_handling", tmp_path)

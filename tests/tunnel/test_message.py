import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunnel import message
from tunnel.errors import MalformedMessage
from tunnel.message import Type

# Written by the Go library's encoder.
FRAMES = json.loads(Path(__file__).with_name("remotedialer-frames.json").read_text())
each_frame = pytest.mark.parametrize("frame", FRAMES, ids=lambda frame: frame["name"])
seeded = settings(derandomize=True, deadline=None, database=None)
int64 = st.integers(-(2**63), 2**63 - 1)


def test_the_recorded_frames_cover_every_type():
    assert {frame["type"] for frame in FRAMES} == set(Type)


@each_frame
def test_gos_frames_decode_to_gos_fields(frame):
    conn_id, type, payload = message.decode(bytes.fromhex(frame["hex"]))
    assert (conn_id, type) == (frame["conn_id"], frame["type"])
    assert payload.hex() == frame["payload_hex"]
    match type:
        case Type.CONNECT:
            assert message.decode_target(payload) == (frame["proto"], frame["address"])
        case Type.ERROR:
            assert message.decode_text(payload) == frame["error"]
            assert (frame["error"] == message.EOF) == frame["is_eof"]
        case Type.ADD_CLIENT | Type.REMOVE_CLIENT:
            assert "{}/{}".format(*message.decode_client(payload)) == frame["client"]
        case Type.SYNC_CONNECTIONS:
            assert message.decode_ids(payload) == frame["connection_ids"]


@each_frame
def test_gos_fields_encode_to_gos_frames(frame):
    match frame["type"]:
        case Type.CONNECT:
            payload = message.encode_target(frame["proto"], frame["address"])
        case Type.SYNC_CONNECTIONS:
            payload = message.encode_ids(reversed(frame["connection_ids"]))
        case _:
            payload = bytes.fromhex(frame["payload_hex"])
    encoded = message.encode(frame["id"], frame["conn_id"], frame["type"], payload)
    assert encoded.hex() == frame["hex"]


@seeded
@given(int64, int64, st.sampled_from(Type) | int64, st.binary())
def test_every_message_survives_a_round_trip(id, conn_id, type, payload):
    fields = conn_id, type, payload
    assert message.decode(message.encode(id, *fields)) == fields


@seeded
@given(int64, int64, st.sampled_from(Type))
def test_a_header_cut_anywhere_is_malformed(id, conn_id, type):
    header = message.encode(id, conn_id, type)
    for size in range(len(header)):
        with pytest.raises(MalformedMessage, match="cut short"):
            message.decode(header[:size])


@seeded
@given(st.lists(int64))
def test_connection_lists_travel_in_ascending_order(ids):
    assert message.decode_ids(message.encode_ids(ids)) == sorted(ids)


@pytest.mark.parametrize("number", ["ff" * 9 + "02", "80" * 10 + "00"])
@pytest.mark.parametrize("header", ["{}040c", "02{}0c", "0204{}", "020402{}"])
def test_a_number_past_64_bits_is_malformed(header, number):
    with pytest.raises(MalformedMessage, match="more than 64 bits"):
        message.decode(bytes.fromhex(header.format(number)))


@pytest.mark.parametrize(("network", "address"), [("tcp", "a" * 263), ("tcp/x", "a")])
def test_a_target_that_go_would_misread_is_not_sent(network, address):
    with pytest.raises(ValueError):
        message.encode_target(network, address)

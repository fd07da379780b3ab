"""The multiplexer's core, in literal bytes."""

import pytest

from vk.link import yamux
from vk.link.messages import LabelReader, State
from vk.link.yamux import INITIAL_WINDOW, SMALL_WRITE, TURN, ProtocolError, Session

OPEN_2 = "00 01 0001 00000002 00000000"


class Recorder:
    def __init__(self):
        self.data, self.events = b"", []

    def data_received(self, data):
        self.data += data

    def eof_received(self):
        self.events.append("eof")

    def reset_received(self):
        self.events.append("reset")

    def turn_came(self):
        self.events.append("turn")


class Bulk(Recorder):
    def turn_came(self):
        super().turn_came()
        self.stream.write(bytes(self.stream.write_limit()))
        self.stream.wait_for_turn()


class Client(Session):
    def __init__(self):
        self.accepted, self.pongs = [], []
        super().__init__(client=True, accept=self.keep, wake=lambda: None, pong=self.pongs.append)

    def keep(self, stream):
        stream.handler = Recorder()
        self.accepted.append(stream)

    def hears(self, *frames):
        self.receive(memoryview(bytes.fromhex("".join(frames))))

    def said(self, *frames):
        return self.take() == bytes.fromhex("".join(frames))

    def bulk(self):
        handler = Bulk()
        handler.stream = self.open(handler)
        handler.stream.wait_for_turn()
        return handler


def test_a_streams_life_is_written_as_the_specification_says():
    session = Client()
    stream = session.open(Recorder())
    stream.write(b"hi")
    stream.grant(5)
    stream.write_eof()
    session.open(Recorder()).reset()
    session.ping(7)
    session.go_away()
    assert session.said(
        "00 01 0001 00000001 00000000",
        "00 00 0000 00000001 00000002 6869",
        "00 01 0000 00000001 00000005",
        "00 01 0004 00000001 00000000",
        "00 01 0001 00000003 00000000",
        "00 01 0008 00000003 00000000",
        "00 02 0001 00000000 00000007",
        "00 03 0000 00000000 00000000",
    )


@pytest.mark.parametrize("piece", [1, 2, 5, 11, 12, 13, 100])
def test_frames_may_arrive_in_pieces_of_any_size(piece):
    session = Client()
    frames = bytes.fromhex(
        "00 00 0001 00000002 00000002 6869"  # Opens with data.
        "00 00 0000 00000008 00000003 ffffff"  # For a stream that is gone.
        "00 02 0001 00000000 0000002a"
        "00 00 0004 00000002 00000001 21"  # Ends with data.
    )
    for at in range(0, len(frames), piece):
        session.receive(memoryview(frames[at : at + piece]))
    (stream,) = session.accepted
    assert (stream.handler.data, stream.handler.events) == (b"hi!", ["eof"])
    stream.acknowledge()
    stream.write_eof()
    assert session.said(
        "00 02 0002 00000000 0000002a",
        "00 01 0002 00000002 00000000",
        "00 01 0004 00000002 00000000",
    )
    assert not session.streams


@pytest.mark.parametrize(
    "frames",
    [
        pytest.param("01 01 0001 00000002 00000000", id="another version"),
        pytest.param("00 04 0000 00000000 00000000", id="another type"),
        pytest.param("00 01 0001 00000000 00000000", id="stream zero"),
        pytest.param("00 01 0001 00000001 00000000", id="our number"),
        pytest.param(OPEN_2 * 2, id="opened twice"),
        pytest.param("00 00 0001 00000002 00040001", id="past the window"),
        pytest.param("00 01 0001 00000002 ffffffff", id="window overflows"),
        pytest.param("00 01 0005 00000002 00000000 00 00 0000 00000002 00000001", id="after FIN"),
    ],
)
def test_a_frame_against_the_specification_is_an_error(frames):
    with pytest.raises(ProtocolError):
        Client().hears(frames)


def test_a_writer_with_no_window_gets_its_turn_after_an_update():
    session = Client()
    handler = session.bulk()
    while session.take():
        pass
    assert handler.events == ["turn"] * (INITIAL_WINDOW // TURN)
    session.hears("00 01 0002 00000001 00000003")
    assert session.said("00 00 0000 00000001 00000003 000000")


def test_bulk_writers_take_turns_and_only_when_the_wire_is_empty():
    session = Client()
    first, second = session.bulk(), session.bulk()
    turns = []
    for unsent in (0, 1, 0, 0):
        session.take(unsent)
        turns.append((len(first.events), len(second.events)))
    assert turns == [(1, 0), (1, 0), (1, 1), (2, 1)]


def test_a_small_write_need_not_wait_until_the_link_is_full():
    session = Client()
    stream = session.open(Recorder())
    limits = []
    for unsent in (0, TURN, yamux.FULL_BACKLOG):
        session.take(unsent)
        limits.append(stream.write_limit())
    assert limits == [TURN, SMALL_WRITE, 0]


def test_only_our_streams_that_lack_their_ack_are_given_up():
    session = Client()
    acknowledged, waiting = session.open(Recorder()), session.open(Recorder())
    session.hears("00 01 0002 00000001 00000000", OPEN_2)
    session.give_up_unacknowledged()
    assert (acknowledged.handler.events, waiting.handler.events) == ([], ["reset"])
    assert session.streams.keys() == {1, 2}


def test_a_session_that_runs_out_of_numbers_goes_away():
    session = Client()
    session._next_id = 0xFFFFFFFF
    session.open(Recorder())
    assert session.going_away
    assert session.said("00 01 0001 ffffffff 00000000", "00 03 0000 00000000 00000000")


@pytest.mark.parametrize("piece", [1, 2, 4, 6, 100])
def test_a_label_may_arrive_in_pieces_and_what_follows_goes_to_the_next_handler(piece):
    session, labels = Client(), []
    session.hears(OPEN_2)
    (stream,) = session.accepted
    recorder = stream.handler

    def labelled(stream, kind, text):
        labels.append((kind, text))
        stream.handler = recorder

    stream.handler = LabelReader(stream, labelled)
    data = b"\x04\x00\x04db\0aGET /"
    for at in range(0, len(data), piece):
        stream.handler.data_received(memoryview(data[at : at + piece]))
    assert (labels, recorder.data) == ([(4, b"db\0a")], b"GET /")


def test_a_state_keeps_its_form_and_ignores_new_fields():
    state = State("a", frozenset("ba"), draining=True)
    released = b'{"replica":"a","replicas":["a","b"],"draining":true}'
    assert state.encode() == released[:-1] + b',"ending":false}'
    assert State.decode(released) == state
    assert State.decode(state.encode()[:-1] + b',"later":1}') == state


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"[]",
        b'{"replica":"a","replicas":"ab","draining":false}',
        b'{"replica":"a","replicas":[[]],"draining":false}',
        b'{"replica":"a\\nforged line","replicas":[],"draining":false}',
    ],
)
def test_a_malformed_state_is_an_error(text):
    with pytest.raises(ProtocolError):
        State.decode(text)

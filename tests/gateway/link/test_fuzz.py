import pytest

from tests.fuzzing import RUNS, fuzz
from vk.link.messages import Kind, State, label
from vk.link.yamux import ACK, DATA, FIN, GO_AWAY, HEADER, PING, RST, SYN, WINDOW_UPDATE


def frame(kind, flags, stream, data=b""):
    return HEADER.pack(0, kind, flags, stream, len(data)) + data


def seeds():
    hello = frame(DATA, SYN | FIN, 1, label(Kind.STATE) + State("a", frozenset("a")).encode())
    ends = [frame(WINDOW_UPDATE, flags, 3) for flags in (FIN, RST)]
    ends += [frame(PING, SYN, 0), frame(PING, ACK, 0), frame(GO_AWAY, 0, 0)]
    for kind in Kind:
        opening = frame(DATA, SYN, 3, label(kind, b"a\0b") + b"\0\2hi")
        for end in ends:
            reads = hello, b"", opening, b"", frame(DATA, ACK | FIN, 2), end, b""
            yield b"".join(bytes([len(read)]) + read for read in reads)


@pytest.mark.soak
@pytest.mark.timeout(2400)
def test_no_frames_crash_a_link_or_leave_anything_behind(tmp_path):
    for number, seed in enumerate(seeds()):
        (tmp_path / str(number)).write_bytes(seed)
    assert f"Done {RUNS} runs" in fuzz("tests.gateway.link.fuzz_frames", tmp_path)

import pytest

from tests.fuzzing import RUNS, fuzz
from tests.tunnel.test_message import FRAMES


@pytest.mark.soak
@pytest.mark.timeout(2400)
def test_no_input_crashes_the_decoder_or_the_session(tmp_path):
    connect = bytes.fromhex(FRAMES[0]["hex"])
    for frame in FRAMES:
        messages = connect, bytes.fromhex(frame["hex"])
        (tmp_path / frame["name"]).write_bytes(b"".join(bytes([len(m)]) + m for m in messages))
    assert f"Done {RUNS} runs" in fuzz("tests.tunnel.fuzz_decoder", tmp_path)

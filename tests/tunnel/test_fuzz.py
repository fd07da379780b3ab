import subprocess
import sys
from pathlib import Path

import pytest

from tests.tunnel.test_message import FRAMES

RUNS = 200_000


@pytest.mark.soak
def test_no_input_crashes_the_decoder_or_the_session(tmp_path):
    pytest.importorskip("atheris", reason="atheris is built only for some platforms")
    connect = bytes.fromhex(FRAMES[0]["hex"])
    for frame in FRAMES:
        messages = connect, bytes.fromhex(frame["hex"])
        (tmp_path / frame["name"]).write_bytes(b"".join(bytes([len(m)]) + m for m in messages))
    flags = [f"-runs={RUNS}", "-seed=1", "-max_len=1024", f"-artifact_prefix={tmp_path}/"]
    fuzzer = subprocess.run(
        [sys.executable, "-m", "tests.tunnel.fuzz_decoder", *flags, tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert fuzzer.returncode == 0, fuzzer.stdout + fuzzer.stderr[-4000:]
    assert f"Done {RUNS} runs" in fuzzer.stderr

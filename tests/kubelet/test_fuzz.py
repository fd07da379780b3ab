import pytest

from tests.fuzzing import RUNS, fuzz

UPGRADE = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: a, b\r\n"
REQUESTS = [
    "GET /containerLogs/ns/pod/main?follow=true&tailLines=1",
    "POST /exec/ns/pod/main?command=sh&command=%ff&input=1&tty=1",
    "GET /attach/ns/pod/main?output=1",
    "GET /portForward/ns/pod?port=80,81",
    "GET /metrics/resource",
]


@pytest.mark.soak
@pytest.mark.timeout(2400)
def test_no_request_crashes_the_parser_or_escapes_its_pod(tmp_path):
    for index, line in enumerate(REQUESTS):
        (tmp_path / str(index)).write_text(f"{line} HTTP/1.1\r\nHost: x\r\n{UPGRADE}\r\n")
    assert f"Done {RUNS} runs" in fuzz("tests.kubelet.fuzz_requests", tmp_path)

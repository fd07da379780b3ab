"""The image's arm64 build does the main job, under emulation."""

import pytest

from tests.lab import Peering, arm64, wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]
AARCH64 = 0xB7  # In an ELF header.


def test_the_arm64_image_runs_a_pod_and_serves_its_logs_and_exec(lab):
    program = arm64.command()
    libraries = list(program.parent.glob("root/opt/vk/**/*.so"))
    assert {library.read_bytes()[18] for library in libraries} == {AARCH64}
    peering = Peering(lab)
    peering.program = program
    with peering:
        peering.run_pod("hello", "echo hello")
        assert wait_for(lambda: peering.kubectl("logs", "hello")) == "hello\n"
        assert peering.kubectl("exec", "--stdin", "hello", "--", "cat", input="there") == "there"

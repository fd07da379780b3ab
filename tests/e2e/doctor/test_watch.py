"""`vk status --watch`."""

import json
import os
import pty
import select
import signal
from contextlib import contextmanager
from itertools import pairwise

import pytest

from tests.lab import holds, wait_for
from tests.lab.waiting import PATIENCE
from vk.cli.status import CLEAR_SCREEN, WATCH_INTERVAL

pytestmark = pytest.mark.soak


@contextmanager
def watching(lab, file, *arguments):
    """Write both outputs to the file. At the end, Ctrl-C must stop the command in silence."""
    with (
        file.open("w") as output,
        lab.popen("vk", "status", "--watch", *arguments, stdout=output, stderr=output) as process,
    ):
        wait_for(file.read_text)
        yield
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    assert "Traceback" not in file.read_text() and "Aborted" not in file.read_text()


def test_a_pipe_gets_a_document_for_each_change_and_no_other(lab, peering, tmp_path):
    file = tmp_path / "output"

    def documents():
        return json.loads(f"[{file.read_text()}]".replace("}\n{", "},{"))

    with watching(lab, file, peering.name, "-o", "json"):
        peering.run_pod("one")
        wait_for(lambda: '"running": 1' in file.read_text())
        holds(lambda: all(a != b for a, b in pairwise(documents())), 3 * WATCH_INTERVAL)
    assert [documents()[n]["peerings"][0]["pods"]["total"] for n in (0, -1)] == [0, 1]


def test_it_goes_on_through_an_outage_of_the_consumer(lab, consumer, peering, tmp_path):
    file = tmp_path / "output"
    with watching(lab, file, peering.name):
        consumer.servers[0].kill()
        try:
            wait_for(lambda: "error: " in file.read_text())
        finally:
            consumer.servers[0].start()
        wait_for(lambda: f"{peering.name}   vk" in file.read_text().rpartition("error: ")[2])


def test_a_terminal_is_redrawn_in_place(lab, peering):
    ours, theirs = pty.openpty()
    shown = bytearray()

    def screens():
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return shown.decode().split(CLEAR_SCREEN)[1:]

    with lab.popen("vk", "status", "-w", stdout=theirs):
        wait_for(lambda: len(screens()) > 2)
    assert all(each.startswith("As of ") and peering.name in each for each in screens()[:2])
    os.close(ours)
    os.close(theirs)


def test_a_wrong_name_ends_it_at_once(lab):
    done = lab.run("vk", "status", "--watch", "absent", check=False)
    assert done.returncode == 1 and "no peering or Liqo node 'absent'" in done.stderr

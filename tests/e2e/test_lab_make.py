"""`make lab`, `make demo` and `make soak`, as a user runs them."""

import fcntl
import os
import pty
import select
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab import Lab, wait_for
from tests.lab.options import ROOT
from tests.lab.sandbox import Sandbox, sweep
from tests.lab.workstation import Process

INHERITED = ("MAKEFLAGS", "MAKELEVEL", "RUN", "DISTRO", "SERVERS", "DATASTORE")


def make(*arguments, **keywords):
    """make, in the Python environment that the tests have."""
    # A shell's background jobs inherit an ignored SIGINT.
    command = [
        "env",
        "--default-signal=INT",
        "make",
        f"VENV={sys.prefix}",
        f"--old-file={sys.prefix}/.lab",
        *arguments,
    ]
    environment = {name: value for name, value in os.environ.items() if name not in INHERITED}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return Process(
        command, cwd=ROOT, env=environment, text=True, start_new_session=True, **streams | keywords
    )


@pytest.fixture
def can_boot(new_lab):
    new_lab()  # Skips where none can.


def processes_in(namespaces):
    found = []
    for link in Path("/proc").glob("[0-9]*/ns/net"):
        with suppress(OSError):
            found += [link.parts[2]] if link.stat().st_ino in namespaces else []
    return found


def test_a_wrong_variable_is_refused_with_the_choices():
    with make("lab", "DISTRO=k8s") as process:
        _, errors = process.communicate()
    assert process.returncode
    assert "error: DISTRO is 'k8s'. Give one of: k3s, rke2, kubernetes." in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("stage", ["soak-1.29", "soak-slwo"])
def test_a_soak_stage_that_does_not_exist_fails_and_the_next_still_runs(stage):
    with make("--dry-run", "soak", f"STAGES={stage} soak-kine") as process:
        output, errors = process.communicate()
    assert process.returncode
    assert stage in errors
    assert "DATASTORE=kine" in output


def test_demo_shows_logs_and_exec_then_runs_the_command_as_typed(can_boot):
    run = """x='a  "b" $(c) #'; echo "$x" $PWD; kubectl get node edge -o name; which helm; exit 7"""
    with make("demo", f"RUN={run}") as process:
        output, errors = process.communicate()
    assert "$ kubectl logs hello\nHello from the provider\n" in output, errors
    assert "sleep 86400" in output.partition("$ kubectl exec")[2]
    assert f'a  "b" $(c) # {ROOT}\nnode/edge\n' in output
    assert output.endswith("/helm\n")
    assert process.returncode
    assert "Error 7" in errors


@pytest.mark.soak
@pytest.mark.timeout(1800)  # It may have to build the image.
def test_the_demo_shows_services_and_names_in_both_directions(can_boot):
    with make("demo", "NETWORK=1", "RUN=vk doctor") as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert output.count("Hello from near, in the consumer") == 2
    assert "Hello from far, in the provider" in output
    assert "logs and the network work" in output


@pytest.mark.soak
def test_on_a_terminal_the_demo_ends_in_a_shell_that_survives_ctrl_c(can_boot):
    keyboard, terminal = pty.openpty()
    seen = bytearray()

    def shows(text):
        while select.select([keyboard], [], [], 0)[0]:
            seen.extend(os.read(keyboard, 4096))
        assert text in seen, seen.decode()
        del seen[: seen.index(text) + len(text)]
        return True

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with make("demo", preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY), **streams) as process:
        wait_for(lambda: shows(b"(vk lab)"), timeout=300)
        os.write(keyboard, b"\x03")
        wait_for(lambda: shows(b"(vk lab)"))
        os.write(keyboard, b"kubectl logs hello; exit\n")
        wait_for(lambda: shows(b"Hello from the provider"))
        assert process.wait() == 0
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.soak
def test_a_lab_ends_when_make_alone_is_killed(can_boot):
    with make("lab", "RUN=echo $VK_LAB; sleep 600") as process:
        folder = Path(process.stdout.readline().strip())
        assert (folder / "kubeconfig").exists()
        process.kill()
        wait_for(lambda: not folder.exists())


@pytest.mark.soak
def test_two_labs_run_at_once_and_neither_ctrl_c_nor_sigkill_leaves_anything(can_boot):
    run = """RUN=kubectl run idle --image=busybox:lab -- sleep 600 >&2
        kubectl wait --for=condition=Ready --timeout=200s pod/idle >&2 || exit
        setsid sleep 600 >/dev/null & echo $VK_LAB; wait"""
    with make("lab", run) as one, make("lab", run) as other:
        folders = [process.stdout.readline().strip() for process in (one, other)]
        assert all(folders), (one if not folders[0] else other).stderr.read()
        for folder, process, number in zip(
            folders, (one, other), (signal.SIGINT, signal.SIGKILL), strict=True
        ):
            assert_nothing_is_left(Lab.attach(folder), process, number)
            assert "Traceback" not in process.stderr.read()


def test_the_next_lab_sweeps_up_after_a_janitor_that_was_killed(can_boot):
    doomed, bystander = Sandbox.create(), Sandbox.create()
    doomed.wait_until_open()
    bystander.wait_until_open()
    init = Path(f"/proc/{doomed.init_pid}")
    os.kill(int((doomed.folder / "janitor.pid").read_text()), signal.SIGKILL)
    doomed.close()
    wait_for(lambda: not init.exists())
    sweep()
    wait_for(lambda: not doomed.folder.exists())
    assert bystander.running() == {}
    bystander.close()


def assert_nothing_is_left(lab, process, number):
    assert lab.consumer.kubectl("exec", "idle", "--", "echo", "alive") == "alive\n"
    init = Path(f"/proc/{lab.sandbox.init_pid}")
    cgroups = [Path(line) for line in (lab.folder / "cgroups").read_text().splitlines()]
    assert all(group.exists() for group in cgroups)
    # Held open, so that no newer namespace takes their numbers.
    held = [os.open(path, os.O_RDONLY) for path in (init / "root/run/netns").iterdir()]
    namespaces = {os.fstat(each).st_ino for each in held}
    assert processes_in(namespaces)

    os.killpg(process.pid, number)

    wait_for(lambda: not lab.folder.exists())
    assert not init.exists()
    assert processes_in(namespaces) == []
    assert not any(group.exists() for group in cgroups)
    assert lab.folder.name not in Path("/proc/mounts").read_text()
    for each in held:
        os.close(each)

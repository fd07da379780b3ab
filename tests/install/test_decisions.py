"""What a command waits for, and which clusters, addresses and values it accepts."""

import pytest

from vk.errors import VkError
from vk.install import addresses, preflight, values, waiting
from vk.peering.conditions import Condition

READY = Condition("NodeReady", True)
STARTING = Condition("NodeReady", False, "", "it is starting", progressing=True)
NO_TUNNEL = Condition("TunnelsConnected", False, "SomeMissing", "no tunnel to s1", "Open it.")


def readings(*lists):
    """A reader of conditions that gives each list in turn, and then the last for ever."""
    left = list(lists)

    async def read():
        return left.pop(0) if len(left) > 1 else left[0]

    return read


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(waiting, "POLL", 0.001)
    monkeypatch.setattr(waiting, "FAILURE_TIMEOUT", 0)


async def test_a_wait_outlasts_progress_and_failures_that_pass(impatient):
    read = readings([STARTING], [STARTING, NO_TUNNEL], [STARTING], [NO_TUNNEL], [READY])
    assert await waiting.for_conditions(read) == []


async def test_a_lasting_failure_is_blamed_before_what_is_in_progress(impatient):
    with pytest.raises(VkError, match=r"^no tunnel to s1\. Open it\.$"):
        await waiting.for_conditions(readings([STARTING, NO_TUNNEL]))


async def test_progress_does_not_go_on_for_ever(impatient, monkeypatch):
    monkeypatch.setattr(waiting, "PROGRESS_TIMEOUT", 0)
    with pytest.raises(VkError, match="it is starting"):
        await waiting.for_conditions(readings([STARTING]))


async def test_an_accepted_failure_is_returned_once_the_rest_holds(impatient):
    read = readings([STARTING], [STARTING, NO_TUNNEL], [READY, NO_TUNNEL])
    assert await waiting.for_conditions(read, NO_TUNNEL.__eq__) == [NO_TUNNEL]


@pytest.mark.parametrize("version", ["v1.30.4", "v1.30.4+k3s1", "v1.30.4-eks-036c24b"])
def test_a_distributions_suffix_is_no_part_of_the_version(version):
    assert preflight.check_version("provider", version) == "1.30.4"


@pytest.mark.parametrize("version", ["v1.29.15+rke2r1", "v1.9.0", ""])
def test_an_old_cluster_is_refused(version):
    with pytest.raises(VkError, match=r"needs 1\.30 or later"):
        preflight.check_version("provider", version)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "[::1]", "localhost", "0.0.0.0"])
def test_addresses_that_mean_this_machine_are_not_given_to_a_pod(host):
    assert addresses.is_local(f"https://{host}:6443")
    assert not addresses.is_local("https://192.0.2.1:6443")


def test_later_values_files_and_then_flags_win(tmp_path):
    first, second = tmp_path / "first.yaml", tmp_path / "second.yaml"
    first.write_text("autonomy: true\ncapacity: {cpu: 1, pods: 2}\n", "utf-8-sig", newline="\r\n")
    second.write_text("capacity: {cpu: 3, memory: 1Gi}\npodLabels: {since: 2024-01-02}\n", "utf-16")
    flags = {"autonomy": None, "capacity": {"memory": "2Gi"}, "remote": {"x": []}}
    assert values.combine([first, second], flags) == {
        "autonomy": True,
        "capacity": {"cpu": 3, "pods": 2, "memory": "2Gi"},
        "podLabels": {"since": "2024-01-02"},
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (b"a: b\n  c: d", "not valid YAML or JSON at line 2"),
        (b"\xff\x00\xfe", "not UTF-8"),
        (b"a: !!binary aGk=", "not valid YAML"),
        (b"- a", "does not hold chart values"),
        (b"offload: [ci]", "comes from --offload"),
        (b"runOn: provider", "give --dial-from provider"),
        (b"#" * ((1 << 20) + 1), "over 1 MiB"),
    ],
    ids=lambda given: str(given)[:30],
)
def test_a_bad_values_file_is_refused_with_the_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "values.yaml").write_bytes(content)
    with pytest.raises(VkError, match=cause):
        values.read([tmp_path / "values.yaml"])

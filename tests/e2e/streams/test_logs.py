import pytest

from tests.lab import pod, unique, wait_for
from tests.lab.manifests import condition

# Bytes that are not UTF-8, a line longer than a runtime's buffer, and no final newline.
AWKWARD = r"seq 3000; printf 'caf\351\r\n\0'; head -c 40000 /dev/zero | tr '\0' x; printf '\nend'"


@pytest.fixture(scope="module")
def finished(peering):
    """A finished pod whose whole log the provider has. containerd can lose the end of a log."""

    def run():
        peering.consumer.apply(peering.pod(name := unique("finished"), AWKWARD, idle=False))
        peering.consumer.wait_phase(name, "Succeeded", peering.namespace)
        return from_provider(peering, name).endswith(b"\nend") and name

    return wait_for(run, "a whole log in the provider")


def from_provider(peering, *arguments):
    return peering.provider.kubectl("logs", "-n", peering.remote_namespace, *arguments, text=False)


@pytest.mark.parametrize(
    ("option", "ends"),
    [
        ("--container=main", b"\nend"),
        ("--follow", b"\nend"),
        ("--tail=3", b"\nend"),
        ("--tail=0", b""),
        ("--timestamps", b" end"),
        ("--limit-bytes=8", b"1\n2\n3\n4\n"),
        ("--since=1h", b"\nend"),
        ("--since-time=2001-01-01T00:00:00Z", b"\nend"),
        ("--since-time=2999-01-01T00:00:00Z", b""),
    ],
)
def test_a_finished_pods_log_is_the_providers_byte_for_byte(peering, finished, option, ends):
    ours = peering.kubectl("logs", finished, option, text=False)
    assert ours == from_provider(peering, finished, option)
    assert ours.endswith(ends) and bool(ours) == bool(ends)


def test_previous_gives_the_run_before_a_restart(peering):
    script = "if [ -e /run/once ]; then echo second; else touch /run/once; echo first; exit 1; fi"
    peering.run_pod(
        "again",
        script,
        volumes=[{"name": "run", "emptyDir": {}}],
        container={"volumeMounts": [{"name": "run", "mountPath": "/run"}]},
    )
    wait_for(lambda: peering.kubectl("logs", "again") == "second\n")
    assert peering.kubectl("logs", "again", "--previous") == "first\n"


def test_follow_shows_each_line_as_it_is_written(peering, consumer):
    peering.run_pod("slow", "echo one")
    with consumer.start_kubectl("logs", "-f", "-n", peering.namespace, "slow") as kubectl:
        assert kubectl.stdout.readline() == b"one\n"
        peering.kubectl("exec", "slow", "--", "sh", "-c", "echo two > /proc/1/fd/1")
        assert kubectl.stdout.readline() == b"two\n"


def test_the_providers_errors_reach_the_user_as_text(peering, consumer, finished):
    failed = consumer.try_kubectl("logs", "-n", peering.namespace, finished, "--previous")
    assert f'previous terminated container "main" in pod "{finished}" not found' in failed.stderr
    assert "{" not in failed.stderr


def test_a_pod_that_has_no_copy_says_so(peering, consumer, namespace):
    consumer.apply(pod("stray", namespace=namespace, nodeName=peering.name))
    wait_for(lambda: condition(consumer.get("pod", "stray", namespace), "vk/Offloaded"))
    failed = consumer.try_kubectl("logs", "-n", namespace, "stray")
    assert failed.returncode and "not offloaded" in failed.stderr

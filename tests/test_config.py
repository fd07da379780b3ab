"""A peering's options, read from flags and from the chart's values."""

import click
import pytest

from vk.cli import options
from vk.errors import VkError
from vk.peering import config
from vk.peering.placement import Placement


def parse(*arguments):
    """The fields that these flags of `vk run` set."""
    command = click.command()(options.peering(for_run=True)(lambda given: given))
    return command.main(list(arguments), standalone_mode=False)


def test_flags_set_their_own_fields_and_no_others():
    assert parse() == {}
    assert parse(
        *("--cpu=8", "--memory=1.1Gi", "--resource=nvidia.com/gpu=2", "--autonomy"),
        *("--remote-node-selector=a=1,b=", "--remote-toleration=gpu=yes:NoSchedule"),
        *("--approve-serving", "--distro=K3S"),
    ) == {
        "capacity": {"cpu": "8", "memory": "1.1Gi", "nvidia.com/gpu": "2"},
        "autonomy": True,
        "remote_node_selector": {"a": "1", "b": ""},
        "remote_tolerations": (
            {"key": "gpu", "operator": "Equal", "value": "yes", "effect": "NoSchedule"},
        ),
        "approve_serving": True,
        "distro": "k3s",
    }


def test_a_resource_may_not_have_two_amounts():
    with pytest.raises(VkError, match="cpu is given as both 1 and 2"):
        parse("--cpu=1", "--resource=cpu=2")


@pytest.mark.parametrize(
    "flag",
    [
        "--cpu=-1",
        "--cpu=lots",
        "--cpu=1e99",
        "--cpu=",
        "--memory=16GB",
        "--memory=512m",
        "--pods=1.5",
        "--resource=gpu=1",
        "--resource=nvidia.com/gpu",
        "--resource=nvidia.com/gpu=0.5",
        "--remote-node-selector=pool",
        "--remote-toleration=a:Never",
        "--remote-runtime-class=No Such",
        "--pod-api-server=http://api",
        "--pod-api-server=https://api/k8s/clusters/c1",
        "--pod-api-server=https://api:port",
    ],
)
def test_bad_flag_is_refused_by_name(flag):
    with pytest.raises(VkError, match=flag.partition("=")[0]):
        parse(flag)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"nodeLabels": {"kubernetes.io/role": "edge"}}, "cannot set the label"),
        ({"nodeLabels": {"zone": 1}}, "Put it in quotes"),
        ({"nodeLabels": {"a": "b,c=d"}}, "has a comma"),
        ({"nodeLabels": ["a=b"]}, "nodeLabels in --values must be `key: value` pairs"),
        ({"nodeIp": "1.2.3"}, "nodeIp '1.2.3' is not an IP address"),
        ({"capacity": {"memory": "16GB"}}, "not a valid amount for capacity memory"),
        ({"remote": "gpu"}, "remote in --values must be"),
        ({"remote": {"nodeSelector": {"a b": "c"}}}, "is not a node label"),
        ({"supervisors": ["http://cp"]}, "supervisors .* is not an https address"),
        ({"supervisors": "cp:9345"}, "must be a list"),
        ({"remote": {"tolerations": [{"key": "a b"}]}}, "is not a taint"),
        ({"remote": {"tolerations": [{}]}}, "each with a key"),
        ({"supervisors": [7]}, r"must be a list, and \[0\] is wrong"),
        ({"invitation": {"allow": {"egress": [{}]}}}, "allow.egress.* missing required field"),
        ({"place": {"ci": "sometimes"}}, "one of manual, overflow, always"),
        ({"dialFrom": "consumer\n"}, "one of consumer, provider"),
        ({"autonomy": "no"}, "must be true or false"),
        ({"certificateLifetime": 599}, "from 600 to"),
        ({"distro": "k8s"}, "one of k3s, rke2, kubernetes"),
        ({"podApiServer": "https://host/path"}, "with no user or path"),
    ],
    ids=str,
)
def test_a_value_on_which_vks_pod_would_stop_is_refused(values, cause):
    with pytest.raises(VkError, match=cause):
        config.from_values(values)


def test_the_placement_is_read_from_the_values():
    values = {"remote": {"nodeSelector": {"a": "b"}, "runtimeClass": "gpu"}, "nodeLabels": None}
    placement = config.Options(**config.from_values(values)).placement
    assert placement == Placement({"a": "b"}, runtime_class="gpu")


def test_values_that_this_vk_does_not_know_are_ignored():
    values = {"later": 1, "remote": {"later": 1}, "invitation": {"allow": {"later": [1]}}}
    assert config.Options(**config.from_values(values)) == config.DEFAULTS


def test_a_running_process_keeps_the_options_that_it_reads_only_at_the_start():
    start = config.Options(distro="k3s", capacity={"cpu": "1"})
    latest = config.Options(distro="rke2", network=True, expose=("db",), capacity={"cpu": "2"})
    running = config.with_live(start, latest)
    assert (running.distro, running.network) == ("k3s", False)
    assert (running.capacity, running.expose) == ({"cpu": "2"}, ("db",))
    assert start.capacity == {"cpu": "1"}

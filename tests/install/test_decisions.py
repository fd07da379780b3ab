import json

import pytest

from vk.errors import VkError
from vk.install import addresses, preflight, values, verify


def node(*, ready="True", error=None, tunnels=(), taints=(), replica="vk-edge-1"):
    states = [
        {"server": f"s{n}", "connected": up, "error": "refused"} for n, up in enumerate(tunnels)
    ]
    report = {"replica": f"{replica}_abc", "provider": {"error": error}, "tunnels": states}
    return {
        "metadata": {"annotations": {"vk/report": json.dumps(report)}},
        "spec": {"taints": [{"key": key} for key in taints]},
        "status": {"conditions": [{"type": "Ready", "status": ready, "message": "starting"}]},
    }


@pytest.mark.parametrize(
    ("given", "partial", "cause"),
    [
        (None, False, "have not registered"),
        (node(replica="vk-edge-old"), False, "have not registered"),
        (node(error="cannot reach the provider"), True, "cannot reach the provider"),
        (node(ready="False"), False, "not Ready: starting"),
        (node(taints=["node.kubernetes.io/not-ready"]), False, "not Ready"),
        (node(tunnels=[True, False]), False, "no tunnel to s1 (refused)"),
        (node(tunnels=[False, False]), True, "no tunnel to any server"),
    ],
)
def test_a_peering_is_not_done_while_something_is_in_the_way(given, partial, cause):
    assert cause in verify.obstacle(given, ["vk-edge-1"], partial).text


@pytest.mark.parametrize(
    ("tunnels", "partial"), [([], False), ([True], False), ([True, False], True)]
)
def test_a_ready_node_with_the_tunnels_that_were_asked_for_is_done(tunnels, partial):
    assert verify.obstacle(node(tunnels=tunnels), ["vk-edge-1"], partial) is None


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
        (b"#" * ((1 << 20) + 1), "over 1 MiB"),
    ],
    ids=lambda given: str(given)[:30],
)
def test_a_bad_values_file_is_refused_with_the_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "values.yaml").write_bytes(content)
    with pytest.raises(VkError, match=cause):
        values.read([tmp_path / "values.yaml"])

"""What `vk peer` and `vk unpeer` settle without starting vk."""

import json
import socket
import sys
from pathlib import Path

import pytest
import yaml

from tests.e2e.peering import fronts, support
from tests.e2e.peering.support import names, refusal
from tests.lab import Peering, unique
from tests.lab.manifests import resource
from tests.lab.pki import write_json
from tests.lab.waiting import PATIENCE
from vk.agent.rules import ENFORCE
from vk.node.objects import runtime_class

PROVIDER = ("--remote-context", "provider")


@pytest.fixture
def name(lab):
    """A peering's name, which nothing in either cluster may bear afterwards."""
    name = unique("edge")
    yield name
    for cluster in (lab.consumer, lab.provider):
        for kind in ("namespace", "clusterrole", "csr", "runtimeclass"):
            assert cluster.list(kind, labels=f"vk/peering={name}") == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "are the same cluster"),
        ([*PROVIDER, "--remote-server=127.0.0.1:6443"], "is loopback"),
        ([*PROVIDER, "--dial-from=provider", "--server=localhost:6443"], "is loopback"),
        ([*PROVIDER, "--offload=vk-{}"], "where vk keeps keys"),
        ([*PROVIDER, "--run-on=provider"], "give --dial-from provider"),
        ([*PROVIDER, "--remote-runtime-class=absent"], "has no RuntimeClass absent"),
        ([*PROVIDER, "--remote-node-selector=pool=none"], "--cpu, --memory and --pods"),
        ([*PROVIDER, "--image=two words"], "image"),
    ],
    ids=str,
)
def test_a_peering_that_cannot_work_is_refused_before_any_change(lab, name, flags, cause):
    flags = [flag.format(name) for flag in flags]
    assert cause in refusal(lab.run("vk", "peer", name, *flags, check=False))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"remote": {"runtimeClass": "absent"}}, "has no RuntimeClass absent"),
        ({"remote": {"nodeSelector": {"pool": "none"}}}, "has the labels pool=none"),
        ({"nodeLabels": {"kubernetes.io/role": "edge"}}, "cannot set the label"),
        ({"runOn": "provider"}, "give --dial-from provider"),
    ],
    ids=str,
)
def test_values_are_checked_like_the_flags_that_they_stand_for(lab, name, tmp_path, values, cause):
    flags = [*PROVIDER, "--values", write_json(tmp_path / "values.json", values)]
    assert cause in refusal(lab.run("vk", "peer", name, *flags, check=False))


def test_a_real_nodes_name_is_refused(lab):
    name = lab.consumer.node.name
    assert "another node" in refusal(lab.run("vk", "peer", name, *PROVIDER, check=False))
    assert "not vk's" in refusal(lab.run("vk", "unpeer", name, *PROVIDER, "--force", check=False))


def test_a_provider_namespace_that_another_consumer_uses_is_refused(lab, name, provider):
    shared = provider.create_namespace(unique("shared"))
    copy = resource("v1", "ConfigMap", "theirs", shared)
    copy["metadata"]["labels"] = {"vk/peering": "cloud", "vk/consumer": "another"}
    provider.apply(copy)
    done = lab.run("vk", "peer", name, *PROVIDER, f"--offload=default={shared}", check=False)
    assert "another peering, cloud, uses" in refusal(done)
    provider.delete("namespace", shared)


@pytest.mark.soak
def test_a_release_for_another_consumer_under_the_same_name_is_left_alone(lab, name, namespace):
    """The consumer is also somebody's provider, installed with helm alone."""
    helm = ("helm", f"--namespace=vk-{name}")
    values = "--set=side=provider,consumerId=abc,image=vk:1,handover=false"
    values += f",offload={{default={namespace}}}"
    lab.run(*helm, "install", name, "charts/vk", "--create-namespace", values)
    assert "did not make" in refusal(lab.run("vk", "peer", name, *PROVIDER, check=False))
    done = lab.run("vk", "peer", f"other-{name}", *PROVIDER, f"--offload=vk-{name}", check=False)
    assert "where vk keeps keys" in refusal(done)

    lab.consumer.apply(runtime_class(name))  # What is left of a peering of its own.
    lab.run("vk", "unpeer", name, *PROVIDER)

    assert lab.consumer.get("serviceaccount", f"vk-{name}", f"vk-{name}")
    lab.run(*helm, "uninstall", name)
    lab.consumer.delete("namespace", f"vk-{name}")


def test_missing_rights_are_named(lab, name, provider):
    nobody = support.acting_as(provider, token=provider.token("default"))
    done = lab.run("vk", "peer", name, "--remote-kubeconfig", nobody.kubeconfig, check=False)
    assert "the provider's user lacks permission to get clusterroles" in refusal(done)


def test_a_missing_helm_is_named(lab, name):
    command = [sys.executable, "-m", "vk", "peer", name, *PROVIDER]
    done = lab.run(*command, env={"PATH": str(Path(__file__).parent)}, check=False)
    assert "there is no helm on PATH" in refusal(done)


def test_peer_asks_for_an_address_when_only_loopback_answers(lab, name, tmp_path):
    server = lab.provider.servers[0]
    cluster, user = support.context_of(lab, "provider")
    with fronts.loopback(lab, lab.provider.control_host.ip()) as address:
        config = support.kubeconfig(cluster | {"server": address}, user)
        flags = ["--remote-kubeconfig", write_json(tmp_path / "k3s.yaml", config)]
        flags += ["--dial-from=consumer"]
        with lab.firewall(lab.workstation, server):
            message = refusal(lab.run("vk", "peer", name, *flags, check=False))
    assert f"{address} is loopback" in message
    assert "Give --remote-server" in message


def options_in(printed):
    """The options of the consumer's release, which a dry run prints last."""
    objects = filter(None, yaml.safe_load_all(printed))
    *_, last = (each for each in objects if "options.json" in each.get("data", ()))
    return json.loads(last["data"]["options.json"])


def test_a_dry_run_prints_both_sides_without_secrets_and_changes_nothing(lab, name):
    flags = ["--dry-run", "--memory=3Gi", "--remote-node-selector=pool=later", "--node-ip=10.0.0.9"]
    flags += ["--offload=default", "--offload=later", "--network", "--volumes"]
    flags += ["--place=later=always"]
    done = lab.run("vk", "peer", name, *PROVIDER, *flags, "--node-label=example.com/gpu=a100")
    assert "warning: no node of the provider has the labels pool=later" in done.stderr
    assert "warning: the consumer has no namespace later yet" in done.stderr
    objects = list(filter(None, yaml.safe_load_all(done.stdout)))
    kinds = {}
    for each in objects:
        kinds.setdefault(each["kind"], []).append(each)
    assert {f"default-{name}", f"vk-{name}"} < names(kinds["Namespace"])
    levels = {n["metadata"]["name"]: n["metadata"]["labels"][ENFORCE] for n in kinds["Namespace"]}
    assert levels[f"default-{name}"] == "baseline"
    assert {f"vk-{name}-keys", f"vk-{name}-join"} <= names(kinds["Secret"])
    assert not any(each.keys() & {"data", "stringData"} for each in kinds["Secret"])
    wanted = {"capacity": {"memory": "3Gi"}, "nodeLabels": {"example.com/gpu": "a100"}}
    assert (wanted | {"nodeIp": "10.0.0.9"}).items() <= options_in(done.stdout).items()


def test_pods_are_given_a_balancers_address_for_good_but_never_one_servers(lab, name):
    def pinned(context):
        printed = lab.run("vk", "peer", name, *PROVIDER, "--dry-run", "--context", context).stdout
        return options_in(printed)["podApiServer"]

    assert not pinned("consumer")
    assert pinned("consumer-vip") == support.context_of(lab, "consumer-vip")[0]["server"]


def test_a_peering_of_vk_run_is_removed_once_it_has_stopped(lab, name):
    with Peering(lab, name=name) as peering:
        peering.run_pod("hello")
        for command in (["unpeer", "--drain"], ["peer"]):
            message = refusal(lab.run("vk", *command, name, *PROVIDER, check=False))
            assert f"`vk run {name}` is running on" in message
        peering.stop()
        lab.run("vk", "unpeer", name, *PROVIDER, "--drain", timeout=support.PEER_SECONDS)
        assert lab.consumer.list("pod", peering.namespace) == []
        kinds = ("node", "role", "rolebinding", "clusterrolebinding", "lease")
        for kind in (*kinds, "validatingadmissionpolicy", "validatingadmissionpolicybinding"):
            assert lab.consumer.list(kind, labels=f"vk/peering={name}") == []


def test_an_enrolment_that_is_stopped_drops_its_binding(lab, name, consumer, tmp_path):
    consumer.kubectl("create", "clusterrolebinding", name, "--clusterrole=view", "--user=job")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        flags = [f"--server=https://127.0.0.1:{silent.getsockname()[1]}"]
        flags += [f"--state-dir={tmp_path}/keys", f"--drop-binding={name}"]
        with lab.popen("vk", "enrol", name, *flags) as process, silent.accept()[0]:
            process.terminate()
            assert process.wait(PATIENCE) == 1
    assert not consumer.find("clusterrolebinding", name)
    consumer.kubectl("delete", "csr", f"--selector=vk/peering={name}")

"""What a second `vk peer` keeps, what it says it changes, and the commands that vk suggests."""

import re
import shlex
from dataclasses import replace

import click
import pytest

from tests.install.rendering import render
from tests.lab.options import ROOT
from vk.cli import output, vk
from vk.errors import VkError
from vk.install import changes, kubeconfigs, peer
from vk.install.changes import Flags
from vk.install.kubeconfigs import Kubeconfigs
from vk.install.release import Target
from vk.peering import config, remedies
from vk.peering.names import Peering, parse_offload

OLD = {
    "side": "consumer",
    "consumerId": "1",
    "enrol": {"enabled": False},
    "runOn": "consumer",
    "image": "vk:1",
    "offload": ["default=default-edge", "ci=builds"],
    "podAnnotations": {"vk/access": "hash", "team": "a"},
    "webhook": {"caBundle": "Q0E=", "registered": True},
    "env": [{"name": "HTTPS_PROXY", "value": "http://user:hunter2@proxy"}],
    "network": True,
    "expose": ["db"],
    "place": {"ci": "always"},
    "capacity": {"cpu": "8"},
    "remote": {"tolerations": [{"key": "gpu", "operator": "Exists"}]},
}
KEPT = {
    "podAnnotations": {"team": "a"},
    **{
        key: OLD[key]
        for key in ("image", "env", "network", "expose", "place", "capacity", "remote")
    },
}


def reused(files=None, **fields):
    return changes.choose_values(Flags(name="edge", reuse=True, **fields), files or {}, OLD)[0]


def namespaces(**fields):
    return changes.choose_namespaces(Flags(name="edge", **fields), OLD, ["context"])


def test_reusing_keeps_every_choice_and_nothing_that_vk_works_out():
    assert reused() == KEPT


def test_without_reuse_only_what_is_given_holds():
    flags = Flags(name="edge", given={"autonomy": True})
    assert changes.choose_values(flags, {}, OLD)[0] == {"autonomy": True}
    assert namespaces() == {"context": "context-edge"}
    assert namespaces(offload=["ci"]) == {"ci": "ci-edge"}


@pytest.mark.parametrize("reuse", [False, True])
def test_the_direction_is_remembered_and_its_address_goes_when_it_turns(reuse):
    old = {"dialFrom": "provider", "server": "https://public"}
    flags = Flags(name="edge", reuse=reuse)
    assert changes.choose_values(flags, {}, old)[1].dial_from == "provider"
    turned = replace(flags, given={"dial_from": "consumer"})
    assert changes.choose_values(turned, {}, old)[0] == {"dialFrom": "consumer"}


@pytest.mark.parametrize(
    ("change", "live"),
    [
        ({"offload": ["ops=ops-edge"], "place": {}}, True),
        ({"capacity": {"cpu": "1"}, "nodeLabels": {"a": "b"}, "expose": []}, True),
        ({}, False),  # A run that changes nothing is a repair, which takes every step.
        ({"offload": [], "image": "vk:2"}, False),
        ({"network": False}, False),
    ],
)
def test_both_releases_change_at_once_only_if_no_pod_is_replaced(change, live):
    assert peer.is_live(Target(None, "vk", OLD | change, OLD, {})) == live


def test_with_reuse_a_repeatable_flag_adds_and_a_file_replaces():
    given = {"expose": ("cache", "db"), "capacity": {"pods": "5"}}
    assert reused(given=given) == KEPT | {
        "expose": ["db", "cache"],
        "capacity": {"cpu": "8", "pods": "5"},
    }
    assert reused({"expose": ["cache"]})["expose"] == ["cache"]


def test_a_files_null_takes_a_value_away_and_helm_accepts_what_is_left():
    nulls = {"capacity": {"cpu": None}, "podAnnotations": {"team": None}, "replicas": None}
    chosen = reused(nulls | {"resources": {"limits": None}})
    found = render("Deployment", **chosen)
    (deployment,) = (each for each in found if each["metadata"]["name"] == "vk-edge")
    template = deployment["spec"]["template"]
    assert (chosen["capacity"], deployment["spec"]["replicas"]) == ({}, 2)
    assert "team" not in template["metadata"]["annotations"]
    assert template["spec"]["containers"][0]["resources"].keys() == {"requests"}


def test_turning_a_switch_off_drops_what_needs_it():
    chosen = reused(given={"network": False})
    assert chosen["network"] is False and "expose" not in chosen


def test_an_api_address_that_vk_chose_gives_way_to_the_network_and_the_users_own_does_not():
    old, flags = {"podApiServer": "https://lb"}, Flags(name="edge")
    adding = replace(flags, given={"network": True})
    assert changes.without_derived(adding, old, "https://lb") == {}
    assert changes.without_derived(adding, old, "https://other") == old
    assert changes.without_derived(flags, old, "https://lb") == old


def test_a_place_goes_with_manual_or_with_its_namespace():
    assert "place" not in reused(given={"place": {"ci": "manual"}})
    assert "place" not in reused(remove=["ci"])
    with pytest.raises(VkError, match="ci, which is not offloaded"):
        options = config.Options(place={"ci": "always"})
        changes.check_namespaces(changes.Flags(name="edge"), options, {"default": "x"})


def test_one_namespace_comes_or_goes_and_the_others_keep_their_mapping():
    both = {"default": "default-edge", "ci": "builds"}
    assert namespaces(reuse=True) == namespaces(reuse=True, offload=["ci"]) == both
    assert namespaces(reuse=True, offload=["ops"]) == both | {"ops": "ops-edge"}
    assert namespaces(reuse=True, remove=["default"]) == {"ci": "builds"}
    with pytest.raises(VkError, match="two namespaces to builds"):
        namespaces(reuse=True, offload=["ops=builds"])
    assert namespaces(reuse=True, remove=["default", "ci"]) == {}
    last = changes.Flags(name="edge", remove=["ci"])
    changes.check_namespaces(last, config.Options(dynamic_namespaces=1), {})
    with pytest.raises(VkError, match="vk unpeer edge"):
        changes.check_namespaces(last, config.Options(), {})


def settings(values):
    options = config.Options(**config.from_values(values))
    mapped = parse_offload("edge", values["offload"])
    return changes.settings(values, options, mapped, {"--image": values["image"]})


def test_the_same_choices_are_no_change_whatever_vk_has_worked_out():
    assert changes.between(settings(OLD), settings(KEPT | {"offload": OLD["offload"]})) == []


def test_each_change_is_named_by_its_flag_and_no_other_value_is_shown():
    new = {"image": "vk:2", "offload": ["default", "ops"], "capacity": {"cpu": "4"}, "env": []}
    found = changes.between(settings(OLD), settings(new))
    assert {" ".join(each.text.split()) for each in found} == {
        "add --offload=ops=ops-edge",
        "change --image=vk:2 (was --image=vk:1)",
        "change --cpu=4 (was --cpu=8)",
        "change the value env",
        "remove --offload=ci=builds",
        "remove --network",
        "remove --expose=db",
        "remove --place=ci=always",
        "remove --remote-toleration=gpu",
        "remove the value podAnnotations.team",
    }
    assert all(each.removes == each.text.startswith("remove") for each in found)


def parsed(command):
    """The parameters that the real command line makes of it. Raises if it would not run."""
    _, *words = shlex.split(command)
    found = vk
    while isinstance(found, click.Group) and words:
        _, found, words = found.resolve_command(click.Context(found), words)
    return found.make_context("vk", words).params


def test_the_flags_that_status_shows_give_the_same_options():
    options = config.Options(**config.from_values(OLD), approve_serving=False)
    given = parsed(shlex.join(["vk", "peer", "edge", *config.to_flags(options).values()]))
    assert (given["cpu"], given["approve_serving"], given["network"]) == ("cpu=8", False, True)
    for name in ("expose", "place", "remote_tolerations"):
        assert given[name] == getattr(options, name)


def test_no_message_suggests_a_vk_peer_that_would_drop_options():
    sources = "\n".join(path.read_text() for path in (ROOT / "vk").rglob("*.py"))
    assert (
        re.findall(r"`vk peer \{(?![^`]*--reuse-values)[^`]*`|Add --offload \{meta", sources) == []
    )


def test_a_remedy_for_a_vk_run_keeps_its_default_namespace():
    by_hand = Peering("edge", "1", {"default": "default-edge"})
    assert "`--offload default=default-edge --offload ops`" in remedies.offload(by_hand, "ops")
    assert "`vk offload edge ops`" in remedies.offload(replace(by_hand, installed=True), "ops")


@pytest.mark.parametrize(
    ("command", "added"),
    [
        ("vk peer edge --reuse-values", " --context='my home' --remote-context=cloud"),
        ("vk doctor", " --context='my home'"),
        ("kubectl uncordon edge", " --context='my home'"),
        *(
            (text, "")
            for text in ("vk peer", "vk peer NAME", "vk peer --invitation", "vk revoke a")
        ),
    ],
)
def test_a_suggested_command_goes_to_the_clusters_that_the_user_chose(command, added):
    given = {"--context": "my home", "--remote-context": "cloud"}
    assert output.pastable(f"Run `{command}`.", given) == f"Run `{command}{added}`."


def test_the_provider_is_remembered_for_one_peering_and_never_overrides_a_flag(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    bare, named = Kubeconfigs(None, None), Kubeconfigs(None, None, None, "other")
    kubeconfigs.remember_provider("edge", "1", Kubeconfigs(None, None, "cloud.yaml"), "admin")
    assert kubeconfigs.recall_provider("edge", "1", bare) == Kubeconfigs(
        None, None, str(tmp_path / "cloud.yaml"), "admin"
    )
    assert kubeconfigs.recall_provider("edge", "1", named) == named
    assert kubeconfigs.recall_provider("edge", "2", bare) == bare
    kubeconfigs.forget_provider("edge", "1")
    assert kubeconfigs.recall_provider("edge", "1", bare) == bare


INVITED = {"ci": "builds", "kube-system": "loot"}


def invited(old=None, **fields):
    return changes.choose_invited(Flags(name="edge", **fields), old or {}, INVITED)


def test_a_script_must_name_the_namespaces_that_an_invitation_offloads():
    with pytest.raises(VkError, match=r"Name each with --offload NS\. .* allows ci, kube-system"):
        invited()
    assert invited(offload=["ci"]) == ({"ci": "builds"}, False)


def test_a_person_who_names_no_namespace_is_asked_about_the_whole_list():
    assert invited(can_ask=True) == (INVITED, True)
    assert invited(can_ask=True, reuse=True) == (INVITED, True)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("can_ask", [False, True])
def test_a_later_invitation_adds_no_namespace(reuse, can_ask):
    old = {"offload": ["ci=builds"]}
    assert invited(old, reuse=reuse, can_ask=can_ask) == ({"ci": "builds"}, False)


def test_a_later_invitation_for_other_namespaces_alone_needs_consent_again():
    with pytest.raises(VkError, match="--offload NS"):
        invited({"offload": ["shop=shop"]})

"""How `vk run` compares a peering with what it needs."""

import copy

from vk.install.run_objects import KINDS, contains, with_added_tolerations
from vk.install.run_setup import Scope
from vk.kube.permissions import Right, allows
from vk.node.objects import runtime_class
from vk.peering.rights import consumer_objects


def test_a_scope_names_what_another_would_take_away():
    old = Scope({"a": "x", "b": "y"}, approve_serving=True)
    new = Scope({"a": "x", "b": "z"}, approve_serving=False)
    assert old.beyond(new) == ["--approve-serving", "--offload b=y"]
    assert old.beyond(old) == []


def test_an_old_runtime_class_gains_the_new_tolerations_and_keeps_an_admins_own():
    wanted, own = runtime_class("edge"), {"key": "mine", "operator": "Exists"}
    old = copy.deepcopy(wanted)
    old["scheduling"]["tolerations"][1:] = [own]
    assert not contains(old, wanted)
    new = with_added_tolerations(wanted, old)
    assert contains(new, wanted)
    assert new["scheduling"]["tolerations"].count(own) == 1


def test_each_object_is_of_a_kind_that_is_applied_and_the_node_may_read_it():
    objects = consumer_objects("edge", ["ci"], approve_serving=True, volumes=True)
    rules = [rule for each in objects for rule in each.get("rules", [])]
    resources = {each.kind: each for each in KINDS}
    for each in objects:
        resource = resources[each["kind"]]
        group = resource.api_version.partition("/")[0]
        right = Right("get", group, resource.plural, each["metadata"]["name"])
        # Every node may read RuntimeClasses.
        assert resource.kind == "RuntimeClass" or any(allows(rule, right) for rule in rules), right

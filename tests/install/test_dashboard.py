"""The dashboard as the chart ships it. tests/e2e/network/test_dashboard.py runs its queries."""

import json

from tests.generated import dashboard
from tests.install.rendering import render


def shipped(*, labels=None, **given):
    made = render("ConfigMap", grafanaDashboard={"enabled": True, "labels": labels or {}}, **given)
    return [each for each in made if each["metadata"]["name"].endswith("-dashboard")]


def test_the_file_is_up_to_date():
    assert dashboard.FILE.read_text() == dashboard.wanted(), "Run python -m tests.generated"


def test_a_peerings_dashboard_opens_on_that_peering():
    (config_map,) = shipped()
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    found, plain = json.loads(config_map["data"]["vk-edge.json"]), json.loads(dashboard.wanted())
    assert (found["title"], found["panels"]) == ("vk: edge", plain["panels"])
    assert found["uid"] != plain["uid"]
    chosen = {v["name"]: v["current"]["value"] for v in found["templating"]["list"][1:]}
    assert chosen == {"job": "vk-edge", "namespace": config_map["metadata"]["namespace"]}


def test_the_sidecars_label_can_be_changed():
    (config_map,) = shipped(labels={"grafana_dashboard": "ops"})
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "ops"


def test_the_provider_gets_none():
    assert not shipped(side="provider")

"""Every value of both charts has a limit, which real helm and `--values` hold alike."""

import json
import re

import pytest
import yaml

from tests.generated.reference import chart_leaves
from tests.install.rendering import BASE, template
from vk.errors import VkError
from vk.inputs import limits
from vk.install import chart_values, values
from vk.peering.rights import chart_folder

CHARTS = list(chart_values.SCHEMAS)
BASES = {"vk": BASE, "vk-liqo": {"image": "vk:1"}}
LONG = "!" * 1000  # About the longest key that helm reads in JSON.


def unlimited(schema, path=""):
    """Yield the path of each part of a schema that admits values of any size."""
    if "$ref" in schema or "enum" in schema:
        return
    needed = {
        "string": {"maxLength"},
        "integer": {"minimum", "maximum"},
        "number": {"minimum", "maximum"},
        "array": {"maxItems", "items"},
        "object": {"maxProperties", "propertyNames", "additionalProperties"},
    }
    # A field of a Kubernetes object may leave its type to the API server.
    types = schema.get("type", "string")
    for kind in [types] if isinstance(types, str) else types:
        if not needed.get(kind, set()) <= schema.keys():
            yield path
    inner = {k: schema[k] for k in ("items", "additionalProperties") if schema.get(k, 0) != 0}
    for name, each in (inner | schema.get("properties", {})).items():
        yield from unlimited(each, f"{path}/{name}")


def just_past(schema):
    """The smallest value that is past the schema's own limit. None for a choice or a switch."""
    if "$ref" in schema:
        return {"a": [0] * 1001}
    if "maxItems" in schema:
        return ["!"] * (schema["maxItems"] + 1)
    if "maxProperties" in schema:
        return {f"k{number}": [] for number in range(schema["maxProperties"] + 1)}
    if "maxLength" in schema:
        return "!" * (schema["maxLength"] + 1)
    return schema["maximum"] + 1 if "maximum" in schema else None


def nested(path, value):
    return {path[0]: nested(path[1:], value)} if path else value


def helm_says(chart, major, given):
    done = template(major=major, chart=chart_folder(chart), base=BASES[chart] | given)
    assert done.returncode
    return done.stderr


@pytest.mark.parametrize("chart", CHARTS)
def test_every_value_has_a_limit(chart):
    assert not list(unlimited(chart_values.SCHEMAS[chart]))
    defaults = yaml.safe_load((chart_folder(chart) / "values.yaml").read_text())
    unlisted = {each.path for each in chart_values.UNLISTED}
    assert defaults.keys() == chart_values.SCHEMAS[chart]["properties"].keys() - unlisted


def test_a_value_with_no_limit_would_be_noticed():
    for schema in ({"type": "integer", "minimum": 0}, limits.items(1, {"type": "string"}), {}):
        assert list(unlimited(limits.record({"new": schema})))


@pytest.mark.parametrize("major", [3, 4])
@pytest.mark.parametrize("chart", CHARTS)
def test_helm_and_vk_refuse_each_value_just_past_its_limit_in_the_same_words(chart, major):
    schema, everything, wanted = chart_values.SCHEMAS[chart], {}, {}
    for path, leaf in chart_leaves(schema):
        if (value := just_past(leaf)) is not None:
            everything = values.merged(everything, nested(path, value))
            wanted["/".join(path)] = limits.describe(leaf)
            with pytest.raises(VkError, match=f"^{'.'.join(path)} (is past its limit|must be)"):
                limits.check(schema, nested(path, value), "")
    printed = helm_says(chart, major, everything)
    said = re.findall("- at '/(.*?)': (?!validation failed)(?:value must be '(.*)')?", printed)
    assert sorted(said) == sorted(wanted.items())


def deep(levels):
    return nested(["a"] * levels, "b")


INSIDE = {
    "an unknown key": ({LONG: 1}, "63 characters"),
    "many unknown keys": ({f"k{n}": 1 for n in range(10_000)}, "100 entries"),
    "a label's key": ({"podLabels": {LONG: "a"}}, "podLabels.*317 characters"),
    "a label's value": ({"podLabels": {"a": LONG}}, "podLabels.*63 characters"),
    "each of many items": ({"supervisors": ["@" * 3000] * 100}, "supervisors.*2,048 characters"),
    "a toleration's key": ({"tolerations": [{"key": LONG}]}, "tolerations.*317 characters"),
    "a toleration's time": ({"tolerations": [{"tolerationSeconds": 1e300}]}, "tolerations"),
    "depth": ({"global": deep(17)}, "global.*16 levels"),
    "an exponent": ({"resources": {"limits": {"cpu": "1e99"}}}, "resources.*below 1e9"),
    "a suffix": ({"resources": {"limits": {"memory": "9Ei"}}}, "resources.*below 1e18"),
    "a negative amount": ({"resources": {"requests": {"cpu": -1}}}, "resources.*from 0"),
}


@pytest.mark.parametrize("form", INSIDE)
def test_what_is_too_large_inside_a_value_is_refused_and_not_quoted(form, tmp_path):
    given, says = INSIDE[form]
    (tmp_path / "values").write_text(json.dumps(given))
    with pytest.raises(VkError) as raised:
        values.read([tmp_path / "values"])
    for said in (str(raised.value), helm_says("vk", 3, given), helm_says("vk-liqo", 4, given)):
        assert re.search(says, said)
        assert len(said) < 600


@pytest.mark.parametrize("major", [3, 4])
@pytest.mark.parametrize("amount", ["1e400", "1e-999999999", "nan", "inf", "1e9", "1G", 10**9])
def test_helm_refuses_an_amount_on_which_vks_pod_would_stop(amount, major):
    said = helm_says("vk", major, {"capacity": {"cpu": amount}})
    assert re.search("/capacity.*cpu: an amount from 0 to below 1e9", said)


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"podAnnotations": dict.fromkeys("abc", "a" * 100_000)}, "podAnnotations .* 256 KiB"),
        ({"env": [{"name": "A", "value": "a" * 100_000}] * 11}, "the values .* 1 MiB"),
        ({"supervisors": ["a" * 2000] * 100}, "the options .* 160 KiB"),
    ],
    ids=["annotations", "values", "options"],
)
@pytest.mark.parametrize("chart", CHARTS)
def test_values_are_also_limited_together(chart, given, says):
    said = helm_says(chart, 4, given)
    assert re.search(says, said)
    assert len(said) < 600


def test_a_large_peering_is_within_the_limits():
    namespaces = [f"team-{number}-production" for number in range(limits.MAX_NAMESPACES)]
    given = {
        "offload": namespaces,
        "place": dict.fromkeys(namespaces, "overflow"),
        "capacity": {"cpu": "999999999", "memory": "999Pi", "example.com/disk": 10**15},
        "resources": {"limits": {"cpu": None}, "claims": [{"name": "gpu"}]},
        "global": deep(16),
    }
    limits.check(chart_values.SCHEMAS["vk"], given, "")
    assert template(**given).stderr == ""

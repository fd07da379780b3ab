"""Reads and merges the chart's values. Nothing here touches a cluster."""

import json
from collections.abc import Iterable
from pathlib import Path

import yaml

from vk.errors import VkError
from vk.inputs import documents, limits
from vk.install import chart_values
from vk.kube.resources import Json
from vk.peering import layout

MAX_NUMBER_LENGTH = 64  # A longer run of digits is text. Converting one can take minutes.
# Values that a file may not set, because `vk peer` sets them, and where it takes each from.
RESERVED = {
    "side": "the release's cluster",
    "name": "NAME",
    "consumerId": "the consumer",
    "enrol": "its own enrolment",
    "handover": "its own upgrade",
    "offload": "--offload",
    "server": "--server",
    "guest": "--invitation or --request",
    "invitation": "`vk invite`",
}
# What earlier versions stored, and the chart no longer uses.
_OBSOLETE = ("runOn", "webhook", "podAnnotations.vk/access")
_FOR_A_VK_IN_THE_PROVIDER = ("supervisors", "supervisorTlsName", "nodeIp")
RUN_ON_IS_GONE = (
    "is gone, as vk always runs in the consumer. For a provider that the consumer cannot reach, "
    "give --dial-from provider."
)


def combine(paths: Iterable[Path], flags: Json, chart: str = layout.CHART) -> Json:
    """Return the files' values, with those of the flags that were given on top. Raises VkError."""
    return with_flags(without_nulls(read(paths, chart)), flags)


def with_flags(values: Json, flags: Json) -> Json:
    """Put the flags that were given on top of `values`."""
    return merged(values, _without_unset(flags))


def without_nulls(values: Json) -> Json:
    """Drop each null, with which a file takes an earlier value away and the default returns.

    Helm would refuse it or read it as 0. Under `resources` it stays, and removes the default too.
    """
    return {
        key: without_nulls(value) if isinstance(value, dict) and key != "resources" else value
        for key, value in values.items()
        if value is not None or key == "resources"
    }


def users_own(installed: Json) -> Json:
    """Return a release's values, without those that `vk peer` sets anew at every run."""
    for path in (*RESERVED.keys() - {"server"}, *_OBSOLETE):
        installed = without(installed, path)
    return installed


def from_before_the_agent(old: Json) -> Json:
    """Translate the values of a release that has `runOn` into those with the same effect today."""
    ran_on, new = old["runOn"], dict(old)
    if ran_on == "provider":  # These led from there to the consumer, and to vk there.
        new = {k: v for k, v in new.items() if k not in _FOR_A_VK_IN_THE_PROVIDER}
    # Without gateways only one cluster had pods, and the other may lack what these values name.
    for key in () if old.get("network") else chart_values.OF_ONE_CLUSTER:
        if given := old.get(key):
            for_agent = new.pop(key) if ran_on == "provider" else type(given)()
            new = merged(new, {"agent": {key: for_agent}})
    return {"dialFrom": ran_on} | new


def without(values: Json, path: str) -> Json:
    """Return a copy without the value at that dotted path, or a parent that this leaves empty."""
    key, _, rest = path.partition(".")
    if rest and not isinstance(values.get(key), dict):
        return dict(values)
    inner = without(values[key], rest) if rest else None
    return {k: inner if k == key else v for k, v in values.items() if k != key or inner}


def read(paths: Iterable[Path], chart: str = layout.CHART) -> Json:
    """Return the files' values, where a later file overrides an earlier one. Raises VkError."""
    values: Json = {}
    for path in paths:
        for document in documents.read(path, "values file", limits.MAX_VALUES, _Loader):
            _check(document, path, chart)
            values = merged(values, document)
    return values


def _check(document: object, path: Path, chart: str) -> None:
    """Raise VkError unless the --values document is valid for the chart, with no reserved key."""
    if not isinstance(document, dict):
        raise VkError(f"{path} does not hold chart values, as `key: value`. Check --values.")
    limits.check(chart_values.SCHEMAS[chart], document, "", f" in {path}")
    if "runOn" in document:
        raise VkError(f"runOn in {path} {RUN_ON_IS_GONE}")
    for key in RESERVED.keys() & document.keys():
        raise VkError(f"{path} sets {key}, which comes from {RESERVED[key]}. Take it out.")
    try:
        json.dumps(document, allow_nan=False, ensure_ascii=False).encode()  # helm gets JSON.
    except (ValueError, TypeError):
        raise VkError(
            f"{path} is not valid YAML for helm: it holds what JSON cannot, such as .inf or "
            "!!binary. Put that value in quotes."
        ) from None


class _Loader(documents.Loader):
    """Leaves a date or a time of day as text, as helm does."""


def _number(loader: _Loader, node: yaml.ScalarNode) -> object:
    """Construct a YAML number, but keep a base-60 or very long one as text."""
    if ":" in node.value or len(node.value) > MAX_NUMBER_LENGTH:
        return node.value
    return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", documents.as_text)
_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)


def merged(base: Json, over: Json) -> Json:
    """Merge values as helm does: maps key by key, while anything else in `over` replaces."""
    both = {k for k, v in over.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | over | {key: merged(base[key], over[key]) for key in both}


def _without_unset(values: Json) -> Json:
    pruned = {k: _without_unset(v) if isinstance(v, dict) else v for k, v in values.items()}
    return {key: value for key, value in pruned.items() if value not in (None, [], {})}

"""The chart's values, from flags and from the user's files."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

import yaml

from vk.errors import VkError
from vk.kube.credentials import read_text
from vk.kube.resources import Json

MAX_BYTES = 1 << 20  # helm keeps the values in a Secret, which holds no more.
# Values that a file may not set, because `vk peer` sets them, and where it takes each from.
RESERVED = {
    "side": "the release's cluster",
    "name": "NAME",
    "consumerId": "the consumer",
    "enrol": "its own enrolment",
    "runOn": "--run-on",
    "offload": "--offload",
    "server": "--server",
    "guest": "--invitation",
    "invitation": "`vk invite`",
}
# A hash of the addresses and the token, on vk's pods. They read those only when they start,
# so a change has to replace the pods.
ACCESS_ANNOTATION = "vk/access"
_DERIVED = (f"podAnnotations.{ACCESS_ANNOTATION}", "webhook.caBundle", "webhook.registered")


def combine(paths: Iterable[Path], flags: Json) -> Json:
    """The files' values, with those of the flags that were given on top. Raises VkError."""
    return with_flags(read(paths), flags)


def with_flags(values: Json, flags: Json) -> Json:
    return merged(values, _without_unset(flags))


def users_own(installed: Json) -> Json:
    """A release's values, without those that `vk peer` works out anew at every run."""
    for path in (*RESERVED.keys() - {"server"}, *_DERIVED):
        installed = without(installed, path)
    return installed


def without(values: Json, path: str) -> Json:
    """A copy without the value at that dotted path, nor a parent that held only that."""
    key, _, rest = path.partition(".")
    if rest and not isinstance(values.get(key), dict):
        return dict(values)
    inner = without(values[key], rest) if rest else None
    return {k: inner if k == key else v for k, v in values.items() if k != key or inner}


def read(paths: Iterable[Path]) -> Json:
    """The files' values, where a later file overrides an earlier one. Raises VkError."""
    values: Json = {}
    for path in paths:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise VkError(f"the values file {path} is over 1 MiB. Check the path.")
            document = _parse(read_text(path))
            json.dumps(document)  # helm gets JSON, so refuse what JSON cannot hold.
        except OSError as error:
            raise VkError(f"cannot read {path}: {error.strerror}. Check --values.") from None
        except (ValueError, TypeError, yaml.YAMLError) as error:
            mark = getattr(error, "problem_mark", None)
            place = f" at line {mark.line + 1}" if mark else ""
            raise VkError(f"{path} is not valid YAML{place}. Correct it.") from None
        if not isinstance(document, dict | None):
            raise VkError(f"{path} does not hold chart values, as `key: value`. Check --values.")
        for key in RESERVED.keys() & (document or {}).keys():
            raise VkError(f"{path} sets {key}, which comes from {RESERVED[key]}. Take it out.")
        values = merged(values, document or {})
    return values


def _parse(text: str) -> object:
    with contextlib.suppress(ValueError):
        text = json.dumps(json.loads(text))  # JSON may be indented with tabs, and YAML may not.
    return yaml.load(text, _Loader)


class _Loader(yaml.SafeLoader):
    """Leaves a date as text, as helm does, and reads an emoji that JSON escaped as two halves."""


def _text(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> str:
    return loader.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16")


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _text)
_Loader.add_constructor("tag:yaml.org,2002:str", _text)


def merged(base: Json, over: Json) -> Json:
    both = {k for k, v in over.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | over | {key: merged(base[key], over[key]) for key in both}


def _without_unset(values: Json) -> Json:
    pruned = {k: _without_unset(v) if isinstance(v, dict) else v for k, v in values.items()}
    return {key: value for key, value in pruned.items() if value not in (None, [], {})}

"""Describes what a run of `vk peer` or `vk invite` will change, in the words of its flags."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from vk.install import values
from vk.kube.resources import Json
from vk.peering import config
from vk.peering.config import Options

Settings = Mapping[str, tuple[str, object]]  # Each setting's text and value, by a stable key.


@dataclass(frozen=True)
class Change:
    text: str
    removes: bool = False


def settings(
    chart: Json, options: Options, namespaces: Mapping[str, str], flags: Mapping[str, str | None]
) -> Settings:
    """Collect all that a user has chosen. `flags` are those that are not fields of `Options`."""
    shown = {
        f"--offload={ns}={remote}": f"--offload={ns}={remote}" for ns, remote in namespaces.items()
    }
    shown |= {key: f"{key}={value}" for key, value in flags.items() if value}
    shown |= config.to_flags(options)
    found: dict[str, tuple[str, object]] = {key: (text, text) for key, text in shown.items()}
    rest = values.without(values.users_own(chart), "image")
    for option in config.DECLARED.values():
        rest = values.without(rest, option.path or "")
    # These may hold a password, as `env` can, so only their names are shown.
    return found | {path: (f"the value {path}", value) for path, value in _leaves(rest).items()}


def _leaves(tree: Json, prefix: str = "") -> dict[str, str]:
    """Flatten nested values into JSON texts, by their dotted paths."""
    found: dict[str, str] = {}
    for key, value in tree.items():
        nested = isinstance(value, dict)
        found |= _leaves(value, f"{prefix}{key}.") if nested else {prefix + key: json.dumps(value)}
    return found


def between(old: Settings, new: Settings) -> list[Change]:
    """List the differences. Removals come last, next to the question about them."""
    changes = []
    for key, (text, value) in new.items():
        if key not in old:
            changes.append(Change(f"add     {text}"))
        elif old[key][1] != value:
            was = "" if old[key][0] == text else f" (was {old[key][0]})"
            changes.append(Change(f"change  {text}{was}"))
    return changes + [Change(f"remove  {old[key][0]}", True) for key in old if key not in new]


def relabelling(claim: str) -> Change:
    """Describe the change that keeps one of the provider's shared claims writable."""
    return Change(f"relabel the provider's claim {claim} vk/shared=read-write, to keep it writable")

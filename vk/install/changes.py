"""Works out what a command changes, from its flags, its files and the installed release.

Nothing here touches a cluster.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vk.errors import VkError, listed
from vk.install import values
from vk.kube.resources import Json
from vk.peering import config
from vk.peering.config import Options
from vk.peering.names import parse_offload
from vk.peering.placement import Place

Settings = Mapping[str, tuple[str, object]]  # Each setting's text and value, by a stable key.
# Turning a switch off with --reuse-values also drops the options that need it.
_NEEDED_BY = {"network": config.NEEDING_NETWORK, "volumes": ("remote_storage_class",)}


@dataclass(frozen=True, kw_only=True)
class Flags:
    """What the user typed."""

    name: str
    offload: Sequence[str] = ()
    remove: Sequence[str] = ()  # Namespaces to take away from those that are reused.
    given: Mapping[str, Any] = field(default_factory=dict)  # The fields of `Options`.
    image: str | None = None
    files: Sequence[Path] = ()
    invitation: Path | None = None
    request: Path | None = None  # Where to write the request for a private provider.
    reuse: bool = False
    rotate_link_keys: bool = False
    allow_partial: bool = False
    can_ask: bool = False  # A person is at a terminal, and has not turned questions off.


def choose_values(flags: Flags, from_files: Json, old: Json) -> tuple[Json, Options]:
    """Return the chart's values and the options. `old` is the release's. Raises VkError."""
    given, kept = dict(flags.given), values.users_own(old) if flags.reuse else {}
    if direction := old.get("dialFrom"):  # It is remembered even without --reuse-values.
        kept["dialFrom"] = direction
        if given.get("dial_from", direction) != direction:
            kept.pop("server", None)  # It suited the other cluster's pods.
    chosen = values.without_nulls(values.merged(kept, from_files))
    if flags.reuse:
        before = config.from_values(chosen)
        for name, value in given.items():
            if isinstance(value, tuple) and not config.DECLARED[name].ordered:
                earlier = before.get(name, ())
                given[name] = (*earlier, *(each for each in value if each not in earlier))
            for dependent in _NEEDED_BY.get(name, ()) if value is False else ():
                chosen = values.without(chosen, config.DECLARED[dependent].path or "")
    chosen = values.with_flags(chosen, config.to_values(given) | {"image": flags.image})
    places = config.from_values({"place": chosen.pop("place", None)}).get("place", {})
    places = {k: v for k, v in places.items() if v != Place.MANUAL and k not in flags.remove}
    chosen |= {"place": places} if places else {}
    options = Options(**{**given, "place": {}, **config.from_values(chosen)})
    if flags.rotate_link_keys and not options.network:
        raise VkError("--rotate-link-keys has no use without the gateways. Add --network.")
    return chosen, options


def without_derived(flags: Flags, old: Json, consumer_server: str) -> Json:
    """Drop from `old` a podApiServer that came from the kubeconfig, if the flags supersede it."""
    superseding = ("network", "server")
    was_derived = old.get("podApiServer") == consumer_server and not any(map(old.get, superseding))
    is_superseded = any(map(flags.given.get, superseding))
    return values.without(old, "podApiServer") if was_derived and is_superseded else old


def choose_namespaces(
    flags: Flags, old: Json, default: Sequence[str], invited: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Return the namespaces to offload. An invitation allows those `invited`. Raises VkError."""
    kept = parse_offload(flags.name, old.get("offload", ())) if flags.reuse else {}
    known = {**(invited or {}), **kept}
    # A namespace that is named without a REMOTE keeps the one that it has.
    items = [f"{each}={known[each]}" if each in known else each for each in flags.offload]
    added = parse_offload(flags.name, items or (() if kept or (flags.reuse and old) else default))
    mapped = {k: v for k, v in (kept | added).items() if k not in flags.remove}
    return parse_offload(flags.name, map("=".join, mapped.items()))


def choose_invited(
    flags: Flags, old: Json, invited: Mapping[str, str]
) -> tuple[dict[str, str], bool]:
    """Return the namespaces that a guest offloads, and whether its admin has yet to agree.

    The provider writes `invited`, and gets the Secrets of what is offloaded. So that list only
    limits what the admin names or has offloaded before. Raises VkError.
    """
    before = [each for each in parse_offload(flags.name, old.get("offload", ())) if each in invited]
    if "dynamic_namespaces" in flags.given and not before:
        return choose_namespaces(flags, old, (), invited), False  # Its labels choose them.
    needs_consent = bool(invited) and not (flags.offload or before or (flags.reuse and old))
    if needs_consent and not flags.can_ask:
        raise VkError(
            "the provider gets the Secrets and tokens that offloaded pods use, so you choose the "
            f"namespaces. Name each with --offload NS. The invitation allows {listed(invited)}."
        )
    default = [f"{each}={invited[each]}" for each in before or invited]
    return choose_namespaces(flags, old, default, invited), needs_consent


def check_namespaces(flags: Flags, options: Options, mapped: Mapping[str, str]) -> None:
    """Raise VkError if nothing can be offloaded, or --place names a namespace that is not."""
    if not (mapped or options.dynamic_namespaces):
        raise VkError(
            f"a peering needs a namespace, and {flags.remove[0]} is the last of {flags.name}. "
            f"`vk unpeer {flags.name}` removes the peering."
            if flags.remove
            else "a peering needs a namespace. Give --offload NS or --dynamic-namespaces N."
        )
    for namespace in options.place.keys() - mapped.keys():
        raise VkError(
            f"--place names the namespace {namespace}, which is not offloaded. "
            f"Add --offload {namespace}."
        )


def nothing_to_reuse(name: str, *, has_node: bool) -> VkError:
    """Build the error for --reuse-values when `vk peer` has installed no such peering."""
    if has_node:
        return VkError(
            f"`vk peer` did not install {name}, so it cannot keep its options. If `vk run` has it, "
            "restart that with other flags. If Helm alone has it, change its values."
        )
    return VkError(f"there is no peering {name}. `vk status` lists those that there are.")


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

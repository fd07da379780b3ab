"""One option: how its type becomes a schema, and how a flag or a chart value is read as it.

An option's annotated type says all about its form and limits. `--help` loads this module, so it
imports nothing that is slow to load.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Meta

from vk.errors import VkError
from vk.inputs import limits
from vk.inputs.limits import Schema
from vk.peering.placement import split_commas

# A kubelet expands `$(NAME)` in a pod's spec, and `@` would put a password into the release.
SAFE_TEXT = r"^[^\s$@]*$"
_INNER = ("items", "additionalProperties")
_FORMS = {
    "boolean": "true or false",
    "string": "text",
    "array": "a list",
    "object": "`key: value` pairs",
}


def text(most: int, pattern: str | None = SAFE_TEXT) -> Meta:
    """Limit a string. Only Helm checks `pattern`, as the option's parser has a clearer error."""
    return Meta(max_length=most, extra_json_schema={"pattern": pattern} if pattern else None)


def one_of(*choices: str) -> Meta:
    """Limit a string to these choices."""
    return Meta(pattern=rf"^({'|'.join(choices)})\Z", extra_json_schema={"enum": list(choices)})


def exactly(schema: Schema) -> Meta:
    """Give a type this schema in place of its own, where msgspec's constraints would not do."""
    return Meta(extra_json_schema={"exactly": schema})


def schema_of(annotation: Any) -> Schema:
    """Return a type's JSON Schema, with its Structs written out and without None and defaults."""
    (root,), structs = msgspec.json.schema_components([annotation], ref_template="{name}")

    def written_out(schema: Schema) -> Schema:
        """Return the schema with references inlined, and with no defaults or null alternative."""
        if "exactly" in schema:
            return dict(schema["exactly"])
        if "anyOf" in schema:  # X | None
            return written_out(schema["anyOf"][0])
        if struct := structs.get(schema.get("$ref", "")):
            fields = {name: written_out(each) for name, each in struct["properties"].items()}
            required = {"required": struct["required"]} if struct["required"] else {}
            return limits.record(fields) | required
        if "enum" in schema:
            return {"enum": schema["enum"]}
        inner = {k: written_out(schema[k]) for k in _INNER if schema.get(k)}
        return {key: each for key, each in schema.items() if key != "default"} | inner

    return written_out(root)


@dataclass(frozen=True)
class Option:
    """What the annotation of a field of `Options` says besides the type."""

    flag: str  # Empty if it is only a value.
    path: str | None  # In the chart's values, such as `remote.runtimeClass`. None if only a flag.
    help: str
    _: KW_ONLY
    metavar: str | None = None
    # Takes the flag's argument, or all of them if it repeats, and the name to use in an error.
    # Returns the field's value, or raises VkError.
    parse: Callable[[Any, str], Any] = lambda given, source: given
    live: bool = False  # A change takes effect in the running pods. Otherwise it replaces them.
    in_provider: bool = False  # If not live: a change replaces the provider's pods too.
    run_only: bool = False  # `vk peer` has no such flag.
    commas: bool = False  # One argument may list several items.
    # A list whose order counts. The flags replace it whole, and a value may be one item alone.
    ordered: bool = False
    # Keys that also have a flag of their own, `--KEY VALUE`, with its metavar and its help.
    key_flags: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    chart_default: Any = None  # Where the chart's default is not that of `vk run`.
    chart_help: str | None = None  # For values.yaml, where `help` would not do.
    type: Any = None  # The field's. `config` fills this in.

    @cached_property
    def schema(self) -> Schema:
        return schema_of(self.type)

    @property
    def repeats(self) -> bool:
        """Whether the flag may be given several times."""
        return self.ordered or self.schema.get("type") in ("array", "object")

    @property
    def _holds_tolerations(self) -> bool:
        """Whether the value lists tolerations. The flag then takes the taints that they match."""
        return "properties" in self.schema.get("items", {})

    def read(self, value: Any) -> Any:
        """Convert the chart's value into the field's. Raises VkError, which names the value."""
        path = self.path or self.flag
        limits.check(self.schema, value, path)
        if self.ordered and isinstance(value, str):
            value = [value]
        if isinstance(value, dict):
            value = {key: self._entry(key, each) for key, each in value.items() if each is not None}
        try:
            is_number = self.schema.get("type") == "integer"  # YAML may write one as 6e2.
            typed = msgspec.convert(value, self.type, strict=not is_number)
        except msgspec.ValidationError as error:
            raise VkError(f"{path} in --values must be {self._form(error)}. Correct it.") from None
        if not self.flag:
            return typed
        if self._holds_tolerations and not all("key" in each for each in typed):
            raise VkError(f"{path} in --values must be tolerations, each with a key. Correct it.")
        arguments = self.arguments(typed)
        if self.commas and (several := [each for each in arguments if "," in each]):
            raise VkError(f"{several[0]!r} of {path} in --values has a comma. Take it out.")
        return self.parse(arguments, path)

    def _entry(self, key: object, value: object) -> object:
        """Return a map's value as text if it is an amount. Raises VkError for another number."""
        wanted = self.schema.get("additionalProperties") or {}
        if "number" in wanted.get("type", ()):
            return str(value)
        if wanted.get("type") == "string" and not (isinstance(key, str) and isinstance(value, str)):
            raise VkError(
                f"the label {key} of {self.path} in --values is not text. Put it in quotes."
            )
        return value

    def _form(self, error: msgspec.ValidationError) -> str:
        """Put the form that the value must have into words, for an error message."""
        if "enum" in self.schema:
            return f"one of {', '.join(self.schema['enum'])}"
        if self.ordered:
            return "text, or a list of texts"
        form = _FORMS.get(self.schema["type"]) or limits.describe(self.schema)
        # msgspec ends its message with a path if the fault is inside the value.
        inside = re.fullmatch(r"(.*) - at `\$\.?(.*)`", str(error), re.DOTALL)
        return f"{form}, and {inside[2]} is wrong: {inside[1]}" if inside else form

    def arguments(self, value: Any) -> Any:
        """Return the flag's argument for the field's value, or a list of them if it repeats."""
        if isinstance(value, Mapping):
            return [f"{key}={each}" for key, each in value.items()]
        if isinstance(value, tuple):
            return [each if isinstance(each, str) else _taint(each) for each in value]
        return value

    def as_value(self, arguments: Any) -> Any:
        """Give the flag's unchecked arguments the value's shape, so that its limits apply."""
        if not self.repeats:
            return arguments
        items = split_commas(arguments) if self.commas else arguments
        if self.schema["type"] == "object":
            return dict(each.partition("=")[::2] for each in items)
        if self._holds_tolerations:
            taints = (each.partition(":")[0].partition("=") for each in items)
            return [{"key": key, "value": value} for key, _, value in taints]
        return items

    def flags(self, value: Any) -> dict[str, str]:
        """Return the flags that give the field this value. See `config.to_flags`."""
        if isinstance(value, bool):
            return {self.flag: self.flag if value else f"--no-{self.flag[2:]}"}
        if isinstance(value, Mapping):
            keys = {k: f"--{k}" if k in self.key_flags else f"{self.flag}={k}" for k in value}
            return {flag: f"{flag}={value[key]}" for key, flag in keys.items()}
        if self.ordered:
            return {f"{self.flag} {n}": f"{self.flag}={each}" for n, each in enumerate(value)}
        if self.repeats:
            return {flag: flag for flag in (f"{self.flag}={a}" for a in self.arguments(value))}
        return {self.flag: f"{self.flag}={value}"}


def _taint(toleration: Mapping[str, str]) -> str:
    """Return the taint that a toleration matches, as KEY[=VALUE][:EFFECT]."""
    value = "" if toleration.get("operator") == "Exists" else f"={toleration.get('value', '')}"
    effect = f":{toleration['effect']}" if "effect" in toleration else ""
    return f"{toleration['key']}{value}{effect}"

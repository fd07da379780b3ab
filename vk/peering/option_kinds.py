"""The kinds of option that `config` declares. Each is both a flag and a value of the chart.

A kind knows its part of the chart's schema, whose limits hold for the flag too, and how the chart
turns its value into the flag's arguments. `vk peer` reads values the same way, so it refuses any
that would stop vk's pods.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from vk.errors import VkError
from vk.inputs import limits
from vk.inputs.limits import MAX_LABEL
from vk.kube.resources import Json
from vk.peering.placement import split_commas

# A kubelet expands `$(NAME)` in an argument, and `@` would put a password in the pod's spec.
SAFE_TEXT = r"^[^\s$@]*$"


@dataclass(frozen=True)
class Option:
    flag: str
    path: str | None  # In the chart's values, such as `remote.runtimeClass`. None if only a flag.
    help: str
    _: KW_ONLY
    metavar: str | None = None
    # Takes the flag's argument, or all of them if it repeats, and the name to use in an error.
    # Returns the field's value, or raises VkError.
    parse: Callable[[Any, str], Any] = lambda given, source: given
    run_only: bool = False  # `vk peer` has no such flag.
    chart_default: Any = None  # Where the chart's default is not that of `vk run`.
    chart_help: str | None = None  # For values.yaml, where `help` would not do.
    # How templates/_pod.tpl turns the value into arguments.
    kind: ClassVar[str] = "scalar"

    def schema(self) -> Json:
        raise NotImplementedError

    def empty(self) -> Any:
        """Return what values.yaml shows for an option that is not set."""
        return ""

    def arguments(self, value: Any) -> Any:
        """Convert the chart's value into the input of `parse`. Raises VkError if malformed."""
        raise NotImplementedError

    def as_value(self, arguments: Any) -> Any:
        """Convert the flag's unchecked arguments into the chart's shape, to check their limits."""
        return arguments

    def flags(self, value: Any) -> dict[str, str]:
        """Return the flags that give the field this value. See `config.to_flags`."""
        return {self.flag: f"{self.flag}={value}"}

    def _require(self, valid: object, form: str) -> None:
        if not valid:
            raise VkError(f"{self.path} in --values must be {form}. Correct it.")


class Switch(Option):
    """A boolean flag, which its `--no-` form turns off."""

    kind = "switch"

    def schema(self) -> Json:
        return {"type": "boolean"}

    def arguments(self, value: Any) -> Any:
        self._require(isinstance(value, bool), "true or false")
        return value

    def flags(self, value: Any) -> dict[str, str]:
        return {self.flag: self.flag if value else f"--no-{self.flag[2:]}"}


@dataclass(frozen=True, kw_only=True)
class Number(Option):
    minimum: int
    maximum: int

    def schema(self) -> Json:
        return limits.whole(self.minimum, self.maximum)

    def arguments(self, value: Any) -> Any:
        valid = isinstance(value, int | float) and self.minimum <= value <= self.maximum
        form = f"a whole number from {self.minimum} to {self.maximum}"
        self._require(valid and value == int(value), form)
        return int(value)


@dataclass(frozen=True, kw_only=True)
class Text(Option):
    max_length: int
    pattern: str = SAFE_TEXT

    def schema(self) -> Json:
        return limits.text(self.max_length, self.pattern)

    def arguments(self, value: Any) -> Any:
        self._require(isinstance(value, str), "text")
        return value


@dataclass(frozen=True, kw_only=True)
class Choice(Option):
    choices: Sequence[str]
    case_sensitive: bool = True

    def schema(self) -> Json:
        return {"enum": list(self.choices)}

    def arguments(self, value: Any) -> Any:
        self._require(value in self.choices, f"one of {', '.join(self.choices)}")
        return value


@dataclass(frozen=True, kw_only=True)
class List(Option):
    """A flag that is given once for each item."""

    kind = "list"
    max_items: int
    max_length: int  # Of each item.

    def schema(self) -> Json:
        return limits.items(self.max_items, limits.text(self.max_length, SAFE_TEXT))

    def empty(self) -> Any:
        return []

    def arguments(self, value: Any) -> Any:
        valid = isinstance(value, list) and all(isinstance(item, str) for item in value)
        self._require(valid, "a list of texts")
        return value

    def flags(self, value: Any) -> dict[str, str]:
        texts = [f"{self.flag}={item}" for item in self.arguments(list(value))]
        return dict(zip(texts, texts, strict=True))


@dataclass(frozen=True, kw_only=True)
class Tolerations(List):
    """Tolerations in the chart, as in a pod's spec. The flag takes the taints that they match."""

    kind = "tolerations"
    max_length: int = limits.MAX_KEY  # Of each key.

    def schema(self) -> Json:
        properties = {
            "key": limits.text(self.max_length),
            "operator": {"enum": ["Equal", "Exists"]},
            "value": limits.text(MAX_LABEL),
            "effect": {"enum": ["NoSchedule", "PreferNoSchedule", "NoExecute"]},
        }
        return limits.items(self.max_items, limits.record(properties) | {"required": ["key"]})

    def as_value(self, arguments: Any) -> Any:
        taints = (each.partition(":")[0].partition("=") for each in split_commas(arguments))
        return [{"key": key, "value": value} for key, _, value in taints]

    def arguments(self, value: Any) -> Any:
        valid = isinstance(value, list) and all(isinstance(t, dict) and "key" in t for t in value)
        self._require(valid, "a list of tolerations, each with a key")
        return [self._taint(toleration) for toleration in value]

    @staticmethod
    def _taint(toleration: Json) -> str:
        value = "" if toleration.get("operator") == "Exists" else f"={toleration.get('value', '')}"
        effect = f":{toleration['effect']}" if "effect" in toleration else ""
        return f"{toleration['key']}{value}{effect}"


@dataclass(frozen=True, kw_only=True)
class Map(Option):
    """A flag that is given once for each KEY=VALUE."""

    kind = "map"
    max_items: int
    max_length: int = limits.MAX_KEY  # Of each key.
    value_schema: Json
    key_schemas: Mapping[str, Json] = field(default_factory=dict)  # For keys whose values differ.
    # Keys that also have a flag of their own, `--KEY VALUE`, with its metavar and its help.
    key_flags: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    def schema(self) -> Json:
        special = {"properties": dict(self.key_schemas)} if self.key_schemas else {}
        return limits.pairs(self.max_items, self.value_schema, self.max_length) | special

    def as_value(self, arguments: Any) -> Any:
        return {key: value for key, _, value in (each.partition("=") for each in arguments)}

    def empty(self) -> Any:
        return {}

    def arguments(self, value: Any) -> Any:
        self._require(isinstance(value, dict), "`key: value` pairs")
        return [self._pair(key, each) for key, each in value.items() if each is not None]

    def flags(self, value: Any) -> dict[str, str]:
        keys = {key: f"--{key}" if key in self.key_flags else f"{self.flag}={key}" for key in value}
        return {flag: f"{flag}={value[key]}" for key, flag in keys.items()}

    def _pair(self, key: object, value: object) -> str:
        return f"{key}={value}"


class Labels(Map):
    def as_value(self, arguments: Any) -> Any:
        return super().as_value(split_commas(arguments))

    def _pair(self, key: object, value: object) -> str:
        if not isinstance(key, str) or not isinstance(value, str):
            raise VkError(
                f"the label {key} of {self.path} in --values is not text. Put it in quotes."
            )
        # The flag would take a comma for the start of another label.
        if "," in key + value:
            raise VkError(f"the label {key!r} of {self.path} in --values has a comma. Take it out.")
        return f"{key}={value}"

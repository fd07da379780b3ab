"""Converts between dataclasses and JSON values. Field names are camelCase in JSON."""

import contextlib
import dataclasses
import functools
import re
import typing
from enum import Enum
from types import UnionType
from typing import Any, TypeVar

T = TypeVar("T")

# Marks a field that is left out of the JSON when it is None.
OPTIONAL = {"optional": True}


def to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            _camel_case(field.name): to_json(item)
            for field in dataclasses.fields(value)
            if (item := getattr(value, field.name)) is not None or field.metadata != OPTIONAL
        }
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    return value.value if isinstance(value, Enum) else value


def from_json(kind: type[T], value: object) -> T:
    """Unknown fields are ignored, and a field that is missing or invalid takes its default.

    Raises TypeError or ValueError if `value` still does not make a `kind`.
    """
    return typing.cast(T, _convert(kind, value))


def _convert(kind: Any, value: object) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is UnionType:  # Only `X | None` is supported.
        return None if value is None else _convert(arguments[0], value)
    if origin is list and isinstance(value, list):
        return [_convert(arguments[0], item) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        valid = {}
        for field in dataclasses.fields(kind):
            with contextlib.suppress(KeyError, TypeError, ValueError):
                valid[field.name] = _convert(field.type, value[_camel_case(field.name)])
        return kind(**valid)
    if type(value) is kind:
        return value
    raise TypeError(f"expected {kind}")


@functools.cache
def _camel_case(name: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), name)
